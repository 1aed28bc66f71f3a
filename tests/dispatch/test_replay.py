"""The replay: which calls skip their checks and their planning, and that each still gets its own result."""

import gc
import weakref
from functools import partial

import pytest
import torch
from support import INF, assert_matches, assert_right, exact_logprobs, exact_loss, exact_masked, logits, tolerance
from support.attention import assert_attends, assert_close, assert_decodes, exact, inputs, paged
from support.calls import EXAMPLES, WITHOUT_CPU_KERNELS, assert_agree
from torch.utils.checkpoint import checkpoint

import softfuse
from softfuse.core import memo
from softfuse.dispatch import backends, replay, routes
from softfuse.dispatch.settings import current
from softfuse.lab import accuracy

# These are checked every time: they derive a tensor from their arguments, are several calls, or take a sequence.
CHECKED_EVERY_TIME = {"causal columns", "softmax with a length", "weighted loss", "soft loss"}
CHECKED_EVERY_TIME |= {"logsumexp of two dims", "merge_attention"}


@pytest.fixture
def counts(monkeypatch):
    """The names of the calls that were "checked" and routed in full, and of those that were "planned"."""
    seen = {"checked": [], "planned": []}

    def spy(label, function):
        return lambda family, call, *rest: seen[label].append(call.name) or function(family, call, *rest)

    monkeypatch.setattr(routes, "_opaque", spy("checked", routes._opaque))
    monkeypatch.setattr(backends, "choose", spy("planned", backends.choose))
    return seen


def reset(counts):
    for names in counts.values():
        names.clear()


def assert_masked(name, result, x, **options):
    assert accuracy.error(name, result, exact_masked(name, x, **options)) <= 4 * tolerance(x.dtype, name)


def with_gradients(run, leaves):
    """A call's results, and then the gradients of the leaves that require one."""
    found = run(*leaves)
    differentiable = [x for x in found if x.requires_grad]
    if not differentiable:
        return found
    upstream = [torch.arange(x.numel()).cos().view(x.shape).to(x) for x in differentiable]
    gradients = torch.autograd.grad(differentiable, [x for x in leaves if x.requires_grad], upstream, allow_unused=True)
    return *found, *(x for x in gradients if x is not None)


def assert_replays(example, label, device, counts, with_gradient):
    def results(run, tensors):
        leaves = [x.detach().requires_grad_(with_gradient and x.is_floating_point()) for x in tensors]
        return with_gradients(run, leaves)

    results(example.results, example.inputs(device, batch=2))
    reset(counts)
    tensors = example.inputs(device, batch=2)
    found, seen = results(example.results, tensors), {kind: list(names) for kind, names in counts.items()}
    assert_agree(found, results(example.exact, tensors), label)
    assert seen["planned"] == []
    return seen["checked"]


@pytest.mark.parametrize("with_gradient", [False, True])
@pytest.mark.parametrize("label", [label for label in EXAMPLES if "attention" not in label])
def test_a_second_call_on_new_tensors_is_replayed(any_kernels, counts, label, with_gradient):
    if with_gradient and "positive" in EXAMPLES[label].roles:
        pytest.skip("no kernel gives the gradient of a temperature")
    if label in WITHOUT_CPU_KERNELS and current.settings.backend == "cpu":
        pytest.skip("the reference serves on a CPU")
    checked = assert_replays(EXAMPLES[label], label, any_kernels, counts, with_gradient)
    has_views = with_gradient and "loss" in label  # Autograd has to record that the checks move the classes last.
    if label not in CHECKED_EVERY_TIME:
        assert len(checked) == has_views, checked


@pytest.mark.parametrize("with_gradient", [False, True])
@pytest.mark.parametrize("label", [label for label in EXAMPLES if "attention" in label])
def test_a_second_attention_call_is_replayed(triton_device, counts, label, with_gradient):
    checked = assert_replays(EXAMPLES[label], label, triton_device, counts, with_gradient)
    assert label in CHECKED_EVERY_TIME or checked == []


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_loss_and_its_backward_pass_are_replayed_as_one_autograd_node(any_kernels, counts, reduction):
    for _ in range(2):
        reset(counts)
        x, target = logits(6, 40, device=any_kernels), torch.randint(40, (6,), device=any_kernels)
        assert_matches(softfuse.cross_entropy, exact_loss, x, target, reduction=reduction)
    assert counts == {"checked": [], "planned": []}
    loss = softfuse.cross_entropy(x.requires_grad_(), target, reduction=reduction)
    assert loss.grad_fn.next_functions[0][0].variable is x


@pytest.mark.parametrize("with_gradient", [False, True])
def test_one_tensor_as_query_key_and_value(triton_device, counts, with_gradient):
    for _ in range(2):
        reset(counts)
        x = inputs(triton_device, 9, 9, dtype=torch.float32)[0].requires_grad_(with_gradient)
        found, truth = softfuse.attention(x, x, x, return_lse=True), exact(x, x, x)
        assert_close(found, truth)
        if with_gradient:
            ours, theirs = (torch.autograd.grad(y, x, torch.ones_like(y))[0] for y in (found.output, truth[0]))
            assert accuracy.norm_error(ours, theirs.double()) < 1e-5
    assert counts == {"checked": [], "planned": []}


def test_new_numbers_are_neither_checked_in_full_nor_planned(any_kernels, counts):
    x, tokens = logits(4, 50, device=any_kernels), torch.tensor([3, 1, 4, 2], device=any_kernels)
    for step in range(4):
        if step == 1:
            reset(counts)
            entries = len(replay._entries)
        options = {"scale": 0.5 + step, "softcap": 30.0 + step, "temperature": 0.7 + step}
        assert_masked("softmax", softfuse.softmax(x, **options), x, **options)
        assert_right("rms_softmax", softfuse.rms_softmax(x, eps=9.0 * step), x, eps=9.0 * step)
        loss_options = {"ignore_index": step + 1, "label_smoothing": 0.1 + step / 10, "z_loss": step / 100}
        assert_matches(softfuse.cross_entropy, exact_loss, x, tokens, slack=4, **loss_options)
        assert_matches(softfuse.token_logprobs, exact_logprobs, x, tokens, slack=4, temperature=0.7 + step)
        request = {
            "seed": step,
            "position": step,
            "top_k": 5 + step,
            "top_p": 0.9 - step / 10,
            "temperature": 2.0 + step,
        }
        assert accuracy.sampling_error(x, *softfuse.sample(x, **request), **request) < 1e-4
    assert counts == {"checked": [], "planned": []}
    assert len(replay._entries) == entries


def test_a_new_attention_scale_is_not_planned(triton_device, counts):
    tensors = inputs(triton_device, 5, 9)
    for step in range(3):
        reset(counts)
        assert_attends(*tensors, scale=0.2 + step / 10, softcap=3.0 + step)
    assert counts == {"checked": [], "planned": []}


@pytest.mark.parametrize(
    "options",
    [{"scale": -2.0}, {"scale": 0.0}, {"scale": 1.0}, {"scale": 2.0, "softcap": 3.0}, {"scale": 2.0, "softcap": 1e-44}],
)
def test_numbers_that_need_another_kernel_get_it(kernel_device, options):
    x = logits(4, 50, device=kernel_device)
    for each in ({"scale": 2.0, "softcap": 5.0}, {"scale": 2.0}, options) * 2:
        assert_masked("log_softmax", softfuse.log_softmax(x, **each), x, **each)


def test_a_scale_that_has_to_be_folded_into_the_temperatures(any_kernels):
    x, temperature = logits(4, 50, device=any_kernels), torch.full((4,), 1e38, device=any_kernels)
    for scale in (2.0, 1e38):
        options = {"scale": scale, "temperature": temperature}
        assert_masked("softmax", softfuse.softmax(x, **options), x, **options)


@pytest.mark.parametrize(
    ("function", "good", "bad", "error"),
    [
        (softfuse.softmax, {"temperature": 0.5}, {"temperature": -0.5}, ValueError),
        (softfuse.softmax, {"temperature": 1}, {"temperature": True}, TypeError),
        (softfuse.softmax, {"scale": 0.5}, {"scale": float("nan")}, ValueError),
        (softfuse.softmax, {"dim": 1}, {"dim": True}, TypeError),
        (softfuse.rms_softmax, {"eps": 0.5}, {"eps": -0.5}, ValueError),
        (softfuse.logsumexp, {"keepdim": True}, {"keepdim": 1}, TypeError),
        (softfuse.sample, {"top_p": 0.5}, {"top_p": 1.5}, ValueError),
        (softfuse.sample, {"seed": 5}, {"seed": 2**70}, ValueError),
    ],
)
def test_a_bad_argument_is_refused_after_a_good_one(any_kernels, function, good, bad, error):
    x = logits(4, 50, device=any_kernels)
    function(x, **good)
    with pytest.raises(error, match=next(iter(bad))):
        function(x, **bad)


def test_a_replayed_loss_checks_its_targets_against_the_new_ignore_index():
    x, target = logits(2, 5), torch.tensor([1, -7])
    softfuse.cross_entropy(x, target, ignore_index=-7)
    with pytest.raises(IndexError, match="target holds -7"):
        softfuse.cross_entropy(x, target, ignore_index=-8)


def test_out_is_replayed_and_still_checked(any_kernels, counts):
    pool = logits(3 * 256, device=any_kernels)
    x, out, overlapping = (pool[start : start + 256].view(4, 64) for start in (0, 512, 128))
    softfuse.softmax(x, out=out)
    reset(counts)
    version, kept = out._version, x.normal_().clone()
    assert softfuse.softmax(x, out=out) is out
    assert out._version > version
    assert_masked("softmax", out, kept)
    before = pool.clone()
    for source, target in ((x, overlapping), (overlapping, x)):
        with pytest.raises(RuntimeError, match="out partly overlaps input"):
            softfuse.softmax(source, out=target)
    assert torch.equal(pool, before)
    assert counts == {"checked": [], "planned": []}
    assert_masked("softmax", softfuse.softmax(x, out=x), kept)
    with pytest.raises(RuntimeError, match="out partly overlaps input"):
        softfuse.softmax(x, out=overlapping)


def test_an_inference_tensor_is_not_written_outside_inference_mode(any_kernels):
    x, out = logits(2, 4, 64, device=any_kernels)
    with torch.inference_mode():
        softfuse.softmax(x, out=out)
        x, out = x.clone(), out.clone()
    with pytest.raises(RuntimeError, match="made in inference mode"):
        softfuse.softmax(x, out=out)


def test_a_temperature_that_requires_a_gradient_which_autograd_will_not_record(any_kernels):
    x = logits(4, 50, device=any_kernels)
    with torch.inference_mode():
        temperature = torch.full((4,), 0.5, device=any_kernels, requires_grad=True)
    for _ in range(2):
        found = softfuse.sample(x, temperature=temperature, seed=1)
        assert accuracy.sampling_error(x, *found, temperature=0.5, seed=1) < 1e-4


@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize("cache", ["sliced", "concatenated"])
@pytest.mark.parametrize("masked", [False, True])
def test_a_growing_kv_cache_is_not_planned_again(triton_device, counts, queries, cache, masked):
    query, key, value = inputs(triton_device, queries, 200, batch=2)
    mask = torch.rand(2, 1, 1, 200, device=triton_device) < 0.8

    def step(length):
        own = [key[:, :, :length], value[:, :, :length], *[mask[..., :length]] * masked]
        own = [x.contiguous() for x in own] if cache == "concatenated" else own
        options = {"is_causal": True, "align": "bottom_right"}
        found = softfuse.attention(query, *own, enable_gqa=True, return_lse=True, **options)
        assert_close(found, exact(query, *own, **options))

    for length in (17, 18, 20, 24, 32):  # A kernel is compiled for the alignment of each stride.
        step(length)
    reset(counts)
    entries = sum(map(len, replay._entries.values()))
    for length in (33, 34, 63, 64, 65, 136, 199):
        step(length)
    assert counts == {"checked": [], "planned": []}
    assert sum(map(len, replay._entries.values())) == entries


def test_a_cache_that_outgrows_its_plan_gets_the_next_one(triton_device, triton_launches):
    query, key, value = inputs(triton_device, 1, 700)
    for length, kernels in ((510, 1), (511, 1), (512, 2), (700, 2), (1, 1), (0, 1), (2, 1)):
        triton_launches.clear()
        assert_attends(query, key[:, :, :length], value[:, :, :length], backward=False)
        assert len(triton_launches) == kernels


def test_a_longer_cache_is_still_checked(triton_device):
    query, key, value = inputs(triton_device, 1, 40, heads=(1, 1))
    mask = torch.ones(40, dtype=torch.bool, device=triton_device)
    softfuse.attention(query, key[:, :, :32], value[:, :, :32], mask[:32])
    with pytest.raises(RuntimeError, match="key has 34 tokens, but value has 32"):
        softfuse.attention(query, key[:, :, :34], value[:, :, :32], mask[:34])
    with pytest.raises(RuntimeError, match="attn_mask of shape"):
        softfuse.attention(query, key[:, :, :34], value[:, :, :34], mask[:32])
    for keys in (key[:, :, :1].expand_as(key), key.transpose(2, 3).contiguous().transpose(2, 3)):
        found = softfuse.attention(query, keys, value, mask, return_lse=True)
        assert_close(found, exact(query, keys, value))


def test_batch_dims_that_are_merged_follow_a_growing_cache(triton_device, counts):
    query, key, value = (x[:, None] for x in inputs(triton_device, 1, 40, heads=(2, 2), batch=3))
    for length in (20, 30, 40):
        own = key[..., :length, :].contiguous(), value[..., :length, :].contiguous()
        assert_close(softfuse.attention(query, *own, return_lse=True), exact(query, *own))
    assert counts["planned"] == ["attention"]


@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize("role", ["key", "value", "attn_mask"])
def test_an_operand_may_be_expanded_differently_from_one_call_to_the_next(triton_device, role, queries):
    """The guard leaves the strides of these operands open, so it passes an expanded tensor and a full one alike."""
    query, key, value = inputs(triton_device, queries, 9, dtype=torch.float32, heads=(2, 2), batch=2)
    given = {"key": key, "value": value, "attn_mask": torch.randn(2, 2, queries, 9, device=triton_device)}
    full = given[role]
    for own in (*(full.narrow(dim, 0, 1).expand_as(full) for dim in range(4)), full, full[:1].expand_as(full)):
        found = softfuse.attention(query, **given | {role: own}, return_lse=True)
        assert_close(found, exact(query, **given | {role: own}))


@pytest.mark.parametrize("shape", [(), (1,), (9,), (3, 1), (2, 1, 9), (2, 1, 3, 1)])
def test_a_mask_with_fewer_dims_or_one_key_is_replayed_as_it_was_checked(triton_device, shape):
    tensors = inputs(triton_device, 3, 9, dtype=torch.float32, heads=(2, 2), batch=2)
    for _ in range(3):
        mask = torch.randn(shape, device=triton_device)
        assert_close(softfuse.attention(*tensors, mask, return_lse=True), exact(*tensors, mask))


def test_an_expanded_block_table_before_a_full_one(triton_device):
    query, key, value, table, lengths = paged(triton_device, [30, 30])
    for own in (table[:1].expand_as(table), table):
        assert_decodes(query, key, value, own, lengths)


def test_a_wider_block_table_is_not_planned_again(triton_device, counts):
    query, key, value, table, _ = paged(triton_device, [200, 200], width=21)
    for width in (3, 7, 13):
        lengths = torch.tensor([16 * width - 8, 5], dtype=torch.int32, device=triton_device)
        assert_decodes(query, key, value, table[:, :width].contiguous(), lengths)
    assert counts == {"checked": ["paged_attention"], "planned": ["paged_attention"]}


def test_a_compiled_call_does_not_plan_again_either(triton_device, counts):
    query, key, value = inputs(triton_device, 1, 40)
    attend = torch.compile(
        partial(softfuse.attention, enable_gqa=True, return_lse=True), backend="aot_eager", dynamic=True
    )
    for length in (20, 30, 39):
        own = key[:, :, :length], value[:, :, :length]
        assert_close(attend(query, *own), exact(query, *own))
    assert counts["planned"] == ["attention"]


@pytest.mark.parametrize("label", EXAMPLES)
def test_checkpointing_from_an_empty_cache(request, label):
    """Checkpointing raises unless both runs save tensors of the same shapes."""
    device, example = request.getfixturevalue("triton_device" if "attention" in label else "device"), EXAMPLES[label]
    first, *rest = example.inputs(device, batch=2)
    checkpointed = partial(checkpoint, example.results, use_reentrant=False)
    found, truth = (with_gradients(run, [first.requires_grad_(), *rest]) for run in (checkpointed, example.exact))
    assert_agree(found, truth, label)


def test_a_first_result_is_no_more_a_view_than_a_later_one(any_kernels):
    assert [softfuse.logsumexp(logits(4, 23, device=any_kernels))._is_view() for _ in range(2)] == [False, False]


def test_a_full_cache_gives_up_only_its_oldest_entries(monkeypatch, counts):
    monkeypatch.setattr(memo, "MAX_ENTRIES", 8)
    for width in range(1, 10):
        softfuse.softmax(logits(2, width))
    assert len(replay._entries) == 8
    reset(counts)
    for width in range(6, 10):
        softfuse.softmax(logits(2, width))
    assert counts["checked"] == []


@pytest.mark.parametrize("label", EXAMPLES)
def test_an_entry_keeps_no_tensor_alive(request, label):
    device = request.getfixturevalue("triton_device" if "attention" in label else "device")
    tensors = EXAMPLES[label].inputs(device, batch=1)
    results = EXAMPLES[label].results(*tensors)
    storages = [weakref.ref(x.untyped_storage()) for x in (*tensors, *results)]
    del tensors, results
    gc.collect()
    assert replay._entries
    assert [storage() for storage in storages] == [None] * len(storages)


def test_the_autocast_dtype_is_part_of_a_call(triton_device):
    tensors = inputs(triton_device, 5, 9, dtype=torch.bfloat16, heads=(1, 1))
    for dtype in (torch.bfloat16, torch.float16) * 2:
        with torch.autocast(triton_device.type, dtype):
            assert softfuse.attention(*tensors).dtype == dtype


def test_a_replayed_mask_gets_its_gradient(any_kernels, counts):
    for _ in range(2):
        reset(counts)
        x, bias = logits(3, 4, 20, device=any_kernels), torch.randn(20, device=any_kernels).requires_grad_()
        bias.data[3], upstream = -INF, torch.randn_like(x)
        (grad,) = torch.autograd.grad(softfuse.softmax(x, mask=bias), bias, upstream)
        (truth,) = torch.autograd.grad(exact_masked("softmax", x, mask=bias), bias, upstream.double())
        assert accuracy.norm_error(grad, truth.double()) < 1e-5
    assert counts == {"checked": [], "planned": []}

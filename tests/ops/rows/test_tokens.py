"""token_logprobs with ignored tokens, and with K tokens a row."""

import itertools
from functools import partial

import pytest
import torch
from support import (
    DTYPES,
    INF,
    NAN,
    SCHEDULES,
    assert_matches,
    bits,
    forced,
    logits,
    rows_for,
    short,
    thorough,
    tolerance,
    transformed,
)
from torch.utils._python_dispatch import TorchDispatchMode

import softfuse
from softfuse import token_logprobs
from softfuse.lab import accuracy

PASSES = ["token_logprobs", "token_logprobs_backward"]
ignoring = partial(token_logprobs, ignore_index=-100)
one_and_several = pytest.mark.parametrize("count", [None, 5])
pytestmark = pytest.mark.usefixtures("_fresh_compiler")


def exact(x, tokens, ignore_index=-100, **options):
    several = (tokens if tokens.dim() == x.dim() else tokens[..., None]).long()
    ignored = several == ignore_index
    skipped = ignored.all(-1)
    log_p = accuracy.formula("log_softmax", transformed(x.masked_fill(skipped[..., None], 0.0), **options))
    entropy = -(log_p.exp() * log_p.clamp(min=-1e4)).sum(-1)
    logprobs = log_p.gather(-1, several.masked_fill(ignored, 0)).masked_fill(ignored, 0.0)
    return logprobs.view(tokens.shape), entropy.masked_fill(skipped, 0.0)


def draw(x, count, ignored=-100):
    """Tokens for `x` (rows, width), of which rows 1 and 2 are ignored. A `count` of None gives no last dim.

    The others repeat tokens, ignore some, and include the first class, the last class and the likeliest one.
    """
    rows, width = x.shape
    tokens = torch.randint(width, (rows, 1 if count is None else count))
    if tokens.shape[1] > 1:
        tokens[:, 0] = x.argmax(-1)
        tokens[::2, 1::2], tokens[3::2, 1::3] = tokens[::2, :1], ignored
    tokens[-1, -1:], tokens[-2, -1:], tokens[1:3] = 0, width - 1, ignored
    return (tokens[:, 0] if count is None else tokens).to(x.device)


def with_gradient(function, x, *rest, **options):
    """The results, and the gradient under weights that are the same for every call."""
    x = x.detach().requires_grad_()
    logprobs, entropy = function(x, *rest, **options)
    weights = torch.arange(logprobs.numel(), device=x.device).view(logprobs.shape).cos()
    return logprobs, entropy, torch.autograd.grad((logprobs * weights).sum() + entropy.square().sum(), x)[0]


def assert_close(found, expected):
    for ours, truth in zip(found, expected, strict=True):
        assert truth.abs().max() > 0
        assert accuracy.gradient_error(ours.flatten(), truth.detach().double().flatten()) <= 2e-5


def assert_served(launches, x, passes=PASSES):
    assert launches == ([] if softfuse.explain("softmax", x).backend == "reference" else passes)


@pytest.mark.parametrize(("label", "dtype"), list(zip(SCHEDULES, itertools.cycle(DTYPES))), ids=short)
def test_every_schedule(device, launches, label, dtype):
    with forced(label, device) as width:
        x = rows_for(label, 38 if width < 1000 else 7, width, dtype, device)
        x[1], x[2] = NAN, -INF
        for count in (None, 5):
            assert not assert_matches(ignoring, exact, x, draw(x, count))[1:3].any()
    assert launches == PASSES * 2


@pytest.mark.parametrize("count", [None, 1, 2, 7, 70])
@pytest.mark.parametrize(("width", "dtype"), [(5, torch.float32), (50257, torch.bfloat16)], ids=short)
def test_any_number_of_tokens(any_backend, launches, count, width, dtype):
    x = logits(6, width, dtype=dtype, device=any_backend)
    assert_matches(ignoring, exact, x, draw(x, count), slack=2)
    assert_served(launches, x)


@one_and_several
def test_a_softcap_and_temperatures_with_a_class_as_the_ignored_token(any_backend, count):
    x, temperature = logits(7, 64, device=any_backend), torch.rand(7).add(0.5).to(any_backend)
    options = {"ignore_index": 63, "softcap": 25.0, "temperature": temperature}
    assert_matches(token_logprobs, exact, x, draw(x, count, 63).int(), slack=2, **options)


def test_without_an_ignore_index_every_token_counts(any_backend):
    x = logits(6, 64, device=any_backend)
    x[:, 40:] = -INF
    assert_matches(token_logprobs, exact, x, draw(x, 5, ignored=2).to(torch.uint8))


def test_float64_and_its_second_derivatives():
    x = logits(6, 9, dtype=torch.float64)
    tokens = draw(x, 5)
    assert_matches(ignoring, exact, x, tokens, softcap=25.0, temperature=0.7)
    assert torch.autograd.gradgradcheck(lambda x: ignoring(x, tokens, softcap=25.0), (x.requires_grad_(),))


def test_leading_dims_and_views(any_backend):
    x, tokens = (
        logits(3, 5, 70, device=any_backend),
        torch.randint(-1, 6, (4, 5, 3), device=any_backend).permute(2, 1, 0),
    )
    for view, own in ((x[:, :-1, 1:], tokens[:, 1:]), (x[0, 0], tokens[0, 0]), (x, tokens[:1].expand(3, 5, 4))):
        assert_matches(token_logprobs, exact, view, own, ignore_index=-1)
        assert all(each.is_contiguous() for each in token_logprobs(view, own, ignore_index=-1))


@pytest.mark.parametrize(("rows", "width", "count"), [(4, 64, 0), (0, 64, 3), (4, 0, 3)])
@pytest.mark.parametrize("invariant", [False, True])
def test_calls_in_which_no_token_counts(any_backend, rows, width, count, invariant):
    x, tokens = torch.full((rows, width), NAN, device=any_backend), torch.full((rows, count), -100, device=any_backend)
    with softfuse.batch_invariant() if invariant else torch.enable_grad():
        found = with_gradient(ignoring if count else token_logprobs, x, tokens, softcap=5.0)
    assert [each.shape for each in found] == [(rows, count), (rows,), (rows, width)]
    assert not any(each.any() for each in found)


@one_and_several
@pytest.mark.parametrize("width", [5, 1000])
def test_nothing_that_is_ignored_has_an_effect(any_backend, values_unseen, count, width):
    x = logits(20, width, device=any_backend)
    tokens, runs = draw(x, count), []
    for fill in (1.0, NAN, 0.0):
        temperature, upstream = torch.full((20,), 0.7, device=any_backend), torch.ones(20, device=any_backend)
        x[1:3] = temperature[1:3] = upstream[1:3] = fill
        results = ignoring(leaf := x.clone().requires_grad_(), tokens, temperature=temperature)
        grads = torch.ones_like(results.logprobs).masked_fill(tokens == -100, fill), upstream
        runs.append([*results, *torch.autograd.grad(results, leaf, grads)])
    for clean, *others in zip(*runs, strict=True):
        assert not clean[1:3].any()
        assert all(torch.equal(clean, other) for other in others)


def test_a_token_out_of_range_that_cannot_be_checked_spoils_only_its_row(any_backend, values_unseen):
    x, tokens = logits(4, 64, device=any_backend), torch.tensor([[3, 64], [-2, 3], [-100, 2**40], [-100, 3]])
    logprobs, entropy, grad = with_gradient(ignoring, x, tokens.to(any_backend))
    assert logprobs.isnan().tolist() == [[False, True], [True, False], [False, True], [False, False]]
    assert entropy.isfinite().all()
    assert grad.isnan().sum(-1).tolist() == [64, 64, 64, 0]


@pytest.mark.parametrize("count", [None, 0, 1, 5])
def test_the_lm_head_agrees(count):
    x = logits(6, 64)
    tokens, options = draw(x, count), {"softcap": 25.0, "temperature": torch.rand(6) + 0.5}
    x[1] = NAN
    head = with_gradient(lambda x: softfuse.linear_token_logprobs(x, torch.eye(64), tokens, **options)[:2], x)
    torch.testing.assert_close(with_gradient(ignoring, x, tokens, **options), head, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=short)
def test_the_gradient_at_a_token_is_rounded_once(any_backend, dtype):
    """The likeliest token's two parts nearly cancel, so rounding either part alone would swamp their difference."""
    x = torch.randn(8, 64).to(any_backend, dtype)
    x[:, 9] = 8.0
    tokens = torch.full((8, 300), 9, device=any_backend)
    grad, truth = (
        torch.autograd.grad(function(leaf.requires_grad_(), tokens)[0].sum() * 0.37, leaf)[0]
        for function, leaf in ((token_logprobs, x), (exact, x.double()))
    )
    assert ((grad - truth) / truth)[:, 9].abs().max() <= tolerance(dtype) + 2e-5


def test_the_likeliest_token_is_certain_at_a_tiny_temperature_under_a_softcap(any_backend):
    x = logits(64, 100, device=any_backend) + 20
    tokens = x.topk(2).indices
    logprobs = token_logprobs(x, tokens, softcap=30.0, temperature=1e-20).logprobs
    assert not logprobs[:, 0].any()
    assert logprobs[:, 1].max() < -1e10


def test_batch_invariance(any_backend):
    x = logits(9, 1003, device=any_backend)
    tokens, upstream = draw(x, 37), torch.randn(9, 37).to(any_backend)

    def run(x, tokens, upstream):
        found = ignoring(x := x.clone().requires_grad_(), tokens, softcap=25.0)
        return *found, *torch.autograd.grad(found, x, (upstream, upstream[..., 0]))

    with softfuse.batch_invariant():
        whole = run(x, tokens, upstream)
        for row in (0, 1, 7, 8):
            for ours, alone in zip(whole, run(x[row], tokens[row], upstream[row]), strict=True):
                assert torch.equal(bits(ours[row]), bits(alone))


class Summands(TorchDispatchMode):
    """Records, for each `scatter_add`, the most values other than zero that it adds to one place."""

    def __init__(self):
        super().__init__()
        self.most = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if "scatter_add" in function.__name__:
            target, dim, index, values = arguments
            self.most.append(torch.zeros_like(target).scatter_add(dim, index, values.ne(0).to(target)).max().item())
        return function(*arguments, **keywords or {})


def test_the_formula_leaves_no_sum_to_atomics(kernel_device):
    x, temperature = logits(6, 64, device=kernel_device), torch.ones(6, device=kernel_device)
    tokens, x = draw(x, 11), x.requires_grad_()
    with Summands() as summands:
        with_gradient(ignoring, x, tokens, temperature=temperature.requires_grad_())
        (grad,) = torch.autograd.grad(ignoring(x, tokens).logprobs.square().sum(), x, create_graph=True)
        torch.autograd.grad(grad.square().sum(), x)
    assert max(summands.most) == 1


@one_and_several
def test_the_kernels_read_each_counted_row_once_in_each_pass(emulate, count):
    traffic, x = emulate().traffic, logits(6, 50257, dtype=torch.bfloat16).requires_grad_()
    tokens, loaded = draw(x, count), []
    for each in (tokens.clamp(min=0), tokens):
        traffic.clear()
        with_gradient(ignoring, x, each)
        loaded.append(traffic["loaded"] / x[0].nbytes)
    assert 2 * 6 < loaded[0] < 2.6 * 6  # Every thread also reads the token, and the record.
    assert loaded[0] - loaded[1] == pytest.approx(2 * 2, abs=0.01)


def test_only_the_gradient_is_as_large_as_a_row(any_kernels):
    x = logits(6, 50258, dtype=torch.bfloat16, device=any_kernels)[:, 1:]
    step = partial(with_gradient, ignoring, x, draw(x, 5), softcap=25.0)
    step()
    if x.is_cuda:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        assert 0 <= torch.cuda.max_memory_allocated() - before - x.nbytes < 50257
    else:
        with torch.profiler.profile(profile_memory=True) as profile:
            step()
        sizes = [event.nbytes() for event in profile.profiler.kineto_results.events()]
        assert [size for size in sizes if size >= 50257] == [x.nbytes]


@pytest.mark.parametrize("count", [None, 1, 5])
@pytest.mark.parametrize("trains", [False, True])
def test_repeated_calls_follow_their_numbers(any_kernels, launches, monkeypatch, count, trains):
    x = logits(6, 64, device=any_kernels)
    run = with_gradient if trains else lambda function, *rest, **options: function(*rest, **options)
    for ignore_index, temperature in ((-100, 0.5), (-100, 0.7), (3, 0.7), (-100, 0.5)):
        tokens, options = draw(x, count, ignore_index), {"ignore_index": ignore_index, "temperature": temperature}
        assert_close(run(token_logprobs, x, tokens, **options), run(exact, x, tokens, **options))
        monkeypatch.delattr("softfuse.dispatch.backends.choose", raising=False)
        if count != 5:
            monkeypatch.delattr("softfuse.ops.checks.transforms.scaled", raising=False)
    assert launches == PASSES[: 1 + trains] * 4


def test_a_repeated_call_tells_the_shapes_of_tokens_apart_and_checks_their_values():
    x, tokens = logits(6, 64), torch.zeros(6, dtype=torch.int64)
    for each in (tokens, tokens[:, None]) * 2:
        assert ignoring(x, each).logprobs.shape == token_logprobs(x, each).logprobs.shape == each.shape
    for ignore_index in (None, -1):
        with pytest.raises(IndexError, match="token_logprobs: tokens holds -100"):
            token_logprobs(x, tokens - 100, ignore_index=ignore_index)
    with pytest.raises(ValueError, match="ignore_index must fit"):
        token_logprobs(x, tokens, ignore_index=2**63)


@one_and_several
def test_derivatives_through_the_formula(kernel_device, count):
    x, temperature = logits(6, 64, device=kernel_device), torch.rand(6).add(0.5).to(kernel_device)
    tokens, direction = draw(x, count), torch.randn_like(x)
    x[1] = NAN

    def derivatives(function, x, temperature):
        def loss(x, temperature=temperature):
            return sum(each.square().sum() for each in function(x, tokens, temperature=temperature, softcap=25.0))

        yield torch.func.jvp(loss, (x,), (direction.to(x),))[1]
        yield torch.func.vmap(torch.func.grad(loss))(torch.stack([x, x / 2]))
        yield from torch.autograd.grad(loss(x, learnt := temperature.clone().requires_grad_()), learnt)
        (grad,) = torch.autograd.grad(loss(x := x.clone().requires_grad_()), x, create_graph=True)
        yield grad
        yield from torch.autograd.grad((grad * direction).square().sum(), x)

    assert_close(derivatives(ignoring, x, temperature), derivatives(exact, x.double(), temperature.double()))


def test_an_ignored_rows_temperature_gets_a_gradient_of_zero(kernel_device, values_unseen):
    x, temperature = logits(6, 64, device=kernel_device), torch.tensor([1, NAN, 0, 1, 1, 1], device=kernel_device)
    found = ignoring(x, draw(x, 5), temperature=temperature.requires_grad_())
    (grad,) = torch.autograd.grad(sum(each.sum() for each in found), temperature)
    assert grad.eq(0).tolist() == [False, True, True, False, False, False]


@one_and_several
def test_compiles_to_one_graph_with_dynamic_shapes(any_backend, launches, count):
    compiled = torch.compile(ignoring, fullgraph=True, dynamic=True, backend="aot_eager")
    for number, shape in enumerate(((9, 64), (7, 96))):
        x = logits(*shape, device=any_backend)
        tokens = draw(x, count and count + 1 + 2 * number)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            assert_close(with_gradient(compiled, x, tokens), with_gradient(exact, x, tokens))
    assert_served(launches, x, PASSES * 2)


@pytest.mark.parametrize("count", [thorough(None), thorough(0), 5])
def test_inductor(device, launches, count):
    x = logits(6, 64, device=device)
    tokens = draw(x, count)
    found = with_gradient(torch.compile(ignoring, fullgraph=True), x, tokens)
    assert launches == PASSES
    assert all(map(torch.equal, found, with_gradient(ignoring, x, tokens)))


@one_and_several
def test_export_with_sizes_that_vary(any_kernels, launches, count):
    class Model(torch.nn.Module):
        def forward(self, x, tokens):
            return tuple(ignoring(x, tokens, temperature=0.7))

    x, later = logits(6, 64, device=any_kernels), logits(9, 64, device=any_kernels)
    tokens, later_tokens, varies = draw(x, count), draw(later, count and 12), torch.export.Dim.DYNAMIC
    exported = torch.export.export(Model(), (x, tokens), dynamic_shapes=[{0: varies}, [varies] * tokens.dim()])
    expected = with_gradient(exact, later, later_tokens, temperature=0.7)
    assert_close(with_gradient(exported.module(), later, later_tokens), expected)
    assert launches == PASSES


def test_the_operators_declare_what_they_do(any_kernels):
    x = logits(6, 64, device=any_kernels).requires_grad_()
    arguments = (x, draw(x, 5).clamp(min=0), None, 1, torch.float32, None, 0.7, None, None, None, False, 0)
    arguments[1][1:3, 0] = 1  # A skipped row's record holds NaN, which opcheck cannot compare.
    assert set(torch.library.opcheck(torch.ops.softfuse.token_logprobs_multi, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("count", [None, 0, 5])
def test_explain_describes_the_pass_over_the_logits(any_backend, launches, count):
    x = logits(6, 5000, device=any_backend)
    tokens = draw(x, count)
    found = softfuse.explain(token_logprobs, x, tokens, ignore_index=-100)
    assert (found.operation, found.backend) == ("token_logprobs", softfuse.explain("softmax", x).backend)
    assert (found.bytes_read, found.copies_input, launches) == (x.nbytes + tokens.nbytes, False, [])


def test_a_forced_backend_that_cannot_serve_says_so(device):
    x = logits(6, 64, dtype=torch.float64, device=device)
    with pytest.raises(RuntimeError, match=r"token_logprobs: .* forced, but there are no kernels for torch.float64"):
        ignoring(x, draw(x, 5))


@pytest.mark.parametrize(
    ("shape", "options", "error", "complaint"),
    [
        ((2, 4), {}, ValueError, r"tokens must have shape \(3,\), with or without a last dim .*, not \(2, 4\)"),
        ((3, 4, 1), {}, ValueError, "tokens must have shape"),
        ((), {}, ValueError, "tokens must have shape"),
        ((3, 4), {"ignore_index": 0}, IndexError, "tokens holds 8, out of bounds for 8 classes"),
        ((3,), {"ignore_index": 8.0}, TypeError, "ignore_index must be an int, not float"),
        ((3,), {"ignore_index": True}, TypeError, "ignore_index must be an int, not bool"),
    ],
)
def test_bad_arguments_are_named(shape, options, error, complaint):
    with pytest.raises(error, match=f"token_logprobs: {complaint}"):
        token_logprobs(torch.zeros(3, 8), torch.full(shape, 8), **options)


@pytest.mark.gpu
@one_and_several
def test_a_captured_step_never_synchronises_and_follows_its_inputs(device, count):
    x, graph = logits(9, 50257, dtype=torch.bfloat16, device=device), torch.cuda.CUDAGraph()
    step = partial(with_gradient, ignoring, x, tokens := draw(x, count), softcap=25.0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph):
        found = step()
    tokens.copy_(draw(x.normal_(), count).flip(0))
    graph.replay()
    assert all(map(torch.equal, found, step()))

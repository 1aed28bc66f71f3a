"""Scales, softcaps, temperatures, masks, causality and lengths."""

import itertools
import random

import numpy
import pytest
import torch
from support import DTYPES, INF, NAN, SCHEDULES, bits, exact_masked, forced, kept, logits, rows_for, short, tolerance

import softfuse
from softfuse import log_softmax, softmax
from softfuse.lab import accuracy

BOTH = ("softmax", "log_softmax")
each_operation = pytest.mark.parametrize("name", BOTH)


def assert_right(name, result, x, dim=-1, slack=4.0, **options):
    error = accuracy.error(name, result, exact_masked(name, x.detach(), dim, **options).detach())
    assert error <= tolerance(result.dtype) + slack * tolerance(torch.float32), f"relative error {error:.3g}"


def assert_right_with_gradient(name, x, dim=-1, **options):
    """Checks the result and the gradient, with NaN at every masked-out entry of the input and the upstream gradient."""
    masking = {key: options[key] for key in ("mask", "is_causal", "align", "lengths") if key in options}
    keep = kept(x, dim, **masking)
    x = x.masked_fill_(~keep, NAN).detach().requires_grad_()
    result = getattr(softfuse, name)(x, dim, **options)
    assert_right(name, result, x, dim, **options)
    upstream = torch.randn(x.shape).to(x)
    (grad,) = torch.autograd.grad(result, x, upstream.masked_fill(~keep, NAN))
    double = x.detach().double().requires_grad_()
    (exact,) = torch.autograd.grad(exact_masked(name, double, dim, **options), double, upstream.double())
    assert (grad[~keep] == 0).all()
    # The gradient starts from the rounded result, as in torch. In a very short row it may all but cancel.
    least = 1e-4 if x.shape[dim] > 8 else 1e-3
    assert accuracy.gradient_error(grad, exact, dim) <= max(12 * torch.finfo(x.dtype).eps, least)


def random_mask(*shape, device):
    return (torch.rand(shape) > 0.3).to(device)


def options_for(kind, x):
    rows, width = x.shape
    where = x.device
    temperatures = torch.rand(rows).add(0.7).to(where)
    lengths = torch.tensor([0, 1, width, width + 5, -3, width - 1, *random.Random(0).choices(range(width), k=rows - 6)])
    additive = torch.randn(rows, width).to(x).masked_fill(~random_mask(rows, width, device=where), -INF)
    additive[2] = -INF
    return {
        "lengths": {"lengths": lengths.to(where), "temperature": temperatures},
        "boolean": {"mask": random_mask(width, device=where), "is_causal": True, "align": "bottom_right", "scale": 0.3},
        "additive": {"mask": additive, "lengths": lengths.int().to(where), "softcap": 9.0, "scale": 0.2},
    }[kind]


@pytest.mark.parametrize(
    ("label", "kind", "name", "dtype"),
    [
        (label, kind, BOTH[(i + j) % 2], DTYPES[(i + j) % 3])
        for (i, label), (j, kind) in itertools.product(
            enumerate(SCHEDULES), enumerate(["lengths", "boolean", "additive"])
        )
    ],
    ids=short,
)
def test_every_schedule(device, launches, label, kind, name, dtype):
    with forced(label, device) as width:
        x = rows_for(label, 38 if width < 1000 else 9, width, dtype, device)
        assert_right_with_gradient(name, x, **options_for(kind, x))
    assert launches == [name, f"{name}_backward"]


def random_call(chance, device, dtype):
    rank = chance.randint(2, 4)
    shape = [chance.choice([1, 2, 3, 5, 8, 33]) for _ in range(rank)]
    dim = chance.choice([-1, -1, chance.randrange(rank)])
    # The rows are nearly uniform, because if one value has all the weight, its gradient cancels to zero.
    x = torch.randn(shape).mul(0.5).to(device, dtype).transpose(0, chance.randrange(rank))
    rows = x.select(dim, 0).shape

    def some_of(full):
        return [chance.choice([1, size]) for size in full[chance.randint(0, len(full)) :]]

    mask = random_mask(*some_of(x.shape), device=device)
    possible = {
        "scale": chance.choice([0.3, 2, -1.5, 0.0]),
        "softcap": chance.choice([2.0, 50.0, 1e4]),
        "temperature": chance.choice([0.7, 3, torch.rand(rows).add(0.5).to(device)]),
        "mask": chance.choice([mask, torch.randn(mask.shape).to(x).masked_fill(~mask, -INF)]),
        "is_causal": True,
        "align": "bottom_right",
        "lengths": torch.randint(0, x.shape[dim] + 2, some_of(rows)).to(device),
    }
    return x, dim, {key: value for key, value in possible.items() if chance.random() < 0.5}


@pytest.mark.parametrize("seed", range(6))
def test_random_calls(any_backend, seed):
    chance = random.Random(seed)
    for _ in range(3 if softfuse.explain(softmax, torch.ones(1).to(any_backend)).plan else 40):
        x, dim, options = random_call(chance, any_backend, torch.float32)
        assert_right_with_gradient(chance.choice(BOTH), x, dim, **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=short)
@pytest.mark.parametrize("width", [2048, 50257, 151936])
def test_tuned_schedules_with_masks_of_another_alignment_or_dtype(device, width, dtype):
    x = logits(3, width, dtype=dtype, device=device) + 20
    assert_right_with_gradient("softmax", x.clone(), mask=random_mask(3, width + 3, device=device)[:, 3:])
    other = torch.float16 if dtype == torch.float32 else torch.float32
    mask = torch.randn(width).to(device, other)
    assert_right("log_softmax", log_softmax(x, mask=mask), x, mask=mask)


def test_one_query_and_four_keys(any_backend):
    x = torch.zeros(1, 4, device=any_backend)
    assert softmax(x, is_causal=True).tolist() == [[1, 0, 0, 0]]
    assert softmax(x, is_causal=True, align="bottom_right").tolist() == [[0.25] * 4]
    assert softmax(x.t(), is_causal=True, align="bottom_right").tolist() == [[0], [0], [0], [1]]
    assert log_softmax(x.t(), is_causal=True, align="bottom_right").tolist() == [[-INF], [-INF], [-INF], [0]]


@each_operation
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=short)
def test_extreme_values_and_scales(any_backend, name, dtype):
    least, function = torch.finfo(dtype).min, getattr(softfuse, name)
    x = torch.stack([torch.full((64,), least), torch.full((64,), -least), logits(64) * 3 - 1e5]).to(any_backend, dtype)
    cases = [{"scale": 8.0}, {"temperature": 1e-4}, {"scale": 0.3}, {"scale": 1e30, "temperature": 1e-30}]
    for options in cases:
        for mask in (None, torch.zeros_like(x)):
            rows = slice(2) if options.get("scale") == 1e30 else slice(3)
            result = function(x, mask=mask, **options)
            assert_right(name, result[rows], x[rows], **options)
            assert not result.isnan().any()
    for scale in (0.125, 1.0, 8.0):
        assert_right(name, function(x[:2], mask=x[:2], scale=scale), torch.zeros_like(x[:2]))
    mask = torch.tensor([least, 0.0] * 32).to(x)
    assert_right(name, function(x[2], mask=mask, scale=0.125), x[2], mask=mask, scale=0.125)


def test_a_softcap_on_a_huge_logit_and_a_tiny_temperature_in_float16(any_backend):
    x = torch.tensor([6000.0, 0.0], device=any_backend)
    assert_right("softmax", softmax(x, softcap=30), torch.tensor([30.0, 0.0]).to(x))
    assert softmax(torch.tensor([12.0, 11, 0]).to(any_backend, torch.float16), temperature=1e-4).tolist() == [1, 0, 0]


@each_operation
def test_special_values_that_are_kept(any_backend, name):
    x = logits(5, 64, device=any_backend)
    x[0, 3], x[1, 3], x[2, 3], x[3] = NAN, INF, -INF, -INF
    lengths = torch.full((5,), 20, device=any_backend)
    leaf = x.clone().requires_grad_()
    result = getattr(softfuse, name)(leaf, lengths=lengths, temperature=torch.ones(5).to(x))
    assert_right(name, result, x, lengths=lengths)
    assert result[:2].isnan().all()
    upstream = torch.rand_like(x)
    upstream[3] = NAN
    (grad,) = torch.autograd.grad(result, leaf, upstream)
    assert grad[2:].isfinite().all()
    assert not grad[3].any()
    assert not grad[:, 20:].any()
    assert getattr(softfuse, name)(x, scale=2.0)[3].isnan().all()


@pytest.mark.parametrize("shape", [(2, 3, 5, 64), (2, 1, 5, 64), (64,), (5, 1)], ids=str)
@each_operation
def test_an_additive_mask_gets_a_gradient(any_backend, launches, name, shape):
    x, mask = logits(2, 3, 5, 64, device=any_backend), torch.randn(shape).to(any_backend)
    options = {"scale": 0.2, "softcap": 5.0, "is_causal": True, "align": "bottom_right"}
    upstream = torch.randn_like(x)
    grads = []
    for function, dtype in (
        (getattr(softfuse, name), x.dtype),
        (lambda *a, **k: exact_masked(name, *a, **k), torch.float64),
    ):
        leaves = [tensor.to(dtype).detach().requires_grad_() for tensor in (x, mask)]
        grads.append(torch.autograd.grad(function(leaves[0], mask=leaves[1], **options), leaves, upstream.to(dtype)))
    for ours, exact in zip(*grads, strict=True):
        torch.testing.assert_close(ours.double(), exact, rtol=0, atol=1e-5 * max(exact.abs().max(), 1))
    assert launches in ([], [name, f"{name}_backward", f"{name}_backward"])


def test_in_place_on_prefill_scores_and_on_decode_rows(any_backend):
    scores = logits(3, 70, 70, dtype=torch.bfloat16, device=any_backend)
    original = scores.clone()
    assert softmax(scores, scale=0.125, is_causal=True, out=scores) is scores
    assert_right("softmax", scores, original, scale=0.125, is_causal=True)

    cache = logits(2, 3, 4096, dtype=torch.bfloat16, device=any_backend)
    original, lengths = cache.clone(), torch.tensor([[7], [33]], device=any_backend)
    rows = cache[..., :100]
    softmax(rows, lengths=lengths, out=rows)
    assert_right("softmax", rows, original[..., :100], lengths=lengths)
    assert torch.equal(cache[..., 100:], original[..., 100:])


@pytest.mark.parametrize("label", ["warp", "cluster", "both", "split"])
def test_nothing_is_written_around_out(device, label):
    with forced(label, device) as width:
        x = logits(9, width, dtype=torch.float16, device=device)
        canvas = torch.full((11, width + 10), 7.0, dtype=x.dtype, device=device)
        out, lengths = canvas[1:-1, 3 : 3 + width], options_for("lengths", x)["lengths"]
        softmax(x, lengths=lengths, out=out)
    assert_right("softmax", out, x, lengths=lengths)
    out.fill_(7.0)
    assert (canvas == 7).all()


@pytest.mark.parametrize(
    ("queries", "keys", "align"),
    [(40, 300, "top_left"), (40, 300, "bottom_right"), (90, 64, "bottom_right"), (90, 64, "top_left")],
)
def test_masked_entries_are_not_read(emulate, queries, keys, align):
    traffic, x = emulate().traffic, logits(2, queries, keys, dtype=torch.bfloat16).requires_grad_()
    count = int(kept(x, is_causal=True, align=align).sum())
    result = softmax(x, is_causal=True, align=align)
    assert traffic["loaded"] == 2 * count == softfuse.explain(softmax, x, is_causal=True, align=align).bytes_read
    assert traffic["stored"] == 2 * x.numel()
    result.backward(torch.ones_like(x))
    assert traffic["loaded"] == 3 * 2 * count


def test_a_short_length_reads_little_and_a_mask_is_never_expanded(emulate):
    traffic, x, mask = emulate().traffic, logits(4, 3, 2048), torch.ones(4, 1, 2048, dtype=torch.bool)
    with torch.profiler.profile() as profile:
        softmax(x, mask=mask.expand(x.shape))
    assert {event.name for event in profile.events()} & {"aten::copy_", "aten::clone", "aten::_to_copy"} == set()
    assert softfuse.explain(softmax, x, mask=mask.expand(x.shape)).bytes_read == x.nbytes + mask.nbytes
    traffic.clear()
    softmax(x, lengths=8)
    assert traffic["vector_loaded"] == 12 * (
        8 * 4 + 8 * softfuse.explain(softmax, x, lengths=8).plan.kernel.schedule.lanes
    )


def test_the_rows_that_share_a_large_mask_run_together(device):
    x, mask = logits(2, 2, 1030, 1024, device=device) + 20, torch.randn(2, 1, 1030, 1024).to(device)
    assert softfuse.explain(softmax, x, mask=mask).plan.layout.batch == (2, 1030, 2)
    assert_right("softmax", softmax(x, mask=mask, is_causal=True), x, mask=mask, is_causal=True)


def test_batch_invariance(any_backend):
    x, mask = logits(2, 5, 107, device=any_backend), random_mask(5, 107, device=any_backend)
    with softfuse.batch_invariant():
        whole = softmax(x, mask=mask, is_causal=True, align="bottom_right", temperature=0.7)
        alone = softmax(x[1, 3].clone(), mask=mask[3].clone(), lengths=106, temperature=0.7)
    assert torch.equal(bits(whole[1, 3]), bits(alone))


def test_a_repeated_call_follows_its_numbers(any_kernels):
    x = logits(5, 64, device=any_kernels)
    for options in [
        {},
        {"scale": 0.5},
        {"temperature": 0.5},
        {"is_causal": True},
        {"is_causal": True, "align": "bottom_right"},
    ] * 2:
        assert_right("softmax", softmax(x, **options), x, **options)
    for options in ({"scale": True}, {"is_causal": 1}, {"is_causal": 0}):
        with pytest.raises(TypeError, match=next(iter(options))):
            softmax(x, **options)


@each_operation
def test_empty_and_0_dim_inputs(any_backend, name):
    function = getattr(softfuse, name)
    for shape in ((0, 5), (5, 0), (0, 0)):
        x = torch.empty(shape, device=any_backend, requires_grad=True)
        mask = torch.ones(shape, device=any_backend, requires_grad=True)
        result = function(x, is_causal=True, scale=2.0, mask=mask)
        assert [grad.shape for grad in torch.autograd.grad(result.sum(), (x, mask))] == [shape] * 2
    one = torch.tensor(3.0, device=any_backend)
    found = [function(one, lengths=length, temperature=one).item() for length in (0, 1)]
    assert found == ([0, 1] if name == "softmax" else [-INF, 0])


def test_a_temperature_that_cannot_be_checked_makes_its_row_nan(any_backend, values_unseen):
    x = logits(5, 64, device=any_backend)
    result = softmax(x, temperature=torch.tensor([0.0, -1.0, NAN, INF, 2.0]).to(x))
    assert result[:3].isnan().all()
    assert (result[3] == 1 / 64).all()
    assert_right("softmax", result[4], x[4], temperature=2.0)


def test_other_forms_of_the_per_row_arguments(any_backend):
    x = logits(5, 64, device=any_backend)
    twos = torch.full((5,), 2, device=any_backend)
    for temperature in (twos, twos.double(), twos[:, None].float(), torch.tensor(2.0), 2):
        assert_right("softmax", softmax(x, temperature=temperature), x, temperature=2.0)
    for lengths in (twos.to(torch.uint8), twos[:, None], torch.tensor(2), 2, numpy.int64(2)):
        assert_right("softmax", softmax(x, lengths=lengths), x, lengths=twos)


def test_a_float64_mask_keeps_its_range(kernel_device):
    x, mask = logits(2, 8, device=kernel_device), torch.full((8,), -1e300, dtype=torch.float64, device=kernel_device)
    assert softmax(x, mask=mask).tolist() == [[0.125] * 8] * 2
    assert "float64" in softfuse.explain(softmax, x, mask=mask).reason


@pytest.mark.parametrize(
    ("options", "error", "complaint"),
    [
        ({"mask": torch.ones(3, 7, dtype=torch.bool)}, RuntimeError, r"mask of shape \(3, 7\) does not broadcast"),
        ({"mask": torch.ones(2, 3, 8)}, RuntimeError, "mask of shape"),
        ({"mask": torch.ones(8, dtype=torch.int64)}, TypeError, "mask must be boolean"),
        ({"mask": [True]}, TypeError, "mask must be a Tensor"),
        ({"mask": torch.ones(8, device="meta")}, RuntimeError, "mask is on meta"),
        ({"mask": torch.ones(8, requires_grad=True)}, RuntimeError, "mask requires grad"),
        ({"temperature": 0}, ValueError, "temperature must be positive"),
        ({"temperature": -1.0}, ValueError, "temperature must be positive"),
        ({"temperature": NAN}, ValueError, "temperature must be positive"),
        ({"temperature": None}, TypeError, "temperature must be a number"),
        ({"temperature": torch.tensor([1.0, 0.0, 1.0])}, ValueError, "temperature must be positive, but holds 0.0"),
        ({"temperature": torch.ones(8)}, RuntimeError, "temperature must have one value for each row"),
        ({"temperature": torch.ones(3, dtype=torch.bool)}, TypeError, "temperature must hold real numbers"),
        ({"softcap": 0.0}, ValueError, "softcap must be positive"),
        ({"scale": INF}, ValueError, "scale must be a number, and finite"),
        ({"scale": torch.ones(())}, TypeError, "scale must be a number"),
        ({"align": "bottom"}, ValueError, "align must be one of"),
        ({"lengths": torch.ones(3)}, TypeError, "lengths must hold integers"),
        ({"lengths": True}, TypeError, "lengths must be an int"),
        ({"lengths": torch.ones(3, 8, dtype=torch.int64)}, RuntimeError, "lengths must have one value for each row"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_named_before_anything_is_written(options, error, complaint):
    x = torch.ones(3, 8)
    with pytest.raises(error, match=complaint):
        softmax(x, out=x, **options)
    assert (x == 1).all()


def test_other_refusals():
    x = torch.ones(3, 8)
    with pytest.raises(RuntimeError, match="is_causal needs dims for queries and keys"):
        softmax(x[0], is_causal=True)
    with pytest.raises(RuntimeError, match="out partly overlaps mask"):
        softmax(x.clone(), mask=x[0], out=x)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_a_bad_temperature_makes_even_an_empty_row_nan(device, values_unseen, name):
    options = {"temperature": torch.tensor([0.0, 1.0], device=device), "lengths": torch.tensor([0, 0], device=device)}
    bad, good = getattr(softfuse, name)(logits(2, 80, device=device), **options)
    assert bad.isnan().all()
    assert (good == (0.0 if name == "softmax" else -INF)).all()

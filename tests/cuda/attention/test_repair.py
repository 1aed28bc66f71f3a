"""The safe pass: inputs on which the fast loop overflows, underflows or leaks a NaN."""

import random

import pytest
import torch
from support import INF, NAN, bits, short, thorough
from support.attention import assert_attends, assert_close, exact, inputs, with_gradients
from torch import bfloat16, float16
from torch.nn.functional import pad

import softfuse
from softfuse.cuda import runtime
from softfuse.lab import accuracy

KINDS = [(64, bfloat16), (128, float16), thorough(128, bfloat16), thorough(64, float16), thorough(256, bfloat16)]
kinds = pytest.mark.parametrize(("dim", "dtype"), KINDS, ids=short)


def with_levels(device, levels, dim=64, dtype=bfloat16, queries=200):
    """Inputs whose scores, at a scale of 1, are each key's level plus a little. Every score is exact in float32."""
    q, k, v = inputs(device, queries, len(levels), dim, dtype)
    q, k = q.round() / 4, k.round() / 2
    q[..., 0], k[..., 0] = 1.0, levels.to(k)
    return q, k, v


def assert_right(q, k, v, **options):
    """Checks everything but dQ's first column, a sum of terms that cancel and that are each as large as a level."""
    leaves, doubles = ([x.detach().to(dtype).requires_grad_() for x in (q, k, v)] for dtype in (q.dtype, torch.float64))
    found = softfuse.attention(*leaves, scale=1.0, return_lse=True, **options)
    truth = exact(*doubles, scale=1.0, **options)
    assert_close(found, truth)
    grad = torch.randn_like(found.output)
    ours, theirs = (
        torch.autograd.grad(found.output, leaves, grad),
        torch.autograd.grad(truth[0], doubles, grad.double()),
    )
    for a, b in zip(ours, theirs, strict=True):
        assert accuracy.norm_error(a[..., 1:], b[..., 1:]) < 1.5 * torch.finfo(q.dtype).eps


def same(ours, theirs):
    return all(torch.equal(a, b) for a, b in zip(ours, theirs, strict=True))


@kinds
@pytest.mark.parametrize("rise", [-200, 30, 68, 72, 200, 30_000])
def test_scores_that_rise_or_fall_after_the_first_tile(hopper_device, rise, dim, dtype):
    levels = torch.zeros(420)
    levels[150:290] = rise
    tensors = with_levels(hopper_device, levels, dim, dtype)
    assert_right(*tensors)
    assert_right(*tensors, is_causal=True, align="bottom_right")


@kinds
def test_scores_that_keep_rising(hopper_device, dim, dtype):
    tensors = with_levels(hopper_device, (torch.arange(600) // 40 * 16.0), dim, dtype, queries=400)
    assert_right(*tensors, is_causal=True, align="bottom_right")
    assert_right(*tensors, window=300, align="bottom_right")


@pytest.mark.parametrize("level", [-20.0, 3000.0, -(2.0**14), 2.0**17, -(2.0**20)])
def test_scores_far_from_zero(hopper_device, level):
    assert_right(*with_levels(hopper_device, torch.full((300,), level)))


@pytest.mark.parametrize("level", [2.0**60, -(2.0**110), torch.finfo(bfloat16).max, torch.finfo(bfloat16).min])
def test_equal_scores_of_any_size_are_uniform(hopper_device, level):
    q, k, v = with_levels(hopper_device, torch.full((300,), level))
    q[..., 1:] = 0
    output, _, _, grad_value = with_gradients(q, k, v, scale=1.0)
    assert accuracy.norm_error(output, v.double().mean(2, keepdim=True).expand_as(output)) < 6e-3
    assert accuracy.norm_error(grad_value, torch.full_like(v, 400 / 300).double()) < 6e-3


@kinds
def test_a_first_tile_whose_scores_are_all_minus_infinity(hopper_device, dim, dtype):
    levels = torch.zeros(300)
    levels[:140] = -INF
    q, k, v = with_levels(hopper_device, levels, dim, dtype)
    found = softfuse.attention(q, k, v, scale=1.0, return_lse=True)
    assert_close(found, exact(q, k[:, :, 140:], v[:, :, 140:], scale=1.0))
    _, *grads = with_gradients(q, k, v, scale=1.0)
    _, grad_query, *others = with_gradients(q, k[:, :, 140:], v[:, :, 140:], scale=1.0)
    for ours, theirs in zip(grads, (grad_query, *(pad(x, (0, 0, 140, 0)) for x in others)), strict=True):
        assert accuracy.norm_error(ours, theirs.double()) < 2 * torch.finfo(dtype).eps


@pytest.mark.parametrize("dtype", [bfloat16, float16], ids=short)
def test_equal_scores_of_every_size_give_exactly_the_value(hopper_device, dtype):
    x = torch.arange(8, 330, 6).to(hopper_device, dtype)[:, None, None, None].repeat(1, 1, 16, 64)
    assert torch.equal(softfuse.attention(x, x, x), x)


@pytest.mark.parametrize("dtype", [bfloat16, float16], ids=short)
def test_a_window_of_one_gives_the_values_however_large_the_scores(hopper_device, dtype):
    q, k, v = inputs(hopper_device, 200, 200, 64, dtype, heads=(1, 1))
    for spread in (1, 20, 100, 300):
        assert torch.equal(softfuse.attention(q * spread, k * spread, v, window=1), v)


def test_weighted_values_that_overflow_although_the_sum_does_not(hopper_device):
    levels = torch.zeros(300)
    levels[200:] = 60
    q, k, v = with_levels(hopper_device, levels)
    found = softfuse.attention(q, k, v * 2.0**80, scale=1.0, return_lse=True)
    assert_close((found.output / 2.0**80, found.lse), exact(q, k, v, scale=1.0))


@pytest.mark.parametrize("sink", [-INF, 0.0, 65.0, 88.0, 120.0, 200.0, 400.0])
def test_a_sink_beside_scores_that_rise(hopper_device, sink):
    for rise in (64, 200):
        q, k, v = with_levels(hopper_device, (torch.arange(300) > 200) * float(rise))
        options = {"scale": 1.0, "sinks": torch.full((2,), sink, device=hopper_device)}
        output, lse = softfuse.attention(q, k, v, return_lse=True, **options)
        truth = exact(q, k, v, **options)
        assert accuracy.error("logsumexp", lse, truth[1]) < 4e-6
        assert (output - truth[0]).norm() <= 6e-3 * truth[0].norm() + 1e-30


@kinds
def test_a_repair_changes_no_bit_of_the_other_rows(hopper_device, dim, dtype):
    q, k, v = inputs(hopper_device, 400, 400, dim, dtype, heads=(1, 1))
    q *= 3
    clean = with_gradients(q, k, v, is_causal=True)
    q[:, :, 5::37] *= 2000
    dirty = with_gradients(q, k, v, is_causal=True)
    others = torch.arange(400, device=q.device) % 37 != 5
    assert all(x.isfinite().all() for x in dirty[:2])
    assert same([bits(x[:, :, others]) for x in dirty[:2]], [bits(x[:, :, others]) for x in clean[:2]])


@kinds
@pytest.mark.parametrize("way", ["causal", "window", "softcap"])
def test_a_masked_key_may_hold_anything(hopper_device, way, dim, dtype):
    q, k, v = inputs(hopper_device, 270, 500, dim, dtype)
    q[:, :, ::3] *= 8  # Some rows move their reference, or overflow.
    options, unused = {
        "causal": ({"is_causal": True}, slice(270, None)),
        "window": ({"window": 190, "align": "bottom_right"}, slice(41)),
        "softcap": ({"is_causal": True, "softcap": 5.0}, slice(270, None)),
    }[way]
    clean = with_gradients(q, k, v, **options)
    for in_key, in_value in ((NAN, 0.0), (1.0, -INF), (torch.finfo(dtype).max, torch.finfo(dtype).max)):
        k[:, :, unused], v[:, :, unused] = in_key, in_value
        assert same(with_gradients(q, k, v, **options), clean)


@kinds
def test_a_query_that_keeps_no_key_may_hold_anything_and_get_any_gradient(hopper_device, dim, dtype):
    def results(fill):
        leaves = [x.detach().clone() for x in tensors]
        grad = torch.ones_like(leaves[0])
        leaves[0][:, :, :170] = grad[:, :, :170] = fill
        output = softfuse.attention(*(x.requires_grad_() for x in leaves), is_causal=True, align="bottom_right")
        return output, *torch.autograd.grad(output, leaves, grad)

    tensors = inputs(hopper_device, 320, 150, dim, dtype)
    clean = results(1.0)
    assert not clean[0][:, :, :170].any()
    assert not clean[1][:, :, :170].any()
    assert same(results(NAN), clean)
    assert same(results(INF), clean)


@kinds
@pytest.mark.parametrize("role", range(3), ids=["query", "key", "value"])
def test_a_nan_reaches_only_what_depends_on_it(hopper_device, role, dim, dtype):
    tensors = inputs(hopper_device, 400, 400, dim, dtype, heads=(1, 1))
    clean = with_gradients(*tensors, window=50)
    tensors[role][..., 200, 3] = NAN
    dirty = with_gradients(*tensors, window=50)
    positions, end = torch.arange(400, device=hopper_device), 250 if role else 201
    queries, keys = (positions >= 200) & (positions < end), (positions > 150) & (positions < end)
    for ours, theirs, reached in zip(dirty, clean, (queries, queries, keys, keys), strict=True):
        assert torch.equal(ours[:, :, ~reached], theirs[:, :, ~reached])
    assert dirty[0][:, :, queries].isnan().any(-1).all()


def test_repairs_in_any_place_of_a_blocks_stream(hopper_device):
    """Heads of one item each, of which any subset overflows."""
    chance = random.Random(3)
    q, k, v = with_levels(hopper_device, (torch.arange(140) > 130) * 128.0, queries=20)
    q = q[:, :1].repeat(1, 11, 1, 1)
    for overflows in ([1] * 11, [0] * 10 + [1], [1] + [0] * 10, *(chance.choices([0, 1], k=11) for _ in range(3))):
        q[0, :, :, 0] = torch.tensor(overflows)[:, None]
        assert_close(softfuse.attention(q, k, v, scale=1.0, return_lse=True), exact(q, k, v, scale=1.0))


@pytest.mark.parametrize("dtype", [bfloat16, float16], ids=short)
def test_ordinary_calls_need_no_repair_and_skip_masked_tiles(hopper_device, dtype):
    """A fault in the fast loop that gives NaN would be repaired, so only the amount of work shows it."""
    if hopper_device.type == "cuda":
        pytest.skip("only the emulator counts products")
    traffic = runtime.runtime_of(hopper_device).traffic

    def tiles(queries, keys, spread=3, backward=False, **options):
        q, k, v = inputs(hopper_device, queries, keys, 128, dtype, heads=(1, 1))
        traffic.clear()
        assert_attends(q * spread, k, v, backward, slack=2, **options)
        return traffic["multiplied"] / 128**3 / (9 if backward else 2)

    assert tiles(500, 500) == tiles(500, 500, backward=True) == 16
    assert tiles(512, 512, is_causal=True) == tiles(512, 512, backward=True, is_causal=True) == 10
    assert tiles(512, 512, window=3) == tiles(512, 512, backward=True, window=100) == 7
    assert tiles(512, 512, window=200) == 9
    assert tiles(512, 200, is_causal=True, align="bottom_right") == 5
    if dtype == bfloat16:
        assert tiles(512, 512, spread=100) == 2 * 16
    q, k, v = inputs(hopper_device, 128, 128, 128, dtype, heads=(1, 1))
    traffic.clear()
    assert softfuse.attention(q, k, v * NAN).isnan().all()
    assert traffic["multiplied"] == 2 * 2 * 128**3  # One repair, and no second one.

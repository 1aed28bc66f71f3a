"""The Hopper attention kernels on ordinary inputs, against float64."""

from functools import partial

import pytest
import torch
from support import INF, bits, short, thorough
from support.attention import assert_attends, assert_close, exact, gradients, inputs, with_gradients
from torch import bfloat16, float16

import softfuse
from softfuse.core.attention import SAVED, Attention, Keys
from softfuse.core.backend import Settings
from softfuse.cuda.attention import backend, tuning
from softfuse.dispatch import routes
from softfuse.lab import accuracy
from softfuse.ops.attention.family import ATTENTION

DIMS = [(64, 64), (80, 80), (128, 128), (192, 128), (256, 256), (8, 24)]
MORE_DIMS = [(96, 96), (112, 112), (72, 40), (160, 160), (192, 192), (224, 224), (64, 256), (256, 64)]


@pytest.mark.parametrize("dtype", [bfloat16, thorough(float16)], ids=short)
@pytest.mark.parametrize(("dim", "value_dim"), [*DIMS, *(thorough(*dims) for dims in MORE_DIMS)])
def test_head_dims(hopper_device, dim, value_dim, dtype):
    tensors = inputs(hopper_device, 330, 410, dim, dtype, value_dim=value_dim)
    assert_attends(*tensors, is_causal=True, align="bottom_right")
    assert_attends(*(x[:, :, :200] for x in tensors))


@pytest.mark.parametrize(("dim", "dtype"), [(64, bfloat16), (128, float16)], ids=short)
def test_lengths_around_the_tile_sizes(hopper_device, dim, dtype):
    for queries, keys in ((1, 130), (2, 2), (15, 17), (17, 129), (65, 63), (128, 128), (129, 257), (193, 64)):
        tensors = inputs(hopper_device, queries, keys, dim, dtype)
        assert_attends(*tensors)
        assert_attends(*tensors, is_causal=True, align="bottom_right")


@pytest.mark.parametrize("dtype", [bfloat16, thorough(float16)], ids=short)
@pytest.mark.parametrize("window", [2, 64, 129, 400, 2**40])
def test_windows(hopper_device, window, dtype):
    for align, keys in (("top_left", 560), ("bottom_right", 700), ("top_left", 100)):
        assert_attends(*inputs(hopper_device, 600, keys, 64, dtype, heads=(1, 1)), window=window, align=align)


@pytest.mark.parametrize("dim", [64, thorough(128), thorough(256)])
@pytest.mark.parametrize("options", [{"softcap": 1.5}, {"softcap": 1e6}, {"scale": -0.3}, {"scale": 1e-30}], ids=str)
def test_scales_and_softcaps(hopper_device, options, dim):
    assert_attends(*inputs(hopper_device, 200, 300, dim, bfloat16), is_causal=True, align="bottom_right", **options)


@pytest.mark.parametrize("dtype", [torch.float32, bfloat16, thorough(float16)], ids=short)
def test_sinks_join_the_denominator_and_get_a_gradient(hopper_device, dtype):
    sinks = torch.tensor([3.0, 0, -1.0, 0, -INF, 0, 300.0, 0]).to(hopper_device, dtype)[::2].requires_grad_()
    q, k, v = inputs(hopper_device, 150, 141, 64, bfloat16, heads=(4, 2), batch=2)
    output, lse = assert_attends(q, k, v, is_causal=True, align="bottom_right", sinks=sinks)
    assert not output[:, :, :9].any()
    assert lse[0, :, 0].tolist() == [3.0, -1.0, -INF, 300.0]


def test_every_option_at_once(hopper_device):
    sinks = torch.randn(4, device=hopper_device, requires_grad=True)
    options = {"window": 150, "align": "bottom_right", "softcap": 3.0, "scale": 0.4, "sinks": sinks}
    assert_attends(*inputs(hopper_device, 290, 300, 128, heads=(4, 2)), **options)


@pytest.mark.parametrize("cached_heads", [0, 2, 100])
def test_every_order_of_the_heads_gives_the_same_bits(hopper_device, monkeypatch, cached_heads):
    tensors = inputs(hopper_device, 200, 200, 64, bfloat16, heads=(2, 1), batch=3)
    monkeypatch.setattr(tuning, "CACHED_BYTES", cached_heads * 200 * 128 * 2)
    together = with_gradients(*tensors, is_causal=True)
    for n in range(3):
        alone = with_gradients(*(x[n : n + 1] for x in tensors), is_causal=True)
        assert all(torch.equal(bits(a[n : n + 1]), bits(b)) for a, b in zip(together, alone, strict=True))


@pytest.mark.parametrize("dim", [64, 256])
def test_few_kv_heads_split_their_groups_unless_the_batch_must_not_matter(hopper_device, monkeypatch, dim):
    splits, launches_of = [], backend.launches_of
    monkeypatch.setattr(backend, "launches_of", lambda plan: splits.append(plan.splits) or launches_of(plan))
    monkeypatch.setattr(tuning, "MIN_SPLIT_ROWS", 0)
    monkeypatch.setattr(tuning, "MIN_ITEMS_PER_BLOCK", 10)
    q, k, v = inputs(hopper_device, 140, 140, dim, bfloat16, heads=(12, 2), batch=2)
    sinks = torch.randn(12, device=hopper_device, requires_grad=True)
    assert_attends(q, k, v, is_causal=True, sinks=sinks)
    assert splits == [1, 3]
    expected = with_gradients(q, k, v, enable_gqa=True)[3]
    output = softfuse.attention(q, k, v.requires_grad_(), enable_gqa=True)
    assert torch.equal(torch.autograd.grad(output.sum(), v)[0], expected)
    with softfuse.batch_invariant():
        together, alone = (with_gradients(q[n:], k[n:], v[n:], enable_gqa=True) for n in (0, 1))
    assert all(torch.equal(a[1:], b) for a, b in zip(together, alone, strict=True))


@pytest.mark.parametrize("layout", ["fused", "sliced", "expanded"])
def test_views_are_not_copied(hopper_device, layout):
    base = torch.randn(2, 140, 3, 2, 80).to(hopper_device, bfloat16)
    base = {"fused": base[..., :64].contiguous(), "sliced": base[:, 3:, ..., 8:72]}.get(layout, base[..., :64])
    base = base[:1, :, :, :1].expand(base.shape) if layout == "expanded" else base
    views = base.permute(2, 0, 3, 1, 4).unbind()
    assert not softfuse.explain("attention", *views).copies_input
    assert_attends(*views, is_causal=True)


@pytest.mark.parametrize("dim", [64, 256])
def test_each_gradient_alone(hopper_device, dim):
    tensors = inputs(hopper_device, 70, 70, dim, bfloat16)
    output, *expected = with_gradients(*tensors)
    for n, grad in enumerate(expected):
        leaves = [x.detach().requires_grad_(i == n) for i, x in enumerate(tensors)]
        assert torch.equal(torch.autograd.grad(softfuse.attention(*leaves), leaves[n], output * 0 + 1)[0], grad)


@pytest.mark.parametrize("backends", [("cuda", "triton"), ("triton", "cuda"), ("reference", "cuda")], ids="-".join)
def test_any_backward_pass_can_follow_any_forward_pass(hopper_device, triton_device, backends):
    tensors = dict(zip(("query", "key", "value"), inputs(hopper_device, 150, 140, 64, bfloat16), strict=True))
    tensors["query"] *= 4
    tensors["sinks"] = torch.tensor([9.0, -INF], device=hopper_device)
    call = Attention(Keys.DENSE, causal="bottom_right")
    saved = dict(zip(SAVED, routes.compute(ATTENTION, call, tensors, Settings(backends[0])), strict=True))
    upstream = {"grad": torch.randn_like(saved["output"]), "grad_lse": torch.randn_like(saved["lse"])}
    upstream["grad_lse"].masked_fill_(saved["lse"] == -INF, 0.0)
    call = call._replace(wanted=("query", "key", "value"))
    found = routes.compute(ATTENTION, call, tensors | saved | upstream, Settings(backends[1]))

    leaves = [tensors[role].double().requires_grad_() for role in call.wanted]
    truth = exact(*leaves, is_causal=True, align="bottom_right", sinks=tensors["sinks"].double())
    for ours, true in zip(found, gradients(truth, leaves, list(upstream.values())), strict=True):
        assert accuracy.norm_error(ours, true) < 9e-3


def test_a_query_that_attends_to_one_key_gets_exactly_its_value(hopper_device):
    """That key's weight is far from 1, since the reference comes from the first tile. Its rounding has to cancel."""
    _, k, v = inputs(hopper_device, 2, 500, 64, bfloat16, heads=(1, 1))
    k = torch.nn.functional.normalize(k, dim=-1) * 8
    assert torch.equal(softfuse.attention(k, k, v, scale=0.75), v)


@torch.no_grad()
def test_a_growing_cache_needs_no_new_plan(hopper_device, monkeypatch):
    plans, prepare = [], backend.prepare
    monkeypatch.setattr(backend, "prepare", lambda *given: plans.append(1) or prepare(*given))
    q, k, v = inputs(hopper_device, 4, 300, 64, bfloat16, batch=2)
    attend = partial(softfuse.attention, is_causal=True, align="bottom_right", return_lse=True)
    for length in (5, 127, 129, 300):
        for cache in ([x[:, :, :length] for x in (k, v)], [x[:, :, :length].contiguous() for x in (k, v)]):
            assert_close(attend(q, *cache), exact(q, *cache, is_causal=True, align="bottom_right"))
    assert len(plans) == 1
    with pytest.raises(RuntimeError, match="key has 20 tokens, but value has 21"):
        attend(q, k[:, :, :20], v[:, :, :21])
    with pytest.raises(RuntimeError, match="TMA cannot address key"):
        attend(q, torch.cat([k, k], -1)[..., ::2], v)


@torch.no_grad()
@pytest.mark.parametrize("shape", [(40, 64), (1, 40, 64), (2, 40, 64), (1, 2, 40, 64), (3, 1, 40, 64)], ids=str)
def test_keys_that_broadcast_are_read_alike_when_replayed(hopper_device, shape):
    q, k, v = (torch.randn(each).to(hopper_device, bfloat16) for each in ((3, 2, 9, 64), shape, shape))
    for length in (40, 40, 30):
        cache = [x[..., :length, :] for x in (k, v)]
        assert_close(softfuse.attention(q, *cache, return_lse=True), exact(q, *(x.expand(3, 2, -1, -1) for x in cache)))


def test_a_compiled_graph(hopper_device):
    def step(q, k, v):
        return softfuse.attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="inductor" if hopper_device.type == "cuda" else "aot_eager")
    leaves = [x.requires_grad_() for x in inputs(hopper_device, 70, 70, 64, bfloat16)]
    ours, eager = ([y, *torch.autograd.grad(y, leaves, y)] for y in (compiled(*leaves), step(*leaves)))
    assert all(map(torch.equal, ours, eager))

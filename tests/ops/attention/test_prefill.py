"""`attention`, forward and backward, against float64."""

import random
from dataclasses import replace

import pytest
import torch
from support import DTYPES, INF, short
from support.attention import assert_attends, inputs

import softfuse
from softfuse.lab import accuracy
from softfuse.reference import attention as reference
from softfuse.triton import backend, tuning


@pytest.fixture(autouse=True)
def _many_slabs(monkeypatch):
    monkeypatch.setattr(reference, "SLAB_SCORES", 1)
    monkeypatch.setattr(reference, "GPU_SLAB_SCORES", 1)


@pytest.mark.parametrize("dtype", DTYPES, ids=short)
@pytest.mark.parametrize("is_causal", [False, True])
def test_every_dtype(attention_device, dtype, is_causal):
    assert_attends(*inputs(attention_device, 70, 70, 32, dtype), is_causal=is_causal)


@pytest.mark.parametrize(
    ("dim", "value_dim"), [(1, 3), (64, 64), (80, 80), (96, 96), (128, 128), (192, 128), (256, 256)]
)
def test_head_dims(triton_device, dim, value_dim):
    assert_attends(*inputs(triton_device, 135, 140, dim, heads=(1, 1), value_dim=value_dim), is_causal=True)


@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
@pytest.mark.parametrize(("queries", "keys", "window"), [(70, 200, None), (200, 70, None), (200, 270, 150), (9, 70, 1)])
def test_alignments_and_windows(unmasked_device, align, queries, keys, window):
    q, k, v = inputs(unmasked_device, queries, keys, heads=(1, 1))
    assert_attends(q, k, v, is_causal=window is None, align=align, window=window)


@pytest.mark.parametrize("heads", [(3, 3), (6, 2), (3, 1)])
def test_grouped_queries_in_a_batch(unmasked_device, monkeypatch, heads):
    monkeypatch.setattr(tuning, "CACHED_BYTES", 4 * 20 * 32 * 2)  # This makes the last group of heads a partial one.
    assert_attends(*inputs(unmasked_device, 9, 20, heads=heads, batch=2))


@pytest.mark.parametrize("options", [{"softcap": 1.5}, {"softcap": 1e6}, {"scale": -0.3}, {"scale": 0.0}], ids=str)
def test_scales_and_softcaps(attention_device, options):
    assert_attends(*inputs(attention_device, 40, 70, dtype=torch.float32), is_causal=True, **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=short)
def test_sinks_join_the_denominator_and_get_a_gradient(attention_device, dtype):
    sinks = torch.tensor([3.0, -1.0, -INF], device=attention_device, requires_grad=True)
    q, k, v = inputs(attention_device, 24, 20, dtype=dtype, heads=(3, 1), batch=2)
    output, lse = assert_attends(q, k, v, is_causal=True, align="bottom_right", sinks=sinks)
    assert not output[:, :, :4].any()
    assert lse[0, :, 0].tolist() == [3.0, -1.0, -INF]


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        *((shape, torch.bool) for shape in ((2, 2, 20, 70), (2, 1, 1, 70), (20, 1))),
        *(((2, 2, 20, 70), torch.float16), ((2, 1, 1, 70), torch.float32), ((20, 70), torch.float32)),
    ],
    ids=short,
)
def test_masks(attention_device, dtype, shape):
    keep = torch.rand(shape) > 0.3
    mask = keep if dtype == torch.bool else torch.randn(shape).where(keep, -INF).to(dtype)
    assert_attends(*inputs(attention_device, 20, 70, batch=2), attn_mask=mask.to(attention_device))


def test_every_option_at_once(attention_device):
    mask = torch.randn(2, 90, 100, device=attention_device).mT.contiguous().mT
    sinks = torch.randn(4, device=attention_device, requires_grad=True)[::2]
    options = {"window": 40, "align": "bottom_right", "softcap": 3.0, "scale": 0.4}
    assert_attends(*inputs(attention_device, 90, 100), attn_mask=mask, sinks=sinks, **options)


@pytest.mark.parametrize("pattern", ["padded", "holes", "keys"])
def test_the_empty_and_full_tiles_of_a_boolean_mask(triton_device, monkeypatch, pattern):
    monkeypatch.setattr(tuning, "MIN_SCANNED_SCORES", 0)
    runs, prepare = [], backend.prepare
    monkeypatch.setattr(backend, "prepare", lambda *given: replace(prepare(*given), epilogue=runs.append))
    mask = torch.ones(2, 1, 1 if pattern == "keys" else 140, 330, dtype=torch.bool)
    mask[0, ..., :70] = False
    mask[1, ..., 150 if pattern == "holes" else slice(130, None)] = False
    mask = mask.tril(200) if pattern == "padded" else mask
    assert_attends(*inputs(triton_device, 140, 330, heads=(1, 1), batch=2), attn_mask=mask.to(triton_device))
    spans = runs[0]["query_spans"][:, 0, 0, :4].tolist()
    expected = {"padded": [[1, 2, 3, 5], [0, 0, 2, 3]], "holes": [[1, 2, 5, 6], [0, 0, 0, 6]]}
    assert spans == expected.get(pattern, [[1, 2, 5, 6], [0, 0, 2, 3]])


def test_tiles_outside_the_band_are_skipped(triton_device, monkeypatch):
    if triton_device.type == "cuda":
        pytest.skip("only the interpreter can count tiles")
    from softfuse.triton.kernels import backward, forward

    visited = []
    for module in (forward, backward):
        monkeypatch.setattr(module, "nth", lambda *args, nth=module.nth: visited.append(1) or nth(*args))
    q, k, v = (x.requires_grad_() for x in inputs(triton_device, 256, 256, heads=(1, 1)))
    for options, tiles in (({"is_causal": True}, 10), ({"window": 64}, 7)):
        visited.clear()
        softfuse.attention(q, k, v, **options).sum().backward()
        assert len(visited) == 3 * tiles


def test_seeded_shapes_with_the_tiles_and_loads_of_other_cards(triton_device, pretend_card):
    pretend_card(8, is_hopper=False)
    chance = random.Random(5)
    for _ in range(40 if triton_device.type == "cuda" else 4):
        q, k, v = inputs(triton_device, chance.randint(2, 150), chance.randint(1, 150), chance.choice([16, 80]))
        window, align = chance.choice([None, chance.randint(2, 100)]), chance.choice(["top_left", "bottom_right"])
        assert_attends(q, k, v, is_causal=chance.random() < 0.7, window=window, align=align)


@pytest.mark.parametrize("layout", ["fused", "offset", "columns", "expanded"])
def test_views_are_not_copied(triton_device, triton_compilations, layout):
    base = torch.randn(2, 20, 3, 2, 16).to(triton_device, torch.float16)
    if layout == "offset":
        base = torch.cat([base.new_zeros(1), base.flatten()])[1:].view(base.shape)
    elif layout == "columns":
        base = base.transpose(1, 4).contiguous().transpose(1, 4)
    elif layout == "expanded":
        base = base[:1, :, :, :1].expand(base.shape)
    views = base.permute(2, 0, 3, 1, 4).unbind()
    assert_attends(*views, is_causal=True)
    for _, arguments in triton_compilations:
        read = [source.data if isinstance(source, tuple) else source.base for source in arguments[:3]]
        assert [x.data_ptr() for x in read] == [x.data_ptr() for x in views]


def test_the_output_is_laid_out_as_the_query(unmasked_device):
    q, k, v = inputs(unmasked_device, 5, 5)
    assert softfuse.attention(q, k, v).transpose(1, 2).is_contiguous()
    assert softfuse.attention(q.contiguous(), k, v).is_contiguous()


@pytest.mark.parametrize("keys", [70, 600])
@pytest.mark.parametrize("kind", ["all", "top_left", "window", "boolean", "additive", "per head"])
def test_one_query_takes_the_decode_kernel(triton_device, triton_launches, keys, kind):
    keep = torch.rand(2, 4 if kind == "per head" else 1, 1, keys, device=triton_device) > 0.3
    options = {
        "all": {"sinks": torch.randn(4, device=triton_device, requires_grad=True)},
        "top_left": {"is_causal": True},
        "window": {"window": keys - 30, "align": "bottom_right"},
        "additive": {"attn_mask": torch.randn_like(keep, dtype=torch.float32).where(keep, -INF), "softcap": 2.0},
    }.get(kind, {"attn_mask": keep})
    assert_attends(*inputs(triton_device, 1, keys, heads=(4, 1), batch=2), backward=keys == 70, **options)
    assert triton_launches[0].kernel.fn.__name__ == ("softfuse_attention" if kind == "per head" else "softfuse_decode")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=short)
@pytest.mark.parametrize("spread", [1, 6])
def test_the_error_is_at_most_twice_torchs(triton_device, dtype, spread):
    q, k, v = inputs(triton_device, 130, 130, 64, dtype, heads=(1, 1))
    grad = torch.randn_like(q)

    def results(function, dtype):
        leaves = [x.to(dtype).requires_grad_() for x in (q * spread, k, v)]
        output = function(*leaves, is_causal=True)
        return output.detach(), *torch.autograd.grad(output, leaves, grad.to(dtype))

    sdpa = torch.nn.functional.scaled_dot_product_attention
    truth = results(sdpa, torch.float64)
    for ours, theirs, true in zip(results(softfuse.attention, dtype), results(sdpa, dtype), truth, strict=True):
        assert accuracy.norm_error(ours, true) <= 2 * accuracy.norm_error(theirs, true)

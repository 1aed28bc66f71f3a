"""Inputs that have broken attention kernels elsewhere."""

import math

import pytest
import torch
from support import INF, NAN, bits
from support.attention import assert_attends, assert_decodes, inputs, paged, with_gradients

import softfuse


@pytest.mark.parametrize("is_causal", [False, True])
def test_huge_equal_scores_give_the_value(unmasked_device, is_causal):
    x = torch.full((1, 1, 70, 64), 1.5e5, dtype=torch.bfloat16, device=unmasked_device)
    output, _, _, grad_value = with_gradients(x, x, x, is_causal=is_causal)
    assert torch.equal(output, x)
    # The maximum and the sum are saved separately. In a single lse, the sum would be rounded away.
    weights = (1 / torch.arange(1, 71)).flip(0).cumsum(0).flip(0) if is_causal else torch.ones(70)
    torch.testing.assert_close(grad_value[0, 0, :, 0].float().cpu(), weights, rtol=1e-2, atol=0)


def test_huge_equal_scores_in_split_decoding(attention_device):
    q, k, v, table, lengths = paged(attention_device, [600], dim=64, dtype=torch.bfloat16, heads=(1, 1))
    q, k, v = (torch.full_like(x, 1.5e5) for x in (q, k, v))
    assert torch.equal(softfuse.paged_attention(q, k, v, table, lengths), q)


@pytest.mark.parametrize("level", [-20.0, -1e5, -1e7])
def test_scores_far_below_zero(attention_device, level):
    """A finite stand-in for -inf, or a tile's padding, would outweigh these scores."""
    q, k, v = inputs(attention_device, 5, 70, dtype=torch.float32)
    q, k = q.round(), k.round()
    q[..., 0], k[..., 0] = 1.0, level
    leaves = q, k, v.requires_grad_()
    assert_attends(*leaves, scale=1.0, backward=False)
    (grad,) = torch.autograd.grad(softfuse.attention(*leaves, scale=1.0).sum(), v)
    assert grad[..., 0].sum().item() == pytest.approx(10, rel=1e-5)


def test_a_mask_of_the_lowest_number_is_uniform(attention_device):
    q, k, v = inputs(attention_device, 3, 70, dtype=torch.float32)
    mask = torch.full((3, 70), torch.finfo(torch.float32).min, device=attention_device)
    mask[0, :2] = 0
    output, _ = assert_attends(q, k, v, attn_mask=mask)
    torch.testing.assert_close(output[0, 0, 1], v[0, 0].mean(0))


@pytest.mark.parametrize("at", [0, 100, 198])
def test_whole_tiles_of_masked_keys(attention_device, at):
    q, k, v = inputs(attention_device, 2, 200)
    mask = torch.full((200,), -INF, device=attention_device)
    mask[at : at + 2] = 0
    assert_attends(q, k, v, attn_mask=mask, slack=2)


def test_a_softcap_does_not_overflow(attention_device):
    q, k, v = (x.to(attention_device) for x in (torch.ones(2, 1), torch.tensor([[6000.0], [0.0]]), torch.eye(2)))
    assert softfuse.attention(q, k, v, softcap=30.0)[0].tolist() == pytest.approx([1, math.exp(-30)], rel=1e-5, abs=0)


@pytest.mark.parametrize(("align", "weights"), [("top_left", [1.0, 0, 0, 0]), ("bottom_right", [0.25] * 4)])
def test_the_alignment_of_one_query(unmasked_device, align, weights):
    q, k, v = (x.to(unmasked_device, torch.float16) for x in (torch.zeros(1, 8), torch.zeros(4, 8), torch.eye(4, 8)))
    assert softfuse.attention(q, k, v, is_causal=True, align=align)[:, :4].tolist() == [weights]


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("way", ["causal", "window", "boolean", "additive"])
def test_a_masked_key_may_hold_anything(attention_device, queries, way):
    q, k, v = inputs(attention_device, queries, 150)
    used = torch.arange(150, device=attention_device)
    used = {"causal": used < queries, "window": used > 150 - queries - 90}.get(way, used % 3 > 0)
    options = {
        "causal": {"is_causal": True},
        "window": {"window": 90, "align": "bottom_right"},
        "boolean": {"attn_mask": used},
        "additive": {"attn_mask": used.float().log(), "softcap": 5.0},
    }[way]
    clean = with_gradients(q, k, v, **options)
    dirty = with_gradients(q, k.where(used[:, None], NAN), v.where(used[:, None], INF), **options)
    assert all(torch.equal(ours, theirs) for ours, theirs in zip(dirty, clean, strict=True))


def test_a_query_that_keeps_no_key_may_hold_anything(unmasked_device):
    q, k, v = inputs(unmasked_device, 200, 150)
    clean = with_gradients(q, k, v, is_causal=True, align="bottom_right")
    q[:, :, :50] = NAN
    torch.testing.assert_close(with_gradients(q, k, v, is_causal=True, align="bottom_right"), clean)


def test_the_references_softcap_does_not_spread_such_a_query():
    q, k, v = inputs("cpu", 6, 4)
    options = {"is_causal": True, "align": "bottom_right", "softcap": 5.0}
    clean = with_gradients(q, k, v, **options)
    q[:, :, :2] = NAN
    torch.testing.assert_close(with_gradients(q, k, v, **options), clean)


@pytest.mark.parametrize("role", [1, 2], ids=["key", "value"])
def test_a_nan_reaches_only_the_queries_that_keep_it(unmasked_device, role):
    tensors = inputs(unmasked_device, 100, 100)
    clean = softfuse.attention(*tensors, is_causal=True)
    tensors[role][..., 30, :] = NAN
    dirty = softfuse.attention(*tensors, is_causal=True)
    assert torch.equal(bits(dirty[..., :30, :]), bits(clean[..., :30, :]))
    assert dirty[..., 30:, :].isnan().all()


@pytest.mark.parametrize("empty", ["batch", "heads", "queries", "keys", "dim"])
def test_empty_tensors(attention_device, empty):
    b, h, n, m, d = (0 if name == empty else 2 for name in ("batch", "heads", "queries", "keys", "dim"))
    q, k, v = (torch.ones(shape, device=attention_device) for shape in ((b, h, n, d), (b, h, m, d), (b, h, m, 3)))
    output, *grads = with_gradients(q, k, v)
    assert torch.equal(output, torch.full((b, h, n, 3), float(m > 0), device=attention_device))
    assert [grad.shape for grad in grads] == [q.shape, k.shape, v.shape]
    assert not grads[0].any()
    assert not grads[1].any()


def test_upstream_gradients_with_stride_zero_and_twice(unmasked_device):
    leaves = [x.requires_grad_() for x in inputs(unmasked_device, 20, 20)]
    output, lse = softfuse.attention(*leaves, return_lse=True)
    for result in (output, lse):
        expected = torch.autograd.grad(result, leaves, torch.ones_like(result), retain_graph=True)
        found = torch.autograd.grad(result.sum(), leaves, retain_graph=True)
        assert expected[0].any()
        assert all(map(torch.equal, found, expected))


@pytest.mark.gpu
def test_long_sums_are_not_kept_in_16_bits(triton_device):
    q, k = (torch.zeros(1, 1, n, 16, dtype=torch.float16, device=triton_device) for n in (2, 70_000))
    for queries in (q, q[:, :, :1]):
        output, lse = softfuse.attention(queries, k, k + 3, return_lse=True)
        assert (output == 3).all()
        assert lse.max().item() == pytest.approx(11.156, abs=1e-3)


@pytest.mark.gpu
def test_a_batch_of_65536(triton_device):
    assert_attends(*inputs(triton_device, 3, 4, batch=65_537), is_causal=True)
    q, k, v, table, lengths = paged(triton_device, [20, 3], width=40)
    expected = assert_decodes(q, k, v, table, lengths).output.repeat(32_769, 1, 1)
    found = softfuse.paged_attention(q.repeat(32_769, 1, 1), k, v, table.repeat(32_769, 1), lengths.repeat(32_769))
    assert torch.equal(found, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "offset"])
def test_offsets_past_32_bits(triton_device, offset):
    storage = torch.empty(2**31 + 2**26, dtype=torch.float16, device=triton_device)[offset:]
    q, k, v = storage.as_strided((3, 1, 2, 130, 64), (128, 0, 64, 2**24, 1)).normal_().unbind()
    assert_attends(q, k, v, is_causal=True)

    q, small, _, table, lengths = paged(triton_device, [700], dim=64, heads=(2, 1))
    cache = storage[: 2**31 + 2**25].view(-1, 16, 1, 64)
    cache[-len(small) :] = small
    assert_decodes(q, cache, cache, table + len(cache) - len(small), lengths)

"""Paged caches in float8, and the scales of a cache. The oracle reads the same stored values."""

import pytest
import torch
from support import bits, short, thorough
from support.attention import assert_decodes, paged

import softfuse
from softfuse.core.attention import FLOAT8

E4M3, E5M2 = FLOAT8
each_kind = pytest.mark.parametrize("queries", [None, [20, 0, 1]], ids=["decode", "prefill"])


@each_kind
@pytest.mark.parametrize(
    ("cache_dtype", "dtype"),
    [
        (E4M3, torch.bfloat16),
        (E5M2, torch.float16),
        thorough(E4M3, torch.float16),
        thorough(E5M2, torch.bfloat16),
    ],
    ids=short,
)
def test_queries_and_probabilities_are_not_rounded_to_8_bits(unmasked_device, cache_dtype, dtype, queries):
    arguments = paged(unmasked_device, [300, 0, 9], dtype=dtype, queries=queries, cache_dtype=cache_dtype)
    assert_decodes(*arguments, k_scale=0.7, v_scale=1.3)


@pytest.mark.thorough
@each_kind
def test_a_float32_query(attention_device, queries):
    arguments = paged(attention_device, [300, 0, 9], dtype=torch.float32, queries=queries, cache_dtype=E4M3)
    assert_decodes(*arguments, k_scale=0.7, v_scale=1.3)


@each_kind
@pytest.mark.parametrize("cache_dtype", [E4M3, thorough(None)], ids=short)
def test_a_scale_for_each_kv_head(unmasked_device, cache_dtype, queries):
    """A key scale comes before the softcap, and does not touch the sinks."""
    arguments = paged(unmasked_device, [70, 0, 9], queries=queries, cache_dtype=cache_dtype)
    scales = torch.tensor([[0.3, 2.0], [1.5, -0.25]], device=unmasked_device)
    options = {"softcap": 3.0, "window": 40, "sinks": torch.randn(4, device=unmasked_device)}
    assert_decodes(*arguments, k_scale=scales[:, 0], v_scale=scales[:, 1], **options)


@each_kind
def test_key_scales_that_are_negative_or_zero(unmasked_device, queries):
    arguments = paged(unmasked_device, [70, 0, 9], queries=queries, cache_dtype=E4M3)
    assert_decodes(*arguments, k_scale=torch.tensor([-0.5, 0.0], device=unmasked_device))


@pytest.mark.parametrize("is_prefill", [False, True])
@pytest.mark.parametrize("form", ["numbers", "tensors"])
def test_each_scale_is_applied_once(unmasked_device, form, is_prefill):
    q, cache = torch.zeros(1, 1, 16), torch.zeros(2, 1, 2, 1, 16)
    q[..., 0], cache[0, 0, 0, 0, 0], cache[1, 0, 0] = 1.0, 1.0, 8.0
    table, lengths, cu_q = (torch.tensor(x, device=unmasked_device) for x in ([[0]], [2], [0, 1]))
    scales = {"k_scale": 0.5, "v_scale": 0.25}
    if form == "tensors":
        scales = {
            "k_scale": torch.tensor(0.5).to(unmasked_device),
            "v_scale": torch.tensor([0.25]).to(unmasked_device),
        }
    arguments = (q.to(unmasked_device, torch.float16), *cache.to(E4M3).to(unmasked_device), table, lengths)
    output, lse = softfuse.paged_attention(
        *arguments, scale=1.0, cu_seq_q=cu_q if is_prefill else None, return_lse=True, **scales
    )
    assert output.flatten().tolist() == pytest.approx([1.2449] * 16, rel=1e-3)
    assert lse.item() == pytest.approx(0.9741, abs=1e-4)


@pytest.mark.parametrize("cache_dtype", FLOAT8, ids=short)
def test_every_finite_value_is_read_exactly(unmasked_device, cache_dtype):
    """Each sequence has one token, so its output is that token's value. Subnormal numbers are among them."""
    stored = torch.arange(256, dtype=torch.uint8)
    stored = stored.where(stored.view(cache_dtype).float().isfinite(), 0).view(4, 1, 1, 64)
    v = stored.to(unmasked_device).view(cache_dtype)
    k, q = torch.zeros_like(stored).to(unmasked_device).view(cache_dtype), v.new_zeros(4, 1, 64, dtype=torch.bfloat16)
    table = torch.arange(4, device=unmasked_device)[:, None]
    output = softfuse.paged_attention(q, k, v, table, torch.ones_like(table[:, 0]))
    assert torch.equal(output, v[:, 0].to(q.dtype))


def test_a_scaled_value_may_exceed_the_range_of_the_query(unmasked_device):
    """The keys times their scale would overflow float16, although the scores are ordinary."""
    q, *rest = paged(unmasked_device, [40], cache_dtype=E4M3)
    assert_decodes(q, *rest, scale=2.5e-6, k_scale=torch.tensor(1e5, device=unmasked_device))


@each_kind
def test_both_forms_of_the_reference_in_float64(either_form, queries):
    arguments = paged("cpu", [70, 0, 9], dtype=torch.float64, queries=queries, cache_dtype=E5M2)
    assert_decodes(*arguments, k_scale=torch.tensor([0.5, 2.0], dtype=torch.bfloat16), v_scale=0.3)
    assert_decodes(*arguments, k_scale=3, v_scale=torch.tensor(0.75, dtype=torch.float64))


def test_batch_invariance(unmasked_device):
    q, k, v, table, lengths = paged(unmasked_device, [600, 70, 3], cache_dtype=E4M3)
    scales = dict.fromkeys(("k_scale", "v_scale"), torch.tensor([0.5, 1.5], device=unmasked_device))
    with softfuse.batch_invariant():
        together = softfuse.paged_attention(q, k, v, table, lengths, **scales)
        alone = softfuse.paged_attention(q[1:2], k, v, table[1:2, :5], lengths[1:2], **scales)
    assert torch.equal(bits(together[1:2]), bits(alone))

"""How the Triton kernels widen an fp8 cache, and multiply by it in float16."""

import pytest
import torch
from support import NAN, short
from support.attention import assert_decodes, boundaries, paged

import softfuse
from softfuse.core.attention import FLOAT8


@pytest.mark.parametrize("layout", ["pairs", "odd address", "odd stride", "spread"])
@pytest.mark.parametrize(("cache_dtype", "capability"), [(FLOAT8[0], 80), (FLOAT8[0], 90), (FLOAT8[1], 80)], ids=str)
def test_every_byte_is_widened_exactly(triton_device, pretend_card, cache_dtype, capability, layout):
    """Each byte stands in an even and in an odd column of a sequence's only value, which the output then equals."""
    if triton_device.type == "cuda" and torch.cuda.get_device_capability() < divmod(capability, 10):
        pytest.skip("needs a newer GPU")
    pretend_card(8, is_hopper=False, capability=capability)
    codes = torch.arange(256, device=triton_device).to(torch.uint8)
    stored = torch.stack([codes, codes.flip(0)]).view(2, 1, 1, 256)
    buffer = stored.new_zeros(2, 1, 1, 513 if layout == "odd stride" else 512)
    columns = {"odd address": slice(1, 257), "spread": slice(0, 512, 2)}.get(layout, slice(256))
    value = buffer[..., columns].copy_(stored).view(cache_dtype)
    q, key = torch.zeros(2, 1, 16, device=triton_device).half(), stored.new_zeros(2, 1, 1, 16).view(cache_dtype)
    table = torch.tensor([[0], [1]], device=triton_device)
    output = softfuse.paged_attention(q, key, value, table, torch.ones_like(table[:, 0]))
    expected = value[:, 0].half()
    assert torch.equal(output.isfinite(), expected.isfinite())
    assert torch.equal(output[output.isfinite()], expected[expected.isfinite()])


@pytest.mark.parametrize("dim", [1, 33])
def test_an_odd_head_dim(triton_device, dim):
    assert_decodes(*paged(triton_device, [9, 70], dim=dim, cache_dtype=FLOAT8[0]), slack=2)


@pytest.mark.parametrize("queries", [None, [40]], ids=["decode", "prefill"])
@pytest.mark.parametrize("power", [-100, 60])
def test_bfloat16_queries_outside_the_range_of_float16(triton_device, power, queries):
    shapes = {"dtype": torch.bfloat16, "heads": (2, 2), "queries": queries, "cache_dtype": FLOAT8[0]}
    q, *others = paged(triton_device, [50], **shapes)
    factors = torch.tensor([2.0**power, 1.0], device=triton_device)
    with softfuse.batch_invariant():  # This keeps a chunk out of the decode kernel.
        assert_decodes(q * factors[:, None].to(q), *others, k_scale=1 / factors)


def test_small_weights_keep_their_precision(triton_device):
    """The first key takes nearly all the weight, and its value is zero. The other's weight is 2e-9."""
    q = torch.ones(1, 1, 16, dtype=torch.bfloat16, device=triton_device)
    key, value = (torch.tensor(x).view(1, 2, 1, 1).repeat(1, 1, 1, 16) for x in ([5.0, 0.0], [0.0, 1.0]))
    caches = (x.to(FLOAT8[0]).to(triton_device) for x in (key, value))
    assert_decodes(q, *caches, boundaries(triton_device, [])[None], boundaries(triton_device, [2])[1:])


@pytest.mark.parametrize("cache_dtype", FLOAT8, ids=short)
@pytest.mark.parametrize(("queries", "column"), [(3, 0), (40, 1)], ids=["decode", "prefill"])
def test_a_nan_value_reaches_only_the_queries_that_attend_to_it(triton_device, cache_dtype, queries, column):
    q, k, v, table, lengths, cu_seq_q = paged(triton_device, [48], queries=[queries], cache_dtype=cache_dtype)
    with softfuse.batch_invariant():
        clean = softfuse.paged_attention(q, k, v, table, lengths, cu_seq_q=cu_seq_q)
        v[int(table[0, 2]), 15, :, column] = torch.tensor(NAN).to(cache_dtype)
        found = softfuse.paged_attention(q, k, v, table, lengths, cu_seq_q=cu_seq_q)
    assert torch.equal(found[:-1], clean[:-1])
    assert found[-1, :, column].isnan().all()

"""How the Triton kernels divide a ragged batch: among programs, and between the decode and the forward kernel."""

import pytest
import torch
from support.attention import assert_attends_packed, assert_decodes, packed, paged

import softfuse


def plan_of(*arguments):
    return softfuse.explain(softfuse.paged_attention, *arguments[:5], cu_seq_q=arguments[5]).tiling


def test_a_search_of_several_steps_finds_every_sequence(triton_device, monkeypatch):
    lengths = [0, 3, 0, 0, 33, 1, 32, 0, 2, 27, 0]
    if triton_device.type == "cuda":
        lengths *= 100
    else:
        import triton.language as tl

        monkeypatch.setattr("softfuse.triton.kernels.sequences.PROBES", tl.constexpr(2))
    assert_attends_packed(*packed(triton_device, lengths, dtype=torch.float32, heads=(1, 1), spare=3), backward=False)


def test_only_the_values_want_a_gradient(triton_device):
    q, k, v, cu_seq_q, _ = packed(triton_device, [5, 9], dtype=torch.float32, spare=2)
    found = []
    for backend in ("triton", "reference"):
        with softfuse.use_backend(backend):
            output = softfuse.varlen_attention(q, k, v.requires_grad_(), cu_seq_q, is_causal=True)
            found += torch.autograd.grad(output.sum(), v)
    torch.testing.assert_close(*found)


def test_each_sequence_is_taken_by_exactly_one_kernel(triton_device):
    """The output replaces the query, so a sequence that both kernels took would be attended twice."""
    arguments = paged(triton_device, [20, 30, 9], heads=(3, 1), queries=[5, 6, 1], spare=1)
    assert plan_of(*arguments).few == 5
    expected = assert_decodes(*arguments).output
    assert torch.equal(softfuse.paged_attention(*arguments[:5], cu_seq_q=arguments[5], out=arguments[0]), expected)


def test_a_small_batch_of_short_chunks_is_split_over_several_tiles_of_rows(triton_device, pretend_card):
    pretend_card(12, is_hopper=True, capability=80)
    arguments = paged(triton_device, [700, 600], heads=(6, 1), queries=[19, 2])
    plan = plan_of(*arguments)
    assert (plan.few, plan.tiles.block_m, plan.workers) == (21, 64, 12)
    assert_decodes(*arguments, window=520)


@pytest.mark.parametrize(("queries", "rows"), [([8] * 40, 32), ([1] * 39 + [300], 16)], ids=["drafts", "mixed"])
def test_only_draft_tokens_make_a_large_batchs_decode_tile_taller(triton_device, pretend_card, queries, rows):
    pretend_card(108, is_hopper=False)
    assert plan_of(*paged(triton_device, queries, heads=(8, 2), queries=queries, width=64)).tiles.block_m == rows


def test_a_wider_block_table_compiles_nothing(triton_device, triton_compilations):
    q, k, v, table, lengths, cu_seq_q = paged(triton_device, [30, 20], heads=(4, 1), queries=[1, 20], width=9)
    for width in (3, 5, 9):
        assert_decodes(q, k, v, table[:, :width].contiguous(), lengths, cu_seq_q)
    assert len(triton_compilations) == 2

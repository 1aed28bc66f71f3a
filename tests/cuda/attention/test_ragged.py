"""Packed and paged calls on Hopper: the planner, packed heads, the boxes of a page, split-KV and float8."""

import random
from dataclasses import replace

import pytest
import torch
from support import INF, NAN, bits, forget, short, thorough
from support.attention import assert_attends_packed, assert_decodes, exact_packed, packed, paged
from torch import bfloat16, float8_e4m3fn, float8_e5m2, float16

import softfuse
from softfuse.cuda import runtime
from softfuse.cuda.attention import tuning
from softfuse.lab import accuracy

DIMS = [(128, 128), thorough(64, 64), thorough(80, 40), thorough(192, 128), thorough(256, 256)]


@pytest.fixture
def with_blocks(hopper_device):
    """Sets the number of SMs, which decides on split-KV, and returns the device."""

    def install(count):
        opened = runtime.runtime_of(hopper_device)
        opened.device = replace(opened.device, multiprocessors=count)
        forget()
        return hopper_device

    return install


@pytest.mark.parametrize(("dim", "value_dim"), DIMS)
def test_packed_head_dims(hopper_device, dim, value_dim):
    arguments = packed(hopper_device, [131, 0, 5, 70], [150, 9, 3, 70], dim, bfloat16, value_dim=value_dim, spare=3)
    assert_attends_packed(*arguments, is_causal=True)


@pytest.mark.parametrize("group", [1, 3, 7, 20, 71, thorough(16), thorough(260)])
def test_any_group_fits_a_tile(hopper_device, group):
    heads, sinks = (2 * group, 2), torch.randn(2 * group, device=hopper_device)
    queries = [1, 3, 150 // group + 1]
    assert_decodes(*paged(hopper_device, [40, 3, 170], heads=heads, queries=queries, spare=1), sinks=sinks)
    assert_attends_packed(*packed(hopper_device, queries, heads=heads), backward=False, is_causal=True)


def test_the_keys_pass_splits_a_group_of_packed_sequences(hopper_device, monkeypatch):
    monkeypatch.setattr(tuning, "MIN_SPLIT_ROWS", 0)
    monkeypatch.setattr(tuning, "MIN_ITEMS_PER_BLOCK", 10)
    assert_attends_packed(*packed(hopper_device, [33, 70], heads=(4, 1), spare=2), is_causal=True)


def test_more_sequences_than_the_planner_has_threads(hopper_device):
    lengths = [0] * 250 + [3, 1, 0, 40] * 3 + [0] * 1100 + [2] + [0] * 800
    assert_attends_packed(*packed(hopper_device, lengths, heads=(1, 1)), is_causal=True)
    assert_decodes(*paged(hopper_device, [2 * n for n in lengths], heads=(1, 1), queries=lengths))


@pytest.mark.parametrize("page", [1, 6, 16, 48, 256])
def test_no_unused_slot_is_read(hopper_device, page):
    """The slots hold NaN. Had one been read, the safe pass would hide it, but would multiply the tile again."""
    q, k, v, table, lengths, cu_seq_q = paged(hopper_device, [301, 5], page, heads=(2, 1), queries=[9, 1])
    for position in range(301 - 9 + 1 - 150):
        v[table[0, position // page], position % page] = NAN
    traffic = getattr(runtime.runtime_of(hopper_device), "traffic", {"multiplied": 0})

    def products(values):
        before = traffic["multiplied"]
        assert_decodes(q, k, values, table, lengths, cu_seq_q, window=150)
        return traffic["multiplied"] - before

    assert products(v) == products(v.nan_to_num())


@pytest.mark.parametrize("dtype", [bfloat16, float16], ids=short)
@pytest.mark.parametrize("blocks", [7, 40])
def test_split_kv(with_blocks, blocks, dtype):
    """With 40 blocks a row has more parts than the merge takes at once, and a chunk's early rows miss some splits."""
    device = with_blocks(blocks)
    for lengths, queries in (([9000 if blocks == 40 else 2100, 30], [1, 2]), ([700, 0, 1200], [200, 1, 3])):
        arguments = paged(device, lengths, dtype=dtype, heads=(2, 1), queries=queries)
        found = assert_decodes(*arguments)
        with softfuse.batch_invariant():  # This never splits, so it rounds otherwise.
            assert not torch.equal(assert_decodes(*arguments).output, found.output)


def test_split_kv_with_every_option(with_blocks):
    device = with_blocks(12)
    arguments = paged(device, [2500, 40], dim=24, heads=(4, 2), queries=[5, 1])
    sinks = torch.tensor([9.0, -INF, 0.0, 300.0], device=device)
    assert_decodes(*arguments, window=1500, softcap=3.0, sinks=sinks, v_scale=-0.5)


def test_splits_with_scores_far_apart(with_blocks):
    q, k, v, table, lengths = paged(with_blocks(8), [3000], dtype=bfloat16, heads=(2, 1))
    k[table[0, 100], 3] = 40 * q[0, 0]
    assert_decodes(q, k, v, table, lengths)
    huge = [torch.full_like(x, 1.5e5) for x in (q, k, v)]
    assert torch.equal(softfuse.paged_attention(*huge, table, lengths), huge[0])


@pytest.mark.parametrize("fault", ["page", "query", "keys"])
def test_a_split_with_a_bad_page_or_only_nan_scores_spoils_its_sequence(with_blocks, fault):
    q, k, v, table, lengths = paged(with_blocks(8), [3000, 20], heads=(2, 1))
    tensor, index = {"page": (table, (0, 150)), "query": (q, 0), "keys": (k, table[0, :100].long())}[fault]
    tensor[index] = len(k) if fault == "page" else NAN
    for x in softfuse.paged_attention(q, k, v, table, lengths, return_lse=True):
        assert x[0].isnan().all()
        assert x[1].isfinite().all()


def test_a_repair_is_right_when_the_output_is_the_query(hopper_device):
    """One warp's row overflows the fast softmax, by which time the other warps have overwritten their queries."""
    q, k, v, table, lengths, cu_seq_q = paged(hopper_device, [400], dtype=bfloat16, heads=(2, 1), queries=[50])
    k[table[0, 20], 3] = 60 * q[30, 0]
    expected = assert_decodes(q, k, v, table, lengths, cu_seq_q).output
    assert torch.equal(softfuse.paged_attention(q, k, v, table, lengths, cu_seq_q=cu_seq_q, out=q), expected)


def test_under_batch_invariant_a_query_or_out_that_is_not_aligned_changes_no_bit(hopper_device):
    q, *cache = paged(hopper_device, [40, 7, 9])
    with softfuse.batch_invariant():
        for _ in range(2):  # The second round is replayed.
            expected, odd = softfuse.paged_attention(q, *cache), q.new_zeros(3, 4, 18)[..., 1:-1]
            assert torch.equal(softfuse.paged_attention(q, *cache, out=odd), expected)
            assert torch.equal(softfuse.paged_attention(odd.copy_(q), *cache), expected)


def test_a_hook_may_save_contiguous_copies_for_the_backward_pass(hopper_device):
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.contiguous(), lambda x: x):
        assert_attends_packed(*packed(hopper_device, [40, 30]), is_causal=True)


def test_huge_scores_in_a_packed_backward_pass(hopper_device):
    """Their queries' states are read in the safe pass. A constant column adds the same huge number to every score."""
    q, k, v, cu_seq_q, _ = packed(hopper_device, [5, 90], heads=(4, 2))
    q[..., 0], k[..., 0] = 100, 100
    found = softfuse.varlen_attention(q, k, v.requires_grad_(), cu_seq_q, is_causal=True)
    truth = exact_packed(q, k, v, cu_seq_q, is_causal=True)[0]
    grads = [torch.autograd.grad(output, v, q.sign().to(output))[0] for output in (found, truth)]
    assert accuracy.norm_error(*grads) < 3e-3


def test_a_tiny_value_scale_survives_scores_that_rise(hopper_device):
    q, k, v, table, lengths = paged(hopper_device, [300], dtype=bfloat16, heads=(2, 1))
    q[..., 0], k[..., 0], k[table[0, 12], 0, 0, 0] = 8, 0, 8
    assert_decodes(q, k, v, table, lengths, scale=1.0, v_scale=1e-20)


@pytest.mark.parametrize("dim", [128, 48, thorough(64), thorough(144), thorough(192)])
def test_float8_head_dims(with_blocks, dim):
    device = with_blocks(6)
    arguments = paged(device, [900, 77], 16, dim, bfloat16, queries=[2, 70], cache_dtype=float8_e4m3fn)
    scales = torch.tensor([[0.5, -1.5], [2.0, 0.25]], device=device)
    assert_decodes(*arguments, k_scale=scales[0], v_scale=scales[1])


@pytest.mark.parametrize(("cache_dtype", "dtype"), [(float8_e4m3fn, float16), (float8_e5m2, bfloat16)], ids=short)
def test_every_float8_value_is_widened_exactly(hopper_device, cache_dtype, dtype):
    """Each sequence has one key, so its output is that key's value. The last ones get the non-finite values."""
    values = torch.arange(256, dtype=torch.uint8).view(cache_dtype).float()
    finite, others = values[values.isfinite()], values[~values.isfinite()]
    rows = torch.cat([torch.cat([finite, finite])[:256].view(4, 64), others[:, None].expand(-1, 64)])
    cache = rows.to(cache_dtype).to(hopper_device)[:, None, None]
    table = torch.arange(len(rows), device=hopper_device)[:, None]
    q = torch.zeros(len(rows), 1, 64, dtype=dtype, device=hopper_device)
    output = softfuse.paged_attention(q, torch.zeros_like(cache), cache, table, torch.ones_like(table[:, 0]))[:, 0]
    assert torch.equal(output[:4].float().cpu(), rows[:4])
    assert not output[4:].isfinite().any()


def test_seeded_batches_repeat_their_bits(with_blocks, hopper_device):
    chance, on_gpu = random.Random(2), hopper_device.type == "cuda"
    for _ in range(60 if on_gpu else 2):
        device, longest = with_blocks(chance.choice([1, 5, 132] if on_gpu else [5])), 6000 if on_gpu else 900
        queries = [chance.choice([0, 1, 1, 4, chance.randint(1, longest // 8)]) for _ in range(chance.randint(1, 6))]
        lengths = [count + chance.choice([0, chance.randint(0, longest)]) for count in queries]
        page, heads = chance.choice([1, 16, 24, 64]), chance.choice([(2, 2), (6, 2), (4, 1)])
        arguments = paged(device, [*lengths, 1], page, heads=heads, queries=[*queries, 1], spare=chance.randint(0, 2))
        first, second = (assert_decodes(*arguments) for _ in range(2))
        assert all(torch.equal(bits(a), bits(b)) for a, b in zip(first, second, strict=True))

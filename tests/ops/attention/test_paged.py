"""`paged_attention`. Every slot and table entry that a sequence does not use holds NaN or -1."""

import random

import pytest
import torch
from support import DTYPES, INF, bits, short
from support.attention import assert_close, assert_decodes, exact_paged, paged

import softfuse
from softfuse.reference import decoding

SPLIT = [600, 0, 1, 130, 257]
"""Sequence lengths that are long enough for split-KV to divide a sequence among workers."""


@pytest.mark.parametrize("dtype", DTYPES, ids=short)
def test_uneven_lengths(attention_device, monkeypatch, dtype):
    monkeypatch.setattr(decoding, "SLAB_VALUES", 2**13)
    assert_decodes(*paged(attention_device, SPLIT, dtype=dtype, heads=(2, 1)))


@pytest.mark.parametrize("page", [1, 3, 16, 200])
def test_any_page_size(attention_device, page):
    assert_decodes(*paged(attention_device, [5, 203], page))


@pytest.mark.parametrize(("heads", "dim"), [((1, 1), 80), ((6, 2), 128), ((20, 1), 256)], ids=str)
def test_heads_and_dims(attention_device, heads, dim):
    assert_decodes(*paged(attention_device, [100, 9], heads=heads, dim=dim, width=40))


def test_empty_sequences_give_zeros(attention_device):
    q, k, v, table, lengths = paged(attention_device, [7, 0, 1])
    for lengths[1] in (0, -5):
        output, lse = softfuse.paged_attention(q, k, v, table, lengths, return_lse=True)
        assert not output[1].any()
        assert (lse[1] == -INF).all()
        assert torch.equal(output[2], v[table[2, 0], 0].repeat_interleave(2, 0))
    assert softfuse.paged_attention(q[:0], k, v, table[:0], lengths[:0]).shape == (0, 4, 16)
    assert not softfuse.paged_attention(q, k[:0], v[:0], table[:, :0], lengths * 0).any()


@pytest.mark.parametrize("window", [1, 21, 550])
def test_pages_before_the_window_may_be_freed(attention_device, window):
    q, k, v, table, lengths = paged(attention_device, [600, 9], heads=(2, 1))
    options = {"window": window, "softcap": 2.0, "scale": 0.5, "sinks": torch.randn(2, device=attention_device)}
    truth = exact_paged(q, k, v, table, lengths, **options)
    table[0, : (600 - window) // 16] = -1
    assert_close(softfuse.paged_attention(q, k, v, table, lengths, return_lse=True, **options), truth)


@pytest.mark.parametrize("length", [40, 600])
@pytest.mark.parametrize("fault", [-1, 10**6, 2**32, "length"])
def test_a_bad_page_or_length_makes_only_its_own_sequence_nan(attention_device, length, fault):
    q, k, v, table, lengths = paged(attention_device, [16, length + 8, 3], heads=(1, 1), width=length // 16 + 1)
    table, lengths, truth = table.long(), lengths.long(), exact_paged(q, k, v, table, lengths)
    if fault == "length":
        lengths[1] += 2**32
    else:
        table[1, 1] = fault
    found = softfuse.paged_attention(q, k, v, table, lengths, return_lse=True)
    assert all(x[1].isnan().all() for x in found)
    assert_close([x[::2] for x in found], [x[::2] for x in truth])


def test_heads_before_slots_and_a_narrower_value(attention_device):
    q, k, v, table, lengths = paged(attention_device, [40, 9], dim=32)
    k, v = (cache.transpose(1, 2).contiguous().transpose(1, 2) for cache in (k, v[..., :16]))
    strided = [torch.stack([x, x], -1)[..., 0] for x in (q, table, lengths)]
    assert_decodes(strided[0], k, v, *strided[1:])


def test_seeded_batches(triton_device, pretend_card):
    """Covers any number of workers, more parts than one merge step takes, and more lengths than one scan step takes."""
    chance, gpu = random.Random(1), triton_device.type == "cuda"
    batches = [[chance.choice([0, 1, chance.randint(2, 700)]) for _ in range(chance.randint(1, 6))] for _ in range(40)]
    batches = [*batches, [0] * 600 + [900] + [2] * 300] if gpu else batches[:3]
    for lengths, workers in (*((batch, chance.randint(1, 20)) for batch in batches), ([9000 if gpu else 4300], 70)):
        pretend_card(workers, is_hopper=True)
        assert_decodes(*paged(triton_device, lengths, dim=128, heads=(1, 1), width=600))


def test_the_work_is_even_whatever_the_lengths(triton_device, monkeypatch):
    if triton_device.type == "cuda":
        pytest.skip("only the interpreter can count tiles")
    import triton.language as tl

    from softfuse.triton.kernels import step

    programs, absorb = [], step.absorb
    monkeypatch.setattr(step, "absorb", lambda *args: programs.append(str(tl.program_id(0))) or absorb(*args))
    arguments = paged(triton_device, [5, 2000, 9, 30], heads=(1, 1), dim=128)
    softfuse.paged_attention(*arguments)
    tiling = softfuse.explain(softfuse.paged_attention, *arguments).tiling
    assert len(programs) == 3 - (-2000 // tiling.tiles.block_n)
    assert max(map(programs.count, programs)) == max(-(-(len(programs) + 3) // tiling.workers), 2)


def test_out_is_written_in_place(attention_device):
    q, k, v, table, lengths = paged(attention_device, [20, 3])
    expected, buffer = softfuse.paged_attention(q, k, v, table, lengths), q.new_full((2, 4, 18), 7.0)
    out = buffer[..., 1:-1]
    assert softfuse.paged_attention(q, k, v, table, lengths, out=out) is out
    assert torch.equal(out, expected)
    assert (buffer[..., ::17] == 7).all()
    assert torch.equal(softfuse.paged_attention(q, k, v, table, lengths, out=q), expected)


def test_batch_invariance(attention_device):
    q, k, v, table, lengths = paged(attention_device, SPLIT, dtype=torch.float32, heads=(1, 1))
    with softfuse.batch_invariant():
        together = softfuse.paged_attention(q, k, v, table, lengths)
        alone = softfuse.paged_attention(q[4:], k, v, table[4:, :17], lengths[4:])
    assert torch.equal(bits(together[4:]), bits(alone))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=short)
def test_the_references_bits_do_not_depend_on_strides(dtype):
    arguments = paged("cpu", [70, 1, 300], dim=64, dtype=dtype)
    strided = [x.mT.contiguous().mT if x.dim() > 1 else x for x in arguments]
    with softfuse.batch_invariant():
        assert torch.equal(bits(softfuse.paged_attention(*strided)), bits(softfuse.paged_attention(*arguments)))


def test_gradients_come_from_the_formula():
    q, k, v, table, lengths = paged("cpu", [5, 0, 2], 2, 3, torch.float64, (2, 1))
    leaves = [x.nan_to_num().requires_grad_() for x in (q, k, v)]
    assert torch.autograd.gradcheck(lambda *x: softfuse.paged_attention(*x, table, lengths), leaves, fast_mode=True)
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    grads = torch.autograd.grad(softfuse.paged_attention(*leaves, table, lengths).square().sum(), leaves)
    assert all(grad.isfinite().all() for grad in grads)

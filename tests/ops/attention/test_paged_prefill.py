"""`paged_attention` with `cu_seq_q`. Unused slots, table entries and query rows hold NaN or -1."""

import pytest
import torch
from support import INF, NAN, bits, thorough
from support.attention import assert_close, assert_decodes, exact_paged, paged, slots

import softfuse

LENGTHS, QUERIES = [200, 0, 1, 45, 9, 70], [70, 0, 1, 4, 0, 1]
"""A prefill chunk, an unused entry, a first token, draft tokens, a sequence that waits, and a decode step."""


def attend(*arguments, **options):
    return softfuse.paged_attention(*arguments[:5], cu_seq_q=arguments[5], return_lse=True, **options)


def every_option(device):
    return {"window": 21, "softcap": 2.0, "scale": 0.5, "sinks": torch.randn(4, device=device)}


def test_chunks_drafts_and_decodes_in_one_call(unmasked_device):
    assert_decodes(*paged(unmasked_device, LENGTHS, queries=QUERIES, spare=3))


def test_few_queries_over_many_keys(unmasked_device):
    assert_decodes(*paged(unmasked_device, [600, 3], heads=(2, 1), queries=[3, 2]))


@pytest.mark.parametrize("page", [3, thorough(1), thorough(64), thorough(200)])
def test_any_page_size(unmasked_device, page):
    assert_decodes(*paged(unmasked_device, [5, 203], page, queries=[5, 20]))


@pytest.mark.thorough
@pytest.mark.parametrize(("heads", "dim"), [((1, 1), 80), ((6, 2), 128), ((20, 1), 256)], ids=str)
def test_heads_and_dims(unmasked_device, heads, dim):
    assert_decodes(*paged(unmasked_device, [170, 9], 16, dim, torch.bfloat16, heads, queries=[40, 2]))


def test_float32_and_any_strides(attention_device):
    q, k, v, *indices = paged(attention_device, [40, 9], dim=32, dtype=torch.float32, queries=[7, 2])
    k, v = (cache.transpose(1, 2).contiguous().transpose(1, 2) for cache in (k, v[..., :16]))
    q, *indices = (torch.stack([x, -x], -1)[..., 0] for x in (q, *(x.long() for x in indices)))
    assert_decodes(q, k, v, *indices)


@pytest.mark.parametrize(("window", "expected"), [(None, [2, 2.5]), (3, [3, 4])])
def test_fewer_queries_than_keys_align_bottom_right(unmasked_device, window, expected):
    cache = torch.full((3, 4, 2, 32), NAN, dtype=torch.float16)
    cache[2], cache[0, :2] = 0, 0
    cache[2, :, :, 16:], cache[0, :2, :, 16:] = torch.arange(6.0)[:, None, None].split(4)
    indices = (torch.tensor(x, dtype=torch.int32, device=unmasked_device) for x in ([[2, 0]], [6], [0, 2]))
    k, v = cache.to(unmasked_device).split(16, -1)
    output, _ = attend(k.new_zeros(2, 4, 16), k, v, *indices, window=window)
    assert output[:, 0, 0].tolist() == pytest.approx(expected, rel=1e-3)


def assert_reads_only_the_window(device):
    """The first query's window starts at token 110, within a page. The first two rows belong to no sequence."""
    q, k, v, table, lengths, cu_q = paged(device, [2, 150, 9, 0], queries=[2, 20, 9, 2], spare=2)
    table, lengths, cu_q, q[:2] = table[1:], lengths[1:], cu_q[1:], NAN
    for cache in (k, v):
        cache[table[0, 6], :14] = NAN
    table[0, :6], lengths[2] = -1, -5
    assert_decodes(q, k, v, table, lengths, cu_q, **every_option(device))


def test_every_option_with_freed_pages_and_rows_that_have_no_keys(unmasked_device):
    assert_reads_only_the_window(unmasked_device)


def test_both_forms_of_the_reference(either_form):
    assert_reads_only_the_window("cpu")
    assert_decodes(*paged("cpu", LENGTHS, dtype=torch.float64, queries=QUERIES, spare=3))


def assert_a_later_nan_is_not_seen(device, role):
    arguments = paged(device, [50, 9], queries=[20, 3])
    truth, slot = exact_paged(*arguments), slots(arguments[3][0], 50, 16)[42]
    arguments[role][slot // 16, slot % 16] = NAN
    found, clean = attend(*arguments), [*range(12), 20, 21, 22]
    assert_close([x[clean] for x in found], [x[clean] for x in truth])
    assert found.output[12:20].isnan().all()


@pytest.mark.parametrize("role", [1, 2], ids=["key", "value"])
def test_a_nan_does_not_reach_an_earlier_query(unmasked_device, role):
    assert_a_later_nan_is_not_seen(unmasked_device, role)


@pytest.mark.parametrize("role", [1, 2], ids=["key", "value"])
def test_the_reference_keeps_a_nan_from_earlier_queries(either_form, role):
    assert_a_later_nan_is_not_seen("cpu", role)


def assert_faults_stay_in_their_sequence(device):
    """The middle sequence has the queries 3 to 12, at its tokens 30 to 39. Its third page starts at token 32."""
    q, k, v, *indices = paged(device, [16, 40, 3], width=3, queries=[3, 10, 1])
    truth, others = exact_paged(q, k, v, *indices), [0, 1, 2, 13]
    for fault in (-1, len(k), 2**32, "long", "huge", "short"):
        table, lengths, cu_q = (x.long() for x in indices)
        if isinstance(fault, int):
            table[1, 2] = fault
        else:
            lengths[1] = {"long": 49, "huge": 2**32 + 40, "short": 4}[fault]
        found = attend(q, k, v, table, lengths, cu_q)
        assert_close([x[others] for x in found], [x[others] for x in truth])
        if fault == "short":
            assert_close(found, exact_paged(q, k, v, table, lengths, cu_q))
        else:
            assert all(x[5 if isinstance(fault, int) else 3 : 13].isnan().all() for x in found), fault


def test_a_bad_page_or_length_that_the_host_cannot_see(unmasked_device, values_unseen):
    assert_faults_stay_in_their_sequence(unmasked_device)


def test_the_reference_meets_such_faults_sequence_by_sequence(values_unseen):
    with softfuse.batch_invariant():
        assert_faults_stay_in_their_sequence("cpu")


def test_wild_boundaries_cause_no_stray_access(unmasked_device, values_unseen):
    """The results mean nothing. The calls must end, write only to `out`, and not spoil the next call."""
    q, k, v, table, lengths, cu_q = (
        x if x.is_floating_point() else x.long() for x in paged(unmasked_device, [16, 40, 9], queries=[4, 4, 4])
    )
    buffer = q.new_full((3, *q.shape), 7.0)
    for wild in ([5, 2, 9, 1], [-7, 3, 2**31 - 1, 4], [2**40, -(2**62), 2**63 - 1, -(2**63)], [0, 12, 0, 12]):
        attend(q, k, v, table, lengths, torch.tensor(wild, device=unmasked_device), out=buffer[1])
    assert (buffer[::2] == 7).all()
    assert_decodes(q, k, v, table, lengths, cu_q)


def test_no_sequences_no_tokens_and_no_pages(attention_device):
    q, k, v, table, lengths, cu_q = paged(attention_device, [7], queries=[2])
    assert attend(q[:0], k, v, table, lengths, cu_q * 0).output.shape == (0, 4, 16)
    for arguments in ((k, v, table[:0], lengths[:0], cu_q[:1]), (k[:0], v[:0], table[:, :0], lengths * 0, cu_q)):
        output, lse = attend(q, *arguments)
        assert not output.any()
        assert (lse == -INF).all()


def test_out_may_be_the_query(unmasked_device):
    """The second sequence's scores overflow a fixed reference, so a kernel may want to read its queries twice."""
    q, k, *rest = paged(unmasked_device, [45, 170], queries=[4, 20], spare=2)
    q[4:24, :, 0], k[rest[1][1, 9], :, :, 0] = 4.0, 200.0
    expected = assert_decodes(q, k, *rest, slack=5)
    found = attend(q, k, *rest, out=q)
    assert found.output is q
    assert_close(found, [x.double() for x in expected])


def test_batch_invariance(unmasked_device):
    q, k, v, table, lengths, cu_q = paged(unmasked_device, [90, 600, 5], heads=(2, 1), queries=[70, 3, 1])
    with softfuse.batch_invariant():
        together = attend(q, k, v, table, lengths, cu_q)
        alone = attend(q[70:73], k, v, table[1:2, :38], lengths[1:2], cu_q[1:3] - 70)
    assert all(torch.equal(bits(x[70:73]), bits(y)) for x, y in zip(together, alone, strict=True))


def test_gradients_come_from_the_formula(either_form):
    q, k, v, *indices = paged("cpu", [5, 0, 2], 2, 3, torch.float64, (2, 1), queries=[3, 1, 2], spare=1)
    leaves = [x.nan_to_num().requires_grad_() for x in (q, k, v)]
    assert torch.autograd.gradcheck(lambda *x: attend(*x, *indices).output, leaves, fast_mode=True)
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    grads = torch.autograd.grad(attend(*leaves, *indices).output.square().sum(), leaves)
    assert all(grad.isfinite().all() for grad in grads)

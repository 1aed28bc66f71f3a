"""Inputs for attention, and comparisons with float64."""

from itertools import accumulate, pairwise

import torch

import softfuse
from softfuse.lab import accuracy
from support import INF, NAN, kept

TOLERANCE = {torch.float16: 8e-4, torch.bfloat16: 6e-3, torch.float32: 4e-6, torch.float64: 1e-13}
"""Limits on the error's relative norm. In 16 bits, the probabilities are rounded once and the result once."""


def inputs(device, queries, keys, dim=16, dtype=torch.float16, heads=(2, 1), batch=1, value_dim=None):
    """Query, key and value, as transposed views of (batch, tokens, heads, dim)."""
    shapes = ((queries, heads[0], dim), (keys, heads[1], dim), (keys, heads[1], value_dim or dim))
    return [torch.randn(batch, *shape).to(device, dtype).transpose(1, 2) for shape in shapes]


def exact(query, key, value, attn_mask=None, is_causal=False, align="top_left", window=None, **options):
    scores = torch.empty(*query.shape[:-1], key.shape[-2], device=query.device)
    keep = kept(scores, -1, attn_mask, is_causal or window is not None, align)
    if window is not None:
        keep = keep.triu((key.shape[-2] - query.shape[-2] if align == "bottom_right" else 0) - window + 1)
    bias = attn_mask if attn_mask is not None and attn_mask.is_floating_point() else None
    return accuracy.attention(query, key, value, keep, bias=bias, **options)


def assert_close(found, truth, slack=1.0):
    """Compares an (output, lse) pair with the exact pair."""
    (output, lse), tolerance = found, TOLERANCE[found[0].dtype]
    assert accuracy.norm_error(output, truth[0].detach()) <= slack * tolerance
    assert lse.dtype == torch.promote_types(output.dtype, torch.float32)
    assert accuracy.error("logsumexp", lse, truth[1].detach()) <= slack * TOLERANCE[lse.dtype]


def gradients(results, leaves, upstream):
    """The gradients through both the output and the lse. The lse of an empty row is left out."""
    output, lse = results
    loss = (output * upstream[0]).sum() + (lse.masked_fill(lse == -INF, 0.0) * upstream[1]).sum()
    return torch.autograd.grad(loss, leaves)


def with_gradients(q, k, v, **options):
    """The output, and the gradients of its sum."""
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    output = softfuse.attention(*leaves, **options)
    return output, *torch.autograd.grad(output, leaves, torch.ones_like(output))


def assert_attends(query, key, value, backward=True, slack=1.0, **options):
    """Checks the output, the lse, and the gradients through both, including those of options that require one."""
    learnt = {name: x for name, x in options.items() if torch.is_tensor(x) and x.requires_grad}
    leaves = [x.detach().requires_grad_(backward) for x in (query, key, value)]
    found = softfuse.attention(*leaves, enable_gqa=True, return_lse=True, **options)
    doubles = [x.detach().double().requires_grad_() for x in (*leaves, *learnt.values())]
    truth = exact(*doubles[:3], **options | dict(zip(learnt, doubles[3:], strict=True)))
    assert found.output.dtype == query.dtype
    assert_close(found, truth, slack)
    if backward:
        upstream = [torch.randn(x.shape).to(x) for x in found]
        ours, theirs = gradients(found, [*leaves, *learnt.values()], upstream), gradients(truth, doubles, upstream)
        for name, grad, true in zip(("query", "key", "value", *learnt), ours, theirs, strict=True):
            assert accuracy.norm_error(grad, true) <= 1.5 * slack * TOLERANCE[query.dtype], name
    return found


def boundaries(device, lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def _tokens(device, lengths, spare, heads, dim, dtype):
    """Random rows for these sequences, followed by `spare` rows of NaN."""
    return torch.cat([torch.randn(sum(lengths), heads, dim), torch.full((spare, heads, dim), NAN)]).to(device, dtype)


def packed(device, q_lengths, k_lengths=None, dim=16, dtype=torch.float16, heads=(2, 1), value_dim=None, spare=0):
    """(query, key, value, cu_seq_q, cu_seq_k) for varlen_attention. The last is None without `k_lengths`.

    The `spare` rows past the last boundary hold NaN.
    """
    keys = q_lengths if k_lengths is None else k_lengths
    shapes = ((q_lengths, heads[0], dim), (keys, heads[1], dim), (keys, heads[1], value_dim or dim))
    tensors = [_tokens(device, lengths, spare, *shape, dtype) for lengths, *shape in shapes]
    return *tensors, boundaries(device, q_lengths), None if k_lengths is None else boundaries(device, k_lengths)


def _spans(cumulative):
    return [slice(*pair) for pair in pairwise(cumulative.tolist())]


def _outside(cumulative, tokens):
    """Which of the tokens are in no sequence."""
    positions = torch.arange(tokens, device=cumulative.device)
    return (positions < cumulative[0]) | (positions >= cumulative[-1])


def _joined(query, value_dim, spans, results):
    """The (output, lse) of all the tokens, from those of each sequence with the heads first."""
    output = query.new_zeros((*query.shape[:2], value_dim), dtype=torch.float64)
    lse = query.new_full(query.shape[:2], -INF, dtype=torch.float64)
    for rows, (own_output, own_lse) in zip(spans, results, strict=True):
        output[rows], lse[rows] = own_output.transpose(0, 1), own_lse.T
    return output, lse


def _assert_sequences_close(found, truth, cu_seq_q, slack=1.0):
    """Each sequence is compared alone, so that a long one cannot hide the error of a short one."""
    outside = _outside(cu_seq_q, len(found[0]))
    assert not found[0][outside].any()
    assert (found[1][outside] == -INF).all()
    for rows in _spans(cu_seq_q):
        if rows.stop > rows.start:
            assert_close([x[rows] for x in found], [x[rows] for x in truth], slack)


def exact_packed(query, key, value, cu_seq_q, cu_seq_k=None, **options):
    spans, results = _spans(cu_seq_q), []
    for rows, keys in zip(spans, _spans(cu_seq_q if cu_seq_k is None else cu_seq_k), strict=True):
        alone = [x.transpose(0, 1) for x in (query[rows], key[keys], value[keys])]
        results.append(exact(*alone, **{"align": "bottom_right"} | options))
    return _joined(query, value.shape[2], spans, results)


def assert_attends_packed(query, key, value, cu_seq_q, cu_seq_k=None, backward=True, slack=1.0, **options):
    """Like `assert_attends`. The rows outside the boundaries get an upstream gradient of NaN, which must be ignored."""
    learnt = {name: x for name, x in options.items() if torch.is_tensor(x) and x.requires_grad}
    leaves = [x.detach().requires_grad_(backward) for x in (query, key, value)]
    found = softfuse.varlen_attention(*leaves, cu_seq_q, cu_seq_k, return_lse=True, **options)
    doubles = [x.detach().double().requires_grad_() for x in (*leaves, *learnt.values())]
    truth = exact_packed(*doubles[:3], cu_seq_q, cu_seq_k, **options | dict(zip(learnt, doubles[3:], strict=True)))
    assert found.output.dtype == query.dtype
    assert found.lse.is_contiguous()
    _assert_sequences_close(found, truth, cu_seq_q, slack)
    if backward:
        upstream = [torch.randn(x.shape).to(x) for x in found]
        upstream[1].masked_fill_(truth[1] == -INF, 0.0)
        theirs = gradients(truth, doubles, upstream)
        for x in upstream:
            x[_outside(cu_seq_q, len(query))] = NAN
        ours = torch.autograd.grad(found, [*leaves, *learnt.values()], upstream)
        for name, grad, true in zip(("query", "key", "value", *learnt), ours, theirs, strict=True):
            assert accuracy.norm_error(grad, true) <= 1.5 * slack * TOLERANCE[query.dtype], name
        for grad, cumulative in zip(ours, (cu_seq_q, cu_seq_k, cu_seq_k), strict=False):
            assert not grad[_outside(cu_seq_q if cumulative is None else cumulative, len(grad))].any()
    return found


def paged(
    device, lengths, page=16, dim=16, dtype=torch.float16, heads=(4, 2), width=None, queries=None, cache_dtype=None,
    spare=0,
):  # fmt: skip
    """Arguments for paged_attention. K and V share a buffer, pages are shuffled, and unused entries are NaN or -1.

    With `queries`, a count for each sequence, `cu_seq_q` follows as a sixth item, and the query ends in `spare` rows of
    NaN. `exact_paged` and `assert_decodes` take `cu_seq_q` in that position too.
    """
    counts = [-(-length // page) for length in lengths]
    order = torch.randperm(sum(counts) + 2)
    cache = torch.full((len(order) * page, heads[1], 2 * dim), NAN)
    table = torch.full((len(lengths), width or max(counts) + 1), -1, dtype=torch.int32)
    for row, length, pages in zip(table, lengths, order.split([*counts, 2]), strict=False):
        row[: len(pages)] = pages
        cache[slots(row, length, page)] = torch.randn(length, heads[1], 2 * dim)
    key, value = cache.to(cache_dtype or dtype).to(device).view(-1, page, heads[1], 2 * dim).split(dim, -1)
    query = _tokens(device, [len(lengths)] if queries is None else queries, spare, heads[0], dim, dtype)
    arguments = (query, key, value, table.to(device), torch.tensor(lengths, dtype=torch.int32, device=device))
    return arguments if queries is None else (*arguments, boundaries(device, queries))


def slots(row, length, page):
    positions = torch.arange(length, device=row.device)
    return row[positions // page].long() * page + positions % page


def exact_paged(query, key, value, table, lengths, cu_seq_q=None, window=None, k_scale=None, v_scale=None, **options):
    spans, results = _spans(torch.arange(len(query) + 1) if cu_seq_q is None else cu_seq_q), []
    factors = [torch.as_tensor(1.0 if x is None else x, dtype=torch.float64) for x in (k_scale, v_scale)]
    for rows, row, length in zip(spans, table, lengths.clamp(min=0).tolist(), strict=True):
        q, page = query[rows].transpose(0, 1), key.shape[1]
        used = slots(row, length if q.shape[1] else 0, page)
        used = used if window is None else used[max(length - q.shape[1] + 1 - window, 0) :]
        k, v = (
            cache[used // page, used % page].double().transpose(0, 1) * factor.to(query.device).reshape(-1, 1, 1)
            for cache, factor in zip((key, value), factors, strict=True)
        )
        results.append(exact(q, k, v, is_causal=True, align="bottom_right", window=window, **options))
    return _joined(query, value.shape[3], spans, results)


def assert_decodes(query, key, value, table, lengths, cu_seq_q=None, slack=1.0, **options):
    arguments = (query, key, value, table, lengths)
    found = softfuse.paged_attention(*arguments, cu_seq_q=cu_seq_q, return_lse=True, **options)
    truth = exact_paged(*arguments, cu_seq_q, **options)
    assert found.output.dtype == query.dtype
    cumulative = boundaries(query.device, [1] * len(query)) if cu_seq_q is None else cu_seq_q
    _assert_sequences_close(found, truth, cumulative, slack)
    return found

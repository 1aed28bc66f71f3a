"""Inputs for attention, and comparisons with float64."""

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


def paged(device, lengths, page=16, dim=16, dtype=torch.float16, heads=(4, 2), width=None):
    """Arguments for paged_attention. K and V share a buffer, pages are shuffled, and unused entries are NaN or -1."""
    counts = [-(-length // page) for length in lengths]
    order = torch.randperm(sum(counts) + 2)
    cache = torch.full((len(order) * page, heads[1], 2 * dim), NAN)
    table = torch.full((len(lengths), width or max(counts) + 1), -1, dtype=torch.int32)
    for row, length, pages in zip(table, lengths, order.split([*counts, 2]), strict=False):
        row[: len(pages)] = pages
        cache[slots(row, length, page)] = torch.randn(length, heads[1], 2 * dim)
    key, value = cache.to(device, dtype).view(-1, page, heads[1], 2 * dim).split(dim, -1)
    query = torch.randn(len(lengths), heads[0], dim).to(device, dtype)
    return query, key, value, table.to(device), torch.tensor(lengths, dtype=torch.int32, device=device)


def slots(row, length, page):
    positions = torch.arange(length, device=row.device)
    return row[positions // page].long() * page + positions % page


def exact_paged(query, key, value, table, lengths, window=None, **options):
    results = []
    for q, row, length in zip(query, table, lengths.tolist(), strict=True):
        used = slots(row, length, key.shape[1])[-(window or length) :]
        k, v = (cache[used // key.shape[1], used % key.shape[1]].transpose(0, 1) for cache in (key, value))
        results.append([x[:, 0] for x in exact(q[:, None], k, v, **options)])
    return [torch.stack(each) for each in zip(*results, strict=True)]


def assert_decodes(*arguments, **options):
    found = softfuse.paged_attention(*arguments, return_lse=True, **options)
    truth = exact_paged(*arguments, **options)
    for sequence in range(len(arguments[0])):
        assert_close([x[sequence] for x in found], [x[sequence] for x in truth])
    return found

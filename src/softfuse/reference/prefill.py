"""The reference for paged attention with several queries in a sequence. Like `packed`, it has two forms."""

import math

import torch
from torch import Tensor

from softfuse.core.attention import Attention, Keys
from softfuse.core.call import Tensors
from softfuse.core.tensors import is_recording
from softfuse.reference import attention, decoding, factories, packed


def by_sequence(call: Attention, tensors: Tensors, wide: torch.dtype) -> list[Tensor]:
    """Gathers each sequence's keys and runs dense attention on them. It reads the boundaries and the lengths."""
    query, table = tensors["query"].permute(2, 1, 0, 3), tensors["table"]
    before, *inside, after = query.split(packed.split_sizes(tensors["cu_seq_q"], query.shape[2]), 2)
    dense = call._replace(keys=Keys.DENSE, causal="bottom_right")
    sinks = {"sinks": tensors["sinks"].to(wide)} if "sinks" in tensors else {}

    def attend(queries: Tensor, row: Tensor, length: int, sinks: Tensors) -> list[Tensor]:
        first = 0 if call.window is None else max(length - queries.shape[2] + 1 - call.window, 0)
        alone = {"query": queries.to(wide).clone(memory_format=torch.contiguous_format), **sinks}
        return attention.forward(dense, alone | _gathered(tensors, row, first, length, wide))[:2]

    no_pages, capacity = table.new_empty((0,)), table.shape[1] * tensors["key"].shape[2]
    results = [attend(before, no_pages, 0, {})]
    for queries, row, length in zip(inside, table, tensors["lengths"].tolist(), strict=True):
        if queries.shape[2] and length > capacity:
            results.append([torch.full_like(x, math.nan) for x in attend(queries, row, 0, {})])
        elif queries.shape[2]:
            results.append(attend(queries, row, max(length, 0), sinks))
    results.append(attend(after, no_pages, 0, {}))
    output, lse = (torch.cat(each, 2).transpose(0, 2).contiguous() for each in zip(*results, strict=True))
    return [output * call.v_scale, lse]


def _gathered(tensors: Tensors, row: Tensor, first: int, stop: int, wide: torch.dtype) -> Tensors:
    """The keys and values of a range of one sequence's tokens. Those of a page outside the cache are NaN."""
    pages, _, page, _ = tensors["key"].shape
    positions = factories.arange(row, stop - first) + first
    page_ids = row[positions // page].long()[None]
    is_valid = (page_ids >= 0) & (page_ids < pages)
    place = (page_ids.where(is_valid, 0), positions[None] % page)
    return {role: decoding.gather(tensors, role, *place, is_valid, math.nan, wide) for role in ("key", "value")}


def by_token(call: Attention, tensors: Tensors, wide: torch.dtype) -> list[Tensor]:
    """Makes each token a decode step of its own, a slab of tokens at a time. The host reads nothing."""
    query, table = tensors["query"], tensors["table"]
    (tokens, heads, _, _), capacity = query.shape, table.shape[1] * tensors["key"].shape[2]
    place, later = packed.locate(tensors["cu_seq_q"], tokens)
    lengths = packed.of_tokens(tensors["lengths"].long().clamp(min=0), place)
    lengths = lengths.where(lengths > capacity, lengths - later)  # A length past the table stays so for every query.

    if is_recording():
        slabs = [slice(None)]
    else:
        keys = max(min(capacity, call.window or capacity), decoding.SLAB_TOKENS)
        step = max(attention.max_scores(query) // max(heads * keys, table.shape[1], 1), 1)
        slabs = [slice(first, first + step) for first in range(0, max(tokens, 1), step)]
    results = []
    for rows in slabs:
        steps = {"query": query[rows], "table": packed.of_tokens(table, place[rows]), "lengths": lengths[rows]}
        results.append(decoding.paged(call, tensors | steps, wide))
    output, lse = (torch.cat(each) for each in zip(*results, strict=True))
    return [output, lse.masked_fill(packed.is_outside(tensors["cu_seq_q"], place)[:, None, None], -math.inf)]

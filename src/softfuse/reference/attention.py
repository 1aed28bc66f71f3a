"""Attention and its gradient, one slab of queries at a time, so that memory is linear in the sequence length.

Besides a dense call's roles it takes "first_key" and "stop_key", of shape (queries, 1): each query's range of keys.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from softfuse.core.attention import Attention, has_additive_mask
from softfuse.core.call import Tensors
from softfuse.core.tensors import is_recording
from softfuse.reference import factories
from softfuse.reference.state import weigh

SLAB_SCORES = 2**22
GPU_SLAB_SCORES = 2**25
MIN_SLAB_QUERIES = 16


class Softmax(NamedTuple):
    probabilities: Tensor
    lse: Tensor
    """The logsumexp. This field and those below have a last dim of size 1."""
    sink: Tensor | None
    """The probability that goes to the attention sink."""
    maximum: Tensor
    total: Tensor
    """The denominator, once the maximum has been subtracted."""


def softmax(logits: Tensor, sinks: Tensor | None = None) -> Softmax:
    """The softmax along the last dim. An empty row gives zeros, an lse of -inf, and derivatives of zero."""
    keys = logits.shape[-1]
    if sinks is not None or keys == 0:
        logits = with_sinks(logits, sinks)
    top, weights = weigh(logits, -1)[:2]
    total, lse = denominator(top, weights.sum(-1, keepdim=True))
    probabilities = weights / total
    return Softmax(probabilities[..., :keys], lse, None if sinks is None else probabilities[..., keys:], top, total)


def with_sinks(logits: Tensor, sinks: Tensor | None) -> Tensor:
    """Appends the sinks to the logits as one more column, which is -inf if there are no sinks."""
    column = logits.new_full((), -math.inf) if sinks is None else sinks[:, None, None].to(logits.dtype)
    return torch.cat([logits, column.expand(*logits.shape[:-1], 1)], -1)


def denominator(top: Tensor, total: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the softmax's denominator, which is 1 for an empty row, and the lse."""
    is_empty = total == 0
    total = total.masked_fill(total.isinf(), math.nan).masked_fill(is_empty, 1.0)
    return total, (top + total.log()).masked_fill(is_empty, -math.inf)


def scale_of(call: Attention, query: Tensor) -> Tensor | float:
    """The scale of the scores. A traced or exported graph computes the default, so that it follows the head dim."""
    if call.scale is None and is_recording():
        return query.new_ones((query.shape[-1],)).sum().clamp(min=1).rsqrt()
    return call.scale_for(query.shape[-1])


def capped(call: Attention, scores: Tensor) -> tuple[Tensor, Tensor | float]:
    """The scores after the softcap, and the softcap's derivative."""
    if call.softcap is None:
        return scores, 1.0
    tanh = torch.tanh(scores / call.softcap)
    return tanh * call.softcap, 1 - tanh.square()


class _Slab(NamedTuple):
    rows: slice
    columns: slice
    softmax: Softmax
    keep: Tensor | None
    slope: Tensor | float
    """The derivative of the logits with respect to q·k."""
    dropout_scale: Tensor | None
    """The factor that dropout applies to each probability: 0 or 1 / (1 - p)."""

    def after_dropout(self, x: Tensor) -> Tensor:
        return x if self.dropout_scale is None else x * self.dropout_scale


def forward(call: Attention, tensors: Tensors) -> list[Tensor]:
    """The output, the lse and the state, as `core.attention.SAVED` defines them."""
    tensors, outputs, lses, states = _sanitised(call, tensors), [], [], []
    for slab in _slabs(call, tensors):
        outputs.append(grouped(slab.after_dropout(slab.softmax.probabilities), tensors["value"][:, :, slab.columns]))
        lses.append(slab.softmax.lse[..., 0])
        states.append(torch.cat([slab.softmax.maximum, slab.softmax.total.detach().log2()], -1))
    state = torch.cat(states[::-1], 2)
    if call.defers_scale(has_additive_mask(tensors)):
        state = torch.cat([state[..., :1] / scale_of(call, tensors["query"]), state[..., 1:]], -1)
    return [torch.cat(outputs[::-1], 2), torch.cat(lses[::-1], 2), state]


def backward(call: Attention, tensors: Tensors) -> list[Tensor]:
    """The gradients. They are computed from the inputs alone, so that they can be differentiated again."""
    tensors, wanted = _sanitised(call, tensors), call.wanted
    query, key, value, grad = (tensors[role] for role in ("query", "key", "value", "grad"))
    sums: Tensors = {}

    def add(role: str, rows: slice, columns: slice, part: Tensor) -> None:
        if role not in sums:
            sums[role] = part.new_zeros(tensors[role].shape)
        target = sums[role] if role == "sinks" else _submatrix(sums[role], rows, columns)
        target.add_(part.sum_to_size(target.shape))

    for slab in _slabs(call, tensors):
        rows, columns, (p, _, sink, _, _), whole = slab.rows, slab.columns, slab.softmax, slice(None)
        do = _submatrix(grad, rows, whole)
        dp = slab.after_dropout(grouped(do, value[:, :, columns].mT))
        if "first_key" in tensors and slab.keep is not None:
            # A NaN must not reach another sequence through 0 * NaN. One in `do` moves to the kept probabilities.
            finite = do.isfinite().all(-1, keepdim=True)
            p, dp, do = p.where(finite, math.nan).where(slab.keep, 0.0), dp.where(slab.keep, 0.0), do.where(finite, 0.0)
        mean = (p * dp).sum(-1, keepdim=True)
        if "grad_lse" in tensors:
            mean = mean - _submatrix(tensors["grad_lse"].unsqueeze(3), rows, whole)
        dz = p * (dp - mean) if slab.keep is None else (p * (dp - mean)).where(slab.keep, 0.0)
        # The softcap's slope is NaN for a masked score that is NaN.
        ds = dz * slab.slope if slab.keep is None or call.softcap is None else (dz * slab.slope).where(slab.keep, 0.0)
        if "query" in wanted:
            add("query", rows, whole, grouped(ds, key[:, :, columns]))
        if "key" in wanted:
            q = query[:, :, rows]  # A fully masked query may be non-finite.
            add("key", columns, whole, _by_key_head(ds, key).mT @ _by_key_head(q.where(q.isfinite(), 0.0), key))
        if "value" in wanted:
            add("value", columns, whole, _by_key_head(slab.after_dropout(p), value).mT @ _by_key_head(do, value))
        if "mask" in wanted:
            add("mask", rows, columns, dz)
        if "sinks" in wanted and sink is not None:
            add("sinks", whole, whole, -(sink * mean).sum((0, 2, 3)))
    return [sums[role] for role in wanted]


def _sanitised(call: Attention, tensors: Tensors) -> Tensors:
    """Zeroes non-finite keys and values, since a masked NaN would leak through 0 * NaN.

    The added role "non_finite" marks them, so that a query that does attend to one still gets NaN.
    """
    if call.causal is None and "mask" not in tensors and "first_key" not in tensors:
        return tensors
    tensors, heads, flags = dict(tensors), tensors["query"].shape[1], []
    for role in ("key", "value"):
        finite = tensors[role].isfinite().all(-1, keepdim=True)
        tensors[role] = tensors[role].where(finite, 0.0)
        flags.append(finite.transpose(2, 3).repeat_interleave(heads // finite.shape[1], 1))
    return {**tensors, "non_finite": ~(flags[0] & flags[1])}


def max_scores(query: Tensor) -> int:
    """The number of scores that a slab should have at most."""
    return SLAB_SCORES if query.is_cpu else GPU_SLAB_SCORES


def _slabs(call: Attention, tensors: Tensors) -> Iterator[_Slab]:
    """Yields the slabs, last queries first. Under causality theirs is the largest, so the others reuse its memory."""
    (batch, heads, queries, _), keys = tensors["query"].shape, tensors["key"].shape[2]
    if is_recording():
        yield _slab(call, tensors, slice(0, queries), slice(0, keys))
        return
    low, high = call.band(queries, keys)
    step = max(max_scores(tensors["query"]) // max(batch * heads * keys, 1), MIN_SLAB_QUERIES)
    for first in reversed(range(0, max(queries, 1), step)):
        stop = min(first + step, queries)
        start = min(max(first + low, 0), keys)
        yield _slab(call, tensors, slice(first, stop), slice(start, min(max(stop + high, start), keys)))


def _slab(call: Attention, tensors: Tensors, rows: slice, columns: slice) -> _Slab:
    query, keep, dropout_scale = tensors["query"], None, None
    scale = scale_of(call, query)
    logits, slope = capped(call, grouped(query[:, :, rows], tensors["key"][:, :, columns].mT) * scale)
    if "first_key" in tensors:
        j = factories.arange(query, columns.stop - columns.start) + columns.start
        keep = (j >= tensors["first_key"][rows]) & (j < tensors["stop_key"][rows])
    elif call.causal is not None:
        i, j = (factories.arange(query, span.stop - span.start) + span.start for span in (rows, columns))
        distance = i[:, None] - j + (tensors["key"].shape[2] - query.shape[2] if call.causal == "bottom_right" else 0)
        keep = distance >= 0 if call.window is None else (distance >= 0) & (distance < call.window)
    if "mask" in tensors:
        mask = tensors["mask"] if is_recording() else _submatrix(tensors["mask"], rows, columns)
        if mask.is_floating_point():
            logits, mask = logits + mask.to(logits.dtype), mask != -math.inf
        keep = mask if keep is None else keep & mask
    if keep is not None:
        logits = logits.masked_fill(tensors["non_finite"][..., columns], math.nan).where(keep, -math.inf)
        # The logits have inherited the mask's strides, and the order of summation depends on the strides.
        logits = logits.contiguous()
    if call.dropout:
        draws = _hash32(tensors["query_noise"][:, :, rows] ^ tensors["key_noise"][..., columns])
        dropout_scale = (draws >= round(call.dropout * 2**32)).to(logits.dtype) / (1 - call.dropout or 1)
    return _Slab(rows, columns, softmax(logits, tensors.get("sinks")), keep, slope * scale, dropout_scale)


def _hash32(bits: Tensor) -> Tensor:
    """Hashes a query's seed XOR a key's seed, so that the backward pass can regenerate the same dropout mask."""
    for multiplier in (0x21F0AAAD, 0x735A2D97):
        bits = (bits ^ bits.bitwise_right_shift(15)) * multiplier & 0xFFFFFFFF
    return bits ^ bits.bitwise_right_shift(15)


def _submatrix(tensor: Tensor, rows: slice, columns: slice) -> Tensor:
    """The tensor's part within these rows and columns. A dim of size 1 broadcasts, unless the part is empty."""
    for dim, span in ((2, rows), (3, columns)):
        if span.start is not None:
            size = span.stop - span.start
            tensor = tensor.narrow(dim, *((0, min(size, 1)) if tensor.shape[dim] == 1 else (span.start, size)))
    return tensor


def _by_key_head(x: Tensor, key: Tensor) -> Tensor:
    """Reshapes x so that the rows of all the query heads that share a KV head follow one another."""
    batch, heads, rows, columns = x.shape
    return x.reshape(batch, key.shape[1], heads // key.shape[1] * rows, columns)


def grouped(x: Tensor, shared: Tensor) -> Tensor:
    """`x @ shared` with grouped heads. `shared` is not copied for each query head, nor to broadcast its batch."""
    rows = _by_key_head(x, shared)
    if is_recording() or shared.shape[0] == x.shape[0]:
        product = rows @ shared
    else:
        product = torch.einsum("bhrc,hcn->bhrn", rows, shared[0])
    return product.reshape(*x.shape[:-1], shared.shape[-1])

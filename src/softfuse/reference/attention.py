"""Attention and its gradient, over a few queries at a time, so that memory grows with the length and not its square."""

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
    """This and the remaining fields have a last dim of size 1."""
    sink: Tensor | None
    """The probability that goes to no key."""
    maximum: Tensor
    total: Tensor
    """The denominator, once the maximum has been subtracted."""


def softmax(logits: Tensor, sinks: Tensor | None = None) -> Softmax:
    """Along the last dim. An empty row gives zeros and -inf, and its derivatives are zero."""
    keys = logits.shape[-1]
    if sinks is not None or keys == 0:
        logits = with_sinks(logits, sinks)
    top, weights = weigh(logits, -1)[:2]
    total, lse = denominator(top, weights.sum(-1, keepdim=True))
    shares = weights / total
    return Softmax(shares[..., :keys], lse, None if sinks is None else shares[..., keys:], top, total)


def with_sinks(logits: Tensor, sinks: Tensor | None) -> Tensor:
    """Appends the sinks to the logits as one more column, which is -inf if there are no sinks."""
    column = logits.new_full((), -math.inf) if sinks is None else sinks[:, None, None].to(logits.dtype)
    return torch.cat([logits, column.expand(*logits.shape[:-1], 1)], -1)


def denominator(top: Tensor, total: Tensor) -> tuple[Tensor, Tensor]:
    """What to divide the weights by, and the lse."""
    is_empty = total == 0
    total = total.masked_fill(total.isinf(), math.nan).masked_fill(is_empty, 1.0)
    return total, (top + total.log()).masked_fill(is_empty, -math.inf)


def scale_of(call: Attention, query: Tensor) -> Tensor | float:
    """A recorded graph computes the default scale, so that it follows the head dim."""
    if call.scale is None and is_recording():
        return query.new_ones((query.shape[-1],)).sum().clamp(min=1).rsqrt()
    return call.scale_for(query.shape[-1])


def capped(call: Attention, scores: Tensor) -> tuple[Tensor, Tensor | float]:
    """The scores after the softcap, and the softcap's derivative."""
    if call.softcap is None:
        return scores, 1.0
    squashed = torch.tanh(scores / call.softcap)
    return squashed * call.softcap, 1 - squashed.square()


class _Slab(NamedTuple):
    rows: slice
    columns: slice
    softmax: Softmax
    keep: Tensor | None
    slope: Tensor | float
    """The derivative of the logits with respect to q·k."""
    survival: Tensor | None
    """What dropout multiplies the probabilities by."""

    def after_dropout(self, x: Tensor) -> Tensor:
        return x if self.survival is None else x * self.survival


def forward(call: Attention, tensors: Tensors) -> list[Tensor]:
    """The output, the lse and the state, as `core.attention.SAVED` defines them."""
    tensors, outputs, lses, states = _prepared(call, tensors), [], [], []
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
    tensors, wanted = _prepared(call, tensors), call.wanted
    query, key, value, grad = (tensors[role] for role in ("query", "key", "value", "grad"))
    sums: Tensors = {}

    def add(role: str, rows: slice, columns: slice, part: Tensor) -> None:
        if role not in sums:
            sums[role] = part.new_zeros(tensors[role].shape)
        target = sums[role] if role == "sinks" else _window(sums[role], rows, columns)
        target.add_(part.sum_to_size(target.shape))

    for slab in _slabs(call, tensors):
        rows, columns, (p, _, sink, _, _), whole = slab.rows, slab.columns, slab.softmax, slice(None)
        do = _window(grad, rows, whole)
        dp = slab.after_dropout(grouped(do, value[:, :, columns].mT))
        mean = (p * dp).sum(-1, keepdim=True)
        if "grad_lse" in tensors:
            mean = mean - _window(tensors["grad_lse"].unsqueeze(3), rows, whole)
        dz = p * (dp - mean) if slab.keep is None else (p * (dp - mean)).where(slab.keep, 0.0)
        ds = dz * slab.slope
        if "query" in wanted:
            add("query", rows, whole, grouped(ds, key[:, :, columns]))
        if "key" in wanted:
            q = query[:, :, rows]  # A query that keeps no key may hold anything.
            add("key", columns, whole, _by_key_head(ds, key).mT @ _by_key_head(q.where(q.isfinite(), 0.0), key))
        if "value" in wanted:
            add("value", columns, whole, _by_key_head(slab.after_dropout(p), value).mT @ _by_key_head(do, value))
        if "mask" in wanted:
            add("mask", rows, columns, dz)
        if "sinks" in wanted and sink is not None:
            add("sinks", whole, whole, -(sink * mean).sum((0, 2, 3)))
    return [sums[role] for role in wanted]


def _prepared(call: Attention, tensors: Tensors) -> Tensors:
    """Zeroes non-finite keys and values, since a masked NaN would leak through 0 * NaN.

    "non_finite" marks them, so that a query that does attend to one still gets NaN.
    """
    if call.causal is None and "mask" not in tensors:
        return tensors
    tensors, heads, flags = dict(tensors), tensors["query"].shape[1], []
    for role in ("key", "value"):
        finite = tensors[role].isfinite().all(-1, keepdim=True)
        tensors[role] = tensors[role].where(finite, 0.0)
        flags.append(finite.transpose(2, 3).repeat_interleave(heads // finite.shape[1], 1))
    return {**tensors, "non_finite": ~(flags[0] & flags[1])}


def _slabs(call: Attention, tensors: Tensors) -> Iterator[_Slab]:
    """The last queries come first. Their slab is the largest, so the others fit in the memory that it frees."""
    (batch, heads, queries, _), keys = tensors["query"].shape, tensors["key"].shape[2]
    if is_recording():
        yield _slab(call, tensors, slice(0, queries), slice(0, keys))
        return
    low, high = call.band(queries, keys)
    room = SLAB_SCORES if tensors["query"].is_cpu else GPU_SLAB_SCORES
    step = max(room // max(batch * heads * keys, 1), MIN_SLAB_QUERIES)
    for first in reversed(range(0, max(queries, 1), step)):
        stop = min(first + step, queries)
        start = min(max(first + low, 0), keys)
        yield _slab(call, tensors, slice(first, stop), slice(start, min(max(stop + high, start), keys)))


def _slab(call: Attention, tensors: Tensors, rows: slice, columns: slice) -> _Slab:
    query, keep, survival = tensors["query"], None, None
    scale = scale_of(call, query)
    logits, slope = capped(call, grouped(query[:, :, rows], tensors["key"][:, :, columns].mT) * scale)
    if call.causal is not None:
        i, j = (factories.arange(query, span.stop - span.start) + span.start for span in (rows, columns))
        behind = i[:, None] - j + (tensors["key"].shape[2] - query.shape[2] if call.causal == "bottom_right" else 0)
        keep = behind >= 0 if call.window is None else (behind >= 0) & (behind < call.window)
    if "mask" in tensors:
        mask = tensors["mask"] if is_recording() else _window(tensors["mask"], rows, columns)
        if mask.is_floating_point():
            logits, mask = logits + mask.to(logits.dtype), mask != -math.inf
        keep = mask if keep is None else keep & mask
    if keep is not None:
        logits = logits.masked_fill(tensors["non_finite"][..., columns], math.nan).where(keep, -math.inf)
        logits = logits.contiguous()  # They have taken the mask's strides, on which the order of a sum depends.
    if call.dropout:
        draws = _scrambled(tensors["query_noise"][:, :, rows] ^ tensors["key_noise"][..., columns])
        survival = (draws >= round(call.dropout * 2**32)).to(logits.dtype) / (1 - call.dropout or 1)
    return _Slab(rows, columns, softmax(logits, tensors.get("sinks")), keep, slope * scale, survival)


def _scrambled(bits: Tensor) -> Tensor:
    """A 32-bit hash. With it, the backward pass draws the same dropout from a seed for each query and each key."""
    for multiplier in (0x21F0AAAD, 0x735A2D97):
        bits = (bits ^ bits.bitwise_right_shift(15)) * multiplier & 0xFFFFFFFF
    return bits ^ bits.bitwise_right_shift(15)


def _window(tensor: Tensor, rows: slice, columns: slice) -> Tensor:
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
    """`x @ shared`, without repeating `shared` for each head, or for each sequence if it has only one."""
    rows = _by_key_head(x, shared)
    if is_recording() or shared.shape[0] == x.shape[0]:
        product = rows @ shared
    else:
        product = torch.einsum("bhrc,hcn->bhrn", rows, shared[0])
    return product.reshape(*x.shape[:-1], shared.shape[-1])

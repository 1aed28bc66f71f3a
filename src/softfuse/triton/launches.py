"""From a call's tensors to the launches that compute it. Importing this imports Triton."""

import functools
import math
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from softfuse.attending import Attending, parts_of
from softfuse.call import Tensors
from softfuse.triton import tuning
from softfuse.triton.arguments import Constants, Scaling, Sizes, View
from softfuse.triton.kernels import backward, decode, forward, merge, ranges
from softfuse.triton.plan import Plan, cdiv, padded, tiles_for
from softfuse.triton.tuning import Card, Tiles


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    tiles: Tiles | None = None

    @property
    def options(self) -> dict[str, Any]:
        tiles = self.tiles
        tuned = {"num_warps": tiles.warps, "num_stages": tiles.stages, "maxnreg": tiles.registers} if tiles else {}
        return {"enable_fp_fusion": False, **tuned}


def prefill(call: Attending, tensors: Tensors, results: Sequence[Tensor], plan: Plan) -> Iterator[Launch]:
    tiles, sizes = plan.tiles, _sizes(call, tensors)
    spans = yield from _spans(tensors, sizes, tiles, by_keys=False)
    sources = _sources(tensors, plan.card, tiles.owned, tiles.step)
    arguments = (*sources, spans, _sinks(tensors), _results(results), *sizes, Scaling.of(call, tensors))
    yield Launch(forward.softfuse_attention, plan.programs, (*arguments, _constants(tiles, tensors)), tiles)


def gradients(call: Attending, tensors: Tensors, results: Sequence[Tensor], plan: Plan) -> Iterator[Launch]:
    """The results are the gradients of query, key and value, and the terms that pass between the two kernels."""
    tiles, sizes, scaling = plan.tiles, _sizes(call, tensors), Scaling.of(call, tensors)
    dq, dk, dv, terms = map(View.of, results)
    spans = yield from _spans(tensors, sizes, tiles, by_keys=False)
    sources = _sources(tensors, plan.card, tiles.owned, tiles.step)
    saved = (View.of(tensors["output"]), _rows(tensors["state"]), _rows(tensors.get("grad_lse")))
    arguments = (*sources, spans, saved, (dq, terms), *sizes, scaling, _constants(tiles, tensors))
    yield Launch(backward.softfuse_attention_queries, plan.programs, arguments, tiles)

    tiles, sizes = (
        tiles_for("keys", call, tensors, plan.card),
        sizes._replace(together=_together(tensors, tensors["key"].shape[1])),
    )
    spans = yield from _spans(tensors, sizes, tiles, by_keys=True)
    sources = _sources(tensors, plan.card, tiles.step, tiles.owned)
    programs = sizes.batch * tensors["key"].shape[1] * cdiv(sizes.keys, tiles.owned)
    sources += [spans, _source(terms.data, plan.card, 1, tiles.step)]
    for written in ((dk, None), (None, dv)) if tiles.apart else ((dk, dv),):
        arguments = (*sources, written, *sizes, scaling, _constants(tiles, tensors))
        yield Launch(backward.softfuse_attention_keys, programs, arguments, tiles)


def decoding(call: Attending, tensors: Tensors, results: Sequence[Tensor], plan: Plan) -> Iterator[Launch]:
    query, key, value, mask = tensors["query"], tensors["key"], tensors["value"], tensors.get("mask")
    (batch, heads), (pages, key_heads, page, _) = query.shape[:2], key.shape
    if "table" in tensors:
        table, lengths = _rows(tensors["table"][:, None]), _rows(tensors["lengths"][:, None, None])
        capacity = tensors["table"].shape[1] * page
    else:
        table, lengths, capacity, page = None, None, min(call.band(1, page)[1] + 1, page), 0
    constants = _constants(plan.tiles, tensors, page, plan.workers is not None)
    parts = pending = None
    if plan.workers is not None:
        # Each state is its weighted values, its maximum and its total, and starts on a 64-byte boundary.
        parts = View.of(
            query.new_empty((2 * plan.workers, heads, 1, padded(value.shape[-1]) + 16), dtype=torch.float32)
        )
        pending = query.new_empty(2 * plan.workers, dtype=torch.int32)
    scaling, sinks, written = Scaling.of(call, tensors), _sinks(tensors), _results(results)
    inputs = (View.of(query), View.of(key), View.of(value), table, lengths, _view(mask), sinks)
    numbers = (batch, key_heads, pages, capacity, min(call.window or capacity, capacity))
    arguments = (*inputs, written, parts, pending, *numbers, scaling, constants)
    yield Launch(decode.softfuse_decode, plan.programs, arguments, plan.tiles)
    if plan.workers is not None:
        merged = (parts, pending, sinks, written, heads, scaling.unit, value.shape[-1])
        yield Launch(decode.softfuse_decode_merge, plan.workers * heads, merged)


def merging(call: Attending, tensors: Tensors, results: Sequence[Tensor], plan: Plan) -> Iterator[Launch]:
    stacks = [(View.of(out[0]), out.stride(0), _rows(lse[0]), lse.stride(0)) for out, lse in parts_of(tensors)]
    depth, _, heads, queries, dim = tensors["output0"].shape
    arguments = (tuple(stacks), _results(results), depth, heads, queries, plan.tiles.owned, dim)
    yield Launch(merge.softfuse_merge_attention, plan.programs, arguments, plan.tiles)


def _sizes(call: Attending, tensors: Tensors) -> Sizes:
    (batch, heads, queries, _), keys = tensors["query"].shape, tensors["key"].shape[2]
    return Sizes(batch, heads, queries, keys, *call.band(queries, keys), _together(tensors, heads))


def _together(tensors: Tensors, heads: int) -> int:
    """Of the `heads` that programs own, those of queries or of keys."""
    batch, key_heads, keys, dim = tensors["key"].shape
    head_bytes = max(keys, tensors["query"].shape[2]) * (dim + tensors["value"].shape[3]) * tensors["key"].itemsize
    return min(max(tuning.CACHED_BYTES // max(head_bytes, 1), 1) * heads // key_heads, batch * heads)


def _group(tensors: Tensors) -> int:
    return tensors["query"].shape[1] // tensors["key"].shape[1]


def _constants(tiles: Tiles, tensors: Tensors, page: int = 0, split: bool = False) -> Constants:
    dims = (tensors["key"].shape[-1], tensors["value"].shape[-1])
    return _wrapped(
        tiles.owned, tiles.step, tiles.stages, tiles.held, _group(tensors), *dims, "mask" in tensors, page, split
    )


@functools.cache
def _wrapped(*constants: int) -> Constants:
    return Constants(*map(tl.constexpr, constants))


def _spans(tensors: Tensors, sizes: Sizes, tiles: Tiles, by_keys: bool) -> Generator[Launch, None, View | None]:
    """Yields the launch that finds the ranges of a boolean mask, if that pays, and returns their view."""
    mask = tensors.get("mask")
    if mask is None or mask.dtype != torch.bool or sizes.queries * sizes.keys < tuning.MIN_SCANNED_SCORES:
        return None
    rows, columns = (sizes.keys, sizes.queries) if by_keys else (sizes.queries, sizes.keys)
    view = View.of(mask).transposed() if by_keys else View.of(mask)
    if by_keys and view.head and _group(tensors) > 1:  # The heads of a group share one range.
        return None
    shape = (sizes.batch if view.batch else 1, sizes.heads if view.head else 1, cdiv(rows, tiles.owned))
    spans = View.of(mask.new_empty((*shape, 16), dtype=torch.int32))
    arguments = (view, spans, shape[1], rows, columns, tiles.owned, tiles.step)
    yield Launch(ranges.softfuse_mask_spans, math.prod(shape), arguments)
    return spans


def _sources(tensors: Tensors, card: Card, queries: int, keys: int) -> list[Any]:
    """Query, key, value, the gradient if there is one, and the mask, for tiles of so many queries and keys."""
    rows = {"query": queries, "key": keys, "value": keys} | ({"grad": queries} if "grad" in tensors else {})
    sources = [_source(tensors[role], card, count, padded(tensors[role].shape[3])) for role, count in rows.items()]
    if "mask" not in tensors:
        return [*sources, None]
    mask = tensors["mask"].expand(*tensors["query"].shape[:3], tensors["key"].shape[2])
    return [*sources, _source(mask, card, queries, keys)]


def _source(tensor: Tensor, card: Card, rows: int, columns: int) -> Any:
    """A descriptor, where the copy engine can read the tensor."""
    view = View.of(tensor)
    misaligned = tensor.data_ptr() % 16 or (view.batch | view.head | view.row) * tensor.itemsize % 16
    misaligned = misaligned or rows * columns * tensor.itemsize % 128  # So would the next stage be, in shared memory.
    if not card.is_hopper or misaligned or view.column != 1 or not tensor.numel():
        return view
    return TensorDescriptor(view.data, list(tensor.shape), list(view[1:]), [1, 1, rows, columns])


def _view(tensor: Tensor | None) -> View | None:
    return None if tensor is None else View.of(tensor)


def _rows(tensor: Tensor | None) -> View | None:
    """For a value or two in each row."""
    return None if tensor is None else View.of(tensor if tensor.dim() == 4 else tensor[..., None])


def _results(results: Sequence[Tensor]) -> tuple[View | None, ...]:
    return View.of(results[0]), _rows(results[1]), _rows(results[2]) if len(results) > 2 else None


def _sinks(tensors: Tensors) -> Tensor | None:
    return tensors["sinks"].contiguous() if "sinks" in tensors else None

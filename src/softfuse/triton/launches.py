"""From a call's operands to the launches that compute it. Importing this imports Triton."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from softfuse.core.attention import Attending
from softfuse.triton import tuning
from softfuse.triton.arguments import Constants, Operand, Scaling, Sizes, View
from softfuse.triton.kernels import backward, decode, forward, merge, ranges
from softfuse.triton.plan import Plan, cdiv, padded
from softfuse.triton.program import Launch
from softfuse.triton.tuning import Tiles

SPAN_VALUES = 16
"""A range has four. With strides that are multiples of 16, the number of tiles makes no new kernel."""


class Builder:
    """The operands are the inputs by role, and the results: "output", "lse" and "state", or "query_grad" and so on."""

    def __init__(self, call: Attending, operands: dict[str, Operand], plan: Plan) -> None:
        self.call, self.operands, self.plan = call, operands, plan
        self.launches: list[Launch] = []
        self.scratch: list[Operand] = []
        kinds: dict[str, Callable[[], None]] = {
            "prefill": self._prefill,
            "backward": self._backward,
            "decode": self._decode,
            "merge": self._merge,
        }
        kinds[plan.kind]()

    def _prefill(self) -> None:
        tiles = self.plan.tiles
        inputs = (*self._sources(tiles.block_m, tiles.block_n), self._spans(tiles, by_keys=False), self._view("sinks"))
        self._add_tiled(forward.softfuse_attention, (*inputs, self._views("output", "lse", "state")), tiles, "query")

    def _backward(self) -> None:
        tiles = self.plan.tiles
        inputs = (*self._sources(tiles.block_m, tiles.block_n), self._spans(tiles, by_keys=False))
        others = (self._views("output", "state", "grad_lse"), self._views("query_grad", "terms"))
        self._add_tiled(backward.softfuse_attention_queries, (*inputs, *others), tiles, "query")

        assert self.plan.key_tiles
        tiles, terms = self.plan.key_tiles, self.operands["terms"]
        inputs = (*self._sources(tiles.block_n, tiles.block_m), self._spans(tiles, by_keys=True))
        inputs += (self._source(terms, terms.shape, 1, tiles.block_n),)
        dk, dv = self._views("key_grad", "value_grad")
        for results in ((dk, None), (None, dv)) if tiles.separate_gradients else ((dk, dv),):
            self._add_tiled(backward.softfuse_attention_keys, (*inputs, results), tiles, "key")

    def _decode(self) -> None:
        plan, (batch, heads, _, _) = self.plan, self.operands["query"].shape
        pages, key_heads, page, value_dim = self.operands["value"].shape
        if "table" in self.operands:
            capacity = self.operands["table"].shape[1] * page if pages else 0
        else:
            capacity, page = min(self.call.band(1, page)[1] + 1, page), 0
        parts = pending = None
        if plan.workers:
            # A part is its weighted values, its maximum and its total, and starts on a 64-byte boundary.
            parts = self._scratch((2 * plan.workers, heads, padded(value_dim) + 16), torch.float32).view()
            pending = self._scratch((min(batch, plan.workers), 3), torch.int32)
        *inputs, sinks = self._views("query", "key", "value", "table", "lengths", "mask", "sinks")
        results, scaling = self._views("output", "lse", "state"), self._scaling()
        numbers = (batch, key_heads, pages, capacity, min(self.call.window or capacity, capacity))
        constants = self._constants(plan.tiles, page)
        arguments = (*inputs, sinks, results, parts, pending, *numbers, scaling, constants)
        self.launches.append(Launch(decode.softfuse_decode, plan.programs, arguments, plan.tiles))
        if pending:
            merged = (parts, pending, sinks, results, heads, scaling.unit, constants)
            self.launches.append(Launch(decode.softfuse_decode_merge, pending.shape[0] * heads, merged, tuning.MERGING))

    def _merge(self) -> None:
        stacks: list[tuple[View, int, View, int]] = []
        while f"lse{len(stacks)}" in self.operands:
            outputs, lses = (self.operands[f"{role}{len(stacks)}"] for role in ("output", "lse"))
            stacks.append((outputs.view(1), outputs.strides[0], lses.view(1), lses.strides[0]))
        depth, _, heads, queries, dim = self.operands["output0"].shape
        tiles, results = self.plan.tiles, self._views("output", "lse", "state")
        arguments = (tuple(stacks), results, depth, heads, queries, tiles.block_m, dim)
        self.launches.append(Launch(merge.softfuse_merge_attention, self.plan.programs, arguments, tiles))

    def _add_tiled(self, kernel: Any, tensors: tuple[Any, ...], tiles: Tiles, owner: str) -> None:
        """A program for each tile of the `owner`'s rows."""
        query, key, value = (self.operands[role] for role in ("query", "key", "value"))
        (batch, heads, queries, dim), (_, key_heads, keys, value_dim) = query.shape, value.shape
        _, own_heads, rows, _ = self.operands[owner].shape
        cached = max(tuning.CACHED_BYTES // max(max(keys, queries) * (dim + value_dim) * key.dtype.itemsize, 1), 1)
        together = min(cached * own_heads // key_heads, batch * own_heads)
        sizes = Sizes(batch, heads, queries, keys, *self.call.band(queries, keys), together)
        arguments = (*tensors, *sizes, self._scaling(), self._constants(tiles))
        self.launches.append(Launch(kernel, batch * own_heads * cdiv(rows, tiles.block_m), arguments, tiles))

    def _spans(self, tiles: Tiles, by_keys: bool) -> View | None:
        """Adds the launch that finds the ranges of a boolean mask, if that pays."""
        (batch, heads, queries, _), (_, key_heads, keys, _) = self.operands["query"].shape, self.operands["key"].shape
        mask = self._view("mask")
        if not mask or mask.data.dtype.is_floating_point or queries * keys < tuning.MIN_SCANNED_SCORES:
            return None
        if by_keys and mask.head and heads != key_heads:  # The heads of a group would need one range.
            return None
        rows, columns = (keys, queries) if by_keys else (queries, keys)
        shape = (batch if mask.batch else 1, heads if mask.head else 1, cdiv(rows, tiles.block_m))
        spans = self._scratch((*shape, SPAN_VALUES), torch.int32).view()
        arguments = (
            mask.transposed() if by_keys else mask,
            spans,
            shape[1],
            rows,
            columns,
            tiles.block_m,
            tiles.block_n,
        )
        self.launches.append(Launch(ranges.softfuse_mask_spans, math.prod(shape), arguments))
        return spans

    def _sources(self, queries: int, keys: int) -> list[Any]:
        """Query, key, value, the gradient if there is one, and the mask, for tiles of so many queries and keys."""
        rows = {"query": queries, "key": keys, "value": keys, "grad": queries}
        tiled = [(self.operands[role], count) for role, count in rows.items() if role in self.operands]
        sources = [self._source(operand, operand.shape, count, padded(operand.shape[3])) for operand, count in tiled]
        mask, scores = self.operands.get("mask"), (*self.operands["query"].shape[:3], self.operands["key"].shape[2])
        return [*sources, mask and self._source(mask, scores, queries, keys)]

    def _source(self, operand: Operand, shape: tuple[int, ...], rows: int, columns: int) -> Any:
        """A descriptor, where the copy engine can read the tensor and put one block after another in shared memory."""
        view, size = operand.view(), operand.dtype.itemsize
        aligned = not (operand.data_ptr() | (view.batch | view.head | view.row) * size) % 16
        if self.plan.card.is_hopper and aligned and view.column == 1 and all(shape) and not rows * columns * size % 128:
            return TensorDescriptor(operand, list(shape), list(view[1:]), [1, 1, rows, columns])
        return view

    def _constants(self, tiles: Tiles, page: int = 0) -> Constants:
        (_, heads, _, dim), (_, key_heads, _, value_dim) = self.operands["query"].shape, self.operands["value"].shape
        shapes = (heads // key_heads, dim, value_dim, "mask" in self.operands, page)
        scanned = tuning.scanned_lengths(self.operands["query"].shape[0]) if self.plan.workers else 0
        return _wrapped(tiles.block_m, tiles.block_n, tiles.stages, tiles.in_registers, *shapes, scanned)

    def _scaling(self) -> Scaling:
        adds = "mask" in self.operands and self.operands["mask"].dtype.is_floating_point
        return Scaling.of(self.call.scale_for(self.operands["query"].shape[3]), self.call.softcap, adds)

    def _scratch(self, shape: tuple[int, ...], dtype: torch.dtype) -> Operand:
        self.scratch.append(Operand.contiguous(shape, dtype))
        return self.scratch[-1]

    def _view(self, role: str) -> View | None:
        return self.operands[role].view() if role in self.operands else None

    def _views(self, *roles: str) -> tuple[View | None, ...]:
        return tuple(map(self._view, roles))


@functools.cache
def _wrapped(*constants: int) -> Constants:
    return Constants(*map(tl.constexpr, constants))

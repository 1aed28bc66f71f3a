"""From a plan to its launches and their arguments. Importing this module imports Triton.

What can be decided once is decided here. Each launch then has a function that reads the rest from a `Frame`: the
scaling, and the number and strides of the keys.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from softfuse.core.attention import SAVED, Attention, Keys, stacks_of
from softfuse.core.call import Tensors
from softfuse.triton import tuning
from softfuse.triton.arguments import Constants, Sizes, View
from softfuse.triton.kernels import backward, decode, forward, merge, ranges
from softfuse.triton.plan import LengthClass, Plan, cdiv, padded
from softfuse.triton.program import Frame, KernelLaunch, strides_of
from softfuse.triton.tuning import Tiles

SPAN_VALUES = 16
"""The int32s of a mask's range. Four would do, but Triton would specialise on strides that 16 does not divide."""
EXPONENT_BITS = {torch.float8_e4m3fn: 4, torch.float8_e5m2: 5}

_Argument = Callable[[Frame], Any]


def merge_launch(operands: Tensors, plan: Plan) -> KernelLaunch:
    stacked = [role for i in range(len(stacks_of(operands))) for role in (f"output{i}", f"lse{i}")]
    strides = {role: (strides_of(operands[role], 1), strides_of(operands[role])[0]) for role in stacked}
    depth, _, heads, queries, dim = operands["output0"].shape

    def arguments(frame: Frame) -> tuple[Any, ...]:
        # Each operand of a stack is a view of its first part, and the stride from one part to the next.
        each = [(View(frame.views[role].data, *within), between) for role, (within, between) in strides.items()]
        stacks = tuple(outputs + lses for outputs, lses in zip(each[::2], each[1::2], strict=True))
        return stacks, tuple(map(frame.views.get, SAVED)), depth, heads, queries, plan.tiles.block_m, dim

    return KernelLaunch(merge.softfuse_merge_attention, plan.programs, arguments, tiles=plan.tiles)


class Builder:
    """Collects the `launches` of an attention call, and the `scratch` that they need, as meta tensors."""

    def __init__(self, call: Attention, operands: Tensors, plan: Plan, length: LengthClass) -> None:
        self._call, self._operands, self._plan, self._length = call, operands, plan, length
        self._batch, self._heads, self._queries, self._dim = operands["query"].shape
        _, self._key_heads, _, self._value_dim = operands["value"].shape
        self.launches: list[KernelLaunch] = []
        self.scratch: Tensors = {}
        {"prefill": self._prefill, "backward": self._backward, "decode": self._decode}[plan.kind]()

    def _prefill(self) -> None:
        tiles = self._plan.tiles
        inputs = (*self._sources(tiles.block_m, tiles.block_n), self._spans(tiles, by_keys=False), _view("sinks"))
        self._add_tiled(forward.softfuse_attention, (*inputs, _views(*SAVED)), tiles, "query")

    def _backward(self) -> None:
        tiles = self._plan.tiles
        rows = cdiv(self._queries, tuning.TERMS_PADDING) * tuning.TERMS_PADDING
        self._allocate("terms", (self._batch, self._heads, 3, rows), torch.float32)
        inputs = (*self._sources(tiles.block_m, tiles.block_n), self._spans(tiles, by_keys=False))
        others = (_views("output", "state", "grad_lse"), _views("query_grad", "terms"))
        self._add_tiled(backward.softfuse_attention_queries, (*inputs, *others), tiles, "query")

        assert self._plan.key_tiles
        tiles = self._plan.key_tiles
        inputs = (*self._sources(tiles.block_n, tiles.block_m), self._spans(tiles, by_keys=True))
        inputs += (self._source("terms", self.scratch["terms"].shape, None, 1, tiles.block_n),)
        separately = (("key_grad", None), (None, "value_grad"))
        for results in separately if tiles.separate_gradients else (("key_grad", "value_grad"),):
            self._add_tiled(backward.softfuse_attention_keys, (*inputs, _views(*results)), tiles, "key")

    def _decode(self) -> None:
        call, plan, batch, heads, key_heads = self._call, self._plan, self._batch, self._heads, self._key_heads
        pages, _, page, _ = self._operands["value"].shape
        is_paged, pending = call.keys is Keys.PAGED, min(batch, plan.workers or 0)
        if plan.workers:
            # A partial result is its weighted values, its maximum and its sum, and starts on a 64-byte boundary.
            self._allocate("parts", (2 * plan.workers, heads, padded(self._value_dim) + 16), torch.float32)
            self._allocate("pending", (pending, 3), torch.int32)

        def arguments(frame: Frame) -> tuple[Any, ...]:
            if is_paged:
                capacity = frame.length * page if pages else 0
            else:
                capacity = min(call.band(1, frame.length)[1] + 1, frame.length)
            views = frame.views
            inputs = map(views.get, ("query", "key", "value", "table", "lengths", "mask"))
            scales = (views.get("k_scale"), views.get("v_scale"), frame.v_scale if is_paged else None)
            scratch = (views["parts"], views["pending"].data) if plan.workers else (None, None)
            sizes = (batch, key_heads, pages, capacity, min(call.window or capacity, capacity))
            return *inputs, scales, views.get("sinks"), tuple(map(views.get, SAVED)), *scratch, *sizes, frame.scaling

        def merge_arguments(frame: Frame) -> tuple[Any, ...]:
            assert frame.scaling
            views, results = frame.views, tuple(map(frame.views.get, SAVED))
            return views["parts"], views["pending"].data, views.get("sinks"), results, heads, frame.scaling.unit

        constants = self._constants(plan.tiles, page if is_paged else 0)
        is_dependent = plan.card.capability >= tuning.DEPENDENT_LAUNCH
        launch = functools.partial(KernelLaunch, constants=constants, is_dependent=is_dependent)
        self.launches.append(launch(decode.softfuse_decode, plan.programs, arguments, tiles=plan.tiles))
        if plan.workers:
            kernel = decode.softfuse_decode_merge
            self.launches.append(launch(kernel, pending * heads, merge_arguments, tiles=tuning.MERGING))

    def _add_tiled(self, kernel: Any, operands: tuple[_Argument, ...], tiles: Tiles, owner: str) -> None:
        """Adds a launch with a program for each tile of the `owner`'s rows."""
        call, batch, heads, queries, key_heads = self._call, self._batch, self._heads, self._queries, self._key_heads
        _, own_heads, rows, _ = self._operands[owner].shape
        token_bytes = (self._dim + self._value_dim) * self._operands["key"].itemsize

        def arguments(frame: Frame) -> tuple[Any, ...]:
            keys = frame.length
            cached = max(tuning.CACHED_BYTES // max(max(keys, queries) * token_bytes, 1), 1)
            together = min(cached * own_heads // key_heads, batch * own_heads)
            sizes = Sizes(batch, heads, queries, keys, *call.band(queries, keys), together)
            return *[operand(frame) for operand in operands], *sizes, frame.scaling

        programs = batch * own_heads * cdiv(rows, tiles.block_m)
        self.launches.append(KernelLaunch(kernel, programs, arguments, self._constants(tiles), tiles))

    def _spans(self, tiles: Tiles, by_keys: bool) -> _Argument:
        """Adds the launch that finds which tiles a boolean mask keeps, if that pays. The argument is its result."""
        mask, queries = self._operands.get("mask"), self._queries
        if mask is None or mask.is_floating_point() or not self._length.scans_mask:
            return _view(None)
        by_batch, by_head, _, _ = strides_of(mask)
        if by_keys and by_head and self._heads != self._key_heads:  # The heads of a group would need one joint range.
            return _view(None)
        role, rows = ("key_spans", self._operands["key"].shape[2]) if by_keys else ("query_spans", queries)
        shape = (self._batch if by_batch else 1, self._heads if by_head else 1, cdiv(rows, tiles.block_m))
        self._allocate(role, (*shape, SPAN_VALUES), torch.int32)

        def arguments(frame: Frame) -> tuple[Any, ...]:
            view, keys = frame.views["mask"], frame.length
            view, columns = (view.transposed(), queries) if by_keys else (view, keys)
            return view, frame.views[role], shape[1], rows, columns, tiles.block_m, tiles.block_n

        self.launches.append(KernelLaunch(ranges.softfuse_mask_spans, math.prod(shape), arguments))
        return _view(role)

    def _sources(self, queries: int, keys: int) -> list[_Argument]:
        """Query, key, value, any upstream gradient, and the mask, for tiles of so many queries and keys."""
        operands, sources = self._operands, []
        for role in ("query", "key", "value", "grad") if "grad" in operands else ("query", "key", "value"):
            shape, key_dim = operands[role].shape, 2 if role in ("key", "value") else None
            sources.append(self._source(role, shape, key_dim, keys if key_dim else queries, padded(shape[3])))
        scores = (*operands["query"].shape[:3], operands["key"].shape[2])
        return [*sources, self._source("mask", scores, 3, queries, keys) if "mask" in operands else _view(None)]

    def _source(self, role: str, shape: tuple[int, ...], key_dim: int | None, rows: int, columns: int) -> _Argument:
        """A TMA descriptor where TMA can load the tensor's tiles, or else a view. Dim `key_dim` counts the keys."""
        tensor = (self._operands | self.scratch)[role]
        (batch, head, row, column), size = strides_of(tensor), tensor.itemsize
        aligned = not (tensor.data_ptr() | (batch | head | row) * size) % 16 and not rows * columns * size % 128
        if not (self._plan.card.is_hopper and aligned and column == 1 and all(shape)):
            return _view(role)
        block = [1, 1, rows, columns]

        def descriptor(frame: Frame) -> Any:
            view, sizes = frame.views[role], list(shape)
            if key_dim:
                sizes[key_dim] = frame.length
            return TensorDescriptor(view.data, sizes, list(view[1:]), block)

        return descriptor

    def _constants(self, tiles: Tiles, page: int = 0) -> Constants:
        shapes = (self._heads // self._key_heads, self._dim, self._value_dim, "mask" in self._operands, page)
        scanned = tuning.scanned_lengths(self._batch) if self._plan.workers else 0
        key, value = self._operands["key"], self._operands["value"]
        exponent_bits = EXPONENT_BITS.get(key.dtype, 0)
        paired = exponent_bits > 0 and _has_aligned_pairs(key) and _has_aligned_pairs(value)
        cache = (exponent_bits, paired, self._plan.card.capability)
        return _constexpr(tiles.block_m, tiles.block_n, tiles.stages, tiles.in_registers, *shapes, scanned, *cache)

    def _allocate(self, role: str, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.scratch[role] = torch.empty(shape, dtype=dtype, device="meta")


def _has_aligned_pairs(cache: torch.Tensor) -> bool:
    """A replay tells addresses apart only by whether 16 divides them."""
    *outer, column = strides_of(cache)
    return column == 1 and cache.data_ptr() % 16 == 0 and math.gcd(cache.shape[3], *outer) % 2 == 0


def _view(role: str | None) -> _Argument:
    """The argument is None if the call has no such operand."""
    return lambda frame: frame.views.get(role)  # type: ignore[arg-type]


def _views(*roles: str | None) -> _Argument:
    return lambda frame: tuple(map(frame.views.get, roles))  # type: ignore[arg-type]


@functools.cache
def _constexpr(*constants: int) -> Constants:
    return Constants(*map(tl.constexpr, constants))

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
from softfuse.triton.plan import LengthClass, Plan, cdiv, padded, query_counts, tiled_grid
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
        (self._batch, self._queries), (_, self._heads, _, self._dim) = query_counts(operands), operands["query"].shape
        self._pages, self._key_heads, page, self._value_dim = operands["value"].shape
        self._page, self._is_ragged = page if call.keys is Keys.PAGED else 0, "cu_seq_q" in operands
        self.launches: list[KernelLaunch] = []
        self.scratch: Tensors = {}
        if plan.kind == "backward":
            self._backward()
        elif plan.kind == "prefill":
            self._prefill(plan.tiles)
        else:
            self._decode()
        if plan.chunk_tiles:
            self._prefill(plan.chunk_tiles)
        if self._is_ragged:
            self.launches = [_by_first_token(launch, call.keys) for launch in self.launches]

    def _prefill(self, tiles: Tiles) -> None:
        inputs = (*self._sources(tiles.block_m, tiles.block_n), self._spans(tiles, by_keys=False), _view("sinks"))
        pages, few = (self._pages, self._plan.few) if self._page else (0, 0)
        cache = (_view("table"), _view("lengths"), _scales, lambda _: pages, lambda _: few)
        self._add_tiled(forward.softfuse_attention, (*inputs, _views(*SAVED), *cache), tiles, "query")

    def _backward(self) -> None:
        tiles = self._plan.tiles
        rows = cdiv(self._queries, tuning.TERMS_PADDING) * tuning.TERMS_PADDING
        self._allocate("terms", (self._operands["query"].shape[0], self._heads, 3, rows), torch.float32)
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
        pages, page, pending, rows = self._pages, self._page, min(batch, plan.workers or 0), plan.few * heads
        counts = (batch, self._queries, plan.few)
        if plan.workers:
            # A partial result is its weighted values, its maximum and its sum, and starts on a 64-byte boundary.
            self._allocate("parts", (2 * plan.workers, rows, padded(self._value_dim) + 16), torch.float32)
            self._allocate("pending", (pending, 3), torch.int32)

        def arguments(frame: Frame) -> tuple[Any, ...]:
            if page:
                capacity = frame.length * page if pages else 0
            else:
                capacity = min(call.band(1, frame.length)[1] + 1, frame.length)
            views = frame.views
            inputs = map(views.get, ("query", "key", "value", "table", "lengths", "mask"))
            others = (_scales(frame), views.get("sinks"), tuple(map(views.get, SAVED)))
            scratch = (views["parts"], views["pending"].data) if plan.workers else (None, None)
            sizes = (*counts, key_heads, pages, capacity, min(call.window or capacity, capacity))
            return *inputs, *others, *scratch, views.get("cu_seq_q"), *sizes, frame.scaling

        def merge_arguments(frame: Frame) -> tuple[Any, ...]:
            assert frame.scaling
            views = frame.views
            operands = (views["parts"], views["pending"].data, views.get("sinks"), tuple(map(views.get, SAVED)))
            return *operands, views.get("cu_seq_q"), *counts, heads, frame.scaling.unit

        constants = self._constants(plan.tiles, is_decode=True)
        is_dependent = plan.card.capability >= tuning.DEPENDENT_LAUNCH
        launch = functools.partial(KernelLaunch, constants=constants, is_dependent=is_dependent)
        self.launches.append(launch(decode.softfuse_decode, plan.programs, arguments, tiles=plan.tiles))
        if plan.workers:
            kernel = decode.softfuse_decode_merge
            self.launches.append(launch(kernel, pending * rows, merge_arguments, tiles=tuning.MERGING))

    def _add_tiled(self, kernel: Any, operands: tuple[_Argument, ...], tiles: Tiles, owner: str) -> None:
        """Adds a launch whose programs own the tiles of the `owner`'s rows."""
        call, batch, heads, queries, key_heads = self._call, self._batch, self._heads, self._queries, self._key_heads
        own_heads = self._operands[owner].shape[1]
        all_heads = own_heads if self._is_ragged else batch * own_heads
        token_bytes = (self._dim + self._value_dim) * self._operands["key"].itemsize
        keys_per_unit, boundaries = 1, _view(None)
        if self._page:
            call, keys_per_unit = call._replace(causal="bottom_right"), self._page if self._pages else 0
        if self._is_ragged:
            boundaries = _views("cu_seq_q", "cu_seq_k" if "cu_seq_k" in self._operands else "cu_seq_q")

        def arguments(frame: Frame) -> tuple[Any, ...]:
            keys = frame.length * keys_per_unit
            cached = max(tuning.CACHED_BYTES // max(max(keys, queries) * token_bytes, 1), 1)
            together = min(cached * own_heads // key_heads, all_heads)
            sizes = Sizes(batch, heads, queries, keys, *call.band(queries, keys), together)
            return *[operand(frame) for operand in operands], boundaries(frame), *sizes, frame.scaling

        grid = tiled_grid(self._operands, owner, tiles, self._plan.card)
        constants = self._constants(tiles, is_capped=grid.is_capped)
        self.launches.append(KernelLaunch(kernel, grid.programs, arguments, constants, tiles))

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
        # TMA would fill the end of a ragged sequence's last tile with the next sequence's rows, instead of zeros.
        if self._is_ragged or not (self._plan.card.is_hopper and aligned and column == 1 and all(shape)):
            return _view(role)
        block = [1, 1, rows, columns]

        def descriptor(frame: Frame) -> Any:
            view, sizes = frame.views[role], list(shape)
            if key_dim:
                sizes[key_dim] = frame.length
            return TensorDescriptor(view.data, sizes, list(view[1:]), block)

        return descriptor

    def _constants(self, tiles: Tiles, is_decode: bool = False, is_capped: bool = False) -> Constants:
        shapes = (self._heads // self._key_heads, self._dim, self._value_dim)
        top_left = self._call.keys is Keys.PACKED and self._call.causal == "top_left"
        layout = ("mask" in self._operands, self._is_ragged, top_left, is_capped, self._page)
        scanned = tuning.scanned_lengths(self._batch) if self._plan.workers and is_decode else 0
        key, value = self._operands["key"], self._operands["value"]
        exponent_bits = EXPONENT_BITS.get(key.dtype, 0)
        paired = exponent_bits > 0 and _has_aligned_pairs(key) and _has_aligned_pairs(value)
        cache = (exponent_bits, paired, self._plan.card.capability)
        tiling = (tiles.block_m, tiles.block_n, tiles.stages, tiles.in_registers)
        return _constexpr(*tiling, *shapes, *layout, scanned, *cache)

    def _allocate(self, role: str, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.scratch[role] = torch.empty(shape, dtype=dtype, device="meta")


def _by_first_token(launch: KernelLaunch, keys: Keys) -> KernelLaunch:
    """Gives a ragged batch's views the stride between tokens both as `batch` and as the stride within a sequence."""

    def restrided(role: str, view: View) -> View:
        if keys is Keys.PAGED:
            return view._replace(row=view.batch) if role in ("query", *SAVED) else view
        if role == "terms":
            return view._replace(batch=view.column)
        return view if role in ("cu_seq_q", "cu_seq_k", "sinks") else view._replace(batch=view.row)

    def arguments(frame: Frame) -> tuple[Any, ...]:
        return launch.arguments(frame._replace(views={role: restrided(role, x) for role, x in frame.views.items()}))

    return launch._replace(arguments=arguments)


def _scales(frame: Frame) -> tuple[Any, ...]:
    return frame.views.get("k_scale"), frame.views.get("v_scale"), frame.v_scale if "table" in frame.views else None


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

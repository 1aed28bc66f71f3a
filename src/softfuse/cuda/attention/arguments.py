"""The argument struct of the attention kernels, `Arguments` in kernels/attention/arguments.cuh, and its tensor maps."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from softfuse.core.attention import Attention, Scaling
from softfuse.core.call import Tensors
from softfuse.cuda import hopper
from softfuse.cuda.attention import ragged, tuning
from softfuse.cuda.attention.plan import Pass, Plan, Roles
from softfuse.cuda.runtime.structs import Field, Struct
from softfuse.cuda.runtime.tensor_maps import MapLayout

POINTERS = {
    "lse": "float*",
    "state": "float*",
    "terms": "float*",
    "grad_lse": "float*",
    "sinks": "char*",
    "counters": "u32*",
    **dict.fromkeys(ragged.INDICES, "char*"),
    "k_scale": "float*",
    "v_scale": "float*",
    **dict.fromkeys(("agendas", "parts", "merges"), "char*"),
}
"""The roles that the kernels reach through a pointer."""
PAGE_MAPS = {f"{role}_pages.{name}": role for role in ("key", "value") for name in ("box", "row")}
UNBOUNDED = 2**30
"""How far from the diagonal a ragged mask reaches, on a side where it has no limit."""


class Strided(NamedTuple):
    """An operand's shape, and its strides with 0 for every dim of size 1."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, shape: Sequence[int], strides: Sequence[int]) -> "Strided":
        return cls(tuple(shape), tuple(stride * (size > 1) for size, stride in zip(shape, strides, strict=True)))

    @classmethod
    def of_tensor(cls, tensor: Tensor) -> "Strided":
        return cls.of(tensor.shape, tensor.stride())


class _PassShape(NamedTuple):
    rows: int
    columns: int
    low: int
    high: int
    heads: int
    tiles: int = 0
    first_row: int = 0
    together: int = 0
    items: int = 0
    tile_tokens: int = 0
    block_n: int = 0
    cached_columns: int = 0


@functools.cache
def struct_of(passes: int) -> Struct:
    fields = [
        *(Field(f"maps[{n}].{name}", "TensorMap") for n in range(passes) for name in Roles._fields),
        *(Field(name, "TensorMap") for name in PAGE_MAPS),
        *map(Field, POINTERS, POINTERS.values()),
        *(Field(f"results[{n}].{result}", "char*") for n in range(passes) for result in ("qk", "vo")),
        Field("grad_lse_strides", "i64", (3,)),
        Field("sinks_stride", "i64"),
        Field("terms_stride", "int"),
        Field("group", "int"),
        Field("splits", "int"),
        *(Field(f"shapes[{n}].{name}", "int") for n in range(passes) for name in _PassShape._fields),
        *(Field(f"scaling.{name}", "float") for name in (*Scaling._fields, "rate")),
        *ragged.fields(passes),
    ]
    return Struct("Arguments", fields)


class Packer:
    """Packs the arguments of any call of one variant. The resizable operands may have another length and strides."""

    def __init__(self, plan: Plan, operands: Tensors) -> None:
        self._plan, self._dtypes = plan, {role: tensor.dtype for role, tensor in operands.items()}
        self._layouts = layouts = {role: Strided.of_tensor(tensor) for role, tensor in operands.items()}
        if "terms" in layouts:  # TMA has to fill in zeros for the padding of each line, which nothing writes.
            shape, strides = layouts["terms"]
            layouts["terms"] = Strided((*shape[:3], layouts["query"].shape[2]), strides)
        self._group = layouts["query"].shape[1] // layouts["key"].shape[1]
        fixed = {
            "grad_lse_strides": layouts["grad_lse"].strides if "grad_lse" in layouts else (0, 0, 0),
            "sinks_stride": layouts["sinks"].strides[0] * operands["sinks"].itemsize if "sinks" in layouts else 0,
            "terms_stride": layouts["terms"].strides[2] if "terms" in layouts else 0,
            "group": self._group,
            "splits": plan.splits,
            **ragged.fixed_values(plan, operands),
        }
        self._pack = struct_of(len(plan.items)).packer(fixed)

    def __call__(self, call: Attention, resized: Mapping[str, Strided]) -> tuple[bytes, list[MapLayout]]:
        layouts = {**self._layouts, **resized}
        scaling = call.scaling(layouts["query"].shape[3], adds_mask=self._plan.kernels.key_scales)
        numbers = {f"scaling.{name}": value or 0.0 for name, value in scaling._asdict().items()}
        numbers["scaling.rate"] = scaling.unit * math.log2(math.e)
        maps = []
        for n, each in enumerate(self._plan.kernels.passes):
            shape = (self._ragged_shape if self._plan.ragged else self._dense_shape)(call, n, layouts)
            numbers |= {f"shapes[{n}].{name}": value for name, value in shape._asdict().items()}
            maps += self._maps(each, layouts)
        if self._plan.kernels.is_paged:
            table_strides = [stride * self._dtypes["table"].itemsize for stride in layouts["table"].strides]
            numbers |= zip(ragged.VARYING, (*table_strides, call.v_scale), strict=True)
            maps += self._page_maps()
        return self._pack(numbers), maps

    def _dense_shape(self, call: Attention, n: int, layouts: Mapping[str, Strided]) -> _PassShape:
        each, items = self._plan.kernels.passes[n], self._plan.items[n]
        batch, heads, rows, _ = layouts[each.roles.own_qk].shape
        columns = layouts["query" if each.owns_keys else "key"].shape[2]
        splits = self._plan.splits if each.owns_keys else 1
        heads, tiles = heads * splits, items // (batch * heads * splits)
        if each.owns_keys:
            low, high = call.band(columns, rows)
            low, high, first_row = -high, -low, 0
        else:
            low, high = call.band(rows, columns)
            # Under a causal mask the first queries have the least work, so theirs is the tile to leave partly empty.
            # The tiles then shift with the length, so under a window, padding could change a sequence's last bits.
            spare = tiles * each.tiling.block_m - rows
            first_row = 0 if self._plan.is_invariant else spare % hopper.WARP_ROWS - spare
        together = 1
        if call.causal:  # Items differ in length, so several heads run side by side, and their long items start first.
            cached = self._cached_columns() // columns
            cached = cached * splits // self._group if each.owns_keys else cached * self._group
            together = min(max(cached, self._plan.multiprocessors // tiles, 1), batch * heads)
        return _PassShape(rows, columns, low, high, heads, tiles, first_row, together, items)

    def _ragged_shape(self, call: Attention, n: int, layouts: Mapping[str, Strided]) -> _PassShape:
        plan, each = self._plan, self._plan.kernels.passes[n]
        assert plan.ragged
        _, heads, rows, _ = layouts[each.roles.own_qk].shape
        columns = layouts["query" if each.owns_keys else "key"].shape[2]
        columns *= layouts["table"].shape[1] if plan.kernels.is_paged else 1
        low = -UNBOUNDED if call.window is None else max(1 - call.window, -UNBOUNDED)
        high = 0 if call.causal or plan.kernels.is_paged else UNBOUNDED
        if each.owns_keys:
            low, high = -high, -low
            heads, cached = heads * plan.splits, self._cached_columns() * plan.splits // self._group
        else:
            heads, cached = heads // plan.ragged.pack, self._cached_columns() * self._group // plan.ragged.pack
        shape = _PassShape(rows, columns, low, high, heads, cached_columns=min(cached, UNBOUNDED))
        return shape._replace(tile_tokens=plan.ragged.tile_tokens[n], block_n=each.tiling.block_n)

    def _cached_columns(self) -> int:
        """How many columns of one head's streamed operands the L2 cache should hold."""
        dims = self._layouts["key"].shape[3] + self._layouts["value"].shape[3]
        return tuning.CACHED_BYTES // (dims * self._dtypes["key"].itemsize)

    def _page_maps(self) -> list[MapLayout]:
        maps = []
        for name, role in PAGE_MAPS.items():
            (shape, strides), dtype = self._layouts[role], self._dtypes[role]
            rows = ragged.box_rows(shape[2]) if name.endswith("box") else 1
            maps.append(MapLayout(dtype, shape, strides[:-1], (rows, hopper.PANEL_BYTES // dtype.itemsize)))
        return maps

    def _maps(self, each: Pass, layouts: Mapping[str, Strided]) -> list[MapLayout]:
        own, streamed, stored = each.tiling.block_m, each.tiling.block_n, hopper.WARP_ROWS
        maps = []
        boxes = (own, own, streamed, streamed, stored, stored, streamed)
        for role, rows in zip(self._plan.mapped(each), boxes, strict=True):
            if role == "query" and self._plan.ragged and self._plan.kernels.packs_heads:
                (_, heads, tokens, dim), (_, by_head, by_token, _) = layouts[role]
                box = (self._plan.ragged.pack, hopper.PANEL_COLUMNS)
                by_tokens = MapLayout(self._dtypes[role], (1, tokens, heads, dim), (0, by_token, by_head), box)
                maps.append(by_tokens._replace(layers=self._plan.ragged.tile_tokens[0]))
            elif role:
                (shape, strides), is_tile = layouts[role], role != "terms"
                box = (rows, hopper.PANEL_COLUMNS) if is_tile else (shape[2], rows)
                maps.append(MapLayout(self._dtypes[role], shape, strides[:-1], box, is_swizzled=is_tile))
        return maps

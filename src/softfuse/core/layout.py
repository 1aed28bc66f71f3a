"""Describes tensors of any rank and strides as batches of rows."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from softfuse.core.call import Call, Tensors
from softfuse.core.operations import OPERATIONS, Operation

VECTOR_BYTES = 16
CACHED_MASK_BYTES = 2**22
"""The bytes of a mask that stay in the L2 cache from one use to the next, while the input streams through it."""
SCATTERED_ROW_BYTES = 1024
"""Rows of at least this size can be processed in any order at nearly full bandwidth."""


class View(NamedTuple):
    """All that a plan may know about an operand, apart from the shape."""

    dtype: torch.dtype
    strides: tuple[int, ...]
    misalignment: int = 0
    """The offset of its address past a vector boundary, in bytes."""


@dataclass(frozen=True)
class Operand:
    """One tensor of a `Layout`. Offsets and strides count elements."""

    dtype: torch.dtype
    fields: int
    """The number of values for each row of a per-row operand, or 0 if the operand runs along the row."""
    start: int
    """The offset of its first element past a vector boundary."""
    step: int
    """The stride along the row."""
    strides: tuple[int, ...]
    """The stride of each batch dim."""

    @property
    def per_row(self) -> bool:
        return self.fields > 0

    @property
    def interleaved(self) -> bool:
        """Whether neighbouring rows lie closer together than a row's own values."""
        return not self.per_row and 0 < abs(self.strides[0]) < abs(self.step)

    def in_phase(self, other: "Operand", period: int) -> bool:
        """Whether every row starts at the same offset as the other operand's, modulo `period` values."""
        pairs = zip((self.start, *self.strides), (other.start, *other.strides), strict=True)
        return all((ours - theirs) % period == 0 for ours, theirs in pairs)

    def aligned(self, period: int) -> bool:
        return all(distance % period == 0 for distance in (self.start, *self.strides))


@dataclass(frozen=True)
class Layout:
    width: int
    batch: tuple[int, ...]
    """The sizes of the batch dims, innermost first, merged where every operand allows it. There is at least one."""
    operands: tuple[Operand, ...]
    query_strides: tuple[int, ...]
    """Under causality, these strides give a row's query index, as an operand's strides give its offset."""
    queries: int
    """The size of the query dim, which is the one before the row's."""

    @property
    def rows(self) -> int:
        return math.prod(self.batch)


def lay_out(operation: Operation, shape: Sequence[int], dim: int, views: Sequence[View]) -> Layout:
    """Builds the layout of rows along `dim`. Every view has the rank of `shape`, and a stride of 0 where broadcast."""
    width = shape[dim] if shape else 1
    fields = [operation.fields_of(i) for i in range(len(views))]
    steps = [view.strides[dim] if (count or width) > 1 else 1 for view, count in zip(views, fields, strict=True)]
    query_dim = dim - 1 if "causal" in operation.switches else None
    dims = [
        (size, [*(view.strides[d] for view in views), int(d == query_dim)])
        for d, size in enumerate(shape)
        if d != dim and size != 1
    ]

    # Rows are numbered in the memory order of the first operand whose rows interleave, so that accesses coalesce.
    along_rows = [(i, abs(step)) for i, step in enumerate(steps) if not fields[i]]
    interleaved = [i for i, step in along_rows if any(0 < abs(by[i]) < step for _, by in dims)]
    dims.sort(key=lambda entry: abs(entry[1][interleaved[0] if interleaved else 0]) or math.inf)
    if "mask" in operation.rows and not interleaved and width * views[0].dtype.itemsize >= SCATTERED_ROW_BYTES:
        # Rows that use the same row of a large mask are numbered consecutively, so that it is read from memory once.
        mask = operation.rows.index("mask")
        between_uses = math.prod(size for size, _ in itertools.takewhile(lambda entry: entry[1][mask], dims))
        if between_uses * width * views[mask].dtype.itemsize > CACHED_MASK_BYTES:
            dims.sort(key=lambda entry: entry[1][mask] != 0)

    merged: list[tuple[int, list[int]]] = []
    for size, strides in dims:
        if merged and strides == [merged[-1][0] * stride for stride in merged[-1][1]]:
            merged[-1] = (merged[-1][0] * size, merged[-1][1])
        else:
            merged.append((size, strides))
    merged = merged or [(1, [0] * (len(views) + 1))]

    *by_operand, query_strides = zip(*(strides for _, strides in merged), strict=True)
    operands = tuple(
        Operand(view.dtype, fields[i], view.misalignment // view.dtype.itemsize, steps[i], by_operand[i])
        for i, view in enumerate(views)
    )
    queries = 1 if query_dim is None else shape[query_dim]
    return Layout(width, tuple(size for size, _ in merged), operands, query_strides, queries)


def lay_out_call(call: Call, operands: Tensors) -> tuple[Operation, Layout]:
    """Returns a call's operation and layout. `operands` includes the outputs, and a per-row one may lack `call.dim`."""
    shape, operation = operands["input"].shape, OPERATIONS[call.name].given(operands, call.options, call.request)
    tensors = [operands[role] for role in operation.roles]
    views = [_broadcast(x if x.dim() == len(shape) else x.unsqueeze(call.dim)) for x in tensors]
    return operation, lay_out(operation, shape, call.dim, views)


def _broadcast(tensor: Tensor) -> View:
    strides = tuple(0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return View(tensor.dtype, strides, tensor.data_ptr() % VECTOR_BYTES)

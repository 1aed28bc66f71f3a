"""Tensors of any rank and strides, seen as rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from softfuse.cuda.operations import Operation

VECTOR_BYTES = 16


class View(NamedTuple):
    """All that a plan may know about an operand, beside the shape."""

    dtype: torch.dtype
    strides: tuple[int, ...]
    misalignment: int = 0
    """Bytes past a vector boundary."""

    @staticmethod
    def fresh(shape: Sequence[int], dtype: torch.dtype) -> "View":
        """A contiguous tensor, straight from the allocator."""
        return View(dtype, tuple(math.prod(shape[d + 1 :]) for d in range(len(shape))))


@dataclass(frozen=True)
class Operand:
    """Distances count elements."""

    dtype: torch.dtype
    per_row: bool
    start: int
    """Distance past a vector boundary."""
    step: int
    """Stride along the row."""
    strides: tuple[int, ...]
    """One for each batch dim."""

    @property
    def interleaved(self) -> bool:
        """Whether neighbouring rows lie closer together than a row's own values."""
        return not self.per_row and 0 < self.strides[0] < self.step

    def in_phase(self, other: "Operand", period: int) -> bool:
        """Whether every row starts where the other's does, modulo `period` values."""
        pairs = zip((self.start, *self.strides), (other.start, *other.strides), strict=True)
        return all((ours - theirs) % period == 0 for ours, theirs in pairs)

    def aligned(self, period: int) -> bool:
        return all(distance % period == 0 for distance in (self.start, *self.strides))


@dataclass(frozen=True)
class Layout:
    width: int
    batch: tuple[int, ...]
    """Sizes of the other dims, innermost first, merged where every operand allows it. Never empty."""
    operands: tuple[Operand, ...]

    @property
    def rows(self) -> int:
        return math.prod(self.batch)


def lay_out(operation: Operation, shape: Sequence[int], dim: int, views: Sequence[View]) -> Layout:
    """Per-row operands have the rank of `shape`, with size 1 along `dim`."""
    width = shape[dim] if shape else 1
    steps = [view.strides[dim] if width > 1 else 1 for view in views]
    dims = [(size, [view.strides[d] for view in views]) for d, size in enumerate(shape) if d != dim and size != 1]

    # Rows are numbered in the memory order of the first operand whose rows interleave, so that they coalesce.
    interleaved = (
        i
        for i, step in enumerate(steps)
        if not operation.is_per_row(i) and any(0 < strides[i] < step for _, strides in dims)
    )
    leader = next(interleaved, 0)
    dims.sort(key=lambda entry: entry[1][leader] or math.inf)

    merged: list[tuple[int, list[int]]] = []
    for size, strides in dims:
        if merged and strides == [merged[-1][0] * stride for stride in merged[-1][1]]:
            merged[-1] = (merged[-1][0] * size, merged[-1][1])
        else:
            merged.append((size, strides))
    merged = merged or [(1, [0] * len(views))]

    operands = tuple(
        Operand(
            view.dtype,
            operation.is_per_row(i),
            view.misalignment // view.dtype.itemsize,
            steps[i],
            tuple(strides[i] for _, strides in merged),
        )
        for i, view in enumerate(views)
    )
    return Layout(width, tuple(size for size, _ in merged), operands)

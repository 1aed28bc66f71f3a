"""Bytes that cross the memory bus. `explain`, the benchmark and the lab all count them here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from softfuse.cuda.operations import Operation


@dataclass(frozen=True)
class Traffic:
    read: int
    written: int

    @property
    def total(self) -> int:
        return self.read + self.written


def count(
    operation: Operation,
    shape: Sequence[int],
    dim: int,
    dtypes: torch.dtype | Sequence[torch.dtype],
    reads: int = 1,
    writes: int = 1,
) -> Traffic:
    """For `reads` passes over the row inputs, of `shape`, and `writes` over the output. No cache is modelled.

    `dim` is not negative. `dtypes` has one entry for each operand, or is the same for all.
    """
    if isinstance(dtypes, torch.dtype):
        dtypes = [dtypes] * operation.operands
    sizes = zip(operation.shapes(shape, dim), dtypes, strict=True)
    *inputs, output = (math.prod(size) * dtype.itemsize for size, dtype in sizes)
    return Traffic(reads * sum(inputs[: operation.row_inputs]) + sum(inputs[operation.row_inputs :]), writes * output)

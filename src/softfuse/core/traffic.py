"""Bytes that cross the memory bus. `explain`, the benchmark and the lab all count them here."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from softfuse.core.call import Call, Tensors
from softfuse.core.operations import OPERATIONS, Operation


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
    fewer: Mapping[str, int] | None = None,
) -> Traffic:
    """The bytes of `reads` passes over the row inputs, of `shape`, and `writes` over the outputs. No cache is modelled.

    `dim` is not negative. `dtypes` has one entry for each operand, or is the same for all. `fewer` gives, by role, how
    many values are read of an input that is broadcast or partly masked out.
    """
    if isinstance(dtypes, torch.dtype):
        dtypes = [dtypes] * operation.operands
    described = zip(operation.roles, operation.shapes(shape, dim), dtypes, strict=True)
    sizes = {role: (fewer or {}).get(role, math.prod(size)) * dtype.itemsize for role, size, dtype in described}
    along, per_row, outputs = (
        sum(sizes[role] for role in roles) for roles in (operation.rows, operation.scalars, operation.outputs)
    )
    return Traffic(reads * along + per_row, writes * outputs)


def of_call(call: Call, tensors: Tensors, reads: int = 1) -> Traffic:
    """Only the device knows the lengths and the ignored tokens, so their rows count in full."""
    operation, shape = OPERATIONS[call.name].given(tensors, call.options, call.request), tensors["input"].shape
    fewer = {role: stored(tensors[role]) for role in operation.inputs if role != "input"}
    if call.options.causal:
        *batch, queries, keys = shape
        diagonal = call.options.diagonal(queries, keys)
        kept = math.prod(batch) * (_kept_below(queries + diagonal, keys) - _kept_below(diagonal, keys))
        fewer |= {role: min(fewer.get(role, kept), kept) for role in operation.rows}
    dtypes = {role: tensor.dtype for role, tensor in tensors.items()} | {"drawn": torch.int64, "output": call.dtype}
    return count(operation, shape, call.dim, [dtypes[role] for role in operation.roles], reads, fewer=fewer)


def stored(tensor: Tensor) -> int:
    """How many distinct elements a tensor has: an expanded dim counts once."""
    return math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride or not size)


def _kept_below(end: int, width: int) -> int:
    """The sum of min(length, width) over every length from 0 up to, but not including, `end`."""
    rising = min(max(end, 0), width)
    return rising * (rising - 1) // 2 + max(end - width, 0) * width

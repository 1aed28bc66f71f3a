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
    """For `reads` passes over the row inputs, of `shape`, and `writes` over the output. No cache is modelled.

    `dim` is not negative. `dtypes` has one entry for each operand, or is the same for all. `fewer` gives, by role, the
    values that are read of an input that is broadcast or partly dropped.
    """
    if isinstance(dtypes, torch.dtype):
        dtypes = [dtypes] * operation.operands
    sizes = zip((*operation.roles, "output"), operation.shapes(shape, dim), dtypes, strict=True)
    *inputs, output = ((fewer or {}).get(role, math.prod(size)) * dtype.itemsize for role, size, dtype in sizes)
    if operation.samples:
        output += inputs.pop(operation.roles.index("drawn"))
    return Traffic(reads * sum(inputs[: operation.row_inputs]) + sum(inputs[operation.row_inputs :]), writes * output)


def of_call(call: Call, tensors: Tensors, reads: int = 1) -> Traffic:
    """Lengths and ignored tokens, which only the device knows, are taken to drop nothing."""
    operation, shape = OPERATIONS[call.name].given(tensors, call.options), tensors["input"].shape
    fewer = {role: stored(tensor) for role, tensor in tensors.items() if role != "input"}
    if call.options.causal:
        *batch, queries, keys = shape
        diagonal = call.options.diagonal(queries, keys)
        kept = math.prod(batch) * (_kept_below(queries + diagonal, keys) - _kept_below(diagonal, keys))
        fewer |= {role: min(fewer.get(role, kept), kept) for role in operation.rows}
    dtypes = [*(tensors[role].dtype for role in operation.roles), call.dtype]
    return count(operation, shape, call.dim, dtypes, reads, fewer=fewer)


def stored(tensor: Tensor) -> int:
    return math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride or not size)


def _kept_below(end: int, width: int) -> int:
    """The values in rows of every length below `end`, each cut off at `width`."""
    rising = min(max(end, 0), width)
    return rising * (rising - 1) // 2 + max(end - width, 0) * width

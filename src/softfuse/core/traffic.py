"""Counts the bytes that a call reads and writes in memory, for `explain`, the benchmark and the lab."""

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
    values_read: Mapping[str, int] | None = None,
) -> Traffic:
    """Counts `reads` passes over the row inputs, which have `shape`, and `writes` passes over the outputs.

    No cache is modelled. `dim` must not be negative. `dtypes` has one entry for each operand, or is one dtype for all.
    `values_read` gives, by role, how many values are read of an input that is broadcast or partly masked out.
    """
    if isinstance(dtypes, torch.dtype):
        dtypes = [dtypes] * operation.operands
    described = zip(operation.roles, operation.shapes(shape, dim), dtypes, strict=True)
    sizes = {role: (values_read or {}).get(role, math.prod(size)) * dtype.itemsize for role, size, dtype in described}
    row_inputs, per_row, outputs = (
        sum(sizes[role] for role in roles) for roles in (operation.rows, operation.scalars, operation.outputs)
    )
    return Traffic(reads * row_inputs + per_row, writes * outputs)


def of_call(call: Call, tensors: Tensors, reads: int = 1) -> Traffic:
    """The traffic of a call. Lengths and ignored tokens are known only on the device, so their rows count in full."""
    operation, shape = OPERATIONS[call.name].given(tensors, call.options, call.request), tensors["input"].shape
    values_read = {role: stored(tensors[role]) for role in operation.inputs if role != "input"}
    if call.options.causal:
        *batch, queries, keys = shape
        diagonal = call.options.diagonal(queries, keys)
        kept = math.prod(batch) * (_kept_below(queries + diagonal, keys) - _kept_below(diagonal, keys))
        values_read |= {role: min(values_read.get(role, kept), kept) for role in operation.rows}
    dtypes = {role: tensor.dtype for role, tensor in tensors.items()} | dict.fromkeys(("loss", "output"), call.dtype)
    if operation.samples:
        for role, (size, dtype) in call.sampler_outputs(shape).items():
            values_read[role], dtypes[role] = math.prod(size), dtype
    return count(operation, shape, call.dim, [dtypes[role] for role in operation.roles], reads, values_read=values_read)


def stored(tensor: Tensor) -> int:
    """How many distinct elements a tensor has: an expanded dim counts once."""
    return math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride or not size)


def _kept_below(end: int, width: int) -> int:
    """The sum of min(length, width) over every length from 0 up to, but not including, `end`."""
    rising = min(max(end, 0), width)
    return rising * (rising - 1) // 2 + max(end - width, 0) * width

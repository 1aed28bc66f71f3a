"""The records that cross from Python into the kernels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from softfuse.core.call import MAX_FACTOR
from softfuse.core.layout import contiguous_strides

UNBOUND: Any = None


class Operand:
    """Stands for a tensor among a launch's arguments, where Triton asks only for its dtype and its address."""

    def __init__(
        self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, tensor: Tensor = UNBOUND
    ) -> None:
        self.shape, self.tensor = tuple(shape), tensor
        self.strides = [0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)]
        self.dtype = torch.uint8 if dtype == torch.bool else dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Operand":
        return cls(tensor.shape, tensor.stride(), tensor.dtype, tensor)

    @classmethod
    def contiguous(cls, shape: Sequence[int], dtype: torch.dtype) -> "Operand":
        return cls(shape, contiguous_strides(shape), dtype)

    def data_ptr(self) -> int:
        return self.tensor.data_ptr()

    def view(self, first: int = 0) -> "View":
        """Of the dims from `first` on. A dim of size 1 broadcasts, and so do dims that are missing at the end."""
        return View(self, *(*self.strides[first:], 0, 0, 0)[:4])


class View(NamedTuple):
    """A tensor and its four strides."""

    data: Operand
    batch: int
    head: int
    row: int
    column: int

    def transposed(self) -> "View":
        return self._replace(row=self.column, column=self.row)


class Sizes(NamedTuple):
    """A kernel takes these one by one: Triton would compile anew for special values inside a tuple."""

    batch: int
    heads: int
    queries: int
    keys: int
    low: int
    high: int
    """As in `Attending.band`."""
    together: int
    """See `ranges.locate_program`."""


class Scaling(NamedTuple):
    """A score is `softcap * tanh(inner * product)`, less each step that is None. A logit is `unit` times that."""

    scale: float
    unit: float
    inner: float | None = None
    softcap: float | None = None

    @classmethod
    def of(cls, scale: float, softcap: float | None, adds: bool) -> "Scaling":
        """The scale waits until the maximum has been subtracted, unless a mask `adds` to the scaled scores."""
        if softcap is not None:
            return cls(scale, 1.0, min(max(scale / softcap, -MAX_FACTOR), MAX_FACTOR), softcap)
        return cls(scale, scale) if 1 / MAX_FACTOR < scale < MAX_FACTOR and not adds else cls(scale, 1.0, scale)


class Constants(NamedTuple):
    """What a kernel is compiled for. The first four are those of `Tiles`."""

    BLOCK_M: int
    BLOCK_N: int
    stages: int
    in_registers: bool
    group: int
    """Query heads for each head of keys."""
    dim: int
    value_dim: int
    masked: bool
    page: int
    """0 for keys that are not paged."""
    scanned: int
    """The lengths that a decoding program reads at a time to find its stretch. 0 if each has one sequence."""

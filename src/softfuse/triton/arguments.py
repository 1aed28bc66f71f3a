"""The records that cross from Python into the kernels."""

from typing import NamedTuple

import torch
from torch import Tensor

from softfuse.attending import Attending
from softfuse.call import MAX_FACTOR, Tensors


class View(NamedTuple):
    """A tensor and its four strides."""

    data: Tensor
    batch: int
    head: int
    row: int
    column: int

    @classmethod
    def of(cls, tensor: Tensor) -> "View":
        """A dim of size 1 broadcasts."""
        strides = [0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
        return cls(tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor, *strides)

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
    """See `ranges.owned`."""


class Scaling(NamedTuple):
    """A score is `softcap * tanh(inner * product)`, less each step that is None. A logit is `unit` times that."""

    scale: float
    unit: float
    inner: float | None = None
    softcap: float | None = None

    @classmethod
    def of(cls, call: Attending, tensors: Tensors) -> "Scaling":
        scale = call.scale_for(tensors["query"].shape[-1])
        if call.softcap is not None:
            return cls(scale, 1.0, min(max(scale / call.softcap, -MAX_FACTOR), MAX_FACTOR), call.softcap)
        adds = "mask" in tensors and tensors["mask"].is_floating_point()
        return cls(scale, scale) if 1 / MAX_FACTOR < scale < MAX_FACTOR and not adds else cls(scale, 1.0, scale)


class Constants(NamedTuple):
    """What a kernel is compiled for. The first four are those of `Tiles`."""

    owned: int
    step: int
    stages: int
    held: bool
    group: int
    """Query heads for each head of keys."""
    dim: int
    value_dim: int
    masked: bool
    page: int
    """0 for keys that are not paged."""
    split: bool
    """Whether decoding programs share sequences."""

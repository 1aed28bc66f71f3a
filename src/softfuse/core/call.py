"""A checked call, in the terms that every backend shares."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

TINY = torch.finfo(torch.float32).tiny
"""The smallest normal float32. The kernels may take anything smaller for zero."""
MAX_FACTOR = 2.0**120
"""As in cuda/kernels/transform.cuh."""

Tensors = dict[str, Tensor]
"""A call's inputs, by role. All have the rank of "input", and broadcast against it without being expanded.

Along the row run "input", "mask" and the class "weight". "lengths", "temperatures", "token" and "token_weight" have
one value for each row. A backward pass adds "grad"; its "input" is whatever the forward pass saved, beside which it may
need the "logits", or the forward pass's "record".
"""

Unary = Callable[[Tensor, int], Tensor]
"""From an input and its address to a new result."""


class Options(NamedTuple):
    eps: float = 0.0
    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0
    causal: str | None = None
    """The alignment. A causal row is always along the last dim."""
    ignore_index: int | None = None
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    inplace_backward: bool = False
    group: str | None = None
    """The name of the process group that shares the vocabulary."""
    vocab_start: int | None = None
    filters: bool = False
    """Whether sampling may have to search for a top-k or a top-p."""

    @property
    def inner(self) -> float:
        """The transform is `factor * v + mask`, where v is `softcap * tanh(inner * x)`, or else `inner * x`."""
        if self.softcap is None:
            return 1.0 if self.scale > 0 else -1.0 if self.scale < 0 else 0.0
        return min(max(self.scale / self.softcap, -MAX_FACTOR), MAX_FACTOR)

    @property
    def factor(self) -> float:
        """Positive, so that it can wait until the maximum has been subtracted."""
        size = abs(self.scale) if self.softcap is None and self.scale != 0 else 1.0
        return min(max(size / self.temperature, 1 / MAX_FACTOR), MAX_FACTOR)

    @property
    def float32_objection(self) -> str | None:
        """Why float32 arithmetic would lose an option, so that the reference has to work in float64."""
        if 0 < self.eps < TINY:
            return "eps is below the range of float32"
        if self.softcap is not None and self.scale and not (self.softcap >= TINY and abs(self.inner) >= TINY):
            return "softcap, or scale / softcap, is below the range of float32"
        return None

    def diagonal(self, queries: int, keys: int) -> int:
        """Query i keeps the first i + diagonal keys."""
        return 1 + keys - queries if self.causal == "bottom_right" else 1


PLAIN = Options()


class Call(NamedTuple):
    name: str
    dim: int
    """Not negative."""
    dtype: torch.dtype
    """Of the result."""
    options: Options = PLAIN


class Request(NamedTuple):
    """The settings of `sample` that are numbers. A tensor whose role has a field's name takes its place."""

    seed: int = 0
    position: int = 0
    top_k: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    min_p: float = 0.0

    @property
    def name(self) -> str:
        return "sample"

    def filters(self, tensors: Tensors) -> bool:
        return bool("top_k" in tensors or "top_p" in tensors or self.top_k > 0 or self.top_p < 1)

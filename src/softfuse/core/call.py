"""A checked call of a row operation, a loss or the sampler, in the terms that every backend shares."""

from collections.abc import Collection, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

TINY = torch.finfo(torch.float32).tiny
"""The smallest normal float32. The kernels may take anything smaller for zero."""
MAX_FACTOR = 2.0**120
"""The bound on a scale, and on its reciprocal, in cuda/kernels/rows/transform.cuh."""
IN_EARLIER_SLICE, IGNORED = -1, -2
"""Where tokens count from the start of a slice of the vocabulary: one that lies before it, and one that is ignored."""

Tensors = dict[str, Tensor]
"""A call's tensors, by role.

For a `Call`, all have the rank of "input", and broadcast against it without being expanded. "input", "mask" and the
class "weight" have a value for each position in a row. "lengths", "temperatures", "token" and "token_weight" have one
value for each row. A backward pass adds the upstream "grad". Its "input" is whatever the forward pass saved, and it may
also need the original "logits" or the forward pass's "record". An "output" among them is the caller's `out`.
"""

Results = tuple[Tensor, ...]
"""An operation's outputs, in the order in which its family declares them."""


class Options(NamedTuple):
    eps: float = 0.0
    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0
    causal: str | None = None
    """The alignment, or None if the call is not causal. A causal row is always along the last dim."""
    ignore_index: int | None = None
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    inplace_backward: bool = False
    group: str | None = None
    """The name of the process group that shares the vocabulary."""
    vocab_start: int | None = None

    @property
    def inner(self) -> float:
        """The kernels compute `factor * v + mask`, where v is `softcap * tanh(inner * x)`, or else `inner * x`."""
        if self.softcap is None:
            return 1.0 if self.scale > 0 else -1.0 if self.scale < 0 else 0.0
        return min(max(self.scale / self.softcap, -MAX_FACTOR), MAX_FACTOR)

    @property
    def factor(self) -> float:
        """See `inner`. The factor is positive, so it can be applied after the maximum has been subtracted."""
        size = abs(self.scale) if self.softcap is None and self.scale != 0 else 1.0
        return min(max(size / self.temperature, 1 / MAX_FACTOR), MAX_FACTOR)

    @property
    def is_scaled(self) -> bool:
        return self.scale != 1 or self.temperature != 1

    @property
    def float64_reason(self) -> str | None:
        """Why float32 arithmetic would round an option to zero, so that the reference has to serve, in float64."""
        if 0 < self.eps < TINY:
            return "eps is below the range of float32"
        if self.softcap is not None and self.scale and not (self.softcap >= TINY and abs(self.inner) >= TINY):
            return "softcap, or scale / softcap, is below the range of float32"
        return None

    @property
    def variant(self) -> Hashable:
        """What decides which kernel is compiled. The numbers themselves are launch arguments."""
        switches = (self.softcap is None, self.scale > 0, self.ignore_index is None, self.label_smoothing == 0)
        return switches, self.is_scaled, self.causal, self.float64_reason

    def diagonal(self, queries: int, keys: int) -> int:
        """Under causality, query i keeps the first i + diagonal keys."""
        return 1 + keys - queries if self.causal == "bottom_right" else 1


PLAIN = Options()


class Request(NamedTuple):
    """The settings of `sample` that are numbers. A tensor whose role is a field's name overrides that field."""

    seed: int = 0
    position: int = 0
    top_k: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    min_p: float = 0.0

    def filters(self, roles: Collection[str] = ()) -> bool:
        """Whether sampling may have to search for a top-k or top-p cutoff."""
        return bool("top_k" in roles or "top_p" in roles or self.top_k > 0 or self.top_p < 1)


NO_REQUEST = Request()


class Call(NamedTuple):
    name: str
    dim: int
    """The dim along which rows run. It is never negative."""
    dtype: torch.dtype
    """The dtype of the result."""
    options: Options = PLAIN
    request: Request = NO_REQUEST

    @property
    def is_loss(self) -> bool:
        """Whether an operation on tokens gives a loss, and not log-probabilities."""
        return "cross_entropy" in self.name

    @property
    def variant(self) -> Hashable:
        return self.name, self.dim, self.dtype, self.options.variant, self.request.filters()

"""A checked call of a row operation, a loss, a divergence or the sampler, in the terms that every backend shares."""

from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

TINY = torch.finfo(torch.float32).tiny
"""The smallest normal float32. The kernels may take anything smaller for zero."""
MAX_FACTOR = 2.0**120
"""The bound on a scale, and on its reciprocal, in cuda/kernels/rows/transform.cuh."""
LEAST_SHARE = 2.0**-10
"""The smallest share of a mixture that the kernels of `divergence` take. Their relative error grows as its inverse."""
IN_EARLIER_SLICE, IGNORED = -1, -2
"""Where tokens count from the start of a slice of the vocabulary: one that lies before it, and one that is ignored."""

Tensors = dict[str, Tensor]
"""A call's tensors, by role.

For a `Call`, all have the rank of "input", and broadcast against it without being expanded. "input", "mask" and the
class "weight" have a value for each position in a row. "lengths", "temperatures", "token" and "token_weight" have one
value for each row. A backward pass adds the upstream "grad". Its "input" is whatever the forward pass saved, and it may
also need the original "logits" or the forward pass's "record". An "output" among them is the caller's `out`. In a
divergence, "input" is the student, "teacher" has its shape, and "row_mask" has a boolean for each row.
"""

SAMPLERS = ("sample", "sampling_probs", "top_logprobs")
PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")
PER_TOKEN_ROLES = ("bias", "counts", "in_prompt", "allowed")
"""The sampler's optional tensors that run along the row. The last two may be packed, 32 tokens to an int32."""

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
    beta: float = 0.0
    """The teacher's share of the mixture in a divergence."""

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
        """Why float32 arithmetic would lose an option, so that the reference has to serve, in float64."""
        if 0 < self.eps < TINY:
            return "eps is below the range of float32"
        if 0 < self.beta < LEAST_SHARE or 1 - LEAST_SHARE < self.beta < 1:
            return "beta is so near 0 or 1 that the mixture's terms would cancel in float32"
        if self.softcap is not None and self.scale and not (self.softcap >= TINY and abs(self.inner) >= TINY):
            return "softcap, or scale / softcap, is below the range of float32"
        return None

    @property
    def variant(self) -> Hashable:
        """What decides which kernel is compiled. The numbers themselves are launch arguments."""
        switches = (self.softcap is None, self.scale > 0, self.ignore_index is None, self.label_smoothing == 0)
        return switches, self.is_scaled, self.causal, self.float64_reason, self.beta == 0, self.beta == 1

    def diagonal(self, queries: int, keys: int) -> int:
        """Under causality, query i keeps the first i + diagonal keys."""
        return 1 + keys - queries if self.causal == "bottom_right" else 1


PLAIN = Options()


class Request(NamedTuple):
    """The sampler's settings that are numbers. A tensor whose role is a field's name overrides that field."""

    seed: int = 0
    position: int = 0
    top_k: int = 0
    """For `top_logprobs`, this is n."""
    temperature: float = 1.0
    top_p: float = 1.0
    min_p: float = 0.0
    draw: int = 0
    softcap: float | None = None
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0

    def filters(self, roles: Collection[str] = ()) -> bool:
        """Whether sampling may have to search for a top-k or top-p cutoff."""
        return bool("top_k" in roles or "top_p" in roles or self.top_k > 0 or self.top_p < 1)

    def penalises(self, roles: Collection[str] = ()) -> bool:
        is_on = self.repetition_penalty != 1 or self.frequency_penalty != 0 or self.presence_penalty != 0
        return bool(is_on or (roles and any(role in roles for role in PENALTIES)))

    def adjusts(self, roles: Collection[str] = ()) -> bool:
        """Whether any logit may change before the temperature and the filters apply."""
        has_tensor = "softcap" in roles or "bias" in roles or "allowed" in roles
        return has_tensor or self.softcap is not None or self.penalises(roles)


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

    def sampler_outputs(self, shape: Sequence[int]) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The shape and dtype of each output of a sampling operation, given the shape of its logits."""
        rows = tuple(shape[:-1])
        if self.name == "sample":
            return {"drawn": (rows, torch.int64), "output": (rows, self.dtype)}
        if self.name == "sampling_probs":
            return {"output": (tuple(shape), self.dtype)}
        top, of_token = (*rows, self.request.top_k), {"token_logprob": (rows, self.dtype), "rank": (rows, torch.int64)}
        return {"ids": (top, torch.int64), **of_token, "output": (top, self.dtype)}

    @property
    def variant(self) -> Hashable:
        request = self.request
        if self.name not in SAMPLERS:
            return self.name, self.dim, self.dtype, self.options.variant
        n = request.top_k if self.name == "top_logprobs" else None
        return self.name, self.dim, self.dtype, request.filters(), request.adjusts(), n

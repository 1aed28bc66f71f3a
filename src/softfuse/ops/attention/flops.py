"""Attention's FLOPs for `FlopCounterMode`. As for torch's attention, masked scores count too."""

from typing import Any

import torch
from torch import Tensor

from softfuse.core import private


def register_with_counters() -> None:
    """Adds the formula to each active counter. Torch's global registry is avoided, as importing it imports Triton."""
    for mode in private.dispatch_modes():
        registry = getattr(getattr(mode, "counter", None), "flop_registry", {})
        for operator in (torch.ops.softfuse.attention, torch.ops.softfuse.paged_attention):
            registry.setdefault(operator, _flops)


def _flops(inputs: list[Tensor], roles: str, *options: Any, **results: Any) -> int:
    """Paged sequences are taken to fill their block table. A backward pass includes recomputing the scores."""
    shapes = {role: tensor.shape for role, tensor in zip(roles.split(), inputs, strict=True)}
    (batch, heads, queries, dim), (_, _, keys, value_dim) = shapes["query"], shapes["value"]
    scores = batch * heads * queries * keys * (shapes["table"][1] if "table" in shapes else 1)
    return 2 * scores * (3 * dim + 2 * value_dim if "grad" in shapes else dim + value_dim)

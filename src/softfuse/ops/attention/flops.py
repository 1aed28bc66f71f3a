"""Attention's FLOPs for `FlopCounterMode`. As for torch's attention, masked scores count too."""

from typing import Any

from torch import Tensor


def count(inputs: list[Tensor], roles: str, *options: Any, **results: Any) -> int:
    """Paged sequences are taken to fill their block table. A backward pass includes recomputing the scores."""
    shapes = {role: tensor.shape for role, tensor in zip(roles.split(), inputs, strict=True)}
    (batch, heads, queries, dim), (_, _, keys, value_dim) = shapes["query"], shapes["value"]
    scores = batch * heads * queries * keys * (shapes["table"][1] if "table" in shapes else 1)
    return 2 * scores * (3 * dim + 2 * value_dim if "grad" in shapes else dim + value_dim)

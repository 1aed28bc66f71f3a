"""From the record of `cross_entropy` to the loss. Each launch here takes as long as a small loss itself."""

from typing import Any

import torch
from torch import Tensor

from softfuse.ops import contexts
from softfuse.ops.row_family import is_fused


def reduced(record: Tensor, dim: int, reduction: str) -> Tensor:
    """The record's first two fields, along `dim`, are a row's loss and its weight."""
    if contexts.is_direct(record) and is_fused(record):
        result: Tensor = _Reduced.apply(record, dim, reduction)
        return result
    return _reduce(record, dim, reduction)[0]


def _reduce(record: Tensor, dim: int, reduction: str) -> tuple[Tensor, Tensor | None]:
    """The loss, and what a mean was divided by."""
    if reduction != "mean":
        losses = record.select(dim, 0)
        return losses.sum() if reduction == "sum" else losses.clone(), None
    both, rows = record.narrow(dim, 0, 2), [d for d in range(record.dim()) if d != dim]
    totals = both.sum(rows) if rows else both
    weight = totals.detach()[1]
    return totals[0] / weight, weight


class _Reduced(torch.autograd.Function):
    """The backward kernel reads the gradient of the first field alone. So the others get the same, and not zeros."""

    @staticmethod
    def forward(ctx: Any, record: Tensor, dim: int, reduction: str) -> Tensor:
        loss, ctx.weight = _reduce(record, dim, reduction)
        ctx.shape, ctx.dim = record.shape, dim
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        grad = grad if ctx.weight is None else grad / ctx.weight
        return (grad.unsqueeze(ctx.dim) if grad.dim() else grad).expand(ctx.shape), None, None

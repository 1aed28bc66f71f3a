"""From the record of `cross_entropy` to the loss. Each launch here takes as long as a small loss itself."""

from typing import Any

import torch
from torch import Tensor

from softfuse.core.call import Call
from softfuse.cuda.rows import backend as cuda
from softfuse.dispatch import backends, modes
from softfuse.dispatch.settings import current
from softfuse.ops.rows import sums
from softfuse.ops.rows.family import is_fused

_MEAN = Call("mean_loss", 0, torch.float32)


def reduced(record: Tensor, dim: int, reduction: str) -> Tensor:
    """The record's first two fields, along `dim`, are a row's loss and its weight."""
    if modes.is_direct(record) and is_fused(record):
        result: Tensor = _Reduced.apply(record, dim, reduction)
        return result
    return _reduce(record, dim, reduction)[0]


def _reduce(record: Tensor, dim: int, reduction: str) -> tuple[Tensor, Tensor | None]:
    """The loss, and what a mean was divided by."""
    if reduction != "none" and sums.is_threaded(record):
        loss, weight = (sums.pairwise(record.select(dim, field).flatten(), 0)[0] for field in (0, 1))
        return (loss.clone(), None) if reduction == "sum" else (loss / weight.detach(), weight.detach())
    if reduction != "mean":
        losses = record.select(dim, 0)
        return losses.sum() if reduction == "sum" else losses.clone(), None
    if totals := _mean_by_kernel(record, dim):
        return totals
    both, rows = record.narrow(dim, 0, 2), [d for d in range(record.dim()) if d != dim]
    both = both.sum(rows) if rows else both
    weight = both.detach()[1]
    return both[0] / weight, weight


def _mean_by_kernel(record: Tensor, dim: int) -> tuple[Tensor, Tensor] | None:
    """torch takes two launches, and is slow to sum values that lie apart."""
    closed = modes.is_direct(record) and not modes.wants_gradient([record])
    if not (closed and backends.is_for_cuda(record, current.settings)):
        return None
    if dim != record.dim() - 1 or not record.is_contiguous():
        return None
    rows = record.view(-1, record.shape[-1])
    tensors = {"input": rows.select(1, 0), "weights": rows.select(1, 1)}
    kernel = backends.attempt("cross_entropy", current.settings, None, lambda: cuda.prepare(_MEAN, tensors))
    if isinstance(kernel, str):
        return None
    mean, weight = kernel(tensors).unbind()
    return mean.data, weight  # To autograd that is not a view, so it may be changed.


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

"""Reproducible sums outside the kernels. Torch's order of summation depends on the shape and the thread count."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from softfuse.dispatch import modes

SERIAL_VALUES = 32768
"""Torch adds up fewer values than this on one thread."""


def total(x: Tensor, dims: Iterable[int]) -> Tensor:
    """Like `x.sum(dims, keepdim=True)`, but on a CPU the result is bitwise independent of the number of threads."""
    if is_threaded(x):
        for dim in dims:
            x = pairwise(x, dim)
        return x
    dims = list(dims)
    return x.sum(dims, keepdim=True) if dims else x


def is_threaded(x: Tensor) -> bool:
    """Whether torch may split a sum of `x` among CPU threads."""
    return x.is_cpu and modes.is_direct(x) and x.numel() >= SERIAL_VALUES


def pairwise(x: Tensor, dim: int) -> Tensor:
    """`x.sum(dim, keepdim=True)`, in an order that depends on the size of `dim` alone."""
    if modes.needs_formula(x) or x.shape[dim] < 2:
        return x.sum(dim, keepdim=True)
    result: Tensor = _Pairwise.apply(x, dim)
    return result


class _Pairwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int) -> Tensor:
        ctx.shape = x.shape
        while (size := x.shape[dim]) > 1:
            half = size // 2
            folded = x.narrow(dim, 0, half) + x.narrow(dim, half, half)
            if size % 2:
                folded.narrow(dim, 0, 1).add_(x.narrow(dim, size - 1, 1))
            x = folded
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return grad.expand(ctx.shape), None

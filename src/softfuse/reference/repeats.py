"""Gathers and scatters at a row's tokens, which may repeat, with every sum in a fixed order.

On a GPU, `scatter_add` and the gradient of `gather` sum a repeated index with atomics, in an order that varies. Here
the tokens are sorted, and a segmented scan does the summing, so that those atomics add only zeros to one value.
"""

from collections.abc import Callable

import torch
from torch import Tensor


def gather(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """`x.gather(dim, index)`, with a reproducible gradient. A repeated index copies its value from its first use."""
    ascending, order = index.sort(dim=dim, stable=True)
    values = _scan(ascending, x.gather(dim, ascending), dim, lambda earlier, later: earlier)
    return values.gather(dim, order.argsort(dim))


def scatter_sums(like: Tensor, dim: int, index: Tensor, values: Tensor) -> Tensor:
    """`zeros_like(like).scatter_add(dim, index, values)`, reproducibly."""
    ascending, order = index.sort(dim=dim, stable=True)
    sums, count = running_sums(ascending, values.gather(dim, order), dim), index.shape[dim]
    following = torch.cat([ascending, ascending.narrow(dim, 0, 1) * 0 - 1], dim).narrow(dim, 1, count)
    return torch.zeros_like(like).scatter_add(dim, ascending, sums.where(ascending != following, 0.0))


def running_sums(ascending: Tensor, values: Tensor, dim: int) -> Tensor:
    """The cumulative sums of `values` within each run of equal keys. The last of a run is its total."""
    return _scan(ascending, values, dim, torch.add)


def _scan(ascending: Tensor, values: Tensor, dim: int, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """An inclusive Hillis-Steele scan, segmented by the runs of equal keys."""
    count, step = ascending.shape[dim], 1
    while step < count:
        earlier, later = (values.narrow(dim, start, count - step) for start in (0, step))
        in_one_run = ascending.narrow(dim, 0, count - step) == ascending.narrow(dim, step, count - step)
        values = torch.cat([values.narrow(dim, 0, step), combine(earlier, later).where(in_one_run, later)], dim)
        step *= 2
    return values

"""From the record of `cross_entropy` to the loss. Each launch here takes as long as a small loss itself."""

from collections.abc import Callable

from torch import Tensor

from softfuse.core.call import Results
from softfuse.ops.rows import sums

Mean = Callable[[Tensor], tuple[Tensor, Tensor] | None]
"""Gives a record's mean loss and its total weight in one launch, or None if it cannot."""


class Reduction:
    """A `Finish` for a record whose first two fields, along `dim`, are a row's loss and its weight."""

    def __init__(self, dim: int, kind: str, mean_by_kernel: Mean) -> None:
        """`kind` is one of "mean", "sum" and "none"."""
        self.dim, self.kind, self.mean_by_kernel = dim, kind, mean_by_kernel

    def __call__(self, results: Results) -> Tensor:
        return self.reduce(results[0])[0]

    def reduce(self, record: Tensor) -> tuple[Tensor, Tensor | None]:
        """The loss, and what a mean was divided by."""
        dim, kind = self.dim, self.kind
        if kind == "mean" and dim == record.dim() - 1 and (totals := self.mean_by_kernel(record)):
            return totals
        if kind != "none" and sums.is_threaded(record):
            loss, weight = (sums.pairwise(record.select(dim, field).flatten(), 0)[0] for field in (0, 1))
            return (loss.clone(), None) if kind == "sum" else (loss / weight.detach(), weight.detach())
        if kind != "mean":
            losses = record.select(dim, 0)
            return losses.sum() if kind == "sum" else losses.clone(), None
        both, rows = record.narrow(dim, 0, 2), [d for d in range(record.dim()) if d != dim]
        both = both.sum(rows) if rows else both
        weight = both.detach()[1]
        return both[0] / weight, weight

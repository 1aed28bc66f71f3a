"""From the record of `cross_entropy` to the loss, and back. Each launch here takes as long as a small loss itself."""

from typing import Any

import torch
from torch import Tensor

from softfuse.core import private
from softfuse.core.backend import Settings
from softfuse.core.call import Call, Results, Tensors
from softfuse.cuda.rows import backend as cuda
from softfuse.dispatch import backends, modes, routes
from softfuse.dispatch.family import Family
from softfuse.dispatch.replay import Key, replay
from softfuse.dispatch.settings import current
from softfuse.dispatch.sites import Site
from softfuse.ops.rows import sums

_MEAN = Call("mean_loss", 0, torch.float32)
_MEAN_KEY: Key = ("mean_loss", (), ())


class Reduction:
    """A `Finish` for a record whose first two fields, along `dim`, are a row's loss and its weight."""

    def __init__(self, family: Family[Call], dim: int, kind: str) -> None:
        """`kind` is one of "mean", "sum" and "none"."""
        self.family, self.dim, self.kind = family, dim, kind

    def __call__(self, results: Results) -> Tensor:
        return self.reduce(results[0])[0]

    def reduce(self, record: Tensor) -> tuple[Tensor, Tensor | None]:
        """The loss, and what a mean was divided by."""
        dim, kind = self.dim, self.kind
        if kind == "mean" and dim == record.dim() - 1:
            totals: tuple[Tensor, Tensor] | None = replay(_MEAN_KEY, (record,)) or self._mean_by_kernel(record)
            if totals:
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

    def with_record_gradient(self, tensors: Tensors) -> Tensors:
        """Expands "grad" from the loss's shape to the record's. Kernels read only the gradient of its first field."""
        grad = tensors["grad"]
        return {**tensors, "grad": (grad.unsqueeze(self.dim) if grad.dim() else grad).expand(tensors["record"].shape)}

    def _mean_by_kernel(self, record: Tensor) -> Any:
        """The mean loss and the total weight from one launch, or None if the kernel cannot serve.

        torch would take two launches for the mean, and is slow to sum values that are not adjacent.
        """
        if not (cuda.serves(record.device.type, False) and modes.is_direct(record) and record.is_contiguous()):
            return None
        losses, weights, *_ = record.view(-1, record.shape[-1]).unbind(1)
        tensors, settings = {"input": losses, "weights": weights}, current.settings
        if modes.wants_gradient([record]) or backends.refusal(cuda, _MEAN, tensors, settings):
            return None
        site = Site(_MEAN_KEY, ("input",), (record,), derived={"weights": _first_weight})
        # The order of summation need not be invariant, and a forced schedule is meant for the loss's own kernel.
        return routes.forward(self.family, _MEAN, tensors, Settings(settings.backend), _mean_and_weight, site)


def _first_weight(record: Tensor) -> Tensor:
    """A launch takes only the address of the weights, so the first stands for all."""
    return private.reinterpret(record, (), (), 1)


def _mean_and_weight(results: Results) -> tuple[Tensor, Tensor]:
    """Neither is a view, so the caller may change the loss in place."""
    return private.reinterpret(results[0], (), (), 0), private.reinterpret(results[0], (), (), 1)

"""The operations as modules. A module that has a namesake in `torch.nn` is a subclass of it."""

import torch
from torch import Tensor

from softfuse.ops.checks import check_eps, check_number
from softfuse.ops.checks.spellings import current_reduction
from softfuse.ops.rows import functions, losses

__all__ = ["CrossEntropyLoss", "LogSoftmax", "RMSSoftmax", "Softmax"]

_LOSS_DEFAULTS = {"ignore_index": -100, "reduction": "mean", "label_smoothing": 0.0} | (
    losses.cross_entropy.__kwdefaults__ or {}
)


class _AlongDim(torch.nn.Module):
    def __init__(self, dim: int | None = -1, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.dim = dim
        self.dtype = dtype

    def extra_repr(self) -> str:
        return f"dim={self.dim}" + (f", dtype={self.dtype}" if self.dtype else "")


class Softmax(_AlongDim, torch.nn.Softmax):
    """`softfuse.softmax` as a drop-in replacement for `torch.nn.Softmax`."""

    def forward(self, input: Tensor) -> Tensor:
        return functions.softmax(input, self.dim, self.dtype)


class LogSoftmax(_AlongDim, torch.nn.LogSoftmax):
    """`softfuse.log_softmax` as a drop-in replacement for `torch.nn.LogSoftmax`."""

    def forward(self, input: Tensor) -> Tensor:
        return functions.log_softmax(input, self.dim, self.dtype)


class RMSSoftmax(_AlongDim):
    """`softfuse.rms_softmax` as a module. It has no parameters."""

    dim: int

    def __init__(self, dim: int = -1, dtype: torch.dtype | None = None, *, eps: float = 1e-5) -> None:
        super().__init__(dim, dtype)
        self.eps = check_eps("RMSSoftmax", eps)

    def forward(self, input: Tensor) -> Tensor:
        return functions.rms_softmax(input, self.dim, self.dtype, eps=self.eps)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, eps={self.eps}"


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    """`softfuse.cross_entropy` as a drop-in replacement for `torch.nn.CrossEntropyLoss`. `weight` is a buffer."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        *,
        z_loss: float = 0.0,
        softcap: float | None = None,
        inplace_backward: bool = False,
        group: "torch.distributed.ProcessGroup | None" = None,
        vocab_start: int | None = None,
    ) -> None:
        name, reduction = "CrossEntropyLoss", current_reduction(size_average, reduce, reduction)
        losses.check_loss_options(name, ignore_index, reduction, label_smoothing, z_loss, inplace_backward)
        super().__init__(weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing)
        self.z_loss = z_loss
        self.softcap = None if softcap is None else check_number(name, "softcap", softcap, "positive")
        self.inplace_backward = inplace_backward
        self.group = group
        self.vocab_start = vocab_start

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return losses.cross_entropy(
            input, target, self.weight, **{name: getattr(self, name) for name in _LOSS_DEFAULTS}
        )

    def extra_repr(self) -> str:
        values = {name: getattr(self, name) for name in _LOSS_DEFAULTS}
        return ", ".join(f"{name}={value!r}" for name, value in values.items() if value != _LOSS_DEFAULTS[name])

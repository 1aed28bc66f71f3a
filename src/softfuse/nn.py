"""The operations as modules. A module that has a namesake in `torch.nn` is a subclass of it."""

import math
from typing import Any

import torch
from torch import Tensor

from softfuse.core import private
from softfuse.ops.checks import check_eps, check_number
from softfuse.ops.checks.spellings import current_reduction
from softfuse.ops.lm_head.checks import check_max_memory
from softfuse.ops.lm_head.functions import linear_cross_entropy
from softfuse.ops.rows import functions, losses

__all__ = ["CrossEntropyLoss", "LinearCrossEntropyLoss", "LogSoftmax", "RMSSoftmax", "Softmax"]

_LOSS_DEFAULTS = {"ignore_index": -100, "reduction": "mean", "label_smoothing": 0.0} | (
    losses.cross_entropy.__kwdefaults__ or {}
)
_HEAD_DEFAULTS = {
    name: default
    for name, default in (linear_cross_entropy.__kwdefaults__ or {}).items()
    if name not in ("linear_bias", "weight")
}
_LinearLoss: Any = getattr(torch.nn, "LinearCrossEntropyLoss", torch.nn.Module)  # Torch 2.11 has none.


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
        return ", ".join(_changed_options(self, _LOSS_DEFAULTS))


class LinearCrossEntropyLoss(_LinearLoss):  # type: ignore[misc]
    """`softfuse.linear_cross_entropy` as a drop-in replacement for `torch.nn.LinearCrossEntropyLoss`.

    The head is the submodule `linear`. If that is not a plain `torch.nn.Linear`, because it is adapted or quantised, or
    has hooks, its weight does not say what it computes. It is then called, and the loss is taken from all its logits.
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        out_features: tuple[int, ...] = (),
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        reduction: str = "mean",
        weight: Tensor | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        max_memory: int | None = None,
        options: object = None,
        group: "torch.distributed.ProcessGroup | None" = None,
        vocab_start: int | None = None,
    ) -> None:
        name, index = "LinearCrossEntropyLoss", -100 if ignore_index is None else ignore_index
        losses.check_loss_options(name, index, reduction, label_smoothing, z_loss, False)
        check_max_memory(name, max_memory)
        if weight is not None and group is None and weight.shape != (num_classes,):
            raise RuntimeError(f"{name}: weight must have shape {(num_classes,)}, not {tuple(weight.shape)}")
        torch.nn.Module.__init__(self)
        self.register_buffer("weight", weight)
        self.linear = torch.nn.Linear(in_features, num_classes * math.prod(out_features), bias, device, dtype)
        self.in_features, self.num_classes, self.out_features = in_features, num_classes, tuple(out_features)
        self.reduction, self.ignore_index, self.label_smoothing = reduction, ignore_index, label_smoothing
        self.z_loss, self.logit_scale = z_loss, check_number(name, "logit_scale", logit_scale)
        self.softcap = None if softcap is None else check_number(name, "softcap", softcap, "positive")
        self.max_memory, self.options, self.group, self.vocab_start = max_memory, options, group, vocab_start

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        linear, classes = self.linear, (self.num_classes, *self.out_features)
        if type(linear) is not torch.nn.Linear or "forward" in vars(linear) or private.has_hooks(linear):
            return self._from_logits(linear(input), target)
        weight, bias = linear.weight, linear.bias
        if self.out_features:
            weight, bias = weight.unflatten(0, classes), None if bias is None else bias.unflatten(0, classes)
        options = {name: getattr(self, name) for name in _HEAD_DEFAULTS}
        return linear_cross_entropy(input, weight, target, linear_bias=bias, weight=self.weight, **options)

    def _from_logits(self, logits: Tensor, target: Tensor) -> Tensor:
        for name in ("max_memory", "group"):
            if getattr(self, name) is not None:
                raise NotImplementedError(
                    f"LinearCrossEntropyLoss: {name} needs linear to be a plain torch.nn.Linear with no hooks"
                )
        if self.logit_scale != 1:
            logits = logits.to(torch.promote_types(logits.dtype, torch.float32)) * self.logit_scale
        if self.out_features:
            logits = logits.unflatten(-1, (self.num_classes, *self.out_features))
        elif logits.dim() > 2:
            logits, target = logits.movedim(-1, 1), target.movedim(-1, 1) if target.is_floating_point() else target
        options = {name: getattr(self, name) for name in ("reduction", "label_smoothing", "z_loss", "softcap")}
        index = -100 if self.ignore_index is None else self.ignore_index
        return losses.cross_entropy(logits, target, self.weight, ignore_index=index, **options)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, num_classes={self.num_classes}"
        return ", ".join([sizes, *_changed_options(self, {"out_features": ()} | _HEAD_DEFAULTS)])


def _changed_options(module: torch.nn.Module, defaults: dict[str, Any]) -> list[str]:
    return [f"{name}={value!r}" for name, default in defaults.items() if (value := getattr(module, name)) != default]

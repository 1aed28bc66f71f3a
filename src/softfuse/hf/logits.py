"""An LM head's logits, stored as the head's operands until something other than the loss reads them."""

import dataclasses
import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from softfuse.core import private
from softfuse.core.call import TINY
from softfuse.core.tensors import without_autocast
from softfuse.hf.lazy import Lazy

_FACTORS: dict[Any, int] = {
    **dict.fromkeys((torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__), 1),
    **dict.fromkeys((torch.div, Tensor.div, Tensor.__truediv__), -1),
}
"""The power to which each scaling operation raises its number."""
_TANH = (torch.tanh, Tensor.tanh)
_CASTS = (Tensor.float, Tensor.to, Tensor.contiguous)


class Formula(NamedTuple):
    """The logits `outer * tanh(inner * z)`, or `inner * z` if `outer` is None, where z is the head's output."""

    inner: float = 1.0
    outer: float | None = None

    def scaled(self, factor: float) -> "Formula":
        return Formula(self.inner * factor) if self.outer is None else Formula(self.inner, self.outer * factor)

    def options(self) -> dict[str, Any]:
        """The same logits, as arguments of `linear_cross_entropy`."""
        if self.outer is None:
            return {"logit_scale": self.inner}
        return {"logit_scale": self.inner * self.outer, "softcap": abs(self.outer)}

    def is_in_range(self) -> bool:
        return all(x is None or math.sqrt(TINY) < abs(x) < 1 / math.sqrt(TINY) for x in self)


class Product:
    """One call of a linear head, and the stand-ins that the model has derived from its result."""

    def __init__(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.input, self.weight, self.bias = input, weight, bias
        self.derivations: list[tuple[int, Callable[[Tensor], Tensor]]] = []
        """For each stand-in after the first, the index of its source and the operation that gave it."""
        self.values: list[Tensor] = []
        """The values of every stand-in, once something has read one."""
        self.has_gradient = torch.is_grad_enabled()
        self.is_fused = False
        self._versions = self._read_versions()

    def check_unchanged(self) -> None:
        if self._versions and not torch.compiler.is_compiling() and self._read_versions() != self._versions:
            raise RuntimeError(
                "softfuse.hf.apply: the logits were used after the head's input or weight had changed in place;"
                " call it with loss=False"
            )

    def _read_versions(self) -> list[int]:
        if torch.compiler.is_compiling():
            return []
        return [private.version_of(x) for x in (self.input, self.weight) if not x.is_inference()]

    def logits(self) -> "LazyLogits":
        return self.stand_in(0, Formula(), self.input.dtype)

    def stand_in(self, index: int, formula: Formula, dtype: torch.dtype) -> "LazyLogits":
        shape = (*self.input.shape[:-1], self.weight.shape[0])
        if torch.compiler.is_compiling():
            logits = LazyLogits.blank(shape, dtype, self.input.device)
        else:
            logits = _Tripwire.apply(shape, dtype, self.input, self.weight, self.bias)
        logits.product, logits.index_in_product, logits.formula = self, index, formula
        return logits

    def materialize(self) -> list[Tensor]:
        """Computes all the stand-ins at once, so that a later edit of one reaches only those that share its memory."""
        if not self.values:
            self.check_unchanged()
            with torch.set_grad_enabled(self.has_gradient), without_autocast(self.input.device):
                self.values.append(torch.nn.functional.linear(self.input, self.weight, self.bias))
                for source, operation in self.derivations:
                    self.values.append(operation(self.values[source]))
        return self.values


class LazyLogits(Lazy):
    """The logits of a `Product`. Scaling them by a number, one tanh, and casts all keep them lazy."""

    product: Product
    index_in_product: int
    formula: Formula

    def materialized(self) -> Tensor:
        return self.product.materialize()[self.index_in_product]

    def shortcut(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        product, formula, dtype = self.product, self.formula, self.dtype
        if product.values or torch.is_grad_enabled() != product.has_gradient:
            return None
        if func in _FACTORS and len(args) == 1 and not kwargs and isinstance(args[0], int | float) and args[0] != 0:
            formula = formula.scaled(args[0] ** _FACTORS[func])
        elif func in _TANH and not args and not kwargs and formula.outer is None:
            formula = Formula(formula.inner, 1.0)
        elif func in _CASTS and not any(isinstance(x, Lazy) for x in (*args, *kwargs.values())):
            cast = func(torch.empty((0,) * self.dim(), dtype=dtype, device=self.device), *args, **kwargs)
            dtype = cast.dtype
            if cast.device != self.device or not cast.is_floating_point() or dtype.itemsize < 2:
                return None
        else:
            return None
        if not formula.is_in_range():
            return None
        product.derivations.append((self.index_in_product, lambda values: func(values, *args, **kwargs)))
        return product.stand_in(len(product.derivations), formula, dtype)


def without_stand_ins(value: Any, drops: bool) -> Any:
    """A model's output with real logits or, if `drops`, with None in their place. A mutable one changes in place."""
    if isinstance(value, LazyLogits):
        return None if drops else value.materialized()
    if isinstance(value, tuple | list):
        parts = [without_stand_ins(x, drops) for x in value]
        if any(new is not old for new, old in zip(parts, value, strict=True)):
            return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    elif isinstance(value, dict):
        for name, old in list(value.items()):
            if (new := without_stand_ins(old, drops)) is not old:
                value[name] = new
                if new is None and hasattr(value, "to_tuple"):  # A `ModelOutput` has no keys for its None fields.
                    OrderedDict.__delitem__(value, name)  # type: ignore[arg-type]
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, without_stand_ins(getattr(value, field.name), drops))
    return value


class _Tripwire(torch.autograd.Function):
    """Makes a stand-in that raises if a gradient reaches it.

    A custom `autograd.Function` takes its inputs without `__torch_function__`, so its gradient goes to the stand-in and
    not to the real logits. Without this node, that gradient would be lost in silence.
    """

    @staticmethod
    def forward(ctx: Any, shape: tuple[int, ...], dtype: torch.dtype, input: Tensor, *head: Tensor | None) -> Tensor:
        return LazyLogits.blank(shape, dtype, input.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:
        raise NotImplementedError(
            "softfuse.hf.apply cannot follow the logits into a custom autograd.Function; call it with loss=False"
        )

"""A tensor whose values are computed only if something reads them. Masks, logits and sampling scores are such."""

from typing import Any, Self

import torch
from torch import Tensor

from softfuse.core import private

_PROPERTIES = ("shape", "ndim", "dtype", "device", "layout", "requires_grad", "is_cpu", "is_cuda", "is_meta")
_METADATA = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.get_device, Tensor.is_floating_point, torch.is_floating_point),
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]  # Reentrant checkpointing sets it on every input.
}


class Lazy(Tensor):
    """Stands in for a tensor in someone else's code, so that softfuse can see what that code does with it.

    A subclass handles the few operations that it knows in `shortcut`. Any other operation runs on the real values, so
    the code computes what it would have computed without the stand-in.
    """

    @classmethod
    def blank(cls, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Self:
        # The storage is a single NaN, so code that bypasses `__torch_function__` cannot give a plausible result.
        value = torch.nan if dtype.is_floating_point else 0
        return torch.full((), value, dtype=dtype, device=device).expand(shape).as_subclass(cls)

    def materialized(self) -> Tensor:
        """The real values. Every call returns the same tensor, which may have been edited in place since."""
        raise NotImplementedError

    def shortcut(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """The result of `func(self, *args, **kwargs)`, or None if that needs the real values."""
        raise NotImplementedError

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA or _is_compiler_inspecting():
            with private.without_subclass_functions():
                return func(*args, **kwargs)
        if args and isinstance(args[0], Lazy) and (result := args[0].shortcut(func, args[1:], kwargs)) is not None:
            return result
        args, kwargs = private.tree_map_only(Lazy, _materialized, (args, kwargs))
        return func(*args, **kwargs)


def can_stand_in() -> bool:
    """Whether a `Lazy` can be used. Export, tracing and torch.func substitute tensor types of their own."""
    if torch.compiler.is_dynamo_compiling():
        return not private.is_exporting()
    return not (private.is_jit_tracing() or private.functorch_is_active()) and type(torch.empty(0)) is Tensor


def _materialized(tensor: Lazy) -> Tensor:
    return tensor.materialized()


def _is_compiler_inspecting() -> bool:
    """Whether torch.compile is inspecting its own input, as opposed to tracing the model's use of it."""
    return not torch.compiler.is_dynamo_compiling() and private.compile_context() is not None

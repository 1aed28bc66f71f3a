"""Which backend serves a call, and running it on tensors with real memory."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from softfuse.cuda import engine
from softfuse.cuda.errors import Unavailable, Unsupported
from softfuse.ops.settings import Settings
from softfuse.reference import rows as reference

_reported: set[str] = set()


def objection(name: str, input: Tensor, settings: Settings) -> str | None:
    """Why no kernel will run, as far as the device type, the dtype and the settings tell."""
    if settings.backend == "reference":
        return "use_backend('reference') is in force"
    if settings.backend not in (None, "cuda"):
        return f"that backend has no {name}"
    return engine.objection(input.device, input.dtype)


def allow_fallback(name: str, reason: str, settings: Settings) -> None:
    if settings.backend not in (None, "reference"):
        raise RuntimeError(f"{name}: the {settings.backend!r} backend was forced, but {reason}")


def select(
    name: str,
    inputs: Sequence[Tensor],
    dim: int,
    dtype: torch.dtype,
    eps: float,
    settings: Settings,
    out: Tensor | None = None,
) -> engine.Prepared | str:
    """A kernel, or the reason why the reference has to serve."""
    reason = objection(name, inputs[0], settings)
    broken = False
    if reason is None:
        try:
            return engine.prepare(name, inputs, dim, dtype, eps, out, settings.invariant, settings.schedule)
        except Unsupported as error:
            reason, broken = str(error), isinstance(error, Unavailable)
    allow_fallback(name, reason, settings)
    if broken and reason not in _reported:
        _reported.add(reason)
        warnings.warn(f"softfuse falls back to slower torch formulas: {reason}", RuntimeWarning, stacklevel=2)
    return reason


def compute(
    name: str, inputs: Sequence[Tensor], dim: int, dtype: torch.dtype, eps: float, settings: Settings
) -> Tensor:
    inputs = [materialised(tensor) for tensor in inputs]
    kernel = select(name, inputs, dim, dtype, eps, settings)
    return by_reference(name, inputs, dim, dtype, eps, settings) if isinstance(kernel, str) else kernel(inputs)


def by_reference(
    name: str, inputs: Sequence[Tensor], dim: int, dtype: torch.dtype, eps: float, settings: Settings
) -> Tensor:
    if not settings.invariant or inputs[0].dim() == 0 or inputs[0].numel() == 0 or inputs[0].is_meta:
        return reference.run(name, inputs, dim, dtype, eps)
    # Torch picks an order of summation from the whole shape and the address, so each row goes alone, in new memory.
    moved = [tensor.movedim(dim, -1) for tensor in inputs]
    rows = zip(*[tensor.reshape(-1, tensor.shape[-1]).unbind() for tensor in moved], strict=True)
    results = [reference.run(name, [part.clone() for part in row], 0, dtype, eps) for row in rows]
    return torch.stack(results).view(*moved[0].shape[:-1], -1).movedim(-1, dim).contiguous()


def is_lazy(tensor: Tensor) -> bool:
    """Torch may keep a negation, or a tensor of zeros, as a flag that memory does not show."""
    return tensor.is_neg() or tensor._is_zerotensor()


def materialised(tensor: Tensor) -> Tensor:
    return tensor.clone() if is_lazy(tensor) else tensor

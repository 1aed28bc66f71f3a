"""Which backend serves a call, and what happens when none of the kernels can."""

import warnings
from collections.abc import Callable
from typing import TypeVar

from torch import Tensor

from softfuse import reference
from softfuse.core.call import Call, Tensors
from softfuse.core.errors import Unavailable, Unsupported
from softfuse.cpu import backend as cpu
from softfuse.cuda.rows import backend as cuda
from softfuse.dispatch.settings import Settings

RowKernel = cuda.Prepared | cpu.Prepared
T = TypeVar("T")

_reported: set[str] = set()


def attempt(name: str, settings: Settings, objection: str | None, action: Callable[[], T]) -> T | str:
    """`action()`, or the reason why the reference has to serve: the objection, or what `action` finds unsupported.

    Raises if a backend is forced, and warns once if there should have been a kernel.
    """
    reason, broken = objection, False
    if reason is None:
        try:
            return action()
        except Unsupported as error:
            reason, broken = str(error), isinstance(error, Unavailable)
    allow_fallback(name, reason, settings)
    if broken and reason not in _reported:
        _reported.add(reason)
        warnings.warn(f"softfuse falls back to slower torch formulas: {reason}", RuntimeWarning, stacklevel=2)
    return reason


def allow_fallback(name: str, reason: str, settings: Settings) -> None:
    if settings.backend not in (None, "reference"):
        raise RuntimeError(f"{name}: the {settings.backend!r} backend was forced, but {reason}")


def refusal(backend: str, name: str, settings: Settings) -> str | None:
    """Why the settings rule out the backend that has kernels for the call."""
    if settings.backend == "reference":
        return "use_backend('reference') is in force"
    return None if settings.backend in (None, backend) else f"that backend has no {name}"


def _row_backend(tensors: Tensors, settings: Settings) -> str:
    if settings.backend in ("cpu", "cuda"):
        return settings.backend
    return "cpu" if tensors["input"].is_cpu and "cpu" not in cuda.RUNTIMES else "cuda"


def is_for_cuda(input: Tensor, settings: Settings) -> bool:
    """Whether the CUDA kernels are the ones to try."""
    return settings.backend in (None, "cuda") and _row_backend({"input": input}, settings) == "cuda"


def row_objection(name: str, tensors: Tensors, settings: Settings) -> str | None:
    backend = _row_backend(tensors, settings)
    return refusal(backend, name, settings) or (
        cpu.objection_to(name, tensors) if backend == "cpu" else cuda.objection_to(tensors)
    )


def row_kernel(call: Call, tensors: Tensors, settings: Settings, out: Tensor | None) -> RowKernel:
    if _row_backend(tensors, settings) == "cpu":
        return cpu.prepare(call, tensors, out, settings.invariant)
    return cuda.prepare(call, tensors, out, settings.invariant, settings.schedule)


def row_reference(call: Call, tensors: Tensors, settings: Settings) -> Tensor:
    return (reference.run_row_by_row if settings.invariant else reference.run)(call, tensors)

"""Which backend serves a call, and running it on tensors with real memory."""

import warnings

import torch
from torch import Tensor

from softfuse import reference
from softfuse.call import Call, Tensors
from softfuse.common.errors import Unavailable, Unsupported
from softfuse.cpu import engine as cpu
from softfuse.cuda import engine as cuda
from softfuse.ops.contexts import is_lazy
from softfuse.ops.settings import Settings

Kernel = cuda.Prepared | cpu.Prepared

_reported: set[str] = set()


def _backend_for(tensors: Tensors, settings: Settings) -> str:
    if settings.backend in ("cpu", "cuda"):
        return settings.backend
    return "cpu" if tensors["input"].is_cpu and "cpu" not in cuda.RUNTIMES else "cuda"


def objection(name: str, tensors: Tensors, settings: Settings) -> str | None:
    """Why no kernel will run, as far as the device type, the dtypes and the settings tell."""
    backend = _backend_for(tensors, settings)
    return refusal(backend, name, settings) or (
        cpu.objection_to(name, tensors) if backend == "cpu" else cuda.objection_to(tensors)
    )


def refusal(backend: str, name: str, settings: Settings) -> str | None:
    """Why the settings rule out the backend that has kernels for the call."""
    if settings.backend == "reference":
        return "use_backend('reference') is in force"
    return None if settings.backend in (None, backend) else f"that backend has no {name}"


def allow_fallback(name: str, reason: str, settings: Settings) -> None:
    if settings.backend not in (None, "reference"):
        raise RuntimeError(f"{name}: the {settings.backend!r} backend was forced, but {reason}")


def select(call: Call, tensors: Tensors, settings: Settings, out: Tensor | None = None) -> Kernel | str:
    """A kernel, or the reason why the reference has to serve."""
    reason = objection(call.name, tensors, settings)
    broken = False
    if reason is None:
        try:
            if _backend_for(tensors, settings) == "cpu":
                return cpu.prepare(call, tensors, out, settings.invariant)
            return cuda.prepare(call, tensors, out, settings.invariant, settings.schedule)
        except Unsupported as error:
            reason, broken = str(error), isinstance(error, Unavailable)
    return fall_back(call.name, reason, settings, broken)


def fall_back(name: str, reason: str, settings: Settings, broken: bool) -> str:
    """Raises if a backend is forced, and warns once if there should have been a kernel."""
    allow_fallback(name, reason, settings)
    if broken and reason not in _reported:
        _reported.add(reason)
        warnings.warn(f"softfuse falls back to slower torch formulas: {reason}", RuntimeWarning, stacklevel=2)
    return reason


def compute(call: Call, tensors: Tensors, settings: Settings, out: Tensor | None = None) -> Tensor:
    """A kernel writes to `out`, if there is one. The reference always gives a new tensor."""
    tensors = {role: tensor.clone() if is_lazy(tensor) else tensor for role, tensor in tensors.items()}
    out = None if out is None or is_lazy(out) else out
    kernel = select(call, tensors, settings, out)
    if isinstance(kernel, str):
        return by_reference(call, tensors, settings)
    if out is not None:
        torch.autograd.graph.increment_version(out)
    return kernel(tensors, out)


def by_reference(call: Call, tensors: Tensors, settings: Settings) -> Tensor:
    return (reference.run_row_by_row if settings.invariant else reference.run)(call, tensors)

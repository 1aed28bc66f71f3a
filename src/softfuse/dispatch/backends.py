"""Goes down a family's list of backends, and says what happens when none of them can serve."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from softfuse.core.backend import Backend, C, Prepared, Settings
from softfuse.core.call import Tensors
from softfuse.core.errors import Unavailable, Unsupported
from softfuse.core.tensors import described
from softfuse.dispatch.family import Family

FORCED = " backend was forced, but "
"""In the error of a forced backend that cannot serve, what precedes the reason."""

_reported: set[str] = set()


class Choice(NamedTuple):
    backend: str
    prepared: Prepared[Any] | None
    """None for the reference."""
    outputs: Tensors
    """Meta tensors that describe the declared outputs."""
    refusals: dict[str, str]
    """The unsupported reason of each backend that was passed over."""
    reason: str | None = None
    """For the reference, the refusal that matters most to the caller."""
    is_broken: bool = False
    """Whether a backend should have served, but its compiler or driver failed."""
    is_formula: bool = False
    """Whether the call takes the formula route, and so never reaches `Family.reference`."""


def choose(family: Family[C], call: C, tensors: Tensors, settings: Settings) -> Choice:
    """Prepares the call on the first backend that can serve it. Pass a refusal on to `fall_back`."""
    outputs: Tensors = {}
    refusals, is_broken = {}, False
    for backend in family.backends:
        if reason := refusal(backend, call, tensors, settings):
            refusals[backend.NAME] = reason
            continue
        outputs = outputs or family.outputs(call, {role: described(tensor) for role, tensor in tensors.items()})
        operands = tensors | {role: output for role, output in outputs.items() if role not in tensors}
        try:
            return Choice(backend.NAME, backend.prepare(call, operands, settings), outputs, refusals)
        except Unsupported as error:
            refusals[backend.NAME], is_broken = str(error), is_broken or isinstance(error, Unavailable)
    reason = _main_reason(family.backends, refusals, call.name, tensors, settings)
    return Choice("reference", None, outputs, refusals, reason, is_broken)


def refusal(backend: Backend[C], call: C, tensors: Tensors, settings: Settings) -> str | None:
    """Why the backend will not serve, as far as is known without a device or a compiler."""
    device_type = next(iter(tensors.values())).device.type
    if settings.backend is not None and settings.backend != backend.NAME:
        return f"use_backend({settings.backend!r}) is in force"
    if not backend.serves(device_type, settings.backend is not None):
        return f"the {backend.NAME} backend has no kernels for {device_type} tensors"
    return backend.unsupported_reason(call, tensors)


def unsupported_reason(backends: Sequence[Backend[C]], call: C, tensors: Tensors, settings: Settings) -> str | None:
    """Why the reference will serve, if every backend has a `refusal`."""
    refusals = {}
    for backend in backends:
        if not (reason := refusal(backend, call, tensors, settings)):
            return None
        refusals[backend.NAME] = reason
    return _main_reason(backends, refusals, call.name, tensors, settings)


def fall_back(name: str, reason: str, settings: Settings, is_broken: bool = False) -> None:
    """Call this before the reference serves. It raises if a backend is forced, and warns once if one is broken."""
    if settings.backend not in (None, "reference"):
        raise RuntimeError(f"{name}: the {settings.backend!r}{FORCED}{reason}")
    if is_broken and reason not in _reported:
        _reported.add(reason)
        warnings.warn(f"softfuse falls back to slower torch formulas: {reason}", RuntimeWarning, stacklevel=2)


def _main_reason(
    backends: Sequence[Backend[C]], refusals: dict[str, str], name: str, tensors: Tensors, settings: Settings
) -> str:
    """The refusal of the forced backend, or else of the last one that has kernels for the device."""
    if settings.backend not in (None, "reference"):
        return refusals.get(settings.backend or "", f"that backend has no {name}")
    device_type = next(iter(tensors.values())).device.type
    for backend in reversed(backends):
        if backend.serves(device_type, False):
            return refusals[backend.NAME]
    return refusals[backends[0].NAME] if settings.backend else f"there are no kernels for {device_type} tensors"

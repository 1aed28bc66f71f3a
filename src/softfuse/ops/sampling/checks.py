"""From the arguments of `sample` to a call and its tensors."""

import numbers
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from softfuse.core.call import NO_REQUEST, TINY, Call, Request, Tensors
from softfuse.dispatch import modes
from softfuse.dispatch.sites import ValueCheck
from softfuse.ops import checks
from softfuse.ops.checks import transforms
from softfuse.ops.sampling.family import NAME, call_of

MAX_WIDTH = 2**30
"""A row's weights are summed in 62-bit fixed point. At this width, each weight still has 31 bits."""
RANGES: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "temperature": ("zero or positive, and finite in float32", lambda x: (x >= 0) & (x <= checks.MAX_NUMBER)),
    "top_p": ("from 0 to 1", lambda x: (x >= 0) & (x <= 1)),
    "min_p": ("from 0 to 1", lambda x: (x >= 0) & (x <= 1)),
}


def check_sample(
    logits: Tensor, temperature: Any, top_k: Any, top_p: Any, min_p: Any, seed: Any, position: Any, generator: Any
) -> tuple[Call, Tensors]:
    checks.check_logits(NAME, "logits", logits)
    if logits.shape[-1] > MAX_WIDTH:
        raise ValueError(f"{NAME}: logits may have up to {MAX_WIDTH:,} tokens in a row, not {logits.shape[-1]:,}")
    if generator is not None and seed is not None:
        raise ValueError(f"{NAME}: pass a seed or a generator, not both")
    check_generator(generator, logits.device)
    call, tensors = Call(NAME, logits.dim() - 1, torch.float32), {"input": logits}
    values: dict[str, Any] = {}
    for role, value in zip(Request._fields, (seed, position, top_k, temperature, top_p, min_p), strict=True):
        if value is None and role != "temperature":
            continue
        value = transforms.beside(value, logits)
        if role in RANGES and _varies(value):
            value = logits.new_ones((), dtype=torch.float32) * value
        if isinstance(value, Tensor):
            checks.check_companion(NAME, role, value, logits)
            tensors[role] = transforms.per_row(call, role, _check_tensor(role, value), logits)
        else:
            values[role] = _check_number(role, value)
    return call_of(Request(**values), tensors), tensors


def with_request(call: Call, *given: Any) -> Call:
    """The call with other numbers, for a replay. There is one for each field of `Request`, or None for its default."""
    values = [
        default if value is None else _check_number(role, value)
        for role, value, default in zip(Request._fields, given, NO_REQUEST, strict=True)
    ]
    return Call(NAME, call.dim, call.dtype, call.options, Request._make(values))


def value_checks(roles: Sequence[str | None], tensors: Tensors) -> tuple[ValueCheck, ...]:
    """What a replay has to check again, if its tensors have these roles."""
    readable = [role for role in roles if role in RANGES and role in tensors and modes.can_read_values(tensors[role])]
    return tuple(partial(_check_given, role, roles.index(role)) for role in readable)


def _check_given(role: str, place: int, call: Call, given: Sequence[Tensor]) -> None:
    check_range(role, given[place])


def _varies(value: Any) -> bool:
    """Whether a compiler has made a float symbolic. As an operator's argument, each value would need its own graph."""
    if not torch.compiler.is_compiling() or not isinstance(value, float | torch.SymFloat):
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return not has_static_value(value)


def check_generator(generator: Any, device: torch.device) -> None:
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(f"{NAME}: generator must be a torch.Generator, not {type(generator).__name__}")
    if generator is not None and generator.device.type != device.type:
        raise RuntimeError(f"{NAME}: generator is on {generator.device}, but the logits are on {device}")


def _check_tensor(role: str, value: Tensor) -> Tensor:
    if role not in RANGES:
        if value.dtype in (torch.uint16, torch.uint32, torch.uint64):
            return value.long()
        checks.check_integers(NAME, role, value)
        return checks.as_indices(value)
    if value.dtype not in checks.FLOATS + checks.INTEGERS:
        raise TypeError(f"{NAME}: {role} must hold real numbers, not {value.dtype}")
    if modes.can_read_values(value):
        check_range(role, value)
    return transforms.narrowed(value)


def check_range(role: str, value: Tensor) -> None:
    allowed, is_allowed = RANGES[role]
    for extreme in checks.extremes(value) if value.numel() else ():
        if not is_allowed(extreme):
            raise ValueError(f"{NAME}: {role} must be {allowed}, but holds {extreme}")


def _check_number(role: str, value: Any) -> Any:
    if role not in RANGES:
        if role == "seed" and isinstance(value, numbers.Integral) and 2**63 <= value < 2**64:  # type: ignore[operator]
            return int(value) - 2**64  # `torch.initial_seed()` is unsigned.
        return checks.check_varying_integer(NAME, role, value)
    allowed, is_allowed = RANGES[role]
    value = checks.check_number(NAME, role, value)
    if not is_allowed(value):
        raise ValueError(f"{NAME}: {role} must be {allowed}, not {value}")
    return TINY if 0 < value < TINY else value

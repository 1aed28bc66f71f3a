"""Checks the arguments of z = cap(scale * x) / temperature + mask, and those that mask entries out."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from softfuse.core.call import TINY, Call, Options, Tensors
from softfuse.dispatch.modes import can_read_values
from softfuse.dispatch.sites import ValueCheck
from softfuse.ops import checks
from softfuse.reference import transform

ALIGNMENTS = ("top_left", "bottom_right")
MAX_UNFOLDED_SCALE = 2.0**30
"""A scale above this, or below its reciprocal, is folded into a tensor of temperatures in float64.

The ratio of scale and temperature may fit in float32 although neither of them does.
"""


def scaled(
    call: Call, input: Tensor, scale: float, softcap: float | None, temperature: float | Tensor
) -> tuple[Call, Tensors]:
    tensors = {"input": input}
    scale, softcap = _check_scale(call.name, scale, softcap)
    temperature = beside(temperature, input)
    if isinstance(temperature, Tensor):
        temperatures, temperature = _temperatures(call, input, temperature), 1.0
        if _is_folded(scale, softcap):
            temperatures, scale = temperatures.double() / abs(scale), math.copysign(1.0, scale)
        is_wide = call.dtype == torch.float64 and temperatures.dtype not in checks.FLOATS[:3]
        tensors["temperatures"] = temperatures.double() if is_wide else narrowed(temperatures)
    return _scaled_call(call, scale, softcap, temperature), tensors


def with_scaling(call: Call, scale: float, softcap: float | None, temperature: float | None) -> Call | None:
    """Returns the call with new numbers, for a replay, or None if they would need other tensors.

    `temperature` is None if the call has a tensor of temperatures.
    """
    scale, softcap = _check_scale(call.name, scale, softcap)
    if temperature is None and _is_folded(scale, softcap):
        return None
    return _scaled_call(call, scale, softcap, 1.0 if temperature is None else temperature)


def value_checks(roles: Sequence[str], tensors: Tensors) -> tuple[ValueCheck, ...]:
    """The checks of tensor values that a replay must repeat. `roles` names the caller's arguments, in order."""
    if "temperatures" not in roles or "temperatures" not in tensors or not can_read_values(tensors["temperatures"]):
        return ()
    place = roles.index("temperatures")
    return (lambda call, given: check_positive(call.name, given[place]),)


def _check_scale(name: str, scale: float, softcap: float | None) -> tuple[float, float | None]:
    scale = checks.check_number(name, "scale", scale)
    return scale, None if softcap is None else checks.check_number(name, "softcap", softcap, "positive")


def _is_folded(scale: float, softcap: float | None) -> bool:
    return softcap is None and scale != 0 and not 1 / MAX_UNFOLDED_SCALE <= abs(scale) <= MAX_UNFOLDED_SCALE


def _scaled_call(call: Call, scale: float, softcap: float | None, temperature: float) -> Call:
    temperature = checks.check_number(call.name, "temperature", temperature, "positive")
    return Call(call.name, call.dim, call.dtype, Options(0.0, scale, softcap, temperature, call.options.causal))


def masked(
    call: Call, tensors: Tensors, mask: Tensor | None, is_causal: bool, align: str, lengths: Tensor | int | None
) -> tuple[Call, Tensors]:
    name, input, tensors = call.name, tensors["input"], dict(tensors)
    checks.check_flag(name, "is_causal", is_causal)
    checks.check_choice(name, "align", align, ALIGNMENTS)
    if mask is not None:
        checks.check_companion(name, "mask", mask, input)
        if mask.dtype != torch.bool and mask.dtype not in checks.FLOATS:
            raise TypeError(f"{name}: mask must be boolean (True keeps) or floating (added), not {mask.dtype}")
        if not broadcasts(mask.shape, input.shape):
            raise RuntimeError(f"{name}: mask of shape {tuple(mask.shape)} does not broadcast to {tuple(input.shape)}")
        tensors["mask"] = with_rank(mask, input.dim())
    if lengths is not None:
        tensors["lengths"] = _lengths(call, input, lengths)
    if not is_causal:
        return call, tensors
    if input.dim() < 2:
        raise RuntimeError(
            f"{name}: is_causal needs dims for queries and keys, and input has shape {tuple(input.shape)}"
        )
    causal = call._replace(options=call.options._replace(causal=align))
    if call.dim == input.dim() - 1:
        return causal, tensors
    # Along any other dim, the entries that a row keeps are not a prefix of it, so causality becomes a mask.
    keep = transform.positions(input, input.dim() - 1) < transform.causal_lengths(causal, input)
    if mask is not None:
        keep = keep & mask if mask.dtype == torch.bool else mask.where(keep, -math.inf)
    return call, {**tensors, "mask": keep}


def _temperatures(call: Call, input: Tensor, temperature: Tensor) -> Tensor:
    name = call.name
    checks.check_companion(name, "temperature", temperature, input)
    if temperature.dtype not in checks.FLOATS + checks.INTEGERS:
        raise TypeError(f"{name}: temperature must hold real numbers, not {temperature.dtype}")
    shaped = per_row(call, "temperature", temperature, input)
    if can_read_values(temperature):
        check_positive(name, temperature)
    return shaped


def narrowed(setting: Tensor) -> Tensor:
    """Casts to a floating dtype of at most 32 bits, without rounding any nonzero value to zero."""
    if setting.dtype == torch.float64:
        setting = setting.where(~(setting.detach().abs() < TINY), setting.detach().sign() * TINY)
    return setting if setting.is_floating_point() and setting.itemsize <= 4 else setting.float()


def check_positive(name: str, temperature: Tensor) -> None:
    if not checks.extremes(temperature)[0] > 0:
        raise ValueError(f"{name}: temperature must be positive, but holds {temperature[~(temperature > 0)][0].item()}")


def _lengths(call: Call, input: Tensor, lengths: Tensor | int) -> Tensor:
    name = call.name
    lengths = beside(lengths, input)
    if not isinstance(lengths, Tensor):
        if isinstance(lengths, bool) or not isinstance(lengths, (int, numbers.Integral, torch.SymInt)):
            raise TypeError(f"{name}: lengths must be an int or a Tensor, not {type(lengths).__name__}")
        lengths = checks.check_varying_integer(name, "lengths", lengths)
        lengths = input.new_full((), lengths, dtype=torch.int64)
    checks.check_companion(name, "lengths", lengths, input)
    checks.check_integers(name, "lengths", lengths)
    return checks.as_indices(per_row(call, "lengths", lengths, input))


def beside(value: Any, input: Tensor) -> Any:
    """Lets a 0-dim CPU tensor go with an input on another device, as in torch. Other values pass unchanged.

    The tensor becomes a Python number if its value can be read, and otherwise moves to the input's device.
    """
    if not isinstance(value, Tensor) or value.dim() or value.device.type != "cpu" or value.device == input.device:
        return value
    value = checks.unwrapped(value)
    return value.to(input.device) if isinstance(value, Tensor) else value


def per_row(call: Call, argument: str, value: Tensor, input: Tensor) -> Tensor:
    """Gives a per-row argument the input's rank.

    The argument must broadcast to the input's shape without `dim`, or have the input's rank and size 1 along `dim`.
    """
    rows = [size for d, size in enumerate(input.shape) if d != call.dim]
    if broadcasts(value.shape, rows):
        return with_rank(value, len(rows)).unsqueeze(call.dim) if input.dim() else value
    if value.dim() == input.dim() and value.shape[call.dim] == 1 and broadcasts(value.shape, input.shape):
        return value
    raise RuntimeError(
        f"{call.name}: {argument} must have one value for each row,"
        f" and its shape {tuple(value.shape)} does not broadcast to {tuple(rows)}"
    )


def broadcasts(shape: Sequence[int], full: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(full), strict=False)
    return len(shape) <= len(full) and all(size == whole or size == 1 for size, whole in pairs)


def with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor if tensor.dim() == rank else tensor[(None,) * (rank - tensor.dim())]

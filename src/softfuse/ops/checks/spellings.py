"""The aliases and legacy forms of arguments that torch accepts, and that the drop-in functions accept too."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from softfuse.core import private
from softfuse.dispatch.replay import replay

F = TypeVar("F", bound=Callable[..., Tensor])

ALIASES = {"x": "input", "a": "input", "x1": "input", "axis": "dim", "keepdims": "keepdim"}
"""NumPy's argument names, which torch's argument parser accepts as aliases of its own."""
_TORCH_ONLY_KEYWORDS = frozenset((*ALIASES, "_stacklevel"))


class _Unset:
    """Marks a missing argument. Callers check the type, as torch 2.11 cannot compile `is` on a symbolic dim."""


_UNSET: Any = _Unset()


def with_torch_spellings(function: F) -> F:
    """Lets `function(input, dim=-1, ...)` take torch's aliases, and the `_stacklevel` of `torch.nn.functional`.

    The wrapper itself replays a call that has no options, so that it adds no host time to the commonest call.
    `function` must enter such a call in the replay under the key `(name, dim, ())`.
    """
    name = function.__name__

    @functools.wraps(function)
    def entry(input: Any = _UNSET, dim: Any = _UNSET, *rest: Any, **options: Any) -> Tensor:
        if not rest and not options:
            index = -1 if type(dim) is _Unset else dim
            if type(index) is int and (result := replay((name, index, ()), (input,))) is not None:
                return result  # type: ignore[no-any-return]
        if rest or type(input) is _Unset or not _TORCH_ONLY_KEYWORDS.isdisjoint(options):
            arguments, options = respell(name, input, dim, *rest, **options)
            return function(*arguments, **options)
        return function(input, -1 if type(dim) is _Unset else dim, **options)

    return cast(F, entry)


def respell(
    name: str, /, input: Any = _UNSET, dim: Any = _UNSET, *rest: Any, **options: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns the positional and keyword arguments, with torch's aliases resolved and `_stacklevel` removed."""
    if name != "logsumexp":
        options.pop("_stacklevel", None)
        # The third argument is `dtype` in torch, and `_stacklevel` in torch.nn.functional.
        if rest and not isinstance(rest[0], torch.dtype) and (type(rest[0]) is int or rest[1:] or "dtype" in options):
            rest = rest[1:]
    options["input"], options["dim"] = input, dim
    for alias in [alias for alias in options if alias in ALIASES]:
        if type(options.get(ALIASES[alias], _UNSET)) is not _Unset:
            raise TypeError(f"{name}: {ALIASES[alias]} is given twice, once as {alias}")
        options[ALIASES[alias]] = options.pop(alias)
    input, dim = options.pop("input"), options.pop("dim")
    if type(input) is _Unset:
        raise TypeError(f"{name}: input is missing")
    return (input, -1 if type(dim) is _Unset else dim, *rest), options


def implicit_dim(name: str, rank: int) -> int:
    """The dim that `torch.nn.functional.softmax` chooses for `dim=None`."""
    dim = 0 if rank in (0, 1, 3) else 1
    warnings.warn(f"{name}: dim=None is deprecated in torch, and means dim={dim} for this input", stacklevel=2)
    return dim


def current_reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    """The `reduction` that torch's deprecated `size_average`, `reduce` and "elementwise_mean" stand for."""
    if size_average is not None or reduce is not None:
        return private.legacy_reduction(size_average, reduce)
    return "mean" if isinstance(reduction, str) and reduction == "elementwise_mean" else reduction


def as_float(value: Any) -> Any:
    """Converts a bool, or a 0-dim tensor on any device, to a float, as torch does. Other values pass unchanged."""
    if type(value) is float:
        return value
    is_number = isinstance(value, Tensor) and value.dim() == 0 and not (value.requires_grad or value.is_complex())
    return float(value) if is_number or isinstance(value, bool | np.bool_) else value


def as_int(value: Any) -> Any:
    """Reads a one-element tensor on any device, as torch does for an int argument. Other values pass unchanged."""
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value

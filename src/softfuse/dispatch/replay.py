"""Repeats a call that has been checked and planned before, with as little Python as possible.

A small softmax takes the GPU less time than the host needs to launch it, so this sets the speed of eager code.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from softfuse.core.call import Unary
from softfuse.core.memo import MAX_REMEMBERED
from softfuse.core.subclasses import PLAIN_TYPES
from softfuse.dispatch.settings import current

Key = tuple[object, ...]
MAX_VARIANTS = 8
"""Of one shape and one set of arguments."""

# One C++ call that compares a tensor's type, dtype, device, strides, requires_grad and dispatch keys with those seen
# before. The keys include the thread's: autocast, inference mode, tracers and torch.func.
_Guard = getattr(torch._C._dynamo.guards, "TensorGuards", None)
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_autocast_on = torch._C._is_any_autocast_enabled
_known: dict[Key, list[tuple[Callable[..., bool], Callable[..., Any]]]] = {}
_VALUES = frozenset((type(None), bool, int, float, str, torch.dtype))
_PLAIN = frozenset(PLAIN_TYPES)


def repeat(name: str, input: Tensor, dim: object, option: object = None) -> Tensor | None:
    """The result, if such a call is known. `option` stands for the other arguments; bad ones are never known."""
    if is_dynamo_compiling() or type(dim) is not int or forward_ad._current_level >= 0 or _dispatch_modes():
        return None
    try:
        if type(input) is not Tensor or (address := input.data_ptr()) == input.storage_offset() * input.itemsize:
            return None  # The address of a freed tensor is its offset.
        variants = _known.get((name, dim, option, input.shape, address & 15, current.settings), ())
    except (RuntimeError, TypeError):  # A tensor with no address or shape, or an argument that cannot be hashed.
        return None
    for matches, run in variants:
        if matches(input):
            return run(input, address)  # type: ignore[no-any-return]
    return None


def remember(name: str, input: Tensor, dim: object, option: object, run: Unary) -> None:
    if type(dim) is int and type(input) is Tensor and input.data_ptr():
        keep((name, dim, option, input.shape, input.data_ptr() & 15, current.settings), [input], run)


def key_of(name: str, options: tuple[object, ...], tensors: dict[str, Any]) -> Key | None:
    """For a call of several tensors, by role. None if such a call is never repeated."""
    if is_dynamo_compiling() or forward_ad._current_level >= 0 or _dispatch_modes():
        return None
    kinds = tuple(map(type, options))
    if not _VALUES.issuperset(kinds) or not _PLAIN.issuperset(map(type, tensors.values())):
        return None
    try:
        places = [
            (role, x.shape, (address := x.data_ptr()) & 15, address == x.storage_offset() * x.itemsize)
            for role, x in tensors.items()
        ]
    except RuntimeError:
        return None
    # The guard sees whether autocast is on, but not its dtype. Only these two kinds of device have kernels.
    casts = _is_autocast_on() and (torch.get_autocast_dtype("cuda"), torch.get_autocast_dtype("cpu"))
    return name, options, kinds, current.settings, torch.is_grad_enabled(), casts, *places


def find(key: Key | None, tensors: dict[str, Any]) -> Callable[..., Any] | None:
    for matches, run in _known.get(key, ()) if key else ():
        if matches(*tensors.values()):
            return run
    return None


def keep(key: Key, tensors: Collection[Tensor], run: Callable[..., Any]) -> None:
    if _Guard is None:
        return
    if len(_known) >= MAX_REMEMBERED:
        _known.clear()
    sizes, strides = [list(x.shape) for x in tensors], [list(x.stride()) for x in tensors]
    guard = _Guard(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    _known[key] = [(guard.check, run), *_known.get(key, ())][:MAX_VARIANTS]


def forget() -> None:
    _known.clear()

"""Repeats a call that has been checked and planned before, with as little Python as possible.

A small softmax takes the GPU less time than the host needs to launch it, so this sets the speed of eager code.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from softfuse.cuda.launch import MAX_REMEMBERED
from softfuse.ops.settings import current

Repeat = Callable[[Tensor], Tensor]

MAX_VARIANTS = 8
"""Of one shape and one set of arguments."""

# One C++ call that compares a tensor's type, dtype, device, strides, requires_grad and dispatch keys with those seen
# before. The keys include the thread's: autocast, inference mode, tracers and torch.func.
_Guard = getattr(torch._C._dynamo.guards, "TensorGuards", None)
_known: dict[tuple[object, ...], list[tuple[Callable[[Tensor], bool], Repeat]]] = {}
_grad_enabled = torch.is_grad_enabled
_dispatch_modes = torch._C._len_torch_dispatch_stack


def recall(call: tuple[object, ...], input: Tensor, dim: object) -> Repeat | None:
    """`call` holds the name and the other arguments. An unhashable one is bad, and left to the checks."""
    if is_compiling() or type(dim) is not int or forward_ad._current_level >= 0 or _dispatch_modes():
        return None
    try:
        variants = _known.get((call, dim, input.shape, input.data_ptr() & 15, current.settings, _grad_enabled()), ())
    except (AttributeError, RuntimeError, TypeError):
        return None
    for matches, repeat in variants:
        if matches(input):
            return repeat
    return None


def remember(call: tuple[object, ...], input: Tensor, dim: object, repeat: Repeat) -> None:
    if _Guard is None or type(dim) is not int:
        return
    if len(_known) >= MAX_REMEMBERED:
        _known.clear()
    guard = _Guard(input, dynamic_dims_sizes=[list(input.shape)], dynamic_dims_strides=[list(input.stride())])
    key = (call, dim, input.shape, input.data_ptr() & 15, current.settings, _grad_enabled())
    _known[key] = [(guard.check, repeat), *_known.get(key, ())][:MAX_VARIANTS]


def forget() -> None:
    _known.clear()

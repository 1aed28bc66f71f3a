"""Repeats a call that has been checked and planned before, with as little Python as possible.

A small softmax takes the GPU less time than the host needs to launch it, so this sets the speed of eager code.
"""

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from softfuse.cuda.launch import MAX_REMEMBERED, Prepared
from softfuse.ops.settings import current

Key = tuple[object, ...]

_known: dict[Key, Prepared] = {}

_dispatch_modes = torch._C._len_torch_dispatch_stack
_transforming = torch._C._are_functorch_transforms_active
_tracing = torch._C._is_tracing
_autocasting = torch._C._is_any_autocast_enabled


def key_of(name: str, input: object, dim: object, dtype: object, eps: float) -> Key | None:
    """All that the checks and the plan depend on. None unless the call takes the direct route, with no gradient."""
    if (
        is_compiling()
        or type(input) is not Tensor
        or type(dim) is not int
        or (dtype is not None and type(dtype) is not torch.dtype)
        or (input.requires_grad and torch.is_grad_enabled())
        or forward_ad._current_level >= 0
        or _dispatch_modes()
        or _transforming()
        or _tracing()
        or input.is_neg()
    ):
        return None
    try:
        address = input.data_ptr()
        layout = (input.shape, input.stride(), input.dtype, input.device, address & 15)
    except RuntimeError:  # Sparse and nested tensors have no address or strides.
        return None
    autocast = _autocasting() and torch.is_autocast_enabled("cuda")
    return (name, dim, dtype, eps, layout, autocast, current.settings) if address else None


recall = _known.get


def remember(key: Key, kernel: Prepared) -> None:
    if len(_known) >= MAX_REMEMBERED:
        _known.clear()
    _known[key] = kernel


forget = _known.clear

"""What the tensors of a call, and the modes of torch around it, allow."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.autograd import forward_ad

from softfuse.core import private
from softfuse.core.call import Tensors
from softfuse.core.tensors import PLAIN_TYPES, holds_its_data, wraps_its_data
from softfuse.dispatch.family import Inputs


def wants_gradient(tensors: Iterable[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def inputs_of(tensors: Tensors) -> Inputs:
    return {role: (tensor.dtype, tensor.requires_grad) for role, tensor in tensors.items()}


def is_transformed(tensor: Tensor) -> bool:
    """Whether a torch.func transform is active, or the tensor has a forward-mode tangent."""
    return private.functorch_is_active() or (
        private.forward_ad_is_active() and forward_ad.unpack_dual(tensor).tangent is not None
    )


def needs_formula(tensor: Tensor) -> str | None:
    """Why only torch's own operations can take this tensor."""
    if is_transformed(tensor):
        return "torch.func and forward-mode derivatives see only torch's own operations"
    if wraps_its_data(type(tensor)):
        return f"{type(tensor).__name__} has its own implementation of torch's operations"
    if torch.compiler.is_compiling():
        return None
    if private.is_jit_tracing():
        return "torch.jit.trace records only torch's own operations"
    if not private.has_storage(tensor):
        return "the tensor has no memory of its own"
    return None


def allows_functions() -> bool:
    """Whether the active torch.func transforms accept an `autograd.Function`."""
    return not torch.compiler.is_compiling() and not private.is_functionalizing()


def needs_operator(tensor: Tensor) -> bool:
    """Whether a compiler, a subclass or a dispatch mode has to see the call."""
    return (
        torch.compiler.is_compiling()
        or type(tensor) not in PLAIN_TYPES
        or private.dispatch_mode_count() > 0
        or private.is_pre_dispatch_tracing()
    )


def is_direct(tensor: Tensor) -> bool:
    """Whether the tensor's address may be used."""
    return not (needs_operator(tensor) or needs_formula(tensor) or tensor.is_meta)


def is_lazy(tensor: Tensor) -> bool:
    """Torch may keep a negation, or a tensor of zeros, as a flag that the tensor's memory does not show."""
    return tensor.is_neg() or private.is_zero_tensor(tensor)


def can_read_values(tensor: Tensor) -> bool:
    """Whether the host can check the tensor's values without waiting for a device."""
    return tensor.device.type == "cpu" and is_direct(tensor)


def check_allocated(name: str, argument: str, tensor: Tensor) -> None:
    """FSDP frees a tensor's storage and keeps the tensor. Its address is then null plus its offset."""
    if torch.compiler.is_compiling() or not holds_its_data(type(tensor)) or not private.has_storage(tensor):
        return
    is_null = (tensor.is_cuda or tensor.is_cpu) and tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize
    if is_null and tensor.numel() and not (private.is_zero_tensor(tensor) or private.is_functional(tensor)):
        raise RuntimeError(f"{name}: {argument} has shape {tuple(tensor.shape)}, but its storage has been freed")


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The lower precision of autocast on the tensor's device, or None where autocast is off."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if device != "meta" and torch.is_autocast_enabled(device) else None

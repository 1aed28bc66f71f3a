"""What the tensors of a call, and torch's state around it, allow."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from torch.autograd import forward_ad

from softfuse.core.subclasses import PLAIN_TYPES, holds_its_data, wraps_its_data

_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch


def wants_gradient(tensors: Iterable[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def is_transformed(tensor: Tensor) -> bool:
    return torch._C._are_functorch_transforms_active() or (
        forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None
    )


def needs_formula(tensor: Tensor) -> str | None:
    """Why only torch's own operations will do."""
    if is_transformed(tensor):
        return "torch.func and forward-mode derivatives see only torch's own operations"
    if wraps_its_data(type(tensor)):
        return f"{type(tensor).__name__} has its own implementation of torch's operations"
    if torch.compiler.is_compiling():
        return None
    if torch._C._is_tracing():
        return "torch.jit.trace records only torch's own operations"
    if not torch._C._has_storage(tensor):
        return "the tensor has no memory of its own"
    return None


def allows_functions() -> bool:
    """Whether torch.func, as it is now, takes an `autograd.Function`."""
    if torch.compiler.is_compiling():
        return False
    stack = torch._C._functorch.get_interpreter_stack() or ()
    return all(each.key() != torch._C._functorch.TransformType.Functionalize for each in stack)


def needs_operator(tensor: Tensor) -> bool:
    return (
        torch.compiler.is_compiling()
        or type(tensor) not in PLAIN_TYPES
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
    )


def is_direct(tensor: Tensor) -> bool:
    """Whether the tensor's address may be used."""
    return not (needs_operator(tensor) or needs_formula(tensor) or tensor.is_meta)


def are_addressed(given: Mapping[str, Tensor], held: Mapping[str, Tensor]) -> bool:
    """Whether a kernel that ran on `held` read the caller's own memory, so that a later call needs only addresses."""
    return not wants_gradient(given.values()) and all(
        is_direct(x) and not is_lazy(x) and x.numel() and role in held and held[role].data_ptr() == x.data_ptr()
        for role, x in given.items()
    )


def is_lazy(tensor: Tensor) -> bool:
    """Torch may keep a negation, or a tensor of zeros, as a flag that memory does not show."""
    return tensor.is_neg() or tensor._is_zerotensor()


def can_look(tensor: Tensor) -> bool:
    """Whether its values can be checked without waiting for a device."""
    return tensor.device.type == "cpu" and is_direct(tensor)


def check_allocated(name: str, argument: str, tensor: Tensor) -> None:
    """FSDP frees a tensor's storage and keeps the tensor. Its address is then null plus its offset."""
    if torch.compiler.is_compiling() or not holds_its_data(type(tensor)) or not torch._C._has_storage(tensor):
        return
    is_null = (tensor.is_cuda or tensor.is_cpu) and tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize
    if is_null and tensor.numel() and not (tensor._is_zerotensor() or torch._is_functional_tensor(tensor)):
        raise RuntimeError(f"{name}: {argument} has shape {tuple(tensor.shape)}, but its storage has been freed")


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The lower precision of autocast on the tensor's device, or None where autocast is off."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if device != "meta" and torch.is_autocast_enabled(device) else None


def has_saved_tensor_hooks() -> bool:
    """As under activation checkpointing. Autograd does not check the version of what passes through them."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None  # type: ignore[attr-defined]

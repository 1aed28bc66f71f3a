"""The kinds of tensor: plain ones, subclasses that implement torch's operations themselves, and descriptions."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from softfuse.core import private

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def holds_its_data(kind: type[Tensor]) -> bool:
    return kind in PLAIN_TYPES or kind.__torch_dispatch__ is Tensor.__torch_dispatch__


def wraps_its_data(kind: type[Tensor]) -> bool:
    """True for DTensor and its like, and False for the subclasses that torch's own compilers trace with."""
    return kind not in (private.FakeTensor, private.FunctionalTensor) and not holds_its_data(kind)


def described(tensor: Tensor) -> Tensor:
    """A meta tensor of the same shape, strides and dtype."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def extent(tensor: Tensor) -> int:
    """The bytes from the start of the tensor's first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Turns autocast off on the device, so that a formula keeps the dtypes that it chose."""
    autocasts = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if autocasts else contextlib.nullcontext()


def is_recording() -> bool:
    """Whether torch is recording a graph that will run without our Python, perhaps on tensors of other sizes.

    Such a graph repeats a Python loop as often as it ran during recording, so a formula must not loop over a size.
    """
    return private.is_exporting() or (not torch.compiler.is_compiling() and private.is_jit_tracing())

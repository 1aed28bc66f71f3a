"""cuDNN's softmax, from the copy of cuDNN that torch has loaded. Torch itself never calls it."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from softfuse.core import private

NCHW, FLOAT, ACCURATE, INSTANCE = 0, 0, 1, 0
"""cuDNN's enums for the layout, the dtype, the algorithm that subtracts the maximum, and one softmax per image."""
MAX_VALUES = 2**31 - 1


@functools.cache
def _library() -> ctypes.CDLL:
    version = torch.backends.cudnn.version()
    if not version:
        raise RuntimeError("this build of torch has no cuDNN")
    library = ctypes.CDLL(f"libcudnn.so.{version // 10000}")
    library.cudnnGetErrorString.restype = ctypes.c_char_p
    return library


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise RuntimeError(f"{name} failed: {_library().cudnnGetErrorString(status).decode()}")


@functools.cache
def _handle(device: torch.device) -> ctypes.c_void_p:
    handle = ctypes.c_void_p()
    with torch.cuda.device(device):
        _call("cudnnCreate", ctypes.byref(handle))
    return handle


@functools.cache
def _descriptor(rows: int, width: int) -> ctypes.c_void_p:
    descriptor = ctypes.c_void_p()
    _call("cudnnCreateTensorDescriptor", ctypes.byref(descriptor))
    _call("cudnnSetTensor4dDescriptor", descriptor, NCHW, FLOAT, rows, width, 1, 1)
    return descriptor


def bind_softmax(x: Tensor, y: Tensor) -> Callable[[], None]:
    """A function that writes softmax(x) to y, on torch's current stream. Both are contiguous float32 matrices."""
    if x.numel() > MAX_VALUES:
        raise ValueError(f"cudnn: x has {x.numel():,} values, and cuDNN takes at most {MAX_VALUES:,}")
    handle, descriptor = _handle(x.device), _descriptor(*x.shape)
    one, zero = (ctypes.byref(ctypes.c_float(weight)) for weight in (1, 0))
    stream = ctypes.c_void_p()

    def run() -> None:
        stream.value = private.current_stream(x.device.index)
        _call("cudnnSetStream", handle, stream)
        source, target = ctypes.c_void_p(x.data_ptr()), ctypes.c_void_p(y.data_ptr())
        _call("cudnnSoftmaxForward", handle, ACCURATE, INSTANCE, one, descriptor, source, zero, descriptor, target)

    return run

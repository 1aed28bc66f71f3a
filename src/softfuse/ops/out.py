"""What a tensor must be for a result to be written into it."""

from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from softfuse.ops import routing
from softfuse.ops.checks import Request, check_tensor

MAX_OVERLAP_WORK = 100_000
"""Bounds the exact search for a shared byte, which is exponential in the rank at worst."""


def check_out(request: Request, input: Tensor, out: Tensor) -> bool:
    """Returns whether both have real addresses, as a kernel needs. `input` is the caller's tensor, before any cast."""
    name = request.name
    check_tensor(name, "out", out)
    if out.device != input.device:
        raise RuntimeError(f"{name}: out is on {out.device}, but input is on {input.device}")
    if out.shape != input.shape:
        raise RuntimeError(f"{name}: out has shape {tuple(out.shape)}, but input has {tuple(input.shape)}")
    if out.dtype != request.dtype:
        raise RuntimeError(f"{name}: out has dtype {out.dtype}, but the result has {request.dtype}; see dtype=")
    if routing.wants_gradient([input, out]):
        culprit = "input" if input.requires_grad else "out"
        raise RuntimeError(f"{name}: out= does not support autograd, but {culprit} requires grad")
    direct = routing.is_direct(input) and routing.is_direct(out)
    if direct:
        _check_memory(name, input, out)
    return direct


def _check_memory(name: str, input: Tensor, out: Tensor) -> None:
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(f"{name}: out was made in inference mode, and cannot be written outside it")
    if out.numel() == 0:
        return
    if not out.is_contiguous() and _overlaps_itself(out):
        raise RuntimeError(f"{name}: elements of out may share memory with each other (strides {out.stride()})")
    if _intersect(input, out) and not _coincide(input, out):
        raise RuntimeError(f"{name}: out partly overlaps input; pass the input itself, or separate memory")


def _overlaps_itself(tensor: Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def _coincide(a: Tensor, b: Tensor) -> bool:
    return (a.data_ptr(), a.itemsize) == (b.data_ptr(), b.itemsize) and all(
        size == 1 or ours == theirs for size, ours, theirs in zip(a.shape, a.stride(), b.stride(), strict=True)
    )


def _intersect(a: Tensor, b: Tensor) -> bool:
    first, second = a.untyped_storage(), b.untyped_storage()
    if not -first.nbytes() < first.data_ptr() - second.data_ptr() < second.nbytes():
        return False
    try:
        return bool(np.shares_memory(_footprint(a), _footprint(b), max_work=MAX_OVERLAP_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _footprint(tensor: Tensor) -> np.ndarray:
    """An array with the tensor's addresses, for NumPy to reason about. It must never be read."""
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{tensor.itemsize}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))

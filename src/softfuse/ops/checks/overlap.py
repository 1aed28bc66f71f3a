"""Tests for tensors that share memory."""

from types import SimpleNamespace

import numpy as np
from torch import Tensor

MAX_OVERLAP_WORK = 100_000
"""The limit on the work of NumPy's exact overlap test, which is exponential in the rank at worst."""


def overlaps_itself(tensor: Tensor) -> bool:
    """Whether two elements may share an address. The test is conservative for interleaved strides."""
    max_offset = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= max_offset:
            return True
        max_offset += stride * (size - 1)
    return False


def is_exact_alias(a: Tensor, b: Tensor) -> bool:
    return (a.data_ptr(), a.itemsize, a.shape) == (b.data_ptr(), b.itemsize, b.shape) and all(
        size == 1 or ours == theirs for size, ours, theirs in zip(a.shape, a.stride(), b.stride(), strict=True)
    )


def share_storage(a: Tensor, b: Tensor) -> bool:
    first, second = a.untyped_storage(), b.untyped_storage()
    return -first.nbytes() < first.data_ptr() - second.data_ptr() < second.nbytes()


def intersect(a: Tensor, b: Tensor) -> bool:
    if not share_storage(a, b):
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

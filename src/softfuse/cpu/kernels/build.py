"""Compiles a routine, given its name, to LLVM IR with the C calling convention."""

from typing import Any

import numba
import numpy as np
from numba import types

from softfuse.cpu import structs
from softfuse.cpu.kernels import driver, formats, logits, rows, sampling, selection, transform, transpose
from softfuse.cpu.kernels.compiler import routine
from softfuse.cpu.kernels.storage import DirectRowType


def build(name: str, compute_dtype: str) -> tuple[str, str]:
    """Returns the LLVM IR of a module, and the routine's symbol in it.

    The name of a direct routine is "<operation> direct <dtype>".
    """
    if name == "drive":
        return routine(driver.drive, types.int64, types.int64, driver.LAUNCH)
    name, _, stored = name.partition(" direct ")
    row = numba.from_dtype(structs.row_struct(getattr(np, compute_dtype)))
    return routine(_function(name), DirectRowType(row, stored) if stored else row, types.int64, types.float64)


def _function(name: str) -> Any:
    """`name` is a function's name, or else "read <dtype>" or "write <dtype>", optionally followed by "transposed"."""
    if " " in name:
        verb, dtype, *transposed = name.split()
        module = transpose if transposed else formats
        return (module.reader if verb == "read" else module.writer)(dtype)
    return next(getattr(module, name) for module in _MODULES if hasattr(module, name))


_MODULES = (driver, rows, logits, transform, selection, sampling)

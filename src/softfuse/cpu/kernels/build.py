"""Compiles a routine, given its name, to LLVM IR with the C calling convention."""

from typing import Any

import numba
import numpy as np
from numba import types

from softfuse.cpu import records
from softfuse.cpu.kernels import driver, formats, logits, rows, sampling, selection, transform, transpose
from softfuse.cpu.kernels.compiler import routine


def build(name: str, real: str) -> tuple[str, str]:
    """Returns the LLVM IR of a module, and the routine's symbol in it. `real` is the dtype of the arithmetic."""
    if name == "drive":
        return routine(driver.drive, types.int64, types.int64, driver.LAUNCH)
    return routine(_function(name), numba.from_dtype(records.row_record(getattr(np, real))), types.int64, types.float64)


def _function(name: str) -> Any:
    """`name` is a function's name, or "read <dtype>" or "write <dtype>", followed by "turned" to transpose."""
    if " " in name:
        verb, dtype, *transposed = name.split()
        module = transpose if transposed else formats
        return (module.reader if verb == "read" else module.writer)(dtype)
    return next(getattr(module, name) for module in _MODULES if hasattr(module, name))


_MODULES = (driver, rows, logits, transform, selection, sampling)

"""The CPU kernels on NumPy arrays, whose strides may be negative, and whose rows may span several axes."""

import itertools
import math
from typing import Any

import torch
from numpy.typing import NDArray

from softfuse.core.call import Options
from softfuse.core.layout import View, lay_out
from softfuse.core.memo import Memo
from softfuse.core.operations import OPERATIONS
from softfuse.cpu import backend
from softfuse.cpu.program import Program

Array = NDArray[Any]
_programs: Memo[tuple[Program | None]] = Memo()


def can_read(x: Array) -> bool:
    """Whether the kernels can read `x` in place: it needs native byte order, and strides of whole items.

    A field of a structured array may have a stride that is not a multiple of its item size.
    """
    return x.dtype.isnative and (x.flags.forc or not any(stride % x.itemsize for stride in x.strides))


def run(name: str, x: Array, out: Array, axes: tuple[int, ...], options: Options, invariant: bool) -> bool:
    """Runs the operation into `out`, which has the rank of `x`.

    Returns False, having done nothing, if the axes cannot be flattened into one. Raises `Unsupported` if there is no
    kernel for the call.
    """
    if not out.size:
        return True
    key = (name, options.variant, invariant, axes, x.shape, x.dtype, x.strides, out.dtype, out.strides)
    (program,) = _programs.get(key, lambda: (_program(name, x, out, axes, options, invariant),))
    if program:
        program.bind(options)(x.ctypes.data, out.ctypes.data)
    return program is not None


def _program(
    name: str, x: Array, out: Array, axes: tuple[int, ...], options: Options, invariant: bool
) -> Program | None:
    operation, kept = OPERATIONS[name], [d for d in range(x.ndim) if d not in axes]
    reduced = sorted((d for d in axes if x.shape[d] > 1), key=lambda d: -d if invariant else abs(x.strides[d]))
    full_size = (x,) if operation.per_row_output else (x, out)
    for array, (inner, outer) in itertools.product(full_size, itertools.pairwise(reduced)):
        if x.size and array.strides[outer] != array.strides[inner] * x.shape[inner]:
            return None

    def view(array: Array) -> View:
        strides = [*(array.strides[d] for d in kept), array.strides[reduced[0]] if reduced else 0]
        return View(getattr(torch, array.dtype.name), tuple(stride // array.itemsize for stride in strides))

    shape = [*(x.shape[d] for d in kept), math.prod(x.shape[d] for d in axes)]
    return backend.program_for(
        operation, lay_out(operation, shape, len(kept), [view(x), view(out)]), options, invariant
    )


def forget() -> None:
    _programs.clear()

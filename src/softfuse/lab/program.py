"""The lab's CUDA kernels, as a client of the library's CUDA runtime."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from softfuse.core.backend import Launch, Prepared
from softfuse.core.call import Call, Tensors
from softfuse.core.tensors import described
from softfuse.cuda.rows.source import OPTIONS
from softfuse.cuda.runtime import runtime_of
from softfuse.cuda.runtime.device import MAX_BLOCKS
from softfuse.cuda.runtime.program import KernelLaunch, Operand, Program
from softfuse.cuda.runtime.source import Source
from softfuse.cuda.runtime.structs import Field, Struct

PREFIX = "softfuse_"
"""Every kernel's name starts with this."""

_X_AND_Y = (Field("x", "const float*"), Field("y", "float*"))
_MATRIX = Struct("Matrix", [*_X_AND_Y, Field("rows", "i64"), Field("width", "i64")])
_JOB = Struct(
    "Job",
    [
        *_X_AND_Y,
        Field("tables", "char*"),
        Field("counters", "u32*"),
        *(Field(name, "i64") for name in ("rows", "first_row", "width", "tile", "tiles")),
        Field("eps", "float"),
    ],
)
STRUCTS = {"ladder.cuh": _MATRIX, "nine.cuh": _JOB, "local.cuh": _JOB, "retained.cuh": _JOB}
"""The argument of the kernels in each file of lab/kernels."""


def source(file: str, threads: int) -> Source:
    """The kernel cache is not used, so that the study can time the compiler."""
    text = f'constexpr int THREADS = {threads};\n#include "lab/{file}"\n{STRUCTS[file].checks()}'
    return Source(text, OPTIONS, folders=(("lab", "softfuse.lab"),), is_cached=False)


class Kernels:
    """The kernels of one file, compiled for blocks of `threads` threads."""

    def __init__(self, device: torch.device, file: str, threads: int) -> None:
        self._runtime, self._source = runtime_of(device), source(file, threads)
        self._struct, self._threads = STRUCTS[file], threads
        start = time.perf_counter()
        self._runtime.compile(self._source)
        self.compile_seconds = time.perf_counter() - start

    def resident_blocks(self, kernel: str, shared_bytes: int) -> int:
        """How many blocks the whole device can run at once."""
        launch = KernelLaunch(PREFIX + kernel, 1, self._threads, shared_bytes)
        return self._runtime.resident_blocks(self._source, launch)

    def bind(
        self,
        kernel: str,
        blocks: int,
        tensors: Sequence[Tensor],
        numbers: Mapping[str, float],
        shared_bytes: int = 0,
        cooperative: bool = False,
    ) -> Callable[[], None]:
        """A function that makes the launch on torch's current stream. It keeps the tensors alive.

        The tensors are the struct's pointers, in order. The kernel may write to all but the first.
        """
        if blocks > MAX_BLOCKS:
            raise ValueError(f"{kernel}: x needs {blocks:,} blocks, and a launch has at most {MAX_BLOCKS:,}")
        launch = KernelLaunch(PREFIX + kernel, blocks, self._threads, shared_bytes, cooperative=cooperative)
        operands = tuple(Operand("persistent" if n else "input", described(x)) for n, x in enumerate(tensors))
        run = self._runtime.load(Program(self._source, (launch,), self._struct, operands))(
            self._struct.packer({})(numbers)
        )
        return _on_tensors(run, tensors)


def library_launch(prepared: Prepared[Call], call: Call, tensors: Tensors) -> Callable[[], None]:
    """A row kernel of the library, bound to these tensors and to scratch that is allocated once."""
    device, launch = tensors["input"].device, prepared.bind(call, ())
    assert launch
    operands = tensors | {role: torch.empty_like(each, device=device) for role, each in prepared.scratch.items()}
    return _on_tensors(launch, [operands[role] for role in prepared.operands])


def _on_tensors(launch: Launch, tensors: Sequence[Tensor]) -> Callable[[], None]:
    """The launch on these tensors, which it keeps alive."""
    call = functools.partial(launch, *map(Tensor.data_ptr, tensors))
    vars(call)["tensors"] = tensors
    return call


load = functools.cache(Kernels)
"""Compiles once in each process."""

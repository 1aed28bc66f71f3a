"""The lab's kernels in the emulator, on a small GPU, so that a few short rows already need several launches."""

import re

import numpy as np
import torch

from emulator import MAX_STATIC_BYTES, Fault
from softfuse.lab import program

MULTIPROCESSORS, THREADS_EACH, SHARED_BYTES_EACH = 4, 512, 16 * 1024


class EmulatedProgram:
    """A `softfuse.lab.program.Program`. A launch may only read its first tensor, and may write the others too."""

    compile_seconds = 0.0

    def __init__(self, emulator, device, code):
        names = re.findall(r"^LAB_KERNEL\((\w+)\)", program.headers()[f"lab/{code.file}"], re.MULTILINE)
        self._kernels = emulator.build(code.text, [program.PREFIX + name for name in names])
        self._emulator, self._threads = emulator, code.threads

    def capacity(self, kernel, shared_bytes):
        return MULTIPROCESSORS * min(THREADS_EACH // self._threads, SHARED_BYTES_EACH // shared_bytes)

    def bind(self, launch):
        if launch.cooperative and launch.blocks > self.capacity(launch.kernel, launch.shared_bytes):
            raise Fault(f"a cooperative launch of {launch.blocks} blocks cannot be resident")
        tensors = [argument for argument in launch.arguments if isinstance(argument, torch.Tensor)]
        regions = [(t.data_ptr(), np.ones(t.numel(), np.uint8), t.itemsize, True, i > 0) for i, t in enumerate(tensors)]
        together = launch.blocks if launch.cooperative else 1
        shape = (launch.blocks, self._threads, together, launch.shared_bytes, MAX_STATIC_BYTES)
        kernel = self._kernels[program.PREFIX + launch.kernel]
        return lambda: self._emulator.run(kernel, launch.packed(), regions, shape, launch.kernel)

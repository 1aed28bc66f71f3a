"""The lab's CUDA kernels: compiling a file of lab/kernels, and launching what is in it."""

import ctypes
import functools
import struct
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from softfuse.cuda.rows import backend as engine
from softfuse.cuda.rows import source
from softfuse.cuda.rows.plan import MAX_BLOCKS
from softfuse.cuda.runtime import nvrtc as compile
from softfuse.cuda.runtime.contexts import checked
from softfuse.cuda.runtime.driver import Gpu
from softfuse.cuda.runtime.launch import MAX_STREAMS, launch_config

PREFIX = "softfuse_"
"""Of every kernel's name."""


@dataclass(frozen=True)
class Source:
    file: str
    threads: int
    """Per block."""

    @property
    def text(self) -> str:
        return f'constexpr int THREADS = {self.threads};\n#include "lab/{self.file}"\n'


@dataclass(frozen=True)
class Launch:
    kernel: str
    blocks: int
    arguments: Sequence[Tensor | int | float]
    """The fields of the kernel's one argument: pointers, 64-bit integers and 32-bit floats."""
    shared_bytes: int = 0
    cooperative: bool = False

    def __post_init__(self) -> None:
        if self.blocks > MAX_BLOCKS:
            raise ValueError(f"{self.kernel}: x needs {self.blocks:,} blocks, and a launch has at most {MAX_BLOCKS:,}")

    def packed(self) -> bytes:
        codes = ("P" if isinstance(v, Tensor) else "q" if isinstance(v, int) else "f" for v in self.arguments)
        values = (v.data_ptr() if isinstance(v, Tensor) else v for v in self.arguments)
        return struct.pack(f"{''.join(codes)}0q", *values)


class Program(Protocol):
    """A compiled source on something that runs it: a GPU, or the tests' emulator."""

    compile_seconds: float

    def capacity(self, kernel: str, shared_bytes: int) -> int:
        """How many blocks can be resident at once on the whole device."""

    def bind(self, launch: Launch) -> Callable[[], None]:
        """A function that makes the launch on torch's current stream. It keeps the tensors alive."""


def headers() -> dict[str, str]:
    return source.headers() | source.headers("softfuse.lab")


class _OnGpu:
    def __init__(self, device: torch.device, code: Source) -> None:
        gpu = engine.runtime(device)
        assert isinstance(gpu, Gpu)
        self._gpu, self._threads = gpu, code.threads
        self._functions: dict[str, Any] = {}
        start = time.perf_counter()
        with gpu.loading():
            self._module = gpu.load_module(compile.compile_text(code.text, headers(), gpu.device.architecture).cubin)
        self.compile_seconds = time.perf_counter() - start

    def capacity(self, kernel: str, shared_bytes: int) -> int:
        gpu, function = self._gpu, self._function(kernel)
        if shared_bytes > gpu.device.shared_bytes:
            return 0
        with gpu.contexts.primary():
            query = gpu.driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, self._threads, shared_bytes)
        each: int = checked(query, "work out the occupancy")
        return each * int(torch.cuda.get_device_properties(gpu.index).multi_processor_count)

    def bind(self, launch: Launch) -> Callable[[], None]:
        gpu, driver, function = self._gpu, self._gpu.driver, self._function(launch.kernel)
        send, get_context = driver.cuLaunchKernelEx, driver.cuCtxGetCurrent
        get_stream = torch._C._cuda_getCurrentRawStream
        table = ctypes.pointer(ctypes.create_string_buffer(launch.packed()))

        @functools.lru_cache(MAX_STREAMS)
        def config_for(stream: int) -> Any:
            config = launch_config(driver, launch.blocks, self._threads, launch.shared_bytes, stream)
            if launch.cooperative:
                attribute = driver.CUlaunchAttribute()
                attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
                attribute.value.cooperative = 1
                config.attrs, config.numAttrs = [attribute], 1
            return config

        def on(stream: int) -> Any:
            return send(config_for(stream), function, ctypes.addressof(table), 0)[0]

        def run() -> None:
            if int(get_context()[1]) != gpu.contexts.primary_address or on(get_stream(gpu.index)):
                gpu.contexts.launch(launch.kernel, on)

        return run

    def _function(self, kernel: str) -> Any:
        if kernel not in self._functions:
            with self._gpu.loading():
                self._functions[kernel] = self._gpu.find(self._module, PREFIX + kernel, uses_shared=True)
        return self._functions[kernel]


LOADERS: dict[str, Callable[[torch.device, Source], Program]] = {"cuda": _OnGpu}
"""By device type."""


@functools.cache
def load(device: torch.device, code: Source) -> Program:
    """Compiled once in each process. The disk cache is left out, so that the study can time the compiler."""
    return LOADERS[device.type](device, code)

"""Launches a loaded kernel on torch's current stream. This runs on every call, so it looks nothing up twice."""

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from softfuse.core.call import Options, Unary
from softfuse.core.layout import View
from softfuse.cuda.rows import source
from softfuse.cuda.rows.plan import Plan
from softfuse.cuda.runtime.contexts import Contexts

MAX_ARGUMENT_BYTES = 4096
MAX_STREAMS = 64
"""Whose launch settings are remembered."""


class _Parameters(threading.local):
    """Where a thread packs a launch's arguments. The driver copies them, but without holding the GIL."""

    def __init__(self) -> None:
        self.buffer = ctypes.create_string_buffer(MAX_ARGUMENT_BYTES)
        self.table = ctypes.c_void_p(ctypes.addressof(self.buffer))
        self.both = (self.buffer, ctypes.addressof(self.table))


_parameters = _Parameters()


def launch_config(driver: Any, blocks: int, threads: int, shared_bytes: int, stream: int, early: bool = False) -> Any:
    """An `early` kernel may start before the one ahead of it has finished. See kernels/ptx.cuh."""
    config = driver.CUlaunchConfig()
    if early:
        attribute = driver.CUlaunchAttribute()
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [attribute], 1
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = shared_bytes
    config.hStream = driver.CUstream(stream)
    return config


def starts_early(plan: Plan, step: int, stream: int) -> bool:
    """It saves 0.8 µs in a stream, and costs 0.2 µs in a graph. The default stream is the one that is never captured.

    It gains in a graph too if the kernel ahead admits it, as a split row's launches and a loss do.
    """
    return stream == 0 or step > 0 or plan.kernel.operation.of_losses


class Launcher:
    def __init__(
        self,
        contexts: Contexts,
        functions: Sequence[Any],
        plan: Plan,
        options: Options,
        can_start_early: bool,
    ) -> None:
        driver = contexts.driver
        self._launch, self._index, self._contexts, self._plan = driver.cuLaunchKernelEx, contexts.index, contexts, plan
        layout, self._rest = source.arguments(plan, options)
        self._pack = layout.pack_into
        block = (plan.kernel.schedule.threads, plan.shared_bytes)

        def config(step: int, stream: int) -> Any:
            early = can_start_early and starts_early(plan, step, stream)
            return launch_config(driver, plan.grids[step], *block, stream, early)

        self._steps = [
            (function, functools.lru_cache(MAX_STREAMS)(functools.partial(config, step)))
            for step, function in enumerate(functions)
        ]
        self._get_context, self._primary = driver.cuCtxGetCurrent, contexts.primary_address

    def __call__(self, *addresses: float) -> None:
        is_primary = int(self._get_context()[1]) == self._primary
        buffer, table = _parameters.both
        self._pack(buffer, 0, *addresses, self._rest)
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        for function, config_for in self._steps:
            if not is_primary or self._launch(config_for(stream), function, table, 0)[0]:
                send = functools.partial(self._send, function, config_for, table)
                self._contexts.launch(self._plan.kernel.operation.name, send)

    def _send(self, function: Any, config_for: Callable[[int], Any], table: int, stream: int) -> Any:
        return self._launch(config_for(stream), function, table, 0)[0]

    def unary(self, shape: tuple[int, ...], dtype: torch.dtype, general: Unary) -> Unary:
        """`general`, made faster for a single launch on the current device."""
        # The allocation that torch.compile's generated code uses, which skips the dispatcher.
        allocate = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
        if allocate is None or len(self._steps) > 1:
            return general
        launch, index, pack, rest = self._launch, self._index, self._pack, self._rest
        get_device, get_stream = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream
        strides, (function, config_for) = View.fresh(shape, dtype).strides, self._steps[0]

        def run(input: Tensor, address: int) -> Tensor:
            if get_device() == index:
                out: Tensor = allocate(shape, strides, dtype)
                buffer, table = _parameters.both
                pack(buffer, 0, address, out.data_ptr(), 0, rest)
                if not launch(config_for(get_stream(index)), function, table, 0)[0]:
                    return out
            # A launch is refused in a thread that has no context yet. Any other error comes again, and is reported.
            return general(input, address)

        return run

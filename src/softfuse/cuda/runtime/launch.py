"""Launches a loaded program on torch's current stream. This runs on every call, so it looks nothing up twice."""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from softfuse.core import private
from softfuse.core.backend import Launch
from softfuse.cuda.runtime.contexts import Contexts
from softfuse.cuda.runtime.program import KernelLaunch, Launcher, Program

MAX_ARGUMENT_BYTES = 4096
MAX_STREAMS = 64
"""The most streams whose launch configuration is cached."""


class _Parameters(threading.local):
    """Where a thread packs a launch's arguments. The driver copies them without the GIL, so threads cannot share it."""

    def __init__(self) -> None:
        self.buffer = ctypes.create_string_buffer(MAX_ARGUMENT_BYTES)
        self.table = ctypes.c_void_p(ctypes.addressof(self.buffer))
        self.both = (self.buffer, ctypes.addressof(self.table))


_parameters = _Parameters()


def launch_config(driver: Any, launch: KernelLaunch, stream: int) -> Any:
    config, attributes, names = driver.CUlaunchConfig(), [], driver.CUlaunchAttributeID
    if launch.dependent == "always" or (launch.dependent == "default_stream" and stream == 0):
        attributes.append(driver.CUlaunchAttribute())
        attributes[-1].id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attributes[-1].value.programmaticStreamSerializationAllowed = 1
    if launch.cooperative:
        attributes.append(driver.CUlaunchAttribute())
        attributes[-1].id = names.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        attributes[-1].value.cooperative = 1
    if attributes:
        config.attrs, config.numAttrs = attributes, len(attributes)
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
    config.sharedMemBytes = launch.shared_bytes
    config.hStream = driver.CUstream(stream)
    return config


def launcher(contexts: Contexts, program: Program, functions: Sequence[Any]) -> Launcher:
    """`functions` has the driver's handle for each of the program's launches."""
    driver, index, current_stream, address_of = contexts.driver, contexts.index, private.current_stream, Tensor.data_ptr
    launch_kernel, count, start = driver.cuLaunchKernelEx, len(program.operands), program.arguments.pointers_offset
    end = start + 8 * count
    pack = struct.Struct(f"={start}s{count}Q{program.arguments.size - end}s").pack_into
    steps = [
        (function, functools.lru_cache(MAX_STREAMS)(functools.partial(launch_config, driver, launch)), launch.entry)
        for function, launch in zip(functions, program.launches, strict=True)
    ]

    def retry(function: Any, config_for: Callable[[int], Any], table: int, name: str) -> None:
        contexts.launch(name, lambda stream: launch_kernel(config_for(stream), function, table, 0)[0])

    def bind(arguments: bytes) -> Launch:
        before, after = arguments[:start], arguments[end:]

        def launch(operands: Sequence[Tensor]) -> None:
            buffer, table = _parameters.both
            pack(buffer, 0, before, *map(address_of, operands), after)
            stream = current_stream(index)
            for function, config_for, name in steps:
                # The driver refuses a launch in the wrong context, so the usual case need not ask which is current.
                if launch_kernel(config_for(stream), function, table, 0)[0]:
                    retry(function, config_for, table, name)

        return launch

    return bind

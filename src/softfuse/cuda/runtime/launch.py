"""Launches a loaded program on torch's current stream. This runs on every call, so it looks nothing up twice."""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

from softfuse.core import private
from softfuse.core.script import Script
from softfuse.cuda.runtime.contexts import Contexts
from softfuse.cuda.runtime.program import KernelLaunch, Launcher, Program
from softfuse.cuda.runtime.tensor_maps import MAP_BYTES, encoder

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
    driver, start = contexts.driver, program.arguments.pointers_offset
    addresses = [f"a{n}" for n in range(len(program.operands))]
    pointers = ["0" if n is None else addresses[n] for n in program.pointers]
    maps = ['b""' if n is None else f"encode{place}({addresses[n]})" for place, n in enumerate(program.mapped)]
    first, end = MAP_BYTES * len(maps), start + 8 * len(pointers)
    codes = f"{MAP_BYTES}s" * len(maps) + f"{start - first}s{len(pointers)}Q{program.arguments.size - end}s"

    def retry(function: Any, config_for: Callable[[int], Any], table: int, name: str) -> None:
        contexts.launch(name, lambda stream: driver.cuLaunchKernelEx(config_for(stream), function, table, 0)[0])

    script = Script("launch", addresses)
    script.add(
        "buffer, table = parameters.both",
        f"pack(buffer, 0, {', '.join((*maps, 'before', *pointers))}, after)",
        "stream = current_stream(index)",
        parameters=_parameters,
        pack=struct.Struct(f"={codes}").pack_into,
        current_stream=private.current_stream,
        index=contexts.index,
        launch_kernel=driver.cuLaunchKernelEx,
        retry=retry,
    )
    for n, (function, launch) in enumerate(zip(functions, program.launches, strict=True)):
        config_for = functools.lru_cache(MAX_STREAMS)(functools.partial(launch_config, driver, launch))
        # The driver refuses a launch in the wrong context, so the usual case need not ask which one is current.
        script.add(
            f"if launch_kernel(config{n}(stream), function{n}, table, 0)[0]:",
            f"    retry(function{n}, config{n}, table, name{n})",
            **{f"function{n}": function, f"config{n}": config_for, f"name{n}": launch.entry},
        )
    encoders = [f"encode{place}" for place, n in enumerate(program.mapped) if n is not None]
    make, encoder_of = script.factory("before", "after", *encoders), functools.partial(encoder, contexts)
    return lambda arguments, maps=(): make(arguments[first:start], arguments[end:], *map(encoder_of, maps))

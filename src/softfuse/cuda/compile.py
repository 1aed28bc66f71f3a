"""CUDA C++ to machine code, through NVRTC. It needs no GPU and no toolkit."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from softfuse.common import cache
from softfuse.common.errors import Unavailable
from softfuse.cuda.plan import Kernel
from softfuse.cuda.source import headers, source

# With no contraction, a product is fused only where the source says fmaf. That keeps `(x - max) * scale`
# exact, and keeps the variants of a kernel for different alignments in agreement to the last bit.
OPTIONS = ("--std=c++17", "--device-as-default-execution-space", "--fmad=false", "--ptxas-options=-v")


class Compiled(NamedTuple):
    cubin: bytes
    log: str
    """The assembler's report of registers and spills."""


@functools.cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except Exception as error:  # The loader's errors differ from version to version.
        cause = str(error).partition("\n")[0]
        raise Unavailable(f"the NVRTC compiler cannot be loaded ({cause}); torch's CUDA wheels bring it") from error
    return nvrtc


def version() -> str:
    _, major, minor = _nvrtc().nvrtcVersion()
    return f"{major}.{minor}"


def cubin(kernel: Kernel, architecture: str) -> bytes:
    """From the disk cache if it is there."""
    key = cache.key_of(source(kernel), *headers().values(), *OPTIONS, architecture, version())
    code = cache.read(key)
    if code is None:
        code = compile_kernel(kernel, architecture).cubin
        cache.write(key, code)
    return code


def compile_kernel(kernel: Kernel, architecture: str) -> Compiled:
    return compile_text(source(kernel), headers(), architecture)


def compile_text(text: str, included: Mapping[str, str], architecture: str) -> Compiled:
    nvrtc = _nvrtc()
    names = [name.encode() for name in included]
    texts = [header.encode() for header in included.values()]
    options = [option.encode() for option in (*OPTIONS, f"--gpu-architecture={architecture}")]
    status, program = nvrtc.nvrtcCreateProgram(text.encode(), b"softfuse.cu", len(names), texts, names)
    if status:
        raise Unavailable(f"NVRTC {version()} cannot start a compilation: {status.name}")
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode(errors="replace")
        log = log.strip("\0\n")
        if status:
            raise Unavailable(f"NVRTC {version()} cannot compile for {architecture}: {log or status.name}")
        return Compiled(_fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetch(program: Any, get_size: Any, get: Any) -> bytes:
    status, size = get_size(program)
    buffer = bytearray(size)
    if status or get(program, buffer)[0]:
        raise Unavailable(f"NVRTC {version()} did not hand over its output")
    return bytes(buffer)

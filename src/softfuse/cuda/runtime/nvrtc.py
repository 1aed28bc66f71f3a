"""CUDA C++ to machine code, through NVRTC. It needs no GPU and no toolkit."""

import functools
from typing import Any, NamedTuple

import torch

from softfuse.core import cache
from softfuse.core.errors import Unavailable
from softfuse.core.loading import loading
from softfuse.cuda.runtime.source import Source

OPTIONS = ("--std=c++17", "--device-as-default-execution-space", "--ptxas-options=-v")
TEGRA = {87, 101}
"""The architectures of Jetson Orin and Thor. Binary compatibility between minor versions does not cover them."""


class Compiled(NamedTuple):
    cubin: bytes
    log: str
    """The assembler's report of registers and spills."""
    ptx: bytes
    """What the assembler was given. Only the tests read it."""


def install_advice() -> str:
    """How to get cuda-bindings and NVRTC for torch's version of CUDA. Not all of torch's CUDA wheels bring them."""
    major = (torch.version.cuda or "13").partition(".")[0]
    compiler = "nvidia-cuda-nvrtc-cu12" if major == "12" else f'"nvidia-cuda-nvrtc=={major}.*"'
    return f'run `pip install "cuda-bindings=={major}.*" {compiler}`'


@functools.cache
def _nvrtc() -> Any:
    with loading("the NVRTC compiler", install_advice()):
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    return nvrtc


def version() -> str:
    _, major, minor = _nvrtc().nvrtcVersion()
    return f"{major}.{minor}"


def target(architecture: str) -> str:
    """The newest architecture that NVRTC knows and whose code a card of `architecture` runs.

    A card runs the code of any earlier minor version of its major version. If there is none, or the name has a suffix
    as sm_90a has, the result is `architecture` itself.
    """
    number = architecture.removeprefix("sm_")
    _, supported = _nvrtc().nvrtcGetSupportedArchs()
    if not number.isdigit() or int(number) in supported:
        return architecture
    compatible = set(supported).intersection(range(int(number) // 10 * 10, int(number))) - TEGRA
    return f"sm_{max(compatible, default=number)}"


def cubin(source: Source, architecture: str) -> bytes:
    """The machine code for a card of `architecture`, from the kernel cache if it is there."""
    if not source.is_cached:
        return compile(source, architecture).cubin
    options = (*OPTIONS, *source.options, source.target or architecture, version())
    key = cache.key_of(source.text, *source.headers().values(), *options)
    code = cache.read(key)
    if code is None:
        code = compile(source, architecture).cubin
        cache.write(key, code)
    return code


def compile(source: Source, architecture: str) -> Compiled:
    nvrtc, architecture, headers = _nvrtc(), target(source.target or architecture), source.headers()
    names = [name.encode() for name in headers]
    texts = [header.encode() for header in headers.values()]
    options = [option.encode() for option in (*OPTIONS, *source.options, f"--gpu-architecture={architecture}")]
    status, program = nvrtc.nvrtcCreateProgram(source.text.encode(), b"softfuse.cu", len(names), texts, names)
    if status:
        raise Unavailable(f"NVRTC {version()} cannot start a compilation: {status.name}")
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode(errors="replace")
        log = log.strip("\0\n")
        if status:
            raise Unavailable(f"NVRTC {version()} cannot compile for {architecture}: {log or status.name}")
        code = _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        return Compiled(code, log, _fetch(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX))
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetch(program: Any, get_size: Any, get: Any) -> bytes:
    status, size = get_size(program)
    buffer = bytearray(size)
    if status or get(program, buffer)[0]:
        raise Unavailable(f"NVRTC {version()} did not return its output")
    return bytes(buffer)

"""Runs the library's CUDA source on a CPU, in the place of a GPU and its driver.

It checks every global access against the exact values of the operands, and every barrier against late arrivals.
Under the tensor-core kernels it also checks that TMA, wgmma and the threads never use a buffer at the same time.
It cannot see PTX or memory ordering: those take a GPU.
"""

import collections
import ctypes
import functools
import hashlib
import itertools
import os
import re
import shutil
import struct
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np

from softfuse.cuda.rows.tuning import STATIC_SHARED_BYTES
from softfuse.cuda.runtime.device import Device
from softfuse.cuda.runtime.source import read_header
from softfuse.cuda.runtime.tensor_maps import MAP_BYTES

HERE = Path(__file__).parent
COMPILER = shutil.which(os.environ.get("CXX", "g++"))
HOPPER = Device("emulated H200", (9, 0), 232_448, 16, 50 * 2**20, 4.8e12, 132 * 2048, 132)
AMPERE = Device("emulated A100", (8, 0), 166_912, 1, 40 * 2**20, 2e12, 108 * 2048, 108)
MAX_STATIC_BYTES = 48 * 1024
MULTIPROCESSORS, THREADS_EACH, SHARED_BYTES_EACH = 4, 512, 16 * 1024
"""Cooperative launches meet a small GPU, so that a few short rows already need several of them."""

_LAB_KERNEL = re.compile(r"^LAB_KERNEL\((\w+)\)", re.MULTILINE)
_REPLACED = ("base/macros.cuh", "base/ptx.cuh", "hopper/ptx.cuh", "machine.h", "hopper/machine.h")
_MACHINE = ("machine.h", "hopper/machine.h", "hopper/tma.cpp", "hopper/wgmma.cpp")
_FLAGS = [
    "-std=c++17",
    "-O1",
    "-w",
    "-I.",
    "-shared",
    "-fPIC",
    "-ffp-contract=off",
    "-fno-strict-aliasing",
    "-U_FORTIFY_SOURCE",
]
_SHAPE = ("blocks", "threads", "cluster", "dynamic_bytes", "static_limit")
_COUNTERS = ("loaded", "stored", "vector_loaded", "vector_stored", "prefetched", "block_barriers", "multiplied")
_one_at_a_time = threading.Lock()


class Fault(AssertionError):
    """The kernel did what a GPU does not allow."""


class _Region(ctypes.Structure):
    _fields_ = (
        ("start", ctypes.c_void_p),
        ("bytes", ctypes.c_int64),
        ("is_value", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("element_bytes", "readable", "writable")),
    )


class _Launch(ctypes.Structure):
    _fields_ = (
        ("kernel", ctypes.c_void_p),
        ("arguments", ctypes.c_void_p),
        ("regions", ctypes.POINTER(_Region)),
        *((name, ctypes.c_int64) for name in ("region_count", *_SHAPE, "is_dependent", "seed", *_COUNTERS)),
    )


class Emulator:
    """A `softfuse.cuda.runtime.Runtime`. `edit` maps a header's name to (old, new) text, to plant a bug in it.

    `seed` fixes the order in which warps run and copies land, which differs from one launch to the next.
    """

    def __init__(self, builds, device=HOPPER, edit=None, seed=0):
        self.device = device
        self.traffic = collections.Counter()
        self._builds, self._edit, self._seeds = Path(builds), edit or {}, itertools.count(seed)

    def compile(self, source):
        """The kernels are built by `load`, which knows their names."""

    def resident_blocks(self, source, launch):
        each = min(THREADS_EACH // launch.threads, SHARED_BYTES_EACH // launch.shared_bytes)
        return MULTIPROCESSORS * each

    def load(self, program):
        kernels = self._build(program.source, [launch.entry for launch in program.launches])
        for launch in program.launches:
            if launch.cooperative and launch.blocks > self.resident_blocks(program.source, launch):
                raise Fault(f"a cooperative launch of {launch.blocks} blocks cannot be resident")
        # Scratch starts as NaN, except where NaN means "not there yet" and the kernels have to write it themselves.
        garbage = 0x3F if "trailing.cuh" in program.source.text else 0xFF

        def run(arguments, maps, *addresses):
            filled, regions = bytearray(arguments), []
            pointers = [0 if n is None else addresses[n] for n in program.pointers]
            struct.pack_into(f"{len(pointers)}Q", filled, program.arguments.pointers_offset, *pointers)
            used = [(place, n) for place, n in enumerate(program.mapped) if n is not None]
            for (place, n), layout in zip(used, maps, strict=True):
                _encode(filled, place, layout, addresses[n], program.operands[n].use)
            for n, (address, (use, layout)) in enumerate(zip(addresses, program.operands, strict=True)):
                if n in program.pointers:
                    regions.append((address, _value_map(layout), layout.itemsize, use != "output", use != "input"))
                if use == "scratch":
                    ctypes.memset(address, garbage, layout.nbytes)
            for launch in program.launches:
                together = launch.blocks if launch.cooperative else launch.cluster
                holds_a_row = launch.shared_bytes and not launch.cooperative
                static_limit = STATIC_SHARED_BYTES if holds_a_row else MAX_STATIC_BYTES
                shape = (launch.blocks, launch.threads, together, launch.shared_bytes, static_limit)
                is_dependent = launch.dependent != "never"
                self.run(kernels[launch.entry], bytes(filled), regions, shape, launch.entry, is_dependent)

        return lambda arguments, maps=(): functools.partial(run, arguments, maps)

    def _build(self, source, names):
        """The named kernels of a source, each of which takes one struct."""
        headers = source.headers() | {name: (HERE / name).read_text() for name in _REPLACED}
        for name, (old, new) in self._edit.items():
            assert old in read_header(name, (("lab", "softfuse.lab"),))
            headers[name] = headers.get(name, "").replace(old, new)
        # One library serves all of the lab's kernels in a file.
        names = [f"softfuse_{name}" for name in _LAB_KERNEL.findall("".join(headers.values()))] or names
        entries = [
            f'extern "C" void run_{name}(const void* arguments) {{ enter({name}, arguments); }}' for name in names
        ]
        with _one_at_a_time:
            _machine(self._builds)
            library = _library(self._builds, "\n".join([source.text, *entries]), *headers.items())
        return {name: ctypes.cast(library[f"run_{name}"], ctypes.c_void_p) for name in names}

    def run(self, kernel, arguments, regions, shape, label, is_dependent=False):
        """A region is (address, a flag per element, element bytes, readable, writable). `shape` follows `_SHAPE`."""
        table = (_Region * len(regions))(
            *(_Region(start, flags.size * size, flags.ctypes.data, size, *may) for start, flags, size, *may in regions)
        )
        buffer = ctypes.create_string_buffer(arguments)
        record = _Launch(kernel, ctypes.addressof(buffer), table, len(table), *shape, is_dependent, next(self._seeds))
        with _one_at_a_time:
            failure = _machine(self._builds).emulate(ctypes.byref(record))
        if failure:
            raise Fault(f"{failure.decode()} ({label})")
        self.traffic.update({name: getattr(record, name) for name in _COUNTERS})


def _encode(arguments, place, layout, address, use):
    """Writes a `Map` of hopper/tma.cpp. It refuses what cuTensorMapEncodeTiled would."""
    size, (rows, columns) = layout.dtype.itemsize, layout.box
    strides = [stride * size for stride in reversed(layout.strides)]
    is_valid = all(n % 16 == 0 for n in (address, columns * size, *strides)) and max(strides) < 2**40
    if not (is_valid and min(layout.shape) > 0 and max(*layout.box, layout.layers) <= 256):
        raise Fault(f"an invalid tensor map: {layout} at {address:#x}")
    if layout.is_swizzled and columns * size != 128:
        raise Fault("a swizzled box whose rows are not 128 bytes long")
    fields = (address, size, layout.is_swizzled, use != "output", use != "input", *reversed(layout.shape), *strides)
    struct.pack_into("15q", arguments, place * MAP_BYTES, *fields, columns, rows, layout.layers)


def _value_map(tensor):
    """One flag for each element from a tensor's first to its last, set where it is a value of the tensor."""
    shape, strides = tensor.shape, tensor.stride()
    span = 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    flags = np.zeros(span, np.uint8)
    np.lib.stride_tricks.as_strided(flags, shape, strides)[...] = 1
    return flags


@functools.cache
def _machine(builds):
    text, parts = (HERE / "machine.cpp").read_text(), {name: (HERE / name).read_text() for name in _MACHINE}
    machine = ctypes.CDLL(_build(builds, text, parts, "-O2", "-Wl,-Bsymbolic"), ctypes.RTLD_GLOBAL)
    machine.emulate.restype = ctypes.c_char_p
    return machine


@functools.cache
def _library(builds, text, *headers):
    # Without these flags, kernels would share the symbols of their inline functions, which differ from plan to plan.
    return ctypes.CDLL(_build(builds, text, dict(headers), "-fno-gnu-unique", "-Wl,-Bsymbolic", "-nostdlib", "-lm"))


def _build(builds, text, headers, *flags):
    target = builds / f"{hashlib.sha256(repr((text, headers, _FLAGS, flags)).encode()).hexdigest()[:32]}.so"
    if not target.exists():
        with tempfile.TemporaryDirectory(dir=builds) as folder:
            for name, content in {**headers, "main.cpp": text}.items():
                Path(folder, name).parent.mkdir(exist_ok=True)
                Path(folder, name).write_text(content)
            command = [COMPILER, *_FLAGS, "main.cpp", "-o", "main.so", *flags]
            result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
            assert result.returncode == 0, result.stderr
            Path(folder, "main.so").replace(target)
    return str(target)

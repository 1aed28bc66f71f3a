"""Runs the library's CUDA source on a CPU, in the place of a GPU and its driver.

It checks every global access against the exact values of the operands, and every barrier against late arrivals.
It cannot see PTX or memory ordering: those take a GPU.
"""

import collections
import ctypes
import functools
import hashlib
import itertools
import os
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np

from softfuse.cuda.rows import source
from softfuse.cuda.rows.schedule import Device
from softfuse.cuda.rows.tuning import STATIC_SHARED_BYTES
from softfuse.lab import program

HERE = Path(__file__).parent
COMPILER = shutil.which(os.environ.get("CXX", "g++"))
HOPPER = Device("emulated H200", (9, 0), 232_448, 16, 50 * 2**20, 4.8e12, 132 * 2048)
AMPERE = Device("emulated A100", (8, 0), 166_912, 1, 40 * 2**20, 2e12, 108 * 2048)
MAX_STATIC_BYTES = 48 * 1024

_REPLACED = ("base/macros.cuh", "base/ptx.cuh", "machine.h")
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
_COUNTERS = ("loaded", "stored", "vector_loaded", "vector_stored", "prefetched", "block_barriers")
_one_at_a_time = threading.Lock()
_seeds = itertools.count()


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
        *((name, ctypes.c_int64) for name in ("region_count", *_SHAPE, "starts_early", "seed", *_COUNTERS)),
    )


class Emulator:
    """A `softfuse.cuda.engine.Runtime`. `edit` maps a header's name to (old, new) text, to plant a bug in it."""

    def __init__(self, builds, device=HOPPER, edit=None):
        self.device = device
        self.traffic = collections.Counter()
        self._builds = Path(builds)
        self._headers = program.headers() | {name: (HERE / Path(name).name).read_text() for name in _REPLACED}
        for name, (old, new) in (edit or {}).items():
            assert old in self._headers[name]
            self._headers[name] = self._headers[name].replace(old, new)

    def load(self, plan, options):
        kernels = self.build(source.source(plan.kernel), source.entry_points(plan.kernel)).values()
        layout, rest = source.arguments(plan, options)
        schedule = plan.kernel.schedule
        static_limit = STATIC_SHARED_BYTES if schedule.uses_shared else MAX_STATIC_BYTES

        def launch(*values):
            addresses = values[-len(plan.layout.operands) - 1 :]
            maps = [_value_map(plan.layout, operand) for operand in plan.layout.operands]
            maps.append((np.ones(plan.scratch_bytes, np.uint8), 1))
            output = len(plan.layout.operands) - 1
            regions = [
                (address, flags, size, i != output, i >= output or (i, plan.kernel.operation.samples) == (1, True))
                for i, (address, (flags, size)) in enumerate(zip(addresses, maps, strict=True))
            ]
            # NaN, except where that means "not there yet" and the kernels have to write it themselves.
            ctypes.memset(addresses[-1], 0x3F if plan.kernel.trail else 0xFF, plan.scratch_bytes)
            for kernel, blocks in zip(kernels, plan.grids, strict=True):
                shape = (blocks, schedule.threads, schedule.cluster, plan.shared_bytes, static_limit)
                self.run(kernel, layout.pack(*values, rest), regions, shape, schedule, starts_early=True)

        return launch

    def build(self, text, names):
        """The named kernels of a source, each of which takes one struct."""
        entries = [
            f'extern "C" void run_{name}(const void* arguments) {{ enter({name}, arguments); }}' for name in names
        ]
        with _one_at_a_time:
            _machine(self._builds)
            library = _library(self._builds, "\n".join([text, *entries]), *self._headers.items())
        return {name: ctypes.cast(library[f"run_{name}"], ctypes.c_void_p) for name in names}

    def run(self, kernel, arguments, regions, shape, label, starts_early=False):
        """A region is (address, a flag per element, element bytes, readable, writable). `shape` follows `_SHAPE`."""
        table = (_Region * len(regions))(
            *(_Region(start, flags.size * size, flags.ctypes.data, size, *may) for start, flags, size, *may in regions)
        )
        buffer = ctypes.create_string_buffer(arguments)
        record = _Launch(kernel, ctypes.addressof(buffer), table, len(table), *shape, starts_early, next(_seeds))
        with _one_at_a_time:
            failure = _machine(self._builds).emulate(ctypes.byref(record))
        if failure:
            raise Fault(f"{failure.decode()} ({label})")
        self.traffic.update({name: getattr(record, name) for name in _COUNTERS})


def _value_map(layout, operand):
    """One flag for each element from an operand's first to its last, set where it is a value of the operand."""
    shape = (*layout.batch, operand.fields or layout.width)
    strides = (*operand.strides, operand.step)
    span = 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    flags = np.zeros(span, np.uint8)
    np.lib.stride_tricks.as_strided(flags, shape, strides)[...] = 1
    return flags, operand.dtype.itemsize


@functools.cache
def _machine(builds):
    text, header = (HERE / "machine.cpp").read_text(), (HERE / "machine.h").read_text()
    machine = ctypes.CDLL(_build(builds, text, {"machine.h": header}), ctypes.RTLD_GLOBAL)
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

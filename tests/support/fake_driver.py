"""A CUDA driver that records what it is asked, and refuses what a real one would. It runs no kernel.

It stands in for the functions of `cuda.bindings.driver` and keeps that module's real types, so `Gpu` runs unchanged.
"""

import ctypes
import itertools
import struct
import threading
from types import SimpleNamespace
from typing import NamedTuple

import torch
from cuda.bindings import driver

from softfuse.core import private
from softfuse.cuda.runtime.launch import MAX_ARGUMENT_BYTES

OK = driver.CUresult.CUDA_SUCCESS
PRIMARY, OTHER_DEVICE = 100, 101
"""Contexts. `FakeDriver.devices` gives the device of each."""
DEFAULT_SHARED_BYTES, STATIC_BYTES = 48 * 1024, 256


class Launched(NamedTuple):
    name: str
    blocks: int
    threads: int
    shared_bytes: int
    stream: int
    attributes: tuple[str, ...]
    context: int
    arguments: bytes

    def field(self, layout, name, code):
        return struct.unpack_from(code, self.arguments, layout.offsets[name])


def _static_bytes(function):
    return 0 if "attention" in function.name else STATIC_BYTES


class _Thread(threading.local):
    def __init__(self):
        self.contexts, self.capture_mode, self.stream = [], "global", 0


class FakeDriver:
    def __init__(self, monkeypatch, capability=(9, 0), version=13000, max_cluster=16):
        self.launched, self.log, self.modules = [], [], []
        self.devices, self.thread = {PRIMARY: 0, OTHER_DEVICE: 1}, _Thread()
        self.failure = None
        """The status that every launch returns, if any."""
        self._capability, self._version, self._max_cluster = capability, version, max_cluster
        self._events = itertools.count(1)
        self.thread.contexts.append(PRIMARY)
        for name in dir(self):
            if name.startswith("cu") and name[2].isupper():
                monkeypatch.setattr(driver, name, getattr(self, name))
        card = SimpleNamespace(name="fake H100", major=capability[0], minor=capability[1], L2_cache_size=50 * 2**20)
        card.shared_memory_per_block_optin, card.multi_processor_count = 232_448, 132
        card.max_threads_per_multi_processor = 2048
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
        monkeypatch.setattr(private, "current_stream", lambda index: self.thread.stream)
        monkeypatch.setattr(private, "current_device", lambda: self.devices.get(self.context, 0))

    @property
    def context(self):
        return self.thread.contexts[-1] if self.thread.contexts else None

    def cuInit(self, flags):
        return (OK,)

    def cuDriverGetVersion(self):
        return OK, self._version

    def cuDeviceGet(self, index):
        return OK, index

    def cuDeviceGetAttribute(self, attribute, device):
        values = {"CLUSTER_LAUNCH": self._capability >= (9, 0), "MEMORY_CLOCK_RATE": 2_619_000}
        return OK, (values | {"GLOBAL_MEMORY_BUS_WIDTH": 5120})[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuDevicePrimaryCtxRetain(self, device):
        return OK, PRIMARY

    def cuCtxGetDevice(self):
        return (OK, self.devices[self.context]) if self.context else (driver.CUresult.CUDA_ERROR_INVALID_CONTEXT, None)

    def cuCtxSetCurrent(self, context):
        self.thread.contexts[-1:] = [context]
        return (OK,)

    def cuCtxPushCurrent(self, context):
        self.thread.contexts.append(context)
        return (OK,)

    def cuCtxPopCurrent(self):
        return OK, self.thread.contexts.pop()

    def cuStreamGetCtx(self, stream):
        return OK, self.context

    def cuThreadExchangeStreamCaptureMode(self, mode):
        before, self.thread.capture_mode = self.thread.capture_mode, mode
        return OK, before

    def cuEventCreate(self, flags):
        return OK, next(self._events)

    def cuEventRecord(self, event, stream):
        self.log.append(("record", event, self.context))
        return (OK,)

    def cuStreamWaitEvent(self, stream, event, flags):
        self.log.append(("wait", event, self.context))
        return (OK,)

    def cuEventDestroy(self, event):
        self.log.append(("destroy", event))
        return (OK,)

    def cuModuleLoadData(self, cubin):
        assert cubin.startswith(b"\x7fELF")
        assert self.thread.capture_mode != "global", "loading a module would spoil a graph capture"
        self.modules.append(SimpleNamespace(cubin=cubin, context=self.context, functions={}))
        return OK, self.modules[-1]

    def cuModuleGetFunction(self, module, name):
        if b".text." + name + b"\0" not in module.cubin:
            return driver.CUresult.CUDA_ERROR_NOT_FOUND, None
        new = SimpleNamespace(name=name.decode(), context=module.context, room=DEFAULT_SHARED_BYTES, largest_cluster=8)
        return OK, module.functions.setdefault(name, new)

    def cuFuncGetAttribute(self, attribute, function):
        return OK, _static_bytes(function)

    def cuFuncSetAttribute(self, function, attribute, value):
        if attribute == driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED:
            function.largest_cluster = 16
        elif value + _static_bytes(function) > 232_448:
            return (driver.CUresult.CUDA_ERROR_INVALID_VALUE,)
        else:
            function.room = value
        return (OK,)

    def cuOccupancyMaxActiveClusters(self, function, config):
        return OK, int(config.gridDimX <= min(self._max_cluster, function.largest_cluster))

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, function, threads, shared_bytes):
        return OK, min(2048 // threads, function.room // max(shared_bytes, 1))

    def cuTensorMapEncodeTiled(self, data_type, rank, address, shape, strides, box, steps, _, swizzle, *others):
        """The map holds its address and its description as 64-bit integers."""
        if self.context is None:
            return driver.CUresult.CUDA_ERROR_INVALID_CONTEXT, None
        assert (len(shape), len(strides) + 1, len(box), len(steps)) == (rank,) * 4
        self.log.append(("encode", address))
        encoded = driver.CUtensorMap()
        fields = map(int, (address, data_type, swizzle, *shape, *strides, *box[:2]))
        ctypes.memmove(encoded.getPtr(), struct.pack("12q", *fields), 96)
        return OK, encoded

    def cuLaunchKernelEx(self, config, function, table, extra):
        if self.context != function.context:
            return (driver.CUresult.CUDA_ERROR_INVALID_HANDLE,)
        if self.failure or config.sharedMemBytes > function.room:
            return (self.failure or driver.CUresult.CUDA_ERROR_INVALID_VALUE,)
        assert (config.gridDimY, config.gridDimZ, config.blockDimY, config.blockDimZ) == (1, 1, 1, 1)
        attributes = tuple(driver.CUlaunchAttributeID(each.id).name for each in config.attrs[: config.numAttrs])
        arguments = ctypes.string_at(ctypes.c_void_p.from_address(table).value, MAX_ARGUMENT_BYTES)
        shape = (config.gridDimX, config.blockDimX, config.sharedMemBytes, int(config.hStream))
        self.launched.append(Launched(function.name, *shape, attributes, self.context, arguments))
        self.log.append(("launch", self.context))
        return (OK,)

"""One GPU, through the CUDA driver: what it can do, and the kernels loaded on it."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from softfuse.core.errors import Unsupported
from softfuse.core.loading import loading
from softfuse.core.memo import Memo
from softfuse.cuda.runtime import nvrtc
from softfuse.cuda.runtime.contexts import Contexts, checked
from softfuse.cuda.runtime.device import Device
from softfuse.cuda.runtime.launch import launch_config, launcher
from softfuse.cuda.runtime.program import ClusterTooLarge, KernelLaunch, Launcher, Program
from softfuse.cuda.runtime.source import Source

MIN_CAPABILITY = (8, 0)
MAX_CLUSTER = 16
PORTABLE_CLUSTER = 8
DEPENDENT_LAUNCH_DRIVER = 12030
"""The first driver version that can capture a programmatic dependent launch in a graph."""


class Gpu:
    """A `Runtime`."""

    def __init__(self, index: int) -> None:
        if torch.version.hip:
            raise Unsupported("there are no kernels for AMD GPUs")
        properties: Any = torch.cuda.get_device_properties(index)
        capability = (properties.major, properties.minor)
        if capability < MIN_CAPABILITY:
            raise Unsupported(f"the kernels need compute capability 8.0, and {properties.name} has {capability}")
        with loading("cuda-bindings", nvrtc.install_advice()):
            from cuda.bindings import driver
        nvrtc.version()

        self.driver: Any = driver
        checked(driver.cuInit(0), "start")
        handle = checked(driver.cuDeviceGet(index), "find the device")
        self._contexts = Contexts(driver, index)
        self._modules: Memo[Any] = Memo()
        self._functions: Memo[Any] = Memo()
        self._lock = threading.Lock()
        version = checked(driver.cuDriverGetVersion(), "give its version")
        self._has_dependent_launch = capability >= (9, 0) and version >= DEPENDENT_LAUNCH_DRIVER
        clusters, kilohertz, bus_bits = (
            checked(driver.cuDeviceGetAttribute(attribute, handle), "describe the device")
            for attribute in (
                driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH,
                driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE,
                driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH,
            )
        )
        room, most = properties.shared_memory_per_block_optin, MAX_CLUSTER if clusters else 1
        rate = 2 * 1000 * kilohertz * bus_bits / 8
        count = properties.multi_processor_count
        threads = count * properties.max_threads_per_multi_processor
        self.device = Device(properties.name, capability, room, most, properties.L2_cache_size, rate, threads, count)

    def compile(self, source: Source) -> Any:
        def load() -> Any:
            cubin = nvrtc.cubin(source, self.device.architecture)
            return checked(self.driver.cuModuleLoadData(cubin), "load a kernel")

        with self._loading():
            return self._modules.get(source, load)

    def load(self, program: Program) -> Launcher:
        functions = [self._function(program.source, launch) for launch in program.launches]
        for function, launch in zip(functions, program.launches, strict=True):
            if launch.cluster > 1 and not self._can_place(function, launch):
                self.device = replace(self.device, max_cluster=min(self.device.max_cluster, launch.cluster // 2))
                raise ClusterTooLarge(f"{self.device.name} cannot run a cluster of {launch.cluster} such blocks")
        if not self._has_dependent_launch:
            program = program._replace(launches=tuple(each._replace(dependent="never") for each in program.launches))
        return launcher(self._contexts, program, functions)

    def resident_blocks(self, source: Source, launch: KernelLaunch) -> int:
        if launch.shared_bytes > self.device.shared_bytes:
            return 0
        function, occupancy = self._function(source, launch), self.driver.cuOccupancyMaxActiveBlocksPerMultiprocessor
        with self._loading():
            each: int = checked(occupancy(function, launch.threads, launch.shared_bytes), "work out the occupancy")
        return each * self.device.multiprocessors

    def _function(self, source: Source, launch: KernelLaunch) -> Any:
        """The kernel's handle, with the permissions that the launch needs."""
        key = (source, launch.entry, launch.shared_bytes > 0)
        return self._functions.get(key, lambda: self._find(self.compile(source), launch))

    def _find(self, module: Any, launch: KernelLaunch) -> Any:
        driver, attribute = self.driver, self.driver.CUfunction_attribute
        with self._loading():
            function = checked(driver.cuModuleGetFunction(module, launch.entry.encode()), "find a kernel")
            if launch.shared_bytes:  # Other plans launch the same kernel, so it is allowed all that it leaves free.
                static = driver.cuFuncGetAttribute(attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
                room = self.device.shared_bytes - checked(static, "describe a kernel")
                self._allow(function, attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, room)
            if launch.cluster > PORTABLE_CLUSTER:
                self._allow(function, attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
        return function

    def _allow(self, function: Any, attribute: Any, value: int) -> None:
        checked(self.driver.cuFuncSetAttribute(function, attribute, value), f"set {attribute.name}")

    def _can_place(self, function: Any, launch: KernelLaunch) -> bool:
        config = launch_config(self.driver, launch._replace(blocks=launch.cluster, dependent="never"), 0)
        with self._loading():
            status, clusters = self.driver.cuOccupancyMaxActiveClusters(function, config)
        return not status and bool(clusters)

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        """Surrounds every driver call that may load a kernel."""
        with self._lock, self._contexts.primary(), self._outside_capture():
            yield

    @contextlib.contextmanager
    def _outside_capture(self) -> Iterator[None]:
        """Loading may allocate, which a graph capture in progress would otherwise take for an error."""
        exchange = self.driver.cuThreadExchangeStreamCaptureMode
        relaxed = self.driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        before = checked(exchange(relaxed), "relax the capture mode")
        try:
            yield
        finally:
            exchange(before)

"""One GPU, through the CUDA driver: what it can do, and the kernels loaded on it."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from softfuse.core.call import Options
from softfuse.core.errors import Unsupported
from softfuse.core.loading import loading
from softfuse.cuda.rows import source
from softfuse.cuda.rows.plan import Kernel, Plan
from softfuse.cuda.rows.schedule import Device
from softfuse.cuda.runtime import nvrtc as compile
from softfuse.cuda.runtime.contexts import Contexts, checked
from softfuse.cuda.runtime.launch import Launcher, launch_config

MIN_CAPABILITY = (8, 0)
MAX_CLUSTER = 16
PORTABLE_CLUSTER = 8
EARLY_START_DRIVER = 12030
"""The first that can capture such a launch in a graph."""


class Gpu:
    def __init__(self, index: int) -> None:
        if torch.version.hip:
            raise Unsupported("there are no kernels for AMD GPUs")
        properties: Any = torch.cuda.get_device_properties(index)
        capability = (properties.major, properties.minor)
        if capability < MIN_CAPABILITY:
            raise Unsupported(f"the kernels need compute capability 8.0, and {properties.name} has {capability}")
        with loading("cuda-bindings", compile.install_advice()):
            from cuda.bindings import driver
        compile.version()

        self.driver: Any = driver
        self.index = index
        checked(driver.cuInit(0), "start")
        handle = checked(driver.cuDeviceGet(index), "find the device")
        self.contexts = Contexts(driver, index)
        self._functions: dict[Kernel, list[Any]] = {}
        self._lock = threading.Lock()
        version = checked(driver.cuDriverGetVersion(), "give its version")
        self._starts_early = capability >= (9, 0) and version >= EARLY_START_DRIVER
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
        threads = properties.multi_processor_count * properties.max_threads_per_multi_processor
        self.device = Device(properties.name, capability, room, most, properties.L2_cache_size, rate, threads)

    def load(self, plan: Plan, options: Options) -> Launcher | None:
        """See `engine.Runtime`."""
        with self.loading():
            if plan.kernel not in self._functions:
                self._functions[plan.kernel] = self._load_functions(plan.kernel)
            functions = self._functions[plan.kernel]
            cluster = plan.kernel.schedule.cluster
            if cluster > 1 and not self._can_place(functions[0], plan):
                self.device = replace(self.device, max_cluster=min(self.device.max_cluster, cluster // 2))
                return None
        return Launcher(self.contexts, functions, plan, options, self._starts_early)

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Surrounds every use of `load_module` and `find`."""
        with self._lock, self.contexts.primary(), self._outside_capture():
            yield

    def load_module(self, cubin: bytes) -> Any:
        return checked(self.driver.cuModuleLoadData(cubin), "load a kernel")

    def find(self, module: Any, name: str, uses_shared: bool) -> Any:
        """With `uses_shared`, the kernel may be launched with all the shared memory that it leaves free."""
        driver, attribute = self.driver, self.driver.CUfunction_attribute
        function = checked(driver.cuModuleGetFunction(module, name.encode()), "find a kernel")
        if uses_shared:
            static = driver.cuFuncGetAttribute(attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
            room = self.device.shared_bytes - checked(static, "describe a kernel")
            self._allow(function, attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, room)
        return function

    def _load_functions(self, kernel: Kernel) -> list[Any]:
        module = self.load_module(compile.cubin(kernel, self.device.architecture))
        functions = [self.find(module, name, kernel.schedule.uses_shared) for name in source.entry_points(kernel)]
        if kernel.schedule.cluster > PORTABLE_CLUSTER:
            attribute = self.driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
            for function in functions:
                self._allow(function, attribute, 1)
        return functions

    def _allow(self, function: Any, attribute: Any, value: int) -> None:
        checked(self.driver.cuFuncSetAttribute(function, attribute, value), f"set {attribute.name}")

    def _can_place(self, function: Any, plan: Plan) -> bool:
        """Smaller cards, and slices of a card, have too few multiprocessors side by side for the largest clusters."""
        schedule = plan.kernel.schedule
        config = launch_config(self.driver, schedule.cluster, schedule.threads, plan.shared_bytes, 0)
        status, clusters = self.driver.cuOccupancyMaxActiveClusters(function, config)
        return not status and bool(clusters)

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

"""One GPU, through the CUDA driver: what it can do, and the kernels loaded on it."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from softfuse.cuda import compile, source
from softfuse.cuda.errors import Unavailable, Unsupported
from softfuse.cuda.launcher import Launcher, launch_config
from softfuse.cuda.plan import Kernel, Plan
from softfuse.cuda.schedule import Device

MIN_CAPABILITY = (8, 0)
MAX_CLUSTER = 16
PORTABLE_CLUSTER = 8


def _checked(result: tuple[Any, ...], doing: str) -> Any:
    if result[0]:
        raise Unavailable(f"the CUDA driver failed to {doing}: {result[0].name}")
    return result[-1]


class Gpu:
    def __init__(self, index: int) -> None:
        if torch.version.hip:
            raise Unsupported("there are no kernels for AMD GPUs")
        properties: Any = torch.cuda.get_device_properties(index)
        capability = (properties.major, properties.minor)
        if capability < MIN_CAPABILITY:
            raise Unsupported(f"the kernels need compute capability 8.0, and {properties.name} has {capability}")
        try:
            from cuda.bindings import driver
        except ImportError as error:
            raise Unavailable(f"cuda-bindings cannot be imported ({error}); torch's CUDA wheels bring it") from error
        compile.version()

        self._driver: Any = driver
        self._index = index
        _checked(driver.cuInit(0), "start")
        handle = _checked(driver.cuDeviceGet(index), "find the device")
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(handle), "open the device")
        self._functions: dict[Kernel, list[Any]] = {}
        self._loading = threading.Lock()
        clusters = _checked(
            driver.cuDeviceGetAttribute(driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH, handle),
            "describe the device",
        )
        self.device = Device(
            properties.name, capability, properties.shared_memory_per_block_optin, MAX_CLUSTER if clusters else 1
        )

    def load(self, plan: Plan, eps: float) -> Launcher | None:
        """See `engine.Runtime`."""
        with self._loading, self._current(), self._outside_capture():
            if plan.kernel not in self._functions:
                self._functions[plan.kernel] = self._load_module(plan.kernel)
            functions = self._functions[plan.kernel]
            cluster = plan.kernel.schedule.cluster
            if cluster > 1 and not self._can_place(functions[0], plan):
                self.device = replace(self.device, max_cluster=min(self.device.max_cluster, cluster // 2))
                return None
        return Launcher(self._driver, self._index, self._current, functions, plan, eps)

    def _load_module(self, kernel: Kernel) -> list[Any]:
        driver, attribute = self._driver, self._driver.CUfunction_attribute
        module = _checked(driver.cuModuleLoadData(compile.cubin(kernel, self.device.architecture)), "load a kernel")
        functions = []
        for name in source.entry_points(kernel):
            function = _checked(driver.cuModuleGetFunction(module, name.encode()), "find a kernel")
            if kernel.schedule.uses_shared:
                static = driver.cuFuncGetAttribute(attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
                room = self.device.shared_bytes - _checked(static, "describe a kernel")
                self._allow(function, attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, room)
            if kernel.schedule.cluster > PORTABLE_CLUSTER:
                self._allow(function, attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
            functions.append(function)
        return functions

    def _allow(self, function: Any, attribute: Any, value: int) -> None:
        _checked(self._driver.cuFuncSetAttribute(function, attribute, value), f"set {attribute.name}")

    def _can_place(self, function: Any, plan: Plan) -> bool:
        """Smaller cards, and slices of a card, have too few multiprocessors side by side for the largest clusters."""
        config = launch_config(self._driver, plan, plan.kernel.schedule.cluster, 0)
        status, clusters = self._driver.cuOccupancyMaxActiveClusters(function, config)
        return not status and bool(clusters)

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        """A new thread has no context, and a tensor need not be on the current device."""
        _checked(self._driver.cuCtxPushCurrent(self._context), "select the device")
        try:
            yield
        finally:
            self._driver.cuCtxPopCurrent()

    @contextlib.contextmanager
    def _outside_capture(self) -> Iterator[None]:
        """Loading may allocate, which a graph capture in progress would otherwise take for an error."""
        exchange = self._driver.cuThreadExchangeStreamCaptureMode
        relaxed = self._driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        before = _checked(exchange(relaxed), "relax the capture mode")
        try:
            yield
        finally:
            exchange(before)

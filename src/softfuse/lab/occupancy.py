"""Driver queries for a GPU's limits, and for the resources of any kernel in a captured CUDA graph."""

from dataclasses import dataclass
from typing import Any

import torch

from softfuse.cuda.runtime.contexts import checked


@dataclass(frozen=True)
class KernelFacts:
    name: str
    blocks: int
    threads: int
    registers: int
    """Registers per thread."""
    shared_bytes: int
    """Shared memory per block, static and dynamic together."""
    resident_blocks: int
    """The most blocks that one SM can hold, according to the occupancy query."""


def limits(device: torch.device) -> dict[str, int]:
    from cuda.bindings import driver

    names = {
        "multiprocessors": "MULTIPROCESSOR_COUNT",
        "threads_per_multiprocessor": "MAX_THREADS_PER_MULTIPROCESSOR",
        "blocks_per_multiprocessor": "MAX_BLOCKS_PER_MULTIPROCESSOR",
        "registers_per_multiprocessor": "MAX_REGISTERS_PER_MULTIPROCESSOR",
        "shared_bytes_per_multiprocessor": "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR",
        "l2_bytes": "L2_CACHE_SIZE",
    }
    handle = checked(driver.cuDeviceGet(device.index), "find the device")
    attributes = {
        label: getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}") for label, name in names.items()
    }
    return {
        label: int(checked(driver.cuDeviceGetAttribute(attribute, handle), "describe the device"))
        for label, attribute in attributes.items()
    }


def kernels_in(graph: torch.cuda.CUDAGraph) -> list[KernelFacts]:
    """Describes each kernel in a graph that `timing.captured` made on the current device."""
    from cuda.bindings import driver

    raw = driver.CUgraph(graph.raw_cuda_graph())
    nodes = driver.cuGraphGetNodes(raw, checked(driver.cuGraphGetNodes(raw), "count a graph's nodes"))[1]
    return [
        _facts(driver, checked(driver.cuGraphKernelNodeGetParams(node), "read a graph's node"))
        for node in nodes
        if checked(driver.cuGraphNodeGetType(node), "read a graph's node").name == "CU_GRAPH_NODE_TYPE_KERNEL"
    ]


def _facts(driver: Any, launch: Any) -> KernelFacts:
    function, dynamic = launch.func, launch.sharedMemBytes
    threads = launch.blockDimX * launch.blockDimY * launch.blockDimZ
    name, registers, static, resident = (
        checked(answer, "describe a kernel")
        for answer in (
            driver.cuFuncGetName(function),
            driver.cuFuncGetAttribute(driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NUM_REGS, function),
            driver.cuFuncGetAttribute(driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function),
            driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, threads, dynamic),
        )
    )
    blocks = launch.gridDimX * launch.gridDimY * launch.gridDimZ
    return KernelFacts(name.decode(errors="replace"), blocks, threads, registers, static + dynamic, resident)

"""Tensor maps, which tell TMA where a tensor lies and in what boxes to move it."""

import ctypes
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from softfuse.cuda.runtime.contexts import Contexts, checked

MAP_BYTES = 128
ALIGNMENT = 16
"""TMA needs the address and the strides to be multiples of this many bytes."""
MAX_STRIDE_BYTES = 2**40
MAX_ADDRESSES = 256
"""The most addresses for which one layout's map is cached. Torch's allocator reuses addresses from step to step."""
MAX_LAYOUTS = 256

_DATA_TYPES = {torch.float16: "FLOAT16", torch.bfloat16: "BFLOAT16", torch.float32: "FLOAT32"}
_DATA_TYPES |= dict.fromkeys((torch.float8_e4m3fn, torch.float8_e5m2), "UINT8")


class MapLayout(NamedTuple):
    """All of a tensor map but its address. Dims are in torch's order, and the last one is contiguous."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements, for all dims but the last."""
    box: tuple[int, int]
    """The rows and columns that one instruction moves."""
    is_swizzled: bool = True
    """Whether a box has the 128-byte swizzle in shared memory. Its rows must then be 128 bytes long."""
    layers: int = 1
    """The box's size in the dim before the rows."""


@functools.lru_cache(MAX_LAYOUTS)
def encoder(contexts: Contexts, layout: MapLayout) -> Callable[[int], bytes]:
    """A function from an address to the map of the tensor there."""
    driver, rank = contexts.driver, len(layout.shape)
    data_type = getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_DATA_TYPES[layout.dtype]}")
    description = (
        [driver.cuuint64_t(size) for size in reversed(layout.shape)],
        [driver.cuuint64_t(stride * layout.dtype.itemsize) for stride in reversed(layout.strides)],
        [driver.cuuint32_t(size) for size in (*reversed(layout.box), layout.layers, *(1,) * rank)[:rank]],
        [driver.cuuint32_t(1)] * rank,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{'128B' if layout.is_swizzled else 'NONE'}"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )

    @functools.lru_cache(MAX_ADDRESSES)
    def encode(address: int) -> bytes:
        result = driver.cuTensorMapEncodeTiled(data_type, rank, address, *description)
        if result[0]:  # The driver needs a current context, which a new thread lacks.
            with contexts.primary():
                result = driver.cuTensorMapEncodeTiled(data_type, rank, address, *description)
        return ctypes.string_at(checked(result, "encode a tensor map").getPtr(), MAP_BYTES)

    return encode

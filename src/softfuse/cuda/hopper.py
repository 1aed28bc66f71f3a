"""What the host must know of kernels/hopper, the layer under the tensor-core kernels."""

from collections.abc import Iterable

import torch

from softfuse.core import private
from softfuse.core.errors import Unsupported
from softfuse.cuda.runtime import RUNTIMES, runtime_of
from softfuse.cuda.runtime.device import Device

TARGET, CAPABILITY = "sm_90a", (9, 0)
C_TYPES = {torch.float16: "Half", torch.bfloat16: "BFloat16"}
WARPGROUP_THREADS, WARPGROUP_ROWS, WARP_ROWS = 128, 64, 16
PANEL_COLUMNS = 64
"""The columns of a swizzled TMA box of 16-bit values."""
PANEL_BYTES = 128
"""The bytes of a row of any swizzled box."""
SLICE = 16
"""How many values one wgmma sums over."""
SHARED_BYTES = 227 * 1024
"""All the shared memory that a block may have. The kernels run one block on each SM."""

_PTX_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16"}


@private.constant_to_dynamo
def is_hopper(device: torch.device) -> bool:
    try:
        return device.type in RUNTIMES and runtime_of(device).device.capability == CAPABILITY
    except Unsupported:
        return False


def check_device(device: Device) -> None:
    if device.capability != CAPABILITY:
        found = "{}.{}".format(*device.capability)
        raise Unsupported(f"the kernels need Hopper (compute capability 9.0), and {device.name} has {found}")


def wgmma_definitions(dtype: torch.dtype, widths: Iterable[int]) -> list[str]:
    """The lines of source that define `wgmma` for accumulators of these widths. See DEFINE_WGMMA in hopper/ptx.cuh."""
    lines, ptx_type = ['#include "hopper/ptx.cuh"'], _PTX_TYPES[dtype]
    for width in sorted(set(widths)):
        registers = range(width // 2)
        texts = [
            f"m64n{width}k16.f32.{ptx_type}.{ptx_type}",
            ", ".join(f"%{n}" for n in registers),
            *(f"%{len(registers) + n}" for n in range(7)),
        ]
        arguments = [*(f'"{text}"' for text in texts), *(f'"+f"(d[{n}])' for n in registers)]
        lines.append(f"DEFINE_WGMMA({C_TYPES[dtype]}, {width}, {', '.join(arguments)})")
    return lines

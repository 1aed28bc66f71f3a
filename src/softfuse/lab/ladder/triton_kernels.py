"""The ladder's Triton rungs. Importing this file loads Triton."""

import triton
import triton.language as tl
from torch import Tensor

from softfuse.cuda.rows.tuning import power_of_two

DEVICE_TYPES = ("cuda", "cpu") if triton.knobs.runtime.interpret else ("cuda",)


@triton.jit
def row_on_chip(x: tl.tensor, y: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> None:
    start = tl.program_id(0).to(tl.int64) * width
    columns = tl.arange(0, BLOCK)
    row = tl.load(x + start + columns, columns < width, other=-float("inf"))
    weights = tl.exp(row - tl.max(row))
    tl.store(y + start + columns, weights / tl.sum(weights), columns < width)


@triton.jit
def online_over_tiles(x: tl.tensor, y: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> None:
    start = tl.program_id(0).to(tl.int64) * width
    top, total = -float("inf"), 0.0
    for first in range(0, width, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        tile = tl.load(x + start + columns, columns < width, other=-float("inf"))
        higher = tl.maximum(top, tl.max(tile))
        origin = tl.where(higher == -float("inf"), 0.0, higher)  # Avoids -inf - -inf, which would be NaN.
        top, total = higher, total * tl.exp(top - origin) + tl.sum(tl.exp(tile - origin))
    for first in range(0, width, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        tile = tl.load(x + start + columns, columns < width, other=-float("inf"))
        tl.store(y + start + columns, tl.exp(tile - top) / total, columns < width)


def launch(kernel: triton.JITFunction, x: Tensor, y: Tensor, values: int) -> None:
    """Launches one program per row, which holds `values` values at once: 16 per thread, within 1 to 32 warps."""
    rows, width = x.shape
    block = power_of_two(values)
    kernel[(rows,)](x, y, width, BLOCK=block, num_warps=min(max(block // 512, 1), 32))

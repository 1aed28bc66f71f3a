"""The rungs, from naive to fused. Each takes a contiguous float32 matrix, and returns the softmax of its rows."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

import softfuse
from softfuse.core import traffic
from softfuse.core.operations import OPERATIONS
from softfuse.cuda.rows.schedule import WARP
from softfuse.cuda.rows.tuning import divide_up
from softfuse.cuda.runtime import RUNTIMES
from softfuse.cuda.runtime.device import MAX_BLOCKS
from softfuse.lab import program
from softfuse.lab.checks import check_matrix

SMALL_BLOCK = 64
"""The threads in a block that holds several rows. The block is small so that few rows still spread over the SMs."""
TREE_BLOCK = 256
BARRIERS_PER_TREE = TREE_BLOCK.bit_length()
"""A tree reduction has one barrier after its leaves are written, and one after each halving."""
MAX_ON_CHIP = 32768
"""The widest row that is kept on chip. It takes half of an SM's registers, and twice as many values would spill."""
TILE = 4096
MAX_TILED = 2**30
"""The widest row of the tiled Triton kernel, whose loop counter has 32 bits."""


class TooWide(ValueError):
    """The rung cannot take rows of this width."""


def unfused_chain(x: Tensor) -> Tensor:
    """Five torch kernels. Each result goes to memory, and the next kernel fetches it."""
    check_matrix("unfused_chain", x, ("cuda", "cpu"))
    weights = (x - x.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True)


def thread_per_row(x: Tensor) -> Tensor:
    """One thread makes three passes over the row: for its maximum, for its sum, and to write it."""
    return _cuda("thread_per_row", x, 1)


def thread_per_row_online(x: Tensor) -> Tensor:
    """Online softmax: one pass finds both the maximum and the sum, as a new maximum rescales the running sum."""
    return _cuda("thread_per_row_online", x, 1)


def warp_per_row(x: Tensor) -> Tensor:
    """32 lanes read neighbouring values, and merge their states by shuffles."""
    return _cuda("warp_per_row", x, WARP)


def block_two_trees(x: Tensor) -> Tensor:
    """A block finds the maximum by one tree reduction in shared memory, then rereads the row to sum by another."""
    return _cuda("block_two_trees", x, TREE_BLOCK)


def block_one_tree(x: Tensor) -> Tensor:
    """One tree reduces (maximum, sum) pairs. That halves the barriers and saves a read, but takes more exponentials."""
    return _cuda("block_one_tree", x, TREE_BLOCK)


def triton_row_on_chip(x: Tensor) -> Tensor:
    """The whole row stays in registers between its read and its write. Raises `TooWide` if it does not fit."""
    return _triton("row_on_chip", x, MAX_ON_CHIP, MAX_ON_CHIP, "does not fit in the registers of one program")


def triton_online_over_tiles(x: Tensor) -> Tensor:
    """The row is processed one tile at a time, so it may have almost any width. The price is a second read."""
    return _triton("online_over_tiles", x, TILE, MAX_TILED, "is too long to count in 32 bits")


def library(x: Tensor) -> Tensor:
    """`softfuse.softmax`, which keeps a row on chip across as many as 16 blocks."""
    check_matrix("library", x, RUNTIMES)
    with softfuse.use_backend("cuda"):
        return softfuse.softmax(x, -1)


def without_maximum(x: Tensor) -> Tensor:
    """The naive exp(x) / sum(exp(x)), which overflows and underflows. It is not a rung."""
    return _cuda("without_maximum", x, WARP)


def _cuda(name: str, x: Tensor, team: int) -> Tensor:
    """Launches a kernel of ladder.cuh, with `team` threads for each row."""
    check_matrix(name, x, RUNTIMES)
    threads, y = max(team, SMALL_BLOCK), torch.empty_like(x)
    sizes = {"rows": x.shape[0], "width": x.shape[1]}
    program.load(x.device, "ladder.cuh", threads).bind(name, divide_up(len(x) * team, threads), (x, y), sizes)()
    return y


def _triton(kernel: str, x: Tensor, max_block: int, max_width: int, too_wide_reason: str) -> Tensor:
    """Launches a Triton kernel, in which a program holds up to `max_block` values at once."""
    from softfuse.lab.ladder import triton_kernels

    name = f"triton_{kernel}"
    check_matrix(name, x, triton_kernels.DEVICE_TYPES)
    rows, width = x.shape
    if width > max_width:
        raise TooWide(f"{name}: a row of x, {width:,} values, {too_wide_reason}; the limit is {max_width:,}")
    if rows > MAX_BLOCKS:
        raise ValueError(f"{name}: x has {rows:,} rows, and a launch has at most {MAX_BLOCKS:,} programs")
    y = torch.empty_like(x)
    with torch.cuda.device_of(x):
        triton_kernels.launch(getattr(triton_kernels, kernel), x, y, min(width, max_block))
    return y


@dataclass(frozen=True)
class Rung:
    function: Callable[[Tensor], Tensor]
    reads: int
    """The number of read passes over the matrix, or over a temporary of its size."""
    writes: int = 1
    max_width: int | None = None

    @property
    def name(self) -> str:
        return self.function.__name__

    def takes(self, width: int) -> bool:
        return self.max_width is None or width <= self.max_width

    def traffic(self, rows: int, width: int, dtype: torch.dtype = torch.float32) -> traffic.Traffic:
        """The bytes that the rung moves, leaving out temporaries that have one value for each row."""
        return traffic.count(OPERATIONS["softmax"], (rows, width), 1, dtype, self.reads, self.writes)


RUNGS = (
    Rung(unfused_chain, reads=5, writes=3),
    Rung(thread_per_row, reads=3),
    Rung(thread_per_row_online, reads=2),
    Rung(warp_per_row, reads=2),
    Rung(block_two_trees, reads=3),
    Rung(block_one_tree, reads=2),
    Rung(triton_row_on_chip, reads=1, max_width=MAX_ON_CHIP),
    Rung(triton_online_over_tiles, reads=2, max_width=MAX_TILED),
    Rung(library, reads=1),
)

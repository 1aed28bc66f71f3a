"""The study's own kernels, for rms_softmax over the rows of a contiguous float32 matrix.

Each function prepares one variant for one input, and returns a `Ready`. Calling that reads the input's current values,
runs on torch's current stream, and writes the same output tensor every time. So each stream needs its own `Ready`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from softfuse.core import traffic
from softfuse.core.layout import VECTOR_BYTES
from softfuse.core.operations import OPERATIONS
from softfuse.cuda.rows.tuning import divide_up
from softfuse.cuda.runtime import RUNTIMES
from softfuse.lab import program, timing
from softfuse.lab.bench.contenders import EPS
from softfuse.lab.checks import check_matrix
from softfuse.ops.checks import check_eps

CHUNK = 4
"""The values in one vector load."""
MAX_WIDTH = 2**30
BLOCK_SIZES = (128, 256, 512, 1024)
TABLES, SLOT_BYTES, COUNTER_BYTES = 3, 8, 128
"""The sizes of the scratch in kernels/tiles.cuh and kernels/retained.cuh."""

_Launch = Callable[[], None]


class DoesNotFit(ValueError):
    """The tiles of one row cannot all be resident at once."""


@dataclass(frozen=True)
class Tiling:
    tile: int = 4096
    """How many values of a row each block takes."""
    threads: int = 256

    def __post_init__(self) -> None:
        if type(self.tile) is not int or not 0 < self.tile <= MAX_WIDTH or self.tile % CHUNK:
            raise ValueError(f"tile must be a multiple of {CHUNK}, from {CHUNK} to {MAX_WIDTH:,}, not {self.tile!r}")
        if type(self.threads) is not int or self.threads not in BLOCK_SIZES:
            raise ValueError(f"threads must be one of {BLOCK_SIZES}, not {self.threads!r}")


@dataclass(frozen=True)
class Ready:
    """A variant that is compiled and bound to one input."""

    call: Callable[[], Tensor]
    bytes_moved: int | None = None
    """The bytes that the kernels read and write in global memory, not counting partial states. None for a peer."""
    compile_seconds: float | None = None
    allocate_seconds: float | None = None
    """The time to allocate the output and scratch, or None for a variant that allocates on every call."""

    def __call__(self) -> Tensor:
        return self.call()


def bytes_moved(x: Tensor, reads: int, writes: int = 1) -> int:
    return traffic.count(OPERATIONS["rms_softmax"], x.shape, 1, x.dtype, reads, writes).total


class _Job:
    """The host side of the struct `Job` in kernels/tiles.cuh. It owns the memory that the struct points to."""

    def __init__(self, name: str, file: str, x: Tensor, tiling: Tiling, eps: float) -> None:
        check_matrix(name, x, RUNTIMES)
        if not isinstance(tiling, Tiling):
            raise TypeError(f"{name}: tiling must be a Tiling, not {type(tiling).__name__}")
        self.rows, self.width = x.shape
        if self.width % CHUNK or self.width > MAX_WIDTH:
            raise ValueError(
                f"{name}: x must have a multiple of {CHUNK} columns, up to {MAX_WIDTH:,}, not {self.width:,}"
            )
        if x.data_ptr() % VECTOR_BYTES:
            raise ValueError(f"{name}: x must start on a {VECTOR_BYTES}-byte boundary; pass x.clone()")
        self.x, self.eps, self.tile = x, check_eps(name, eps), min(tiling.tile, self.width)
        self.tiles = divide_up(self.width, self.tile)
        self.kernels = program.load(x.device, file, tiling.threads)
        (self.y, *self.scratch), self.allocate_seconds = timing.timed(self._allocate, x.device)

    def _allocate(self) -> tuple[Tensor, Tensor, Tensor]:
        tables = self.x.new_empty(TABLES * self.rows * self.tiles * SLOT_BYTES, dtype=torch.uint8)
        return torch.empty_like(self.x), tables, self.x.new_zeros(self.rows * COUNTER_BYTES, dtype=torch.uint8)

    def launch(self, kernel: str, blocks: int, first_row: int = 0, shared_bytes: int = 0) -> _Launch:
        """A launch that holds its tiles in shared memory is cooperative, as its blocks wait for each other."""
        numbers = {"rows": self.rows, "first_row": first_row, "width": self.width, "eps": self.eps}
        numbers |= {"tile": self.tile, "tiles": self.tiles}
        tensors = (self.x, self.y, *self.scratch)
        return self.kernels.bind(kernel, blocks, tensors, numbers, shared_bytes, cooperative=shared_bytes > 0)

    def per_tile(self, *kernels: str) -> list[_Launch]:
        return [self.launch(kernel, self.rows * self.tiles) for kernel in kernels]

    def ready(self, steps: Sequence[_Launch], reads: int, writes: int = 1) -> Ready:
        y = self.y

        def call() -> Tensor:
            for step in steps:
                step()
            return y

        return Ready(call, bytes_moved(self.x, reads, writes), self.kernels.compile_seconds, self.allocate_seconds)


DEFAULT = Tiling()


def nine_kernels(x: Tensor, tiling: Tiling = DEFAULT, eps: float = EPS) -> Ready:
    """A teaching baseline in which every step of the formula is a kernel. It models no real framework."""
    job = _Job("nine_kernels", "nine.cuh", x, tiling, eps)
    launches = []
    for statistic, step in (("squares", "scale"), ("max", "exp"), ("sum", "divide")):
        reduce_tiles, apply = job.per_tile(f"nine_tile_{statistic}", f"nine_{step}")
        launches += [reduce_tiles, job.launch(f"nine_row_{statistic}", job.rows), apply]
    return job.ready(launches, reads=6, writes=3)


def local3(x: Tensor, tiling: Tiling = DEFAULT, eps: float = EPS) -> Ready:
    """Three launches, each of which reads the tile again."""
    job = _Job("local3", "local.cuh", x, tiling, eps)
    return job.ready(job.per_tile("tile_squares", "local3_sum", "local_write"), reads=3)


def local2(x: Tensor, tiling: Tiling = DEFAULT, eps: float = EPS) -> Ready:
    """Two launches. Every block reads its whole row for the RMS."""
    job = _Job("local2", "local.cuh", x, tiling, eps)
    return job.ready(job.per_tile("local2_sum", "local_write"), reads=job.tiles + 2)


def local1(x: Tensor, tiling: Tiling = DEFAULT, eps: float = EPS) -> Ready:
    """One launch. Every block reads its whole row for the RMS, and again for the sum."""
    job = _Job("local1", "local.cuh", x, tiling, eps)
    return job.ready(job.per_tile("local1"), reads=2 * job.tiles + 1)


def retained_grid_barrier(x: Tensor, tiling: Tiling = DEFAULT, eps: float = EPS) -> Ready:
    """Tiles stay in shared memory, and every block waits for the whole grid. May raise `DoesNotFit`."""
    return _retained("retained_grid_barrier", x, tiling, eps)


def retained_row_barrier(x: Tensor, tiling: Tiling = DEFAULT, eps: float = EPS) -> Ready:
    """Tiles stay in shared memory, and a block waits only for the blocks of its own row. May raise `DoesNotFit`."""
    return _retained("retained_row_barrier", x, tiling, eps)


def rms_scaled(x: Tensor, tiling: Tiling = DEFAULT, eps: float = EPS) -> Ready:
    """Computes only x / rms(x), in two launches, as the input for another library's softmax."""
    job = _Job("rms_scaled", "local.cuh", x, tiling, eps)
    return job.ready(job.per_tile("tile_squares", "rms_scale"), reads=2)


def _retained(name: str, x: Tensor, tiling: Tiling, eps: float) -> Ready:
    """Uses as few launches as the occupancy allows, and divides the rows evenly among them."""
    job = _Job(name, "retained.cuh", x, tiling, eps)
    shared_bytes = job.tile * x.itemsize
    capacity = job.kernels.resident_blocks(name, shared_bytes)
    if capacity < job.tiles:
        raise DoesNotFit(
            f"{name}: a row of x is {job.tiles:,} tiles of {job.tile:,} values, and this GPU holds {capacity:,} at once"
        )
    rows_per_launch = divide_up(job.rows, divide_up(job.rows, capacity // job.tiles))
    launches = [
        job.launch(name, min(rows_per_launch, job.rows - first) * job.tiles, first, shared_bytes)
        for first in range(0, job.rows, rows_per_launch)
    ]
    return job.ready(launches, reads=1)

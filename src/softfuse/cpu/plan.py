"""How a call is cut into tiles, and the tiles into tasks. Only the tasks depend on the number of threads.

structs.py defines the terms group, position and phase.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from softfuse.core.layout import Layout, Operand
from softfuse.core.operations import Operation
from softfuse.cpu.structs import ALL_PHASES, BLOCK, LANES

TILE = 8192
"""The positions in a tile under the row schedule. A tile and its buffers fit the L2 cache."""
COLUMN_TILE = 1024
"""The positions in a tile under the column schedule."""
NARROW, NARROW_IF_RAGGED = 64, 112
"""Below these widths, transposing rows for the column schedule costs less than a horizontal reduction of each row.

The second limit applies to widths that are not a multiple of LANES.
"""
MIN_COLUMNS = 6
"""The fewest interleaved rows that are worth the column schedule."""
KEPT_TERMS = 2**19
"""The most exponentials of a group that are kept in scratch for the last pass. A larger group recomputes them."""
VALUES_PER_THREAD = 16384
"""The least work for a thread. Fewer values take less time than waking the thread does."""
TASKS_PER_THREAD = 4
DIRECT_OPERATIONS = ("softmax", "log_softmax", "softmax_backward", "log_softmax_backward")
"""The operations that have direct routines. Each costs one more compilation for every dtype in use."""


class Step(NamedTuple):
    """One launch of the threads. `structs.LAUNCH` explains the fields."""

    threads: int
    tasks: int
    parts: int
    phase: int


class Schedule(NamedTuple):
    """What `explain` shows."""

    kind: str
    columns: bool
    tiles: int
    threads: int

    def __str__(self) -> str:
        side_by_side = f"{LANES} rows side by side, " if self.columns else ""
        tiles = "one tile" if self.tiles == 1 else f"{self.tiles:,} tiles"
        threads = "one thread" if self.threads == 1 else f"{self.threads} threads"
        return f"{self.kind}: {side_by_side}{tiles} per row, on {threads}"


@dataclass(frozen=True)
class Plan:
    operation: Operation
    layout: Layout
    columns: bool
    """Whether the column schedule is used, in which each lane of a vector belongs to a different row."""

    @property
    def tile_width(self) -> int:
        """The positions in a full tile."""
        return COLUMN_TILE if self.columns else TILE

    @property
    def tiles(self) -> int:
        """The number of tiles in a row."""
        return max(math.ceil(self.layout.width / self.tile_width), 1)

    @property
    def groups(self) -> int:
        run, *outer = self.layout.batch
        return (-(-run // LANES) if self.columns else run) * math.prod(outer)

    @property
    def tile_vectors(self) -> int:
        positions = min(self.tile_width, max(self.layout.width, 1))
        return positions if self.columns else math.ceil(positions / LANES)

    @property
    def transposes(self) -> bool:
        """Whether groups of contiguous rows can be transposed in registers, by kernels/transpose.py."""
        return self.columns and self.tiles == 1 and self.layout.width >= BLOCK and self.layout.batch[0] >= LANES

    @property
    def compute_dtype(self) -> torch.dtype:
        """The dtype of the arithmetic."""
        return torch.promote_types(self.layout.operands[-1].dtype, torch.float32)

    @property
    def suits_direct_routine(self) -> bool:
        """Whether the rows are contiguous and of one dtype, and the general routine would copy them to buffers."""
        dtype = self.layout.operands[-1].dtype
        alike = all(operand.per_row or (operand.dtype, operand.step) == (dtype, 1) for operand in self.layout.operands)
        buffered = dtype != self.compute_dtype or self.layout.width % LANES != 0 or self.operation.shortens
        return alike and buffered and not self.columns and self.operation.name in DIRECT_OPERATIONS

    def is_direct(self, operand: Operand) -> bool:
        """Whether the operand's whole vectors need no conversion, so that any routine accesses them in place."""
        return not self.columns and not operand.per_row and operand.step == 1 and operand.dtype == self.compute_dtype

    @property
    def normalises(self) -> bool:
        """Whether the result is the last round's exponentials times one factor for each row."""
        return self.operation.name in ("softmax", "rms_softmax", "logsumexp_backward")

    @property
    def keeps_terms(self) -> bool:
        """Whether scratch has room to keep a group's exponentials for the pass that writes the result."""
        return self.normalises and self.tiles > 1 and self.tiles * self.tile_vectors * LANES <= KEPT_TERMS

    @property
    def passes(self) -> int:
        """The number of passes over the input. All but the first read it from the cache, if a row fits there.

        Keeping the exponentials in scratch or in the result saves the last pass.
        """
        has_terms = self.keeps_terms or (self.normalises and self.is_direct(self.layout.operands[-1]))
        return 1 if self.tiles == 1 else self.operation.rounds + (not self.operation.per_row_output and not has_terms)

    def steps(self, threads: int) -> list[Step]:
        """The launches of a call. Threads split a row only if there are too few rows to keep them evenly busy."""
        groups, values = self.groups, self.layout.rows * self.layout.width
        threads = max(min(threads, values // VALUES_PER_THREAD, groups * self.tiles), 1)
        tasks = TASKS_PER_THREAD * threads
        if self.tiles == 1 or groups >= tasks or groups % threads == 0:
            return [Step(threads, min(groups, tasks) if threads > 1 else 1, 1, ALL_PHASES)]
        parts = min(threads // math.gcd(groups, threads), self.tiles)
        # A phase that visits every tile is split among threads. One that works on merged states is a task per group.
        shared = [True] * self.operation.rounds + [not self.operation.per_row_output]
        return [
            Step(threads, groups * parts, parts, phase) if is_shared else Step(min(threads, groups), groups, 1, phase)
            for phase, is_shared in enumerate([True, False, True, False] if self.operation.samples else shared)
        ]

    def schedule(self, threads: int) -> Schedule:
        first = self.steps(threads)[0]
        kind = "split" if first.parts > 1 else "column" if self.columns else "row"
        return Schedule(kind, self.columns, self.tiles, first.threads)


def plan(operation: Operation, layout: Layout, invariant: bool) -> Plan:
    """Chooses between the row and column schedules.

    The order of summation depends on the width and on that choice, so with `invariant` the width alone decides.
    """
    interleaved = any(operand.interleaved for operand in layout.operands)
    by_layout = interleaved and layout.batch[0] >= MIN_COLUMNS and not invariant
    is_narrow = layout.width < (NARROW_IF_RAGGED if layout.width % LANES else NARROW)
    columns = not operation.samples and (is_narrow or by_layout)
    fills_few_lanes = columns and layout.batch[0] < (MIN_COLUMNS if interleaved else LANES)
    return Plan(operation, _longest_first(layout) if fills_few_lanes else layout, columns)


def _longest_first(layout: Layout) -> Layout:
    """Moves the longest batch dim to the front. A group takes its rows from that dim, so more lanes are filled."""
    longest = layout.batch.index(max(layout.batch))

    def moved(values: tuple[int, ...]) -> tuple[int, ...]:
        return values[longest], *values[:longest], *values[longest + 1 :]

    operands = tuple(replace(operand, strides=moved(operand.strides)) for operand in layout.operands)
    return replace(layout, batch=moved(layout.batch), operands=operands, query_strides=moved(layout.query_strides))

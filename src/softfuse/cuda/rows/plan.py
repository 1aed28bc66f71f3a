"""Plans a row kernel's launch from a layout. Planning is a pure function: it uses no GPU, timing or state."""

import itertools
import operator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch

from softfuse.core.errors import Unsupported
from softfuse.core.layout import VECTOR_BYTES, Layout, Operand
from softfuse.core.operations import Operation
from softfuse.cuda.rows import tuning
from softfuse.cuda.rows.schedule import WARP, Device, Schedule
from softfuse.cuda.rows.tuning import divide_up
from softfuse.cuda.runtime.device import MAX_BLOCKS

Access = Literal["aligned", "shifted", "strided", "paired", "staged", "per_row"]
"""How a kernel loads or stores an operand. `Access` in cuda/kernels/rows/config.cuh defines each kind."""


class ReadAhead(NamedTuple):
    """The parameters of the L2 prefetch, `read_ahead` in cuda/kernels/rows/dense.cuh."""

    inputs: tuple[int, ...] = ()
    """The indices of the operands to prefetch."""
    reach: int = 0
    """How far ahead of its own data a block prefetches, in values."""
    cached: int = 0
    """An input of at most this many values may be in the L2 cache already, and is not prefetched."""


@dataclass(frozen=True)
class Kernel:
    """The part of a plan that is fixed at compile time. It contains no tensor size."""

    operation: Operation
    schedule: Schedule
    operands: tuple[tuple[torch.dtype, Access], ...]
    chunk: int
    """Values per chunk."""
    head: bool
    """Whether a row may start before its first whole vector."""
    tail: bool
    """Whether a row may have values after its last whole vector."""
    batch_dims: int
    resident: int
    """The blocks per SM that `__launch_bounds__` asks for."""
    keeps_logits: bool
    """Whether the transformed logits stay in registers, so that the epilogue does not compute them again."""
    tree_sums: bool
    """Whether sums use a tree whose order is independent of the lane count, and the maximum takes a separate round.

    See `Computed::sum` in cuda/kernels/rows/kernel.cuh.
    """
    sure_chunks: int
    """How many of a thread's leading chunks need no bounds check."""
    compact: bool
    """Whether this is the variant for a small batch of contiguous, unstaged rows: 32-bit offsets and no prefetch."""
    read_ahead: ReadAhead
    trail: int
    """How many blocks a split row's writers run behind its last reader, or 0 if they have a launch of their own.

    See cuda/kernels/rows/trailing.cuh.
    """

    @property
    def launches(self) -> range:
        """The value of the template parameter LAUNCH for each launch. See kernel.cuh and trailing.cuh."""
        if self.trail:
            return range(3)
        return range(0 if self.schedule.split else self.operation.rounds, self.operation.rounds + 1)


@dataclass(frozen=True)
class Plan:
    kernel: Kernel
    layout: Layout
    parts: int
    """Blocks per row."""
    share: int
    """Chunks of a row per block."""
    shared_bytes: int
    optional: tuple[tuple[str, Operand], ...] = ()
    """The sampler's optional tensors, by role. They are launch arguments, so neither `kernel` nor `layout` has them."""

    @property
    def grids(self) -> tuple[int, ...]:
        """Blocks in each launch."""
        schedule = self.kernel.schedule
        groups = divide_up(self.layout.rows, schedule.threads // schedule.lanes)
        if self.kernel.trail:
            parts = groups * self.parts
            return divide_up(parts, schedule.threads), 2 * parts, divide_up(parts, tuning.PARTS_CHECKED)
        grids = [groups * self.parts for _ in self.kernel.launches]
        if schedule.split and self.kernel.operation.per_row_output:
            grids[-1] = groups
        return tuple(grids)

    @property
    def scratch_bytes(self) -> int:
        operation = self.kernel.operation
        if "adjusts" in operation.switches and not self.shared_bytes:
            return self.layout.rows * max(divide_up(self.layout.width, 4), 1) * VECTOR_BYTES
        slots = self.kernel.schedule.split * operation.rounds + bool(self.kernel.trail)
        return slots * self.layout.rows * self.parts * operation.state_bytes

    @property
    def passes(self) -> int:
        """How often each row is read, not counting that sampling rereads a streamed row in each round of a search."""
        operation, schedule = self.kernel.operation, self.kernel.schedule
        if "adjusts" in operation.switches:
            return 1
        return operation.rounds + (not operation.per_row_output) if schedule.hold == "stream" or schedule.split else 1


def plan(
    operation: Operation, layout: Layout, device: Device, invariant: bool = False, schedule: Schedule | None = None
) -> Plan:
    """Plans the launches of one call.

    With `invariant`, every row is cut into chunks at the same positions, whatever its address. `schedule` overrides the
    tuned choice.
    """
    optional: tuple[tuple[str, Operand], ...] = ()
    if operation.samples:
        operands = dict(zip(operation.roles, layout.operands, strict=True))
        optional = tuple((role, operands[role]) for role in operation.inputs[1:])
        operation = replace(operation, rows=operation.rows[:1], scalars=())
        layout = replace(layout, operands=tuple(operands[role] for role in operation.roles))
    schedule = schedule or _choose(operation, layout, device, invariant)
    row = _cut(operation, layout, schedule.vector)
    parts = tuning.split_parts(row, schedule) if schedule.split else schedule.cluster
    share = schedule.tile if schedule.hold == "registers" else tuning.share_of(row, parts)
    shared_bytes = tuning.bytes_held(row, max(share - schedule.tile * (schedule.hold == "both"), 0))
    kernel = _kernel(row, layout, schedule, device, invariant)
    result = Plan(kernel, layout, parts, share, shared_bytes * schedule.uses_shared, optional)
    _check_fits(result, row, device)
    return result


def _cut(operation: Operation, layout: Layout, vector: bool) -> tuning.Row:
    widest = max(operand.dtype.itemsize for operand in layout.operands if not operand.per_row)
    values = VECTOR_BYTES // widest if vector else 1
    held = sum(operand.dtype.itemsize for operand in layout.operands[: operation.row_inputs])
    return tuning.Row(operation, max(layout.width // values, 1), values * held, values, layout.width % values != 0)


def _choose(operation: Operation, layout: Layout, device: Device, invariant: bool) -> Schedule:
    if operation.samples:
        return tuning.for_sampling(_cut(operation, layout, vector=True), device)
    if operation.of_losses:
        return tuning.for_losses(layout.width)
    interleaved = [operand.interleaved for operand in layout.operands if not operand.per_row and operand.strides[0]]
    if any(interleaved) and not invariant:
        # If only some operands are interleaved, 16 rows × 2 lanes fill a 32-byte sector in both kinds of layout.
        columns = min(tuning.power_of_two(layout.batch[0]), WARP if all(interleaved) else 16)
        return tuning.for_columns(_cut(operation, layout, vector=True), columns, device)
    row = _cut(operation, layout, not tuning.is_short(operation, layout.width * layout.operands[0].dtype.itemsize))
    schedule = tuning.for_vectors(row, device) if row.chunk_values > 1 else tuning.for_short_rows(row)
    return tuning.for_few_rows(row, schedule, layout.rows, device)


def _kernel(row: tuning.Row, layout: Layout, schedule: Schedule, device: Device, invariant: bool) -> Kernel:
    first = layout.operands[0]
    granule = _per_vector(first) if schedule.vector else 1
    ragged = layout.width % granule != 0
    # A width that is not whole vectors gets a head even if no row needs one, so one kernel serves every row count.
    head = not invariant and first.step == 1 and (ragged or not first.aligned(granule))
    tail = head or ragged or row.operation.shortens
    operands = tuple((operand.dtype, _access(operand, row, layout, schedule, head)) for operand in layout.operands)

    inputs = operands[: row.operation.row_inputs]
    held = schedule.chunks * sum(divide_up(dtype.itemsize * row.chunk_values, 4) for dtype, _ in inputs)
    operation, values = row.operation, schedule.chunks * row.chunk_values
    costly_transform = "mask" in operation.rows or "softcap" in operation.switches
    in_registers = schedule.hold == "registers" and not schedule.split
    keeps = costly_transform and operation.name.endswith("softmax") and in_registers and values <= 32
    tree_sums = tuning.sums_by_tree(row, schedule)
    registers = max(held * (2 if schedule.hold == "both" else 1), values * keeps)
    if any(how == "shifted" or (how == "strided" and dtype.itemsize < 4) for dtype, how in inputs):
        registers += held + 8  # Loaded values that are not yet assembled into a chunk.
    if any(how not in ("aligned", "staged", "per_row") for _, how in operands):
        registers += 8 + 4 * (len(layout.batch) > 1)  # Addresses.
    registers += divide_up((head + tail) * (granule - 1), schedule.lanes) * len(inputs)  # The head and tail.
    if tree_sums and schedule.lanes <= WARP:  # Values that stay live alongside the tree sum's terms.
        partial_warp, many_values = schedule.lanes < WARP, values > 24
        registers += 8 * (operation.shortens and (partial_warp or many_values))
        registers += 8 * (partial_warp and many_values and (tail or operation.per_row_output))
    resident = tuning.resident_blocks(row.operation, schedule, registers, device)

    sure = _sure_chunks(operation, layout, schedule)
    compact = layout.width > 0 and tuning.is_small(row, schedule, layout.rows, device) and _all_dense(layout)
    ahead = ReadAhead() if compact else _read_ahead(row, layout, schedule, device, tail)
    shape = (row.chunk_values, head, tail, len(layout.batch))
    trail = tuning.trail(row, schedule, layout.rows, device)
    return Kernel(operation, schedule, operands, *shape, resident, keeps, tree_sums, sure, compact, ahead, trail)


def _sure_chunks(operation: Operation, layout: Layout, schedule: Schedule) -> int:
    """How many of a thread's leading chunks need no bounds check.

    This requires every operand to be staged in shared memory, where even the threads of a row past the end of the batch
    can do no harm.
    """
    staged = schedule.stages and _all_dense(layout)
    whole_rows = not (operation.shortens or operation.skips)
    sure = schedule.chunks - tuning.SHORT_STEP
    return sure if staged and whole_rows and 0 < sure * schedule.lanes <= layout.width else 0


def _read_ahead(row: tuning.Row, layout: Layout, schedule: Schedule, device: Device, has_edge: bool) -> ReadAhead:
    footprint = tuning.read_ahead(row, schedule, device, has_edge)
    moved = sum(operand.dtype.itemsize for operand in layout.operands if not operand.per_row)
    dense = tuple(i for i in range(row.operation.row_inputs) if _is_dense(layout.operands[i], layout))
    if not (footprint and dense):
        return ReadAhead()
    return ReadAhead(dense, footprint // moved, device.l2_bytes // layout.operands[0].dtype.itemsize)


def _all_dense(layout: Layout) -> bool:
    return all(operand.per_row or _is_dense(operand, layout) for operand in layout.operands)


def _is_dense(operand: Operand, layout: Layout) -> bool:
    """Whether the operand is contiguous across rows, with the rows in index order."""
    packed = tuple(itertools.accumulate(layout.batch[:-1], operator.mul, initial=layout.width))
    return operand.step == 1 and (layout.rows == 1 or operand.strides == packed)


def _per_vector(operand: Operand) -> int:
    return VECTOR_BYTES // operand.dtype.itemsize


def _access(operand: Operand, row: tuning.Row, layout: Layout, schedule: Schedule, head: bool) -> Access:
    if operand.per_row:
        return "per_row"
    if operand.step != 1:
        same_cut = not (head or row.operation.shortens or row.operation.skips)
        paired = schedule.columns > 1 and schedule.vector and same_cut and _pairs(operand, layout)
        return "paired" if paired else "strided"
    if schedule.stages and _is_dense(operand, layout):
        return "staged"
    # TMA may copy an input to shared memory, which needs whole aligned vectors even where chunks are smaller.
    first = layout.operands[0]
    may_use_tma = operand is not layout.operands[-1] and operand.dtype.itemsize >= first.dtype.itemsize
    period = _per_vector(operand) if may_use_tma else row.chunk_values
    lined_up = period <= _per_vector(first) and operand.in_phase(first, period) if head else operand.aligned(period)
    if lined_up or not schedule.vector:
        return "aligned"
    # A shifted store takes values from the next thread, which in a column schedule has another row.
    return "strided" if schedule.columns > 1 else "shifted"


def _pairs(operand: Operand, layout: Layout) -> bool:
    """Whether rows 2n and 2n + 1 share aligned 32-bit words."""
    even = (layout.batch[0], operand.start, operand.step, *operand.strides[1:])
    return operand.dtype.itemsize == 2 and operand.strides[0] == 1 and all(number % 2 == 0 for number in even)


def _check_fits(plan: Plan, row: tuning.Row, device: Device) -> None:
    schedule = plan.kernel.schedule
    whole_block = (
        schedule.threads == schedule.lanes and schedule.vector and not schedule.split and WARP % schedule.cluster == 0
    )
    if row.operation.samples and not (whole_block and schedule.hold in ("shared", "stream")):
        raise Unsupported(f"sampling does not take the schedule ({schedule})")
    if schedule.cluster > device.max_cluster:
        raise Unsupported(f"{device.name} has no clusters of {schedule.cluster} blocks")
    if schedule.uses_shared and not device.has_bulk_copy:
        raise Unsupported(f"{device.name} has no bulk copy to shared memory")
    if (
        plan.share * plan.parts < row.chunks
        or plan.shared_bytes > device.shared_bytes - tuning.STATIC_SHARED_BYTES
        or (schedule.uses_shared and plan.share > tuning.MAX_SHARED_TILES * schedule.tile)
    ):
        raise Unsupported(f"a row of {plan.layout.width:,} values does not fit the schedule ({schedule})")
    if max(plan.grids) > MAX_BLOCKS:
        raise Unsupported(f"{plan.layout.rows:,} rows need more than {MAX_BLOCKS:,} blocks")

"""Chooses the schedule for a row.

The choice never depends on alignment, and depends on the row count only where that changes no bit of the result. The
thresholds come from `python -m softfuse.lab.tune` on an H200, whose fast memory leaves the least time per value.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from softfuse.core.layout import VECTOR_BYTES
from softfuse.core.operations import Operation
from softfuse.cuda.rows.schedule import WARP, Device, Schedule

KIB = 1024
MAX_SHARED_TILES = 32
STATIC_SHARED_BYTES = 10 * KIB
"""The shared memory that is reserved for the team's slots and the barriers when a row is held in shared memory."""
SAMPLED_SHARE = 6144
"""The target number of values per block when sampling. Blocks take more once the cluster has its maximum size."""
SHORT_STEP = 4
"""The number of values that a thread takes of a short row is a multiple of this."""
READ_AHEAD_FOOTPRINT = 14 * KIB * KIB
"""The bytes that all operands move between a prefetch and its use. From 24 MiB, L2 evicts the data before its use."""
MAX_PARTS = 1024
"""The most blocks that a split row is divided among."""
PARTS_CHECKED = 16
"""How many parts each block checks in the last launch of cuda/kernels/rows/trailing.cuh."""
FAST_MEMORY = 4e12
"""The memory bandwidth, in bytes per second, above which long rows are prefetched.

An H100 is below it: its long rows run as fast as a copy without a prefetch, and some lose 5% with one.
"""


@dataclass(frozen=True)
class Row:
    """A row, measured in chunks."""

    operation: Operation
    chunks: int
    chunk_bytes: int
    """The size of one chunk, summed over all the row inputs."""
    chunk_values: int
    ragged: bool
    """Whether the width is not a whole number of chunks."""

    @property
    def inputs(self) -> int:
        """The number of row inputs, rounded up to 1, 2 or 4."""
        return power_of_two(self.operation.row_inputs)


def divide_up(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def share_of(row: Row, parts: int) -> int:
    """The chunks per block for a row of `parts` blocks, rounded up so that each share is whole 128-byte lines."""
    return divide_up(row.chunks, parts * 8) * 8


def bytes_held(row: Row, chunks: int) -> int:
    """The shared memory that holds these chunks. Adjusted logits are float32, and the row's tail lies with them."""
    if "adjusts" in row.operation.switches:
        return 4 * (chunks + 1) * row.chunk_values
    return chunks * row.chunk_bytes


def _bucket(count: int) -> int:
    """Rounds up to one of 1, 2, 3, 4, 6, 8, 12, ..., so that few kernels are compiled and none is over a third idle."""
    power = power_of_two(count)
    return power * 3 // 4 if power >= 4 and count <= power * 3 // 4 else power


def _in_registers(chunks: int, most: int, max_lanes: int, columns: int = 1) -> Schedule:
    """The schedule that holds a row in the fewest threads, a power of two, with at most `most` chunks each."""
    threads = power_of_two(divide_up(chunks, most))
    lanes, each = min(threads, max_lanes), divide_up(chunks, threads)
    # A single row that needs a cluster is usually a vocabulary, whose size seldom varies. So its chunk count is not
    # rounded up, because the unused registers would reduce occupancy.
    exact = threads > lanes and columns == 1
    return Schedule(lanes, each if exact else _bucket(each), threads // lanes, columns=columns)


def for_vectors(row: Row, device: Device) -> Schedule:
    """The schedule for contiguous rows that move in vectors."""
    operation, chunks = row.operation, row.chunks
    is_light = operation.name == "softmax_backward" and not operation.switches
    if is_light and row.chunk_values == 8 and not row.ragged and 16 % chunks == 0:
        # With no lane idle, one chunk per thread is as fast as a copy, and a small batch finishes sooner.
        return Schedule(chunks, 1)
    if operation.name == "token_logprobs" and row.chunk_values == 8 and 8 < chunks <= 512:
        return _in_registers(chunks, 8, 64)  # The entropy state is expensive to merge, so use few threads.
    if chunks <= 16:
        # Two lanes store whole 32-byte sectors. Work that is done once for each row favours few lanes.
        most = 4 if operation.per_row_output or "token" in operation.scalars else 2
        if chunks <= 4:
            most = 2 if operation.per_row_output else 1
        return _in_registers(power_of_two(chunks), most, WARP)
    # Few chunks per thread come closest to the speed of a copy, unless there are no stores to hide the reduction
    # behind. A mask, a length or a record adds set-up work to each thread, which takes more values to amortise.
    if chunks <= (32 if operation.per_row_output else 256):
        has_set_up = "mask" in operation.rows or operation.shortens or "record" in operation.scalars
        return _in_registers(chunks, 4 if has_set_up else 3, 128)
    if not operation.rounds:
        split = Schedule(128, 4, split=True) if operation.compares else Schedule(128, 8, hold="stream", split=True)
        return _in_registers(chunks, 4, 256) if chunks <= 1024 else split
    if row.inputs == 1 and _reads_then_writes(operation) and device.max_cluster > 1:
        in_one_block = 1024  # Two blocks of 256 threads beat one of 512, in a batch of any size.
    else:
        in_one_block = 2048 // max(min(row.inputs, operation.rounds), row.inputs // 2)
    if chunks <= in_one_block:
        return _in_registers(chunks, 4, 512)
    if operation.per_row_output and chunks > 96 * 1024:
        # With a per-row output, a split row is also read only once, and its blocks are small enough to overlap.
        return _split(row, device)
    fitting = (schedule for schedule in _on_chip(row, device) if schedule.cluster <= device.max_cluster)
    return next(fitting, None) or _split(row, device)


def _split(row: Row, device: Device) -> Schedule:
    """The schedule for a split row.

    If the row can stay in the L2 cache between its two reads, each block gets one tile, so that writers can trail
    readers (see `trail`). That has not been timed on GPUs before Hopper, so they always stream.
    """
    tiled = Schedule(256, max(4 // row.inputs, 2), split=True)
    cached = KIB * KIB <= row.chunks * row.chunk_bytes <= device.l2_bytes // 3
    if cached and device.has_bulk_copy and _reads_then_writes(row.operation) and row.chunks <= MAX_PARTS * tiled.tile:
        return tiled
    return Schedule(256, 4, hold="stream", split=True)


def _reads_then_writes(operation: Operation) -> bool:
    return operation.rounds == 1 and not operation.per_row_output


def trail(row: Row, schedule: Schedule, rows: int, device: Device) -> int:
    """How many blocks a split row's writers run behind its last reader, or 0 if they get a launch of their own.

    With a shorter lag, writers would start before their row is reduced. With a longer one, the row would have left the
    L2 cache.
    """
    tiled = schedule.split and schedule.hold == "registers" and schedule.columns == 1
    uncached = rows * row.chunks * row.chunk_bytes > device.l2_bytes * 5 // 4
    return device.threads // 512 if tiled and uncached and _reads_then_writes(row.operation) else 0


def _on_chip(row: Row, device: Device) -> Iterator[Schedule]:
    """Yields schedules for a long row that is not split, best first.

    Many small blocks beat a few large ones, because their load, reduce and store phases overlap.
    """
    operation, chunks, inputs = row.operation, row.chunks, row.inputs
    if ("token" in operation.scalars or operation.compares) and device.has_bulk_copy:
        # Losses and divergences do more work per value and per row than logsumexp. TMA keeps loading meanwhile.
        yield from _in_shared_memory(row, device)
    if _reads_then_writes(operation):
        # Four chunks per thread beat eight at any batch size, unless they leave a cluster of 16 partly idle.
        if inputs == 1 and not 8 * 1024 < chunks <= 15 * 1024:
            yield _in_registers(chunks, 4, 256)
        yield _in_registers(chunks, 8 // inputs, 256)
    elif operation.per_row_output or (row.chunk_values == 8 and not row.ragged):
        # With a second round, or no stores, merging is a larger part of the work, so use fewer threads with more
        # chunks.
        yield _in_registers(chunks, 16 // inputs, 128)
    if operation.per_row_output:
        yield Schedule(256, 4, min(4, device.max_cluster), "stream")
    if device.has_bulk_copy:
        yield from _in_shared_memory(row, device)
    yield _in_registers(chunks, 8 // inputs, 1024)


def _in_shared_memory(row: Row, device: Device) -> Iterator[Schedule]:
    """Yields the schedule that holds the row in shared memory, if the row fits.

    When a block's share is large, keeping one tile in registers lets two or three blocks fit on an SM.
    """
    inputs = row.inputs
    wanted = 80 * KIB if inputs * row.operation.rounds == 4 or "token" in row.operation.scalars else 32 * KIB
    cluster = min(power_of_two(divide_up(row.chunks * row.chunk_bytes, wanted)), device.max_cluster)
    share_bytes = share_of(row, cluster) * row.chunk_bytes
    if inputs == 1 and share_bytes <= 32 * KIB:
        # Keeping a float32 tile in registers saves a shared-memory read in each pass, and it needs no unpacking.
        yield Schedule(256, 4, cluster, "both" if row.chunk_bytes == 4 * row.chunk_values else "shared")
    elif share_bytes <= device.shared_bytes - STATIC_SHARED_BYTES:
        lanes = 256 if share_bytes <= 80 * KIB else 512
        if not row.operation.compares:
            yield Schedule(lanes // inputs, 4, cluster, "both")
        elif 64 * KIB < share_bytes <= 80 * KIB and "mixes" not in row.operation.switches:
            # A divergence is bound by instruction issue. Larger tiles save instructions, and here enough warps remain.
            yield Schedule(160, 4, cluster, "both")
        else:
            yield Schedule(lanes, 2, cluster, "both")


def for_sampling(row: Row, device: Device) -> Schedule:
    """The schedule for sampling. The draw reads values in token order, so the row is not held in registers.

    It is held in shared memory if it fits and the GPU has TMA, and is streamed otherwise.
    """
    cluster = min(power_of_two(divide_up(row.chunks * row.chunk_values, SAMPLED_SHARE)), device.max_cluster)
    share = share_of(row, cluster)
    schedule = Schedule(64 if share <= 128 else 256, 16 // row.chunk_values, cluster, "shared")
    if device.has_bulk_copy and bytes_held(row, share) <= device.shared_bytes - STATIC_SHARED_BYTES:
        return schedule
    return Schedule(256 if share <= 2048 else 512, 4, cluster, "stream")


def for_losses(count: int) -> Schedule:
    """The schedule for the mean of `count` losses. The count varies by batch, so three kernels cover all counts."""
    if count <= 256:
        return Schedule(256, 1, vector=False)
    return Schedule(256, 8, vector=False, hold="stream", split=count > 4096)


def is_short(operation: Operation, row_bytes: int) -> bool:
    """Whether a row is so short that handling its head and tail would cost more than moving it value by value."""
    most = 192 if "mask" in operation.rows or operation.shortens else 288
    return row_bytes <= most and row_bytes % VECTOR_BYTES != 0


def for_short_rows(row: Row) -> Schedule:
    """The schedule for rows that move value by value.

    A thread's set-up costs as much as processing 12 values, so each thread takes as many values as the staging buffer
    in shared memory has room for.
    """
    most = 36 if row.chunk_bytes <= 2 * min(row.inputs, 2) else 20 if row.chunk_bytes <= 8 else 12
    lanes = power_of_two(divide_up(row.chunks, most))
    return Schedule(lanes, divide_up(row.chunks, lanes * SHORT_STEP) * SHORT_STEP, vector=False)


def sums_by_tree(row: Row, schedule: Schedule) -> bool:
    """Whether to use tree sums, which need the row within one block and a register for each of a thread's values.

    They save softmax an exponential per value. The other operations gain only because `for_few_rows` may then give a
    row more lanes.
    """
    name, smooths = row.operation.name, "smooths" in row.operation.switches
    spreads = name in ("softmax_backward", "log_softmax_backward", "cross_entropy") and not (smooths or schedule.vector)
    gains = name in ("softmax", "log_softmax") or spreads
    in_one_block = schedule.kind in ("warp", "block") and schedule.hold == "registers"
    return gains and in_one_block and schedule.chunks * row.chunk_values <= 36


def for_few_rows(row: Row, schedule: Schedule, rows: int, device: Device) -> Schedule:
    """Gives each row more lanes when a small batch would leave threads of the GPU idle.

    `Computed::sum` in cuda/kernels/rows/kernel.cuh explains why the result keeps the same bits.
    """
    very_few = rows <= 256
    lanes = min(power_of_two(row.chunks), WARP if row.operation.rounds or not schedule.vector else 128)
    if very_few and not schedule.vector and row.chunks > 8:
        lanes = WARP  # A whole warp finds its maximum in one instruction.
    can_spread = (sums_by_tree(row, schedule) or not row.operation.rounds) and schedule.lanes < lanes
    busy = not schedule.vector or schedule.chunks * row.chunk_values > 8
    pays = (busy or very_few) and 2 * rows * lanes <= device.threads
    if not (can_spread and pays):
        return schedule
    return Schedule(lanes, _bucket(divide_up(row.chunks, lanes)), vector=schedule.vector, direct=not schedule.vector)


def is_small(row: Row, schedule: Schedule, rows: int, device: Device) -> bool:
    """Whether a batch finishes so quickly that it is worth a compact kernel, which reaches its first load sooner."""
    plain = schedule.kind == "warp" and schedule.hold == "registers" and not schedule.stages
    return plain and rows * (row.chunks + row.ragged) * row.chunk_bytes <= device.l2_bytes


def read_ahead(row: Row, schedule: Schedule, device: Device, has_edge: bool) -> int:
    """The prefetch distance, as bytes that all operands move in the meantime, or 0 for no prefetch.

    A prefetch pays where blocks hold their rows on chip and then write them, and have instruction slots to spare.
    """
    operation, footprint = row.operation, min(READ_AHEAD_FOOTPRINT, device.l2_bytes // 4)
    if not device.has_bulk_copy or operation.samples:
        return 0
    if schedule.hold == "stream" or schedule.split or schedule.direct or schedule.columns > 1:
        return 0
    if schedule.stages:
        return footprint if "token" in operation.scalars or not operation.per_row_output else 0
    if operation.per_row_output or operation.row_inputs > 1 or operation.shortens or "token" in operation.scalars:
        return 0
    if row.chunks > 256:
        return footprint if device.bytes_per_second > FAST_MEMORY else 0
    return 0 if has_edge else footprint * 4 // 7


def for_columns(row: Row, columns: int, device: Device) -> Schedule:
    """The schedule for rows that are interleaved in memory. A block takes up to `columns` of them side by side."""
    most = 8 // row.inputs
    # If the rows side by side span less than 64 bytes, part of each DRAM burst is wasted.
    narrow = min(columns, 4 * row.chunk_values)
    for side_by_side, each in ((columns, most), (narrow, most), (narrow, 2 * most), (min(narrow, 16), 2 * most)):
        schedule = _in_registers(row.chunks, each, 256 // side_by_side, side_by_side)
        if schedule.cluster <= (device.max_cluster if row.operation.rounds else 1):
            return schedule
    return Schedule(256 // columns, 4, hold="stream", split=True, columns=columns)


def split_parts(row: Row, schedule: Schedule) -> int:
    """The blocks per split row. Each block reads all its row's states, so their number grows only as sqrt(width)."""
    chunks = row.chunks
    if not row.operation.rounds:
        return divide_up(chunks, schedule.tile)
    if schedule.hold == "registers":
        return min(divide_up(chunks, schedule.tile), MAX_PARTS)
    per_block = schedule.lanes * (8 if schedule.columns == 1 else 32)
    return max(1, min(divide_up(chunks, per_block), math.isqrt(chunks // 4), MAX_PARTS))


def resident_blocks(operation: Operation, schedule: Schedule, held_registers: int, device: Device) -> int:
    """The blocks per SM to ask for in `__launch_bounds__`, which caps the registers of each thread."""
    if operation.samples:
        # With 48 registers, five blocks share an SM. The kernel with adjustments is tuned to fit them only on Hopper.
        may_spill = "adjusts" in operation.switches and device.capability != (9, 0)
        registers = 128 if schedule.hold == "stream" else 64 if may_spill else 48
        return max(1, min(65536 // (registers * schedule.threads), 8))
    working = 28 + 2 * (operation.state_bytes - 8) + 8 * (schedule.hold == "stream")
    working += 8 * sum(name in operation.switches + operation.rows for name in ("softcap", "mask", "smooths"))
    registers = divide_up(held_registers + working, 8) * 8
    return max(1, min(65536 // (registers * schedule.threads), 1536 // schedule.threads, 16))

"""Which schedule serves which row. The row count and the alignment play no part, so they cannot change a result."""

from dataclasses import dataclass

from softfuse.cuda.operations import Operation
from softfuse.cuda.schedule import WARP, Device, Schedule

MAX_SHARED_TILES = 32
STATIC_SHARED_BYTES = 10 * 1024
"""Room left for the teams' slots and the barriers."""


@dataclass(frozen=True)
class Row:
    """A row as the engine cuts it up."""

    operation: Operation
    chunks: int
    chunk_bytes: int
    """Of all the row inputs together."""
    chunk_values: int


def divide_up(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def _bucket(count: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, ...: few kernels, none more than a third empty."""
    power = power_of_two(count)
    return power * 3 // 4 if power >= 4 and count <= power * 3 // 4 else power


def _in_registers(chunks: int, per_thread: int, max_lanes: int, columns: int = 1, vector: bool = True) -> Schedule:
    threads = power_of_two(divide_up(chunks, per_thread))
    lanes = min(threads, max_lanes)
    return Schedule(lanes, _bucket(divide_up(chunks, threads)), threads // lanes, columns=columns, vector=vector)


def for_vectors(row: Row, device: Device) -> Schedule:
    """For rows of consecutive values."""
    inputs = row.operation.row_inputs
    if row.chunks <= 64:
        return _in_registers(power_of_two(row.chunks), 2, WARP)
    if row.chunks <= 1024:
        return _in_registers(row.chunks, 4, 256)
    if row.operation.per_row_output:
        return Schedule(256, 4, hold="stream", split=row.chunks > 8192)
    schedule = _in_registers(row.chunks, 8 // inputs, 256)
    if schedule.cluster <= device.max_cluster:
        return schedule
    if device.has_bulk_copy:
        share = divide_up(row.chunks, device.max_cluster)
        if share * row.chunk_bytes <= device.shared_bytes - STATIC_SHARED_BYTES:
            return Schedule(256, 4 // inputs, device.max_cluster, "shared")
    if device.max_cluster == 1 and row.chunks * inputs <= 8192:
        return _in_registers(row.chunks, 8 // inputs, 1024)
    return Schedule(256, 4, hold="stream", split=True)


def for_short_rows(row: Row) -> Schedule:
    """For rows too short and odd to hold a useful vector."""
    return _in_registers(power_of_two(row.chunks), 4, WARP, vector=False)


def for_columns(row: Row, columns: int, device: Device) -> Schedule:
    """For rows that interleave in memory, `columns` at a time."""
    per_thread = 32 // row.operation.row_inputs
    for max_threads in (256, 512):
        shape = _in_registers(row.chunks, per_thread, max_threads // columns, columns, vector=False)
        if shape.cluster <= device.max_cluster:
            return shape
    return Schedule(256 // columns, 16, hold="stream", split=True, columns=columns, vector=False)


def split_parts(chunks: int, schedule: Schedule) -> int:
    """Blocks per split row. Each reads every state of its row back, so their number grows as a square root."""
    per_block = schedule.lanes * (8 if schedule.vector else 128)
    return max(1, min(divide_up(chunks, per_block), int((chunks / 4) ** 0.5), 1024))


def resident_blocks(schedule: Schedule, words_per_chunk: int, extra_words: int) -> int:
    """Blocks per multiprocessor that the compiler must leave room for. It caps a thread's registers."""
    registers = divide_up(schedule.chunks * words_per_chunk + 32 + extra_words, 8) * 8
    return max(1, min(65536 // (registers * schedule.threads), 1536 // schedule.threads, 16))

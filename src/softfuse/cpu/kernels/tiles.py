"""A group of rows, as a formula sees it: a tile of whole vectors at a time, whatever the dtypes and strides.

A tile is used where it lies if it can be. If not, a routine converts it into a buffer that stays in the cache.
What belongs to a row, such as its maximum, is a vector too: each lane has the value of the row that it works on.
"""

from typing import Any, TypeAlias

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from softfuse.cpu import records
from softfuse.cpu.kernels.compiler import inline
from softfuse.cpu.kernels.functions import INF
from softfuse.cpu.kernels.simd import (
    I64,
    Vector,
    Vectors,
    address_of,
    flat,
    from_value,
    full,
    greater,
    lane_numbers,
    largest_lane,
    lesser,
    maximum,
    pointing,
    vectors_at,
    where,
)
from softfuse.cpu.records import GRAD, INPUT, LANES, LENGTHS, OUTPUT, ROW_BYTES, SCALES, TOKEN, TRANSFORMED, WHOLE

Row: TypeAlias = Any
"""See `records.row_record`."""
OPERAND, OPERAND_BYTES = numba.from_dtype(records.OPERAND), records.OPERAND.itemsize
SCALE, FACTOR, OF_VALUE, OF_MASK, HIGHEST = range(5)
"""The vectors that the routines of transform.py leave in the buffer of SCALES."""


@intrinsic
def integers_at(typing: Any, address: Any) -> Any:
    return pointing(types.CPointer(types.int64), types.int64)


@intrinsic
def _halves_at(typing: Any, address: Any) -> Any:
    return pointing(types.CPointer(types.int32), types.int64)


@intrinsic
def doubles_at(typing: Any, address: Any) -> Any:
    return pointing(types.CPointer(types.float64), types.int64)


@intrinsic
def operand_of(typing: Any, row: Any, slot: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        offset = builder.add(builder.mul(values[1], I64(OPERAND_BYTES)), I64(ROW_BYTES))
        return builder.inttoptr(builder.add(builder.ptrtoint(values[0], I64), offset), context.get_value_type(OPERAND))

    return OPERAND(row, types.int64), lower


@intrinsic
def run(typing: Any, routine: Any, row: Any, slot: Any, fill: Any) -> Any:
    """Calls a routine that was compiled apart. All have this signature, and ignore what they do not need."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values[1:]])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), values[1:])

    return types.void(types.int64, row, types.int64, types.float64), lower


@inline
def place(row: Row, slot: int) -> int:
    """The address of the group's first value."""
    operand = operand_of(row, slot)
    return operand.address + row.index * operand.stride


@inline
def _place_of_tile(row: Row, slot: int) -> int:
    return place(row, slot) + row.start * operand_of(row, slot).step


@inline
def buffer(row: Row, slot: int) -> Vectors:
    return vectors_at(row, address_of(row) + operand_of(row, slot).buffer)


@inline
def integer(row: Row, slot: int, lane: int) -> int:
    """The value of a per-row operand."""
    operand = operand_of(row, slot)
    address = operand.address + (row.index + lane) * operand.stride
    return integers_at(address)[0] if operand.size == 8 else _halves_at(address)[0]


@inline
def numbers(row: Row, slot: int) -> Vectors:
    """The fields of a per-row operand."""
    run(operand_of(row, slot).move, row, slot, 0.0)
    return buffer(row, slot)


@inline
def scale_of(row: Row) -> Vector:
    """A logit is this times u, and it is applied only after the maximum of u has been subtracted."""
    return buffer(row, SCALES)[SCALE] if row.rescale else full(row, row.factor)


@inline
def tiles(row: Row, round: int) -> range:
    """Those that this task has to visit in a round. It starts with those that the last round left in the cache."""
    last = row.last if (row.phase == WHOLE) | (row.phase == round) else row.first
    return range(last - 1, row.first - 1, -1) if round & 1 else range(row.first, last, 1)


@inline
def vectors_for(row: Row, positions: int) -> int:
    return positions if row.columns else (positions + LANES - 1) // LANES


@inline
def enter(row: Row, tile: int) -> int:
    """Returns how many of its vectors hold a position that is kept."""
    row.stamp, row.start = row.group * row.tiles + tile + 1, tile * row.span
    row.size = lesser(row.width - row.start, row.span)
    row.kept = greater(lesser(row.reach - row.start, row.size), 0)
    row.whole = row.measure == 0 if row.columns else row.kept % LANES == 0
    return vectors_for(row, row.kept)


@inline
def drop(row: Row, values: Vectors, fill: float) -> None:
    """Overwrites the lanes of those vectors that lie past the end of their row."""
    if row.whole:
        return
    if not row.columns:
        last = row.kept // LANES
        values[last] = where(lane_numbers(row) < row.kept % LANES, values[last], fill)
        return
    single, lengths = flat(values), integers_at(address_of(buffer(row, LENGTHS)))
    for lane in range(row.count):
        for position in range(greater(lengths[lane] - row.start, 0), row.kept):
            single[position * LANES + lane] = fill


@inline
def fetch(row: Row, slot: int, fill: float) -> Vectors:
    """The tile of a row input, with `fill` in the lanes that are dropped. It may be the caller's own memory."""
    operand = operand_of(row, slot)
    if operand.direct & row.whole:
        return vectors_at(row, _place_of_tile(row, slot))
    run(operand.move, row, slot, fill)
    return vectors_at(row, address_of(row) + operand.buffer)


@inline
def highest(row: Row, values: Vectors, count: int) -> Vector:
    """Each lane's maximum. It may pass over NaN, which travels in the sum."""
    top = other = full(row, -INF)
    for i in range(count >> 1):
        top, other = maximum(values[2 * i], top), maximum(values[2 * i + 1], other)
    return maximum(values[count - 1], maximum(top, other)) if count else top


@inline
def largest(row: Row, lanes: Vector) -> Vector:
    return lanes if row.columns else largest_lane(lanes)


@inline
def logits(row: Row) -> Vectors:
    """The tile of u."""
    if not row.transform:
        return fetch(row, INPUT, -INF)
    run(row.transform, row, 0, 0.0)
    return buffer(row, TRANSFORMED)


@inline
def top_of_logits(row: Row, u: Vectors, count: int) -> Vector:
    return largest(row, buffer(row, SCALES)[HIGHEST] if row.transform else highest(row, u, count))


@inline
def upstream(row: Row) -> Vectors:
    """The tile of the result's gradient, with zeros where an entry is dropped."""
    if not row.conceal:
        return fetch(row, GRAD, 0.0)
    run(row.conceal, row, 0, 0.0)
    return buffer(row, GRAD)


@inline
def upcoming(row: Row, slot: int) -> tuple[int, int]:
    """Where an input's next tile starts, and the distance between its vectors."""
    operand = operand_of(row, slot)
    ends = row.start + row.size >= row.reach
    ahead = row.count * operand.stride if ends else (row.start + row.size) * operand.step
    return operand.address + row.index * operand.stride + ahead, operand.along


@inline
def next_converted(row: Row, slot: int) -> tuple[int, int]:
    """The same for the tile that is converted next: a conversion has no arithmetic to hide its wait behind.

    The distance is 0 for rows side by side, and for an operand that is used where it lies, which gains nothing.
    """
    operand = operand_of(row, slot)
    start = _place_of_tile(row, slot) if slot == OUTPUT else upcoming(row, slot)[0]
    return start, 0 if operand.direct | row.columns else operand.along


@inline
def writes_directly(row: Row) -> bool:
    return (operand_of(row, OUTPUT).direct != 0) & (row.size % LANES == 0)


@inline
def destination(row: Row) -> Vectors:
    """Where the tile's result goes, until `finish`."""
    if writes_directly(row):
        return vectors_at(row, _place_of_tile(row, OUTPUT))
    return buffer(row, OUTPUT)


@inline
def keeps_terms(row: Row) -> bool:
    """Whether a tile's exponentials stay where `terms_of` put them, until the next round."""
    return (row.tiles == 1) | (row.terms != 0) | writes_directly(row)


@inline
def terms_of(row: Row) -> Vectors:
    if row.terms and not writes_directly(row):
        return from_value(vectors_at(row, row.states + row.terms), row.start * (LANES if row.columns else 1))
    return destination(row)


@inline
def finish(row: Row, values: Vectors, dropped: Vector) -> None:
    """Completes the tile of the result. Its last vectors, if no position in them is kept, become `dropped`."""
    for i in range(vectors_for(row, row.kept), vectors_for(row, row.size)):
        values[i] = dropped
    if not writes_directly(row):
        run(operand_of(row, OUTPUT).move, row, OUTPUT, 0.0)


@inline
def finish_gradient(row: Row, values: Vectors) -> None:
    """The same, from the gradient of z to that of the input."""
    if row.pull_back:
        run(row.pull_back, row, address_of(values), 0.0)
    finish(row, values, full(row, 0.0))


@inline
def finish_record(row: Row, last_round: int) -> None:
    """Writes the per-row result, whose fields are in the output's buffer."""
    if row.phase >= last_round:
        run(operand_of(row, OUTPUT).move, row, OUTPUT, 0.0)


@inline
def token_at(row: Row, lane: int) -> int:
    """Where a row's token lies among the tile's values, or -1."""
    token = integer(row, TOKEN, lane)
    if (token < row.start) | (token >= row.start + row.kept):
        return -1
    return (token - row.start) * LANES + lane if row.columns else token - row.start

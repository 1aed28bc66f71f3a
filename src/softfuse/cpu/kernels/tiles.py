"""Presents a group of rows to an operation as tiles of whole vectors, whatever the dtypes and strides.

A tile is accessed in place if possible. Otherwise a routine converts it into a buffer that stays in the cache. A
per-row value, such as a maximum, is also a vector: each lane holds the value for the row that the lane works on.

In a direct routine, `fetch` and `destination` return a `storage.DirectTileType`, which can only be indexed.

cpu/structs.py defines group, position, phase, routine and direct routine, and transform.py defines x, u and z.
"""

from typing import Any, TypeAlias

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from softfuse.cpu import structs
from softfuse.cpu.kernels.compiler import inline
from softfuse.cpu.kernels.functions import INF
from softfuse.cpu.kernels.simd import (
    I64,
    Vector,
    Vectors,
    address_of,
    full,
    greater,
    lane_numbers,
    largest_lane,
    lesser,
    maximum,
    offset_by,
    pointer_cast,
    scalars,
    vectors_at,
    where,
)
from softfuse.cpu.kernels.storage import copy_partial, is_direct, tile_at
from softfuse.cpu.structs import ALL_PHASES, GRAD, INPUT, LANES, LENGTHS, OUTPUT, ROW_BYTES, SCALES, TOKEN, TRANSFORMED

Row: TypeAlias = Any
"""A worker's struct, whose fields `structs.row_struct` describes."""
OPERAND, OPERAND_BYTES = numba.from_dtype(structs.OPERAND), structs.OPERAND.itemsize
SCALE, FACTOR, VALUE_SCALE, MASK_SCALE, LANE_MAXIMA = range(5)
"""The indices of the vectors that transform.py leaves in the buffer of SCALES.

z = SCALE * u. FACTOR is the call's factor divided by the row's temperature. With an additive mask, u = VALUE_SCALE *
value + MASK_SCALE * mask. LANE_MAXIMA is each lane's maximum of u in the current tile.
"""


@intrinsic
def integers_at(typing: Any, address: Any) -> Any:
    return pointer_cast(types.CPointer(types.int64), types.int64)


@intrinsic
def _int32s_at(typing: Any, address: Any) -> Any:
    return pointer_cast(types.CPointer(types.int32), types.int64)


@intrinsic
def doubles_at(typing: Any, address: Any) -> Any:
    return pointer_cast(types.CPointer(types.float64), types.int64)


@intrinsic
def operand_of(typing: Any, row: Any, slot: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        offset = builder.add(builder.mul(values[1], I64(OPERAND_BYTES)), I64(ROW_BYTES))
        return builder.inttoptr(builder.add(builder.ptrtoint(values[0], I64), offset), context.get_value_type(OPERAND))

    return OPERAND(row, types.int64), lower


@intrinsic
def call_routine(typing: Any, routine: Any, row: Any, slot: Any, fill: Any) -> Any:
    """Calls a routine through its address. All routines take (row, slot, fill), and ignore what they do not need."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values[1:]])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), values[1:])

    return types.void(types.int64, row, types.int64, types.float64), lower


@inline
def group_address(row: Row, slot: int) -> int:
    """The address of the group's first value."""
    operand = operand_of(row, slot)
    return operand.address + row.index * operand.stride


@inline
def _tile_address(row: Row, slot: int) -> int:
    return group_address(row, slot) + row.start * operand_of(row, slot).step


@inline
def buffer(row: Row, slot: int) -> Vectors:
    return vectors_at(row, address_of(row) + operand_of(row, slot).buffer)


@inline
def _buffered_tile(row: Row, slot: int) -> Vectors:
    """The same memory as `buffer`, with the type that `fetch` returns."""
    address = address_of(buffer(row, slot))
    return tile_at(row, address, address, 0)


@inline
def read_integer(row: Row, slot: int, lane: int) -> int:
    """Reads the value of a per-row int32 or int64 operand for row `lane` of the group."""
    operand = operand_of(row, slot)
    address = operand.address + (row.index + lane) * operand.stride
    return integers_at(address)[0] if operand.size == 8 else _int32s_at(address)[0]


@inline
def read_fields(row: Row, slot: int) -> Vectors:
    """Reads a per-row float operand into its buffer, and returns the buffer, which has one vector for each field."""
    call_routine(operand_of(row, slot).move, row, slot, 0.0)
    return buffer(row, slot)


@inline
def scale_of(row: Row) -> Vector:
    """The scale in z = scale * u. It is applied only after the maximum of u has been subtracted."""
    return buffer(row, SCALES)[SCALE] if row.row_scales else full(row, row.factor)


@inline
def tiles(row: Row, round: int) -> range:
    """The tiles that this task visits in a round, or none if the round belongs to another phase.

    Odd rounds go backwards, so that each round starts with the tiles that the previous one left in the cache.
    """
    last = row.last if (row.phase == ALL_PHASES) | (row.phase == round) else row.first
    return range(last - 1, row.first - 1, -1) if round & 1 else range(row.first, last, 1)


@inline
def vectors_for(row: Row, positions: int) -> int:
    return positions if row.columns else (positions + LANES - 1) // LANES


@inline
def enter_tile(row: Row, tile: int) -> int:
    """Makes `tile` the current tile, and returns how many of its vectors hold a position before `row.max_length`."""
    row.stamp, row.start = row.group * row.tiles + tile + 1, tile * row.tile_width
    row.size = lesser(row.width - row.start, row.tile_width)
    row.kept = greater(lesser(row.max_length - row.start, row.size), 0)
    row.whole = row.row_lengths == 0 if row.columns else row.kept % LANES == 0
    return vectors_for(row, row.kept)


@inline
def fill_past_end(row: Row, values: Vectors, fill: float) -> None:
    """Writes `fill` to the lanes that lie past the end of their row, in the vectors that `enter_tile` counted."""
    if row.whole:
        return
    if not row.columns:
        last = row.kept // LANES
        values[last] = where(lane_numbers(row) < row.kept % LANES, values[last], fill)
        return
    entries, lengths = scalars(values), integers_at(address_of(buffer(row, LENGTHS)))
    for lane in range(row.count):
        for position in range(greater(lengths[lane] - row.start, 0), row.kept):
            entries[position * LANES + lane] = fill


@inline
def fetch(row: Row, slot: int, fill: float) -> Vectors:
    """The current tile of an input, with `fill` past the end of each row. The result may be the caller's own memory."""
    operand = operand_of(row, slot)
    address, spare, partial = _tile_address(row, slot), address_of(buffer(row, slot)), row.kept // LANES
    if is_direct(row):
        if not row.whole:
            _buffered_tile(row, slot)[partial] = full(row, fill)
            copy_partial(row, address, spare, row.kept)
    elif not (operand.direct & row.whole):
        call_routine(operand.move, row, slot, fill)
        address = spare
    return tile_at(row, address, spare, partial)


@inline
def lane_maxima(row: Row, values: Vectors, count: int) -> Vector:
    """Each lane's maximum over `count` vectors. It may skip a NaN, which propagates through the sum instead."""
    top = other = full(row, -INF)
    for i in range(count >> 1):
        top, other = maximum(values[2 * i], top), maximum(values[2 * i + 1], other)
    return maximum(values[count - 1], maximum(top, other)) if count else top


@inline
def row_max(row: Row, lanes: Vector) -> Vector:
    return lanes if row.columns else largest_lane(lanes)


@inline
def logits(row: Row) -> Vectors:
    """The current tile of u, the transformed input."""
    if not row.transform:
        return fetch(row, INPUT, -INF)
    call_routine(row.transform, row, 0, 0.0)
    return _buffered_tile(row, TRANSFORMED)


@inline
def max_of_logits(row: Row, u: Vectors, count: int) -> Vector:
    return row_max(row, buffer(row, SCALES)[LANE_MAXIMA] if row.transform else lane_maxima(row, u, count))


@inline
def upstream(row: Row) -> Vectors:
    """The current tile of the upstream gradient, with zeros where an entry is masked out."""
    if not row.mask_gradient:
        return fetch(row, GRAD, 0.0)
    call_routine(row.mask_gradient, row, 0, 0.0)
    return _buffered_tile(row, GRAD)


@inline
def prefetch_target(row: Row, slot: int) -> tuple[int, int]:
    """The address of an input's next tile, and the stride between its vectors."""
    operand = operand_of(row, slot)
    ends = row.start + row.size >= row.max_length
    ahead = row.count * operand.stride if ends else (row.start + row.size) * operand.step
    return operand.address + row.index * operand.stride + ahead, operand.vector_stride


@inline
def conversion_prefetch(row: Row, slot: int) -> tuple[int, int]:
    """Like `prefetch_target`, for the tile that is converted next: an input's next tile, or the output's current one.

    A conversion has little arithmetic to hide its memory latency behind, so the loop before it prefetches. The stride
    is 0, which disables that, under the column schedule and for an operand with no conversion, which gains nothing.
    """
    operand = operand_of(row, slot)
    start = _tile_address(row, slot) if slot == OUTPUT else prefetch_target(row, slot)[0]
    return start, 0 if operand.direct | row.columns else operand.vector_stride


@inline
def writes_directly(row: Row) -> bool:
    """Whether the current tile of the output is whole vectors in the dtype of the arithmetic."""
    return (operand_of(row, OUTPUT).direct != 0) & (row.size % LANES == 0)


@inline
def destination(row: Row) -> Vectors:
    """Where to compute the current tile of the result: the output itself, or a buffer that `store_tile` writes out."""
    spare = address_of(buffer(row, OUTPUT))
    address = _tile_address(row, OUTPUT) if is_direct(row) | writes_directly(row) else spare
    return tile_at(row, address, spare, row.size // LANES)


@inline
def keeps_terms(row: Row) -> bool:
    """Whether the exponentials that one round writes to `terms_buffer` are still there in the next round."""
    return (row.tiles == 1) | (row.terms != 0) | writes_directly(row)


@inline
def terms_buffer(row: Row) -> Vectors:
    """Where the current tile's exponentials go: the output itself, scratch, or else the output's buffer.

    The partial vector of a direct routine's `destination` is in that buffer too. In 16 bits it lies on top of an
    earlier vector of exponentials, so a loop from these to the result must run forwards.
    """
    if writes_directly(row):
        return vectors_at(row, _tile_address(row, OUTPUT))
    if row.terms:
        return offset_by(vectors_at(row, row.states + row.terms), row.start * (LANES if row.columns else 1))
    return buffer(row, OUTPUT)


@inline
def store_tile(row: Row, values: Vectors, fill: Vector) -> None:
    """Writes the current tile of the result. Vectors that lie wholly past `row.max_length` are set to `fill`."""
    for i in range(vectors_for(row, row.kept), vectors_for(row, row.size)):
        values[i] = fill
    if is_direct(row):
        if row.size % LANES:
            copy_partial(row, address_of(buffer(row, OUTPUT)), _tile_address(row, OUTPUT), row.size)
    elif not writes_directly(row):
        call_routine(operand_of(row, OUTPUT).move, row, OUTPUT, 0.0)


@inline
def store_gradient(row: Row, values: Vectors) -> None:
    """Converts a tile of the gradient of z into the gradient of the input, and writes it as the result."""
    if row.transform_backward:
        call_routine(row.transform_backward, row, address_of(values), 0.0)
    store_tile(row, values, full(row, 0.0))


@inline
def store_record(row: Row, last_round: int) -> None:
    """Writes the per-row result, whose fields are in the output's buffer."""
    if row.phase >= last_round:
        call_routine(operand_of(row, OUTPUT).move, row, OUTPUT, 0.0)


@inline
def token_at(row: Row, lane: int) -> int:
    """The index of a row's token among the current tile's values, or -1 if it is not in this tile."""
    token = read_integer(row, TOKEN, lane)
    if (token < row.start) | (token >= row.start + row.kept):
        return -1
    return (token - row.start) * LANES + lane if row.columns else token - row.start

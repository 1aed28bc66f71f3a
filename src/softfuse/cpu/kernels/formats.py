"""Routines that move a tile, or per-row values, between the caller's memory and a buffer, and convert the dtype."""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.extending import intrinsic

from softfuse.cpu.kernels.compiler import inline
from softfuse.cpu.kernels.simd import (
    VectorType,
    address_of,
    first_lane,
    full,
    lesser,
    load,
    offset_by,
    store,
    vector_of,
)
from softfuse.cpu.kernels.storage import BYTES, STORAGE_TYPES, narrow, widen
from softfuse.cpu.kernels.tiles import Row, buffer, call_routine, fill_past_end, operand_of
from softfuse.cpu.structs import LANES


def _copier(word: Any) -> Any:
    @intrinsic
    def copy(typing: Any, source: Any, target: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
            store(builder, values[1], load(builder, values[0], word))

        return types.void(types.int64, types.int64), lower

    return copy


@inline
def _extent(row: Row, slot: int, positions: int) -> tuple[int, int, int, int]:
    """Returns the address, the number of vectors, how many of them are full, and the lanes in each of the rest."""
    operand = operand_of(row, slot)
    address = operand.address + row.index * operand.stride
    if operand.fields:
        return address, operand.fields, 0, row.count
    address += row.start * operand.step
    if row.columns:
        return address, positions, positions if row.count == LANES else 0, row.count
    count = (positions + LANES - 1) // LANES
    return address, count, lesser(count, row.size // LANES), row.size % LANES


# In `reader` and `writer`, the tail of a contiguous row moves as one vector that ends at the row's end and overlaps the
# previous vector. Strided values move one at a time: they are packed at the start of their vector's place in the
# buffer, and converted there.


def reader(name: str) -> Callable[[Row, int, float], None]:
    word = STORAGE_TYPES[name]
    copy, size = _copier(word), BYTES[name]

    @intrinsic
    def widened(typing: Any, row: Any, address: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            words = load(builder, values[1], vector_of(word))
            return widen(builder, name, words, context.get_value_type(signature.return_type))

        return VectorType(row.typeof("real"))(row, types.int64), lower

    def read(row: Row, slot: int, fill: float) -> None:
        operand, values = operand_of(row, slot), buffer(row, slot)
        is_new = (operand.fields != 0) | (operand.held_stamp != row.stamp)
        if is_new & (operand.transpose != 0) & (row.count == LANES):
            call_routine(operand.transpose, row, slot, 0.0)
        elif is_new:
            address, count, complete, lanes = _extent(row, slot, row.kept)
            vector_stride, lane_stride = operand.vector_stride, operand.lane_stride
            done = complete if lane_stride == size else 0
            for i in range(done):
                values[i] = widened(row, address + i * vector_stride)
            if (0 < done < count) & (row.columns == 0):
                offset_by(values, row.size - LANES)[0] = widened(row, address + (row.size - LANES) * size)
                done = count
            for i in range(done, count):
                packed, values[i] = address_of(offset_by(values, i * LANES)), full(row, 0.0)
                for lane in range(1 if lane_stride == 0 else LANES if i < complete else lanes):
                    copy(address + i * vector_stride + lane * lane_stride, packed + lane * size)
            for i in range(done, count):
                vector = widened(row, address_of(offset_by(values, i * LANES)))
                values[i] = vector if lane_stride else full(row, first_lane(vector))
        if not operand.fields:
            operand.held_stamp = row.stamp
            fill_past_end(row, values, fill)

    return read


def writer(name: str) -> Callable[[Row, int, float], None]:
    copy, size = _copier(STORAGE_TYPES[name]), BYTES[name]

    @intrinsic
    def put(typing: Any, vector: Any, address: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
            store(builder, values[1], narrow(builder, name, values[0]))

        return types.void(vector, types.int64), lower

    def write(row: Row, slot: int, fill: float) -> None:
        operand, values = operand_of(row, slot), buffer(row, slot)
        if (operand.transpose != 0) & (row.count == LANES):
            call_routine(operand.transpose, row, slot, 0.0)
            return
        address, count, complete, lanes = _extent(row, slot, row.size)
        vector_stride, lane_stride = operand.vector_stride, operand.lane_stride
        done = complete if lane_stride == size else 0
        for i in range(done):
            put(values[i], address + i * vector_stride)
        if (0 < done < count) & (row.columns == 0):
            put(offset_by(values, row.size - LANES)[0], address + (row.size - LANES) * size)
            return
        for i in range(done, count):
            packed = address_of(offset_by(values, i * LANES))
            put(values[i], packed)
            for lane in range(LANES if i < complete else lanes):
                copy(packed + lane * size, address + i * vector_stride + lane * lane_stride)

    return write

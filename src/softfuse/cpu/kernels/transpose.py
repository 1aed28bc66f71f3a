"""Routines that transpose LANES short contiguous rows into vectors with one lane for each row, and back.

They move BLOCK positions at a time. The last block ends at the row's end, and may overlap the previous one.
"""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.extending import intrinsic

from softfuse.cpu.kernels.simd import (
    I64,
    VectorType,
    address_of,
    lesser,
    load,
    offset_by,
    shuffle,
    shuffle_pair,
    store,
    vector_of,
)
from softfuse.cpu.kernels.storage import BYTES, STORAGE_TYPES, narrow, widen
from softfuse.cpu.kernels.tiles import Row, buffer, group_address, operand_of
from softfuse.cpu.structs import BLOCK, LANES


def _transposed(builder: Any, vectors: list[Any]) -> list[Any]:
    """Transposes each BLOCK × BLOCK square of BLOCK vectors separately, as shuffles are fastest within 128 bits."""

    def mixed(first: int, second: int, pattern: list[int]) -> Any:
        order = [start + lane for start in range(0, LANES, BLOCK) for lane in pattern]
        return shuffle_pair(builder, vectors[first], vectors[second], order)

    vectors = [mixed(i, i + 1, [j, LANES + j, j + 1, LANES + j + 1]) for i in (0, 2) for j in (0, 2)]
    return [mixed(i, i + 2, [j, j + 1, LANES + j, LANES + j + 1]) for i in (0, 1) for j in (0, 2)]


def _mover(move: Callable[..., None], size: int) -> Callable[[Row, int, float], None]:
    """Makes a routine from `move`, which emits the code for one block of positions.

    `move` gets the addresses of BLOCK vectors in the buffer and, for each vector, the addresses of the pieces of rows
    that it holds when not transposed.
    """

    @intrinsic
    def block(typing: Any, row: Any, vectors: Any, address: Any, lane_stride: Any) -> Any:
        real = row.typeof("real")

        def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
            rows = [builder.add(values[2], builder.mul(values[3], I64(lane))) for lane in range(LANES)]
            vector_addresses = [builder.add(values[1], I64(i * LANES * real.bitwidth // 8)) for i in range(BLOCK)]
            move(
                builder,
                context.get_value_type(VectorType(real)),
                vector_addresses,
                [rows[i::BLOCK] for i in range(BLOCK)],
            )

        return types.void(row, types.int64, types.int64, types.int64), lower

    def transpose(row: Row, slot: int, fill: float) -> None:
        values, address, lane_stride = buffer(row, slot), group_address(row, slot), operand_of(row, slot).lane_stride
        for start in range(0, row.size, BLOCK):
            position = lesser(start, row.size - BLOCK)
            block(row, address_of(offset_by(values, position * LANES)), address + position * size, lane_stride)

    return transpose


def reader(name: str) -> Callable[[Row, int, float], None]:
    def move(builder: Any, wide: Any, vector_addresses: list[Any], pieces: list[list[Any]]) -> None:
        def joined(addresses: list[Any]) -> Any:
            parts = [load(builder, address, vector_of(STORAGE_TYPES[name], BLOCK)) for address in addresses]
            while len(parts) > 1:
                order = list(range(2 * parts[0].type.count))
                parts = [shuffle_pair(builder, parts[i], parts[i + 1], order) for i in range(0, len(parts), 2)]
            return widen(builder, name, parts[0], wide)

        for address, vector in zip(vector_addresses, _transposed(builder, list(map(joined, pieces))), strict=True):
            store(builder, address, vector)

    return _mover(move, BYTES[name])


def writer(name: str) -> Callable[[Row, int, float], None]:
    def move(builder: Any, wide: Any, vector_addresses: list[Any], pieces: list[list[Any]]) -> None:
        vectors = _transposed(builder, [load(builder, address, wide) for address in vector_addresses])
        for vector, addresses in zip(vectors, pieces, strict=True):
            words = narrow(builder, name, vector)
            for i, address in enumerate(addresses):
                store(builder, address, shuffle(builder, words, list(range(i * BLOCK, (i + 1) * BLOCK))))

    return _mover(move, BYTES[name])

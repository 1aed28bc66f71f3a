"""Routines that turn LANES short rows, each contiguous, into vectors with a lane for each row, and back.

They move a few positions at a time. The last such block ends with the row, and may overlap the one before.
"""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.extending import intrinsic

from softfuse.cpu.kernels.formats import BYTES, WORDS, narrow, widen
from softfuse.cpu.kernels.simd import (
    I64,
    VectorType,
    address_of,
    from_value,
    lanes_of,
    lesser,
    load,
    mix,
    shuffle,
    store,
)
from softfuse.cpu.kernels.tiles import Row, buffer, operand_of, place
from softfuse.cpu.records import BLOCK, LANES


def _transposed(builder: Any, vectors: list[Any]) -> list[Any]:
    """Each square of BLOCK lanes of the BLOCK vectors, by itself. Processors shuffle fastest within 128 bits."""

    def mixed(first: int, second: int, pattern: list[int]) -> Any:
        order = [start + lane for start in range(0, LANES, BLOCK) for lane in pattern]
        return mix(builder, vectors[first], vectors[second], order)

    vectors = [mixed(i, i + 1, [j, LANES + j, j + 1, LANES + j + 1]) for i in (0, 2) for j in (0, 2)]
    return [mixed(i, i + 2, [j, j + 1, LANES + j, LANES + j + 1]) for i in (0, 1) for j in (0, 2)]


def _mover(move: Callable[..., None], size: int) -> Callable[[Row, int, float], None]:
    """`move` is given the address of each vector, and for each the addresses of its pieces of rows."""

    @intrinsic
    def block(typing: Any, row: Any, vectors: Any, address: Any, across: Any) -> Any:
        real = row.typeof("real")

        def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
            rows = [builder.add(values[2], builder.mul(values[3], I64(lane))) for lane in range(LANES)]
            places = [builder.add(values[1], I64(i * LANES * real.bitwidth // 8)) for i in range(BLOCK)]
            move(builder, context.get_value_type(VectorType(real)), places, [rows[i::BLOCK] for i in range(BLOCK)])

        return types.void(row, types.int64, types.int64, types.int64), lower

    def turn(row: Row, slot: int, fill: float) -> None:
        values, address, across = buffer(row, slot), place(row, slot), operand_of(row, slot).across
        for start in range(0, row.size, BLOCK):
            position = lesser(start, row.size - BLOCK)
            block(row, address_of(from_value(values, position * LANES)), address + position * size, across)

    return turn


def reader(name: str) -> Callable[[Row, int, float], None]:
    def move(builder: Any, wide: Any, places: list[Any], pieces: list[list[Any]]) -> None:
        def joined(addresses: list[Any]) -> Any:
            parts = [load(builder, address, lanes_of(WORDS[name], BLOCK)) for address in addresses]
            while len(parts) > 1:
                order = list(range(2 * parts[0].type.count))
                parts = [mix(builder, parts[i], parts[i + 1], order) for i in range(0, len(parts), 2)]
            return widen(builder, name, parts[0], wide)

        for address, vector in zip(places, _transposed(builder, list(map(joined, pieces))), strict=True):
            store(builder, address, vector)

    return _mover(move, BYTES[name])


def writer(name: str) -> Callable[[Row, int, float], None]:
    def move(builder: Any, wide: Any, places: list[Any], pieces: list[list[Any]]) -> None:
        vectors = _transposed(builder, [load(builder, address, wide) for address in places])
        for vector, addresses in zip(vectors, pieces, strict=True):
            words = narrow(builder, name, vector)
            for i, address in enumerate(addresses):
                store(builder, address, shuffle(builder, words, list(range(i * BLOCK, (i + 1) * BLOCK))))

    return _mover(move, BYTES[name])

"""Routines that move a tile, or a record, between the caller's memory and a buffer."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from softfuse.cpu.kernels.simd import I32, I64, VectorType, inline, lanes_of, load, spread, store
from softfuse.cpu.kernels.tiles import Row, buffer, drop, operand_of, place
from softfuse.cpu.records import LANES

_WORDS = {
    "float32": ir.FloatType(),
    "float64": ir.DoubleType(),
    **{name: ir.IntType(16) for name in ("float16", "bfloat16")},
    **{f"{sign}int{bits}": ir.IntType(bits) for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "bool": ir.IntType(8),
}


def _widen(builder: Any, name: str, words: Any, wide: Any) -> Any:
    if name == "bool":
        return builder.select(builder.icmp_unsigned("!=", words, words.type(None)), wide([1] * LANES), wide(None))
    if "int" in name:
        return (builder.uitofp if name.startswith("u") else builder.sitofp)(words, wide)
    if name == "bfloat16":
        shifted = builder.shl(builder.zext(words, lanes_of(I32)), spread(builder, I32(16)))
        words = builder.bitcast(shifted, lanes_of(ir.FloatType()))
    elif name == "float16":
        words = builder.bitcast(words, lanes_of(ir.HalfType()))
    return builder.fpext(words, wide)


def _narrow(builder: Any, name: str, values: Any) -> Any:
    """To the nearest, and to the even one of two."""
    words = lanes_of(_WORDS[name])
    if name == "float16":
        return builder.bitcast(builder.fptrunc(values, lanes_of(ir.HalfType())), words)
    if name != "bfloat16":
        return values
    one, sixteen, half, nan = (spread(builder, I32(number)) for number in (1, 16, 0x7FFF, 0x7FC0))
    bits = builder.bitcast(values, lanes_of(I32))
    rounded = builder.lshr(
        builder.add(builder.add(bits, half), builder.and_(builder.lshr(bits, sixteen), one)), sixteen
    )
    return builder.trunc(builder.select(builder.fcmp_unordered("uno", values, values), nan, rounded), words)


def _addresses(builder: Any, address: Any, across: Any, lanes: Any) -> list[Any]:
    """The lanes past the last one share its address."""
    last = builder.sub(lanes, I64(1))
    clamped = (builder.select(builder.icmp_signed("<", I64(lane), last), I64(lane), last) for lane in range(LANES))
    return [builder.add(address, builder.mul(lane, across)) for lane in clamped]


@inline
def _extent(row: Row, slot: int, positions: int) -> tuple[int, int, int, int]:
    """The address, the number of vectors, how many of them have every lane, and the lanes of the others."""
    operand = operand_of(row, slot)
    if operand.fields:
        return place(row, slot), operand.fields, 0, row.count
    address = place(row, slot) + row.start * operand.step
    if row.columns:
        return address, positions, positions if row.count == LANES else 0, row.count
    return address, (positions + LANES - 1) // LANES, positions // LANES, positions % LANES


def reader(name: str) -> Callable[[Row, int, float], None]:
    word = _WORDS[name]

    def loading(emit: Callable[..., Any], row: Any, *integers: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return _widen(builder, name, emit(builder, *values[1:]), context.get_value_type(signature.return_type))

        return VectorType(row.typeof("real"))(row, *[types.int64] * len(integers)), lower

    @intrinsic
    def neighbours(typing: Any, row: Any, address: Any) -> Any:
        return loading(lambda builder, address: load(builder, address, lanes_of(word)), row, address)

    @intrinsic
    def repeated(typing: Any, row: Any, address: Any) -> Any:
        return loading(lambda builder, address: spread(builder, load(builder, address, word)), row, address)

    @intrinsic
    def gathered(typing: Any, row: Any, address: Any, across: Any, lanes: Any) -> Any:
        def emit(builder: Any, *where: Any) -> Any:
            words = lanes_of(word)(ir.Undefined)
            for lane, address in enumerate(_addresses(builder, *where)):
                words = builder.insert_element(words, load(builder, address, word), I32(lane))
            return words

        return loading(emit, row, address, across, lanes)

    def read(row: Row, slot: int, fill: float) -> None:
        operand, values = operand_of(row, slot), buffer(row, slot)
        if (operand.fields != 0) | (operand.held != row.stamp):
            address, count, complete, lanes = _extent(row, slot, row.kept)
            along, across = operand.along, operand.across
            quick = complete if across == operand.size else 0
            for i in range(quick):
                values[i] = neighbours(row, address + i * along)
            for i in range(quick, count):
                if across:
                    values[i] = gathered(row, address + i * along, across, LANES if i < complete else lanes)
                else:
                    values[i] = repeated(row, address + i * along)
        if not operand.fields:
            operand.held = row.stamp
            drop(row, values, fill)

    return read


def writer(name: str) -> Callable[[Row, int, float], None]:
    def storing(emit: Callable[..., None], vector: Any, *integers: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
            emit(builder, _narrow(builder, name, values[0]), *values[1:])

        return types.void(vector, *[types.int64] * len(integers)), lower

    @intrinsic
    def to_neighbours(typing: Any, vector: Any, address: Any) -> Any:
        return storing(lambda builder, words, address: store(builder, address, words), vector, address)

    @intrinsic
    def to_one(typing: Any, vector: Any, address: Any) -> Any:
        def emit(builder: Any, words: Any, address: Any) -> None:
            store(builder, address, builder.extract_element(words, I32(0)))

        return storing(emit, vector, address)

    @intrinsic
    def scatter(typing: Any, vector: Any, address: Any, across: Any, lanes: Any) -> Any:
        def emit(builder: Any, words: Any, *where: Any) -> None:
            for lane, address in reversed(list(enumerate(_addresses(builder, *where)))):
                store(builder, address, builder.extract_element(words, I32(lane)))

        return storing(emit, vector, address, across, lanes)

    def write(row: Row, slot: int, fill: float) -> None:
        operand, values = operand_of(row, slot), buffer(row, slot)
        address, count, complete, lanes = _extent(row, slot, row.size)
        along, across = operand.along, operand.across
        quick = complete if across == operand.size else 0
        for i in range(quick):
            to_neighbours(values[i], address + i * along)
        for i in range(quick, count):
            if (i < complete) | (lanes > 1):
                scatter(values[i], address + i * along, across, LANES if i < complete else lanes)
            else:
                to_one(values[i], address + i * along)

    return write

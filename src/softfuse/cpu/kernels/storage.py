"""Conversions between stored dtypes and the arithmetic's, and a pointer that converts as it loads and stores."""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, lower_getattr, models, register_model, type_callable

from softfuse.cpu.kernels.simd import I32, I64, VectorsType, VectorType, load, splat, store, vector_of
from softfuse.cpu.structs import LANES

STORAGE_TYPES = {
    "float32": ir.FloatType(),
    "float64": ir.DoubleType(),
    **{name: ir.IntType(16) for name in ("float16", "bfloat16")},
    **{f"{sign}int{bits}": ir.IntType(bits) for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "bool": ir.IntType(8),
}
BYTES = {name: getattr(word, "width", 32 if name == "float32" else 64) // 8 for name, word in STORAGE_TYPES.items()}


def widen(builder: Any, name: str, words: Any, wide: Any) -> Any:
    if name == "bool":
        return builder.select(builder.icmp_unsigned("!=", words, words.type(None)), wide([1] * LANES), wide(None))
    if "int" in name:
        return (builder.uitofp if name.startswith("u") else builder.sitofp)(words, wide)
    if name == "bfloat16":
        shifted = builder.shl(builder.zext(words, vector_of(I32)), splat(builder, I32(16)))
        words = builder.bitcast(shifted, vector_of(ir.FloatType()))
    elif name == "float16":
        words = builder.bitcast(words, vector_of(ir.HalfType()))
    return builder.fpext(words, wide)


def narrow(builder: Any, name: str, values: Any) -> Any:
    """Converts a vector to the storage type of the dtype `name`, rounding to nearest even."""
    words = vector_of(STORAGE_TYPES[name])
    if name == "float16":
        return builder.bitcast(builder.fptrunc(values, vector_of(ir.HalfType())), words)
    if name != "bfloat16":
        return values
    one, sixteen, half, nan = (splat(builder, I32(number)) for number in (1, 16, 0x7FFF, 0x7FC00000))
    # Rounding could carry a NaN's payload into its sign. Replacing it first spares x86 packing the mask to 16 bits.
    bits = builder.select(builder.fcmp_unordered("uno", values, values), nan, builder.bitcast(values, vector_of(I32)))
    rounded = builder.lshr(
        builder.add(builder.add(bits, half), builder.and_(builder.lshr(bits, sixteen), one)), sixteen
    )
    return builder.trunc(rounded, words)


class DirectRowType(types.Record):  # type: ignore[misc]
    """The type of the Row in a direct routine, whose operands are contiguous rows of the dtype `stored`."""

    def __init__(self, row: Any, stored: str) -> None:
        super().__init__([(name, field._asdict()) for name, field in row.fields.items()], row.size, row.aligned)
        self.stored, self.name = stored, f"softfuse.DirectRow({stored})"


class DirectTileType(types.Type):  # type: ignore[misc]
    """A pointer to a tile of the dtype `stored`. Indexing it loads or stores a vector of `element`.

    It is the triple (address, buffer, partial). The vector at index `partial` would cross the end of the row, so it is
    taken from the same index of the buffer.
    """

    def __init__(self, element: Any, stored: str) -> None:
        self.element, self.stored = element, stored
        super().__init__(f"softfuse.DirectTile({element}, {stored})")


_TRIPLE = ir.ArrayType(I64, 3)
register_model(DirectRowType)(models.RecordModel)
register_model(DirectTileType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _TRIPLE))

# These fields are 0 in every call of a direct routine. As constants, they remove their branches from it.
for _field in ("columns", "transform", "transform_backward", "mask_gradient"):
    lower_getattr(DirectRowType, _field)(lambda *_: I64(0))


@intrinsic
def is_direct(typing: Any, row: Any) -> Any:
    """Whether this is a direct routine. It is a constant, so a branch on it costs nothing."""
    return types.boolean(row), lambda context, *_: context.get_constant(types.boolean, isinstance(row, DirectRowType))


@intrinsic
def tile_at(typing: Any, row: Any, address: Any, buffer: Any, partial: Any) -> Any:
    """A DirectTileType in a direct routine. In any other it is `vectors_at(row, address)`."""
    real, direct = row.typeof("real"), isinstance(row, DirectRowType)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return cgutils.pack_array(builder, values[1:]) if direct else values[1]

    kind = DirectTileType(real, row.stored) if direct else VectorsType(real)
    return kind(row, types.int64, types.int64, types.int64), lower


def _vector_address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    address, buffer, partial = cgutils.unpack_tuple(builder, values[0])
    index = context.cast(builder, values[1], signature.args[1], types.int64)
    start = builder.select(builder.icmp_signed("==", index, partial), buffer, address)
    return builder.add(start, builder.mul(index, I64(LANES * BYTES[signature.args[0].stored])))


@type_callable(operator.getitem)
def _type_getitem(context: Any) -> Any:
    return lambda tile, index: VectorType(tile.element) if isinstance(tile, DirectTileType) else None


@type_callable(operator.setitem)
def _type_setitem(context: Any) -> Any:
    return lambda tile, index, value: types.none if isinstance(tile, DirectTileType) else None


@lower_builtin(operator.getitem, DirectTileType, types.Integer)
def _getitem(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    name = signature.args[0].stored
    words = load(builder, _vector_address(context, builder, signature, values), vector_of(STORAGE_TYPES[name]))
    return widen(builder, name, words, context.get_value_type(signature.return_type))


@lower_builtin(operator.setitem, DirectTileType, types.Integer, VectorType)
def _setitem(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    words = narrow(builder, signature.args[0].stored, values[2])
    store(builder, _vector_address(context, builder, signature, values), words)
    return context.get_dummy_value()


@intrinsic
def copy_partial(typing: Any, row: Any, source: Any, target: Any, count: Any) -> Any:
    """In a direct routine, copies the last `count` % LANES of `count` stored values, and touches no others."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        if not isinstance(row, DirectRowType):
            return
        for piece in (LANES >> shift for shift in range(1, LANES.bit_length())):
            with builder.if_then(cgutils.is_not_null(builder, builder.and_(values[3], I64(piece)))):
                offset = builder.mul(builder.and_(values[3], I64(-2 * piece)), I64(BYTES[row.stored]))
                words = load(builder, builder.add(values[1], offset), vector_of(STORAGE_TYPES[row.stored], piece))
                store(builder, builder.add(values[2], offset), words)

    return types.void(row, types.int64, types.int64, types.int64), lower

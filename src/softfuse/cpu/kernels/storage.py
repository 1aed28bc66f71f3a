"""Conversions between stored dtypes and the arithmetic's, and a pointer that converts as it loads and stores."""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from softfuse.cpu.kernels.simd import I32, I64, VectorsType, VectorType, load, splat, store, vector_of
from softfuse.cpu.structs import LANES, PACKED_PREFIX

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
    one, sixteen, half, nan = (splat(builder, I32(number)) for number in (1, 16, 0x7FFF, 0x7FC0))
    bits = builder.bitcast(values, vector_of(I32))
    rounded = builder.lshr(
        builder.add(builder.add(bits, half), builder.and_(builder.lshr(bits, sixteen), one)), sixteen
    )
    return builder.trunc(builder.select(builder.fcmp_unordered("uno", values, values), nan, rounded), words)


class PackedVectorsType(types.Type):  # type: ignore[misc]
    """A pointer to vectors of the 16-bit dtype `dtype`. Indexing it loads or stores a vector of float32."""

    def __init__(self, dtype: str) -> None:
        self.stored = dtype
        super().__init__(f"softfuse.PackedVectors({dtype})")


register_model(PackedVectorsType)(lambda manager, kind: models.PrimitiveModel(manager, kind, I64))


def _packed_dtype(row: Any) -> str:
    """The `packed` argument with which `structs.row_struct` made this type."""
    return next(str(name).removeprefix(PACKED_PREFIX) for name in row.fields if name.startswith(PACKED_PREFIX))


@intrinsic
def is_packed(typing: Any, row: Any) -> Any:
    """Whether the routine is compiled for packed tiles. It is a constant, so a branch on it costs nothing."""
    return types.boolean(row), lambda context, *_: context.get_constant(types.boolean, bool(_packed_dtype(row)))


@intrinsic
def tile_at(typing: Any, row: Any, address: Any) -> Any:
    """Casts an address to a pointer to a tile's vectors: packed ones if the routine is compiled for them."""
    dtype = _packed_dtype(row)
    kind = PackedVectorsType(dtype) if dtype else VectorsType(row.typeof("real"))
    return kind(row, types.int64), lambda context, builder, _, values: values[1]


def _vector_address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    index = context.cast(builder, values[1], signature.args[1], types.int64)
    return builder.add(values[0], builder.mul(index, I64(LANES * BYTES[signature.args[0].stored])))


@type_callable(operator.getitem)
def _type_getitem(context: Any) -> Any:
    return lambda vectors, index: VectorType(types.float32) if isinstance(vectors, PackedVectorsType) else None


@type_callable(operator.setitem)
def _type_setitem(context: Any) -> Any:
    return lambda vectors, index, value: types.none if isinstance(vectors, PackedVectorsType) else None


@lower_builtin(operator.getitem, PackedVectorsType, types.Integer)
def _getitem(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    name = signature.args[0].stored
    words = load(builder, _vector_address(context, builder, signature, values), vector_of(STORAGE_TYPES[name]))
    return widen(builder, name, words, vector_of(ir.FloatType()))


@lower_builtin(operator.setitem, PackedVectorsType, types.Integer, VectorType)
def _setitem(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    words = narrow(builder, signature.args[0].stored, values[2])
    store(builder, _vector_address(context, builder, signature, values), words)
    return context.get_dummy_value()

"""SIMD vectors of LANES values, as a Numba type. LLVM maps them to whatever registers the processor has.

Auto-vectorisation would need permission to reorder sums, and a row's result would then depend on its address. In an
operation on a vector and a scalar, the scalar is broadcast to every lane.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from softfuse.cpu.structs import LANES

# Numba ignores annotations. These aliases are only documentation.
Vector: TypeAlias = Any
Vectors: TypeAlias = Any
"""A pointer to an array of vectors. It need not be aligned."""

I32, I64 = ir.IntType(32), ir.IntType(64)


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"softfuse.Vector({element})")


class VectorsType(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"softfuse.Vectors({element})")


register_model(VectorType)(
    lambda manager, kind: models.PrimitiveModel(
        manager, kind, ir.VectorType(manager.lookup(kind.element).get_value_type(), LANES)
    )
)
register_model(VectorsType)(lambda manager, kind: models.PrimitiveModel(manager, kind, I64))


def vector_of(element: Any, count: int = LANES) -> Any:
    return ir.VectorType(element, count)


def shuffle_pair(builder: Any, a: Any, b: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(a, b, vector_of(I32, len(order))(order))


def shuffle(builder: Any, vector: Any, order: list[int]) -> Any:
    return shuffle_pair(builder, vector, vector, order)


def splat(builder: Any, scalar: Any) -> Any:
    return shuffle(builder, builder.insert_element(vector_of(scalar.type)(ir.Undefined), scalar, I32(0)), [0] * LANES)


def load(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def _as_vectors(context: Any, builder: Any, kinds: Any, values: Any, element: Any) -> list[Any]:
    return [
        value if isinstance(kind, VectorType) else splat(builder, context.cast(builder, value, kind, element))
        for kind, value in zip(kinds, values, strict=True)
    ]


def _first_vector(*kinds: Any) -> Any:
    return next((kind for kind in kinds if isinstance(kind, VectorType)), None)


def _binary(function: Any, of_floats: Any, of_integers: Any = None, compares: bool = False) -> None:
    @type_callable(function)
    def _(context: Any) -> Any:
        def typer(a: Any, b: Any) -> Any:
            vector = _first_vector(a, b)
            return VectorType(types.boolean) if vector and compares else vector

        return typer

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        element = _first_vector(*signature.args).element
        emit = of_floats if isinstance(element, types.Float) else of_integers
        return emit(builder, *_as_vectors(context, builder, signature.args, values, element))

    for kinds in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
        lower_builtin(function, *kinds)(lower)


def _comparison(symbol: str) -> Any:
    return lambda builder, a, b: builder.fcmp_ordered(symbol, a, b)


_binary(operator.add, ir.IRBuilder.fadd)
_binary(operator.sub, ir.IRBuilder.fsub)
_binary(operator.mul, ir.IRBuilder.fmul)
_binary(operator.truediv, ir.IRBuilder.fdiv)
_binary(operator.and_, None, ir.IRBuilder.and_)
_binary(operator.or_, None, ir.IRBuilder.or_)
_binary(operator.lshift, None, ir.IRBuilder.shl)
_binary(operator.rshift, None, ir.IRBuilder.lshr)
for _function, _symbol in ((operator.lt, "<"), (operator.gt, ">"), (operator.ge, ">="), (operator.eq, "==")):
    _binary(_function, _comparison(_symbol), compares=True)


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _elementwise(emit: Callable[..., Any], *kinds: Any) -> Any:
    vector = _first_vector(*kinds)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, *_as_vectors(context, builder, signature.args, values, vector.element))

    return vector(*kinds), lower


def call_llvm(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), values)


def _on_vectors(name: str, builder: Any, *vectors: Any) -> Any:
    kind = vectors[0].type
    return call_llvm(builder, f"{name}.v{LANES}{kind.element.intrinsic_name}", kind, *vectors)


multiply_add = partial(_on_vectors, "fmuladd")


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    return _elementwise(multiply_add, a, b, c)


@intrinsic
def maximum(typing: Any, a: Any, b: Any) -> Any:
    """The larger value in each lane, or `b` if either is NaN."""
    return _elementwise(_larger, a, b)


@intrinsic
def sqrt(typing: Any, a: Any) -> Any:
    return _elementwise(partial(_on_vectors, "sqrt"), a)


def _integer_selector(symbol: str) -> Any:
    @intrinsic
    def choose(typing: Any, a: Any, b: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.select(builder.icmp_signed(symbol, *values), *values)

        return types.int64(types.int64, types.int64), lower

    return choose


lesser, greater = _integer_selector("<"), _integer_selector(">")
"""The minimum and the maximum of two integers. They compile faster than `min` and `max`."""


@intrinsic
def where(typing: Any, condition: Any, a: Any, b: Any) -> Any:
    vector = _first_vector(a, b)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(values[0], *_as_vectors(context, builder, (a, b), values[1:], vector.element))

    return vector(condition, a, b), lower


def _reinterpret(kind: Any, element: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], context.get_value_type(signature.return_type))

    return (VectorType(element) if isinstance(kind, VectorType) else element)(kind), lower


@intrinsic
def as_bits(typing: Any, x: Any) -> Any:
    return _reinterpret(x, types.Integer.from_bitwidth(getattr(x, "element", x).bitwidth))


@intrinsic
def as_floats(typing: Any, x: Any) -> Any:
    return _reinterpret(x, {32: types.float32, 64: types.float64}[getattr(x, "element", x).bitwidth])


def _horizontal(join: Callable[..., Any], vector: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (rest,) = values
        while (half := rest.type.count // 2) > 0:
            rest = join(builder, *(shuffle(builder, rest, list(range(start, start + half))) for start in (0, half)))
        return shuffle(builder, rest, [0] * LANES)

    return vector(vector), lower


@intrinsic
def sum_of_lanes(typing: Any, vector: Any) -> Any:
    """The sum of a vector's lanes, broadcast to every lane."""
    return _horizontal(ir.IRBuilder.fadd, vector)


@intrinsic
def largest_lane(typing: Any, vector: Any) -> Any:
    """The maximum of a vector's lanes, broadcast to every lane."""
    return _horizontal(_larger, vector)


@intrinsic
def first_lane(typing: Any, vector: Any) -> Any:
    return vector.element(vector), lambda context, builder, _, values: builder.extract_element(values[0], I32(0))


@intrinsic
def lane_mask(typing: Any, condition: Any) -> Any:
    """Packs a boolean vector into an integer with one bit for each lane, like x86's movemask."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.zext(builder.bitcast(values[0], ir.IntType(LANES)), I64)

    return types.int64(condition), lower


@intrinsic
def lowest_bit(typing: Any, bits: Any) -> Any:
    """The index of the lowest set bit. `bits` must not be 0."""
    return bits(bits), lambda context, builder, _, values: builder.cttz(values[0], ir.IntType(1)(1))


@intrinsic
def as_float64(typing: Any, vector: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.fpext(values[0], vector_of(ir.DoubleType()))

    return VectorType(types.float64)(vector), lower


@intrinsic
def full(typing: Any, row: Any, value: Any) -> Any:
    """Broadcasts `value` to a vector of the row's arithmetic dtype."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _as_vectors(context, builder, [value], values[1:], row.typeof("real"))[0]

    return VectorType(row.typeof("real"))(row, value), lower


@intrinsic
def lane_numbers(typing: Any, row: Any) -> Any:
    kind = VectorType(row.typeof("real"))
    return kind(row), lambda context, *_: context.get_value_type(kind)(list(map(float, range(LANES))))


@intrinsic
def vectors_at(typing: Any, row: Any, address: Any) -> Any:
    """Casts an address to a pointer to vectors of the row's arithmetic dtype."""
    return VectorsType(row.typeof("real"))(row, types.int64), lambda context, builder, _, values: values[1]


@intrinsic
def address_of(typing: Any, target: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if isinstance(values[0].type, ir.ArrayType):  # It is a `storage.DirectTileType`.
            return builder.extract_value(values[0], 0)
        return values[0] if isinstance(target, VectorsType) else builder.ptrtoint(values[0], I64)

    return types.int64(target), lower


def pointer_cast(result: Any, *kinds: Any) -> Any:
    """The signature and lowering of an intrinsic that casts its one argument, an address, to a pointer or a struct."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(result))

    return result(*kinds), lower


@intrinsic
def scalars(typing: Any, vectors: Any) -> Any:
    """Casts a pointer to vectors to a pointer to single values."""
    return pointer_cast(types.CPointer(vectors.element), vectors)


@intrinsic
def offset_by(typing: Any, vectors: Any, position: Any) -> Any:
    """Advances a pointer to vectors by `position` single values."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.add(values[0], builder.mul(values[1], I64(vectors.element.bitwidth // 8)))

    return vectors(vectors, types.int64), lower


def _vector_pointer(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    index = context.cast(builder, values[1], signature.args[1], types.int64)
    kind = context.get_value_type(VectorType(signature.args[0].element))
    return builder.gep(builder.inttoptr(values[0], kind.as_pointer()), [index])


@type_callable(operator.getitem)
def _type_getitem(context: Any) -> Any:
    return lambda vectors, index: VectorType(vectors.element) if isinstance(vectors, VectorsType) else None


@type_callable(operator.setitem)
def _type_setitem(context: Any) -> Any:
    return lambda vectors, index, value: types.none if isinstance(vectors, VectorsType) else None


@lower_builtin(operator.getitem, VectorsType, types.Integer)
def _getitem(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.load(_vector_pointer(context, builder, signature, values), align=1)


@lower_builtin(operator.setitem, VectorsType, types.Integer, VectorType)
def _setitem(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    builder.store(values[2], _vector_pointer(context, builder, signature, values), align=1)
    return context.get_dummy_value()


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """Prefetches one cache line, which is the size of a float32 vector. An invalid address is harmless."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        line = builder.inttoptr(values[0], cgutils.voidptr_t)
        call_llvm(builder, "prefetch.p0", ir.VoidType(), line, *map(I32, (0, 2, 1)))

    return types.void(types.int64), lower

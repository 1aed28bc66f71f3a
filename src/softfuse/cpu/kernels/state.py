"""Compensated sums, and the merge of the states of a row's tiles.

Every tile saves its state in scratch, and the states are then reduced in the same way as a tile's values. So the result
does not depend on which thread processed which tile. A row of one tile skips both steps: the `merged_*` functions then
return their argument `single_tile`. Throughout the kernels, `top` is a maximum.
"""

from softfuse.cpu.kernels.compiler import inline
from softfuse.cpu.kernels.functions import INF, exp
from softfuse.cpu.kernels.simd import (
    Vector,
    Vectors,
    first_lane,
    fma,
    full,
    scalars,
    sum_of_lanes,
    vectors_at,
    where,
)
from softfuse.cpu.kernels.tiles import Row, lane_maxima, row_max, vectors_for
from softfuse.cpu.structs import LANES

Sum = tuple[Vector, Vector]
"""A compensated sum: (the sum of the latest few terms, the sum of all earlier terms).

The rounding error of the second is carried into the first.
"""
MAX = 0
"""The index of the state field that holds the maximum."""
LEAST_POWER = -1024.0
"""A lower clamp for the exponent p in p * exp(p). Its exponential is zero, so p = -inf gives 0 instead of NaN."""


@inline
def empty_sum(row: Row) -> Sum:
    return full(row, 0.0), full(row, 0.0)


@inline
def add(terms: Sum, term: Vector, i: int) -> Sum:
    """Adds term number `i` to a sum. Every 16 terms, Knuth's TwoSum folds the recent terms into the earlier ones.

    Under the column schedule a short row is padded with zeros to match longer ones, and so goes through more folds than
    it would alone. The extra folds leave its total unchanged only because TwoSum's error term is exact whichever addend
    is larger. Fast2Sum's is not.
    """
    recent, earlier = terms[0] + term, terms[1]
    if i & 15 != 15:
        return recent, earlier
    both = earlier + recent
    rounded_recent = both - earlier
    error = (recent - rounded_recent) + (earlier - (both - rounded_recent))
    return where(error == error, error, 0.0), both


@inline
def total(row: Row, terms: Sum) -> Vector:
    return terms[0] + terms[1] if row.columns else sum_of_lanes(terms[0] + terms[1])


@inline
def origin(top: Vector) -> Vector:
    """The value to subtract before exp: the maximum, or 0 if it is -inf, which minus itself would give NaN."""
    return where(top == -INF, 0.0, top)


@inline
def field(row: Row, field_index: int) -> Vectors:
    """The array that holds one field of the state for all tiles of the group."""
    return vectors_at(row, row.states + field_index * row.state_stride)


@inline
def save_state(row: Row, tile: int, field_index: int, value: Vector) -> None:
    """Saves one field of a tile's state. Under the row schedule, the last tile pads the array to whole vectors."""
    if row.tiles == 1:
        return
    if row.columns:
        field(row, field_index)[tile] = value
        return
    values = scalars(field(row, field_index))
    values[tile] = first_lane(value)
    if tile == row.tiles - 1:
        while (tile + 1) % LANES:
            tile += 1
            values[tile] = -INF if field_index == MAX else 0.0


@inline
def max_of_tile(row: Row, tile: int, top: Vector) -> Vector:
    if row.tiles == 1:
        return top
    return field(row, MAX)[tile] if row.columns else full(row, scalars(field(row, MAX))[tile])


@inline
def vectors_to_merge(row: Row, round: int) -> int:
    """The number of vectors in a field's array, or 0 in a phase in which `round` has not finished yet."""
    return vectors_for(row, row.tiles) if row.phase > round else 0


@inline
def merged_max(row: Row, single_tile: Vector) -> Vector:
    return single_tile if row.tiles == 1 else row_max(row, lane_maxima(row, field(row, MAX), vectors_to_merge(row, 0)))


@inline
def merged_sum(row: Row, round: int, field_index: int, single_tile: Vector) -> Vector:
    if row.tiles == 1:
        return single_tile
    terms, sums = empty_sum(row), field(row, field_index)
    for i in range(vectors_to_merge(row, round)):
        terms = add(terms, sums[i], i)
    return total(row, terms)


@inline
def correction(tile_top: Vector, top: Vector, scale: Vector) -> tuple[Vector, Vector]:
    """The online-softmax factor that rescales a tile's sums from its own maximum to the row's, and the factor's log."""
    power = (tile_top - origin(top)) * scale
    return exp(power), power


@inline
def merged_exp_sum(row: Row, field_index: int, top: Vector, scale: Vector, single_tile: Vector) -> Vector:
    """The row's sum of exp(scale * (u - top)), from the tiles' sums, each relative to its tile's maximum."""
    if row.tiles == 1:
        return single_tile
    terms, tops, sums = empty_sum(row), field(row, MAX), field(row, field_index)
    for i in range(vectors_to_merge(row, 0)):
        terms = add(terms, sums[i] * correction(tops[i], top, scale)[0], i)
    return total(row, terms)


@inline
def nan_unless_finite(top: Vector, sum: Vector) -> Vector:
    """Returns `sum`, or NaN if `top` is not finite."""
    return fma(top, 0.0, sum)

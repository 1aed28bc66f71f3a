"""Sums, and the merge of the states of a row's tiles.

Every tile leaves its state in memory, and the states are then reduced as a tile's values are. So it makes no
difference which thread took which tile. A row of one tile needs neither step.
"""

from softfuse.cpu.kernels.compiler import inline
from softfuse.cpu.kernels.functions import INF, exp
from softfuse.cpu.kernels.simd import (
    Vector,
    Vectors,
    first_lane,
    flat,
    fma,
    full,
    sum_of_lanes,
    vectors_at,
    where,
)
from softfuse.cpu.kernels.tiles import Row, highest, largest, vectors_for
from softfuse.cpu.records import LANES

Sum = tuple[Vector, Vector]
"""The latest few terms, and all those before. What rounding takes from the second is given back to the first."""
TOP = 0
"""The field of a state that holds the maximum."""
LEAST_POWER = -1024.0
"""Its exponential is zero. It stands for -inf in a product with that exponential."""


@inline
def no_terms(row: Row) -> Sum:
    return full(row, 0.0), full(row, 0.0)


@inline
def add(terms: Sum, term: Vector, i: int) -> Sum:
    """Every 16 terms, Knuth's TwoSum folds the recent terms into the earlier ones.

    A short row beside longer ones is padded with zeros, and so takes more folds than it would alone. They leave its
    total as it is only because the rounding error is exact, whichever addend is larger. Fast2Sum's would not be.
    """
    recent, earlier = terms[0] + term, terms[1]
    if i & 15 != 15:
        return recent, earlier
    both = earlier + recent
    of_recent = both - earlier
    error = (recent - of_recent) + (earlier - (both - of_recent))
    return where(error == error, error, 0.0), both


@inline
def total(row: Row, terms: Sum) -> Vector:
    return terms[0] + terms[1] if row.columns else sum_of_lanes(terms[0] + terms[1])


@inline
def origin(top: Vector) -> Vector:
    """Subtracting a maximum of -inf from itself would make NaN out of a tile with nothing in it."""
    return where(top == -INF, 0.0, top)


@inline
def field(row: Row, number: int) -> Vectors:
    """Of every tile's state."""
    return vectors_at(row, row.states + number * row.state_stride)


@inline
def keep(row: Row, tile: int, number: int, value: Vector) -> None:
    if row.tiles == 1:
        return
    if row.columns:
        field(row, number)[tile] = value
        return
    single = flat(field(row, number))
    single[tile] = first_lane(value)
    if tile == row.tiles - 1:
        while (tile + 1) % LANES:
            tile += 1
            single[tile] = -INF if number == TOP else 0.0


@inline
def top_of_tile(row: Row, tile: int, top: Vector) -> Vector:
    if row.tiles == 1:
        return top
    return field(row, TOP)[tile] if row.columns else full(row, flat(field(row, TOP))[tile])


@inline
def states(row: Row, round: int) -> int:
    """How many vectors of a field there are to merge: none until the round is over."""
    return vectors_for(row, row.tiles) if row.phase > round else 0


@inline
def merged_top(row: Row, only: Vector) -> Vector:
    """Here and below, `only` is the answer for a row of one tile."""
    return only if row.tiles == 1 else largest(row, highest(row, field(row, TOP), states(row, 0)))


@inline
def merged_sum(row: Row, round: int, number: int, only: Vector) -> Vector:
    if row.tiles == 1:
        return only
    terms, sums = no_terms(row), field(row, number)
    for i in range(states(row, round)):
        terms = add(terms, sums[i], i)
    return total(row, terms)


@inline
def weigh(own_top: Vector, top: Vector, scale: Vector) -> tuple[Vector, Vector]:
    """The merge: what carries a tile's sums over from its own maximum to the row's, and the logarithm of that."""
    power = (own_top - origin(top)) * scale
    return exp(power), power


@inline
def carried(row: Row, number: int, top: Vector, scale: Vector, only: Vector) -> Vector:
    """The row's sum of exp(scale * (u - top)), from each tile's."""
    if row.tiles == 1:
        return only
    terms, tops, sums = no_terms(row), field(row, TOP), field(row, number)
    for i in range(states(row, 0)):
        terms = add(terms, sums[i] * weigh(tops[i], top, scale)[0], i)
    return total(row, terms)


@inline
def unless_finite(top: Vector, sum: Vector) -> Vector:
    """The sum, or NaN if the maximum is infinite."""
    return fma(top, 0.0, sum)

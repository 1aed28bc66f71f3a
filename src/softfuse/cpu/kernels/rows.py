"""softmax, log_softmax, logsumexp and rms_softmax, and their gradients. cuda/kernels/operations.cuh derives them."""

from softfuse.cpu.kernels.compiler import inline
from softfuse.cpu.kernels.functions import INF, exp, log, log1p
from softfuse.cpu.kernels.simd import (
    Vector,
    Vectors,
    fma,
    full,
    maximum,
    prefetch,
    sqrt,
    where,
)
from softfuse.cpu.kernels.state import (
    LEAST_POWER,
    TOP,
    add,
    carried,
    field,
    keep,
    merged_sum,
    merged_top,
    no_terms,
    origin,
    states,
    top_of_tile,
    total,
    unless_finite,
    weigh,
)
from softfuse.cpu.kernels.tiles import (
    Row,
    buffer,
    destination,
    enter,
    fetch,
    finish,
    finish_gradient,
    finish_record,
    highest,
    keeps_terms,
    largest,
    logits,
    next_converted,
    numbers,
    scale_of,
    terms_of,
    tiles,
    top_of_logits,
    upcoming,
    upstream,
)
from softfuse.cpu.records import GRAD, INPUT, OUTPUT


@inline
def exponentials(row: Row, u: Vectors, count: int, top: Vector, scale: Vector, terms: Vectors) -> Vector:
    """Writes exp(scale * (u - top)) and returns their sum. The next tile comes from memory meanwhile."""
    sum, start = no_terms(row), origin(top)
    (ahead, along), (beside, along_it) = upcoming(row, INPUT), upcoming(row, row.companion)
    for i in range(count):
        prefetch(ahead + i * along)
        prefetch(beside + i * along_it)
        terms[i] = term = exp((u[i] - start) * scale)
        sum = add(sum, term, i)
    return total(row, sum)


@inline
def _state(row: Row, scale: Vector, for_terms: bool) -> tuple[Vector, Vector]:
    """What softmax divides by. Where entries can be dropped, a row with none left gets a state that makes it zeros."""
    top = sum = full(row, 0.0)
    for tile in tiles(row, 0):
        count = enter(row, tile)
        u = logits(row)
        top = top_of_logits(row, u, count)
        sum = exponentials(row, u, count, top, scale, terms_of(row) if for_terms else buffer(row, OUTPUT))
        keep(row, tile, TOP, top)
        keep(row, tile, 1, sum)
    top = merged_top(row, top)
    sum = carried(row, 1, top, scale, sum)
    if row.drops:
        return top, where(sum == 0.0, 1.0, unless_finite(top, sum))
    return top, unless_finite(top, sum)


@inline
def _probabilities(row: Row, top: Vector, scale: Vector, share: Vector) -> None:
    """Writes share * exp(scale * (u - top)), from the terms of the first round where they are still there."""
    for tile in tiles(row, 1):
        count = enter(row, tile)
        y, terms, own_top, factor = destination(row), terms_of(row), top_of_tile(row, tile, top), share
        if row.tiles > 1:
            factor = where(own_top == top, share, share * weigh(own_top, top, scale)[0])
        if not keeps_terms(row):
            exponentials(row, logits(row), count, own_top, scale, terms)
        for i in range(count):
            y[i] = terms[i] * factor
        finish(row, y, factor * 0.0)


def softmax(row: Row, slot: int, fill: float) -> None:
    scale = scale_of(row)
    top, sum = _state(row, scale, True)
    _probabilities(row, top, scale, 1.0 / sum)


def logsumexp_backward(row: Row, slot: int, fill: float) -> None:
    """As in torch, the finite values beside +inf get zero."""
    scale = full(row, 1.0)
    top, sum = _state(row, scale, True)
    _probabilities(row, top, scale, numbers(row, GRAD)[0] / where(top == INF, 1.0, sum))


def log_softmax(row: Row, slot: int, fill: float) -> None:
    scale = scale_of(row)
    top, sum = _state(row, scale, False)
    start, log_sum = origin(top), log(sum)
    for tile in tiles(row, 1):
        count = enter(row, tile)
        u, y = logits(row), destination(row)
        for i in range(count):
            y[i] = (u[i] - start) * scale - log_sum
        finish(row, y, -INF - log_sum)


def logsumexp(row: Row, slot: int, fill: float) -> None:
    """The terms at the maximum are counted apart, so that those far below it are not lost beside a 1."""
    top = ties = rest = full(row, 0.0)
    for tile in tiles(row, 0):
        count = enter(row, tile)
        x, ties, others = fetch(row, INPUT, -INF), full(row, 0.0), no_terms(row)
        top = largest(row, highest(row, x, count))
        ahead, along = upcoming(row, INPUT)
        for i in range(count):
            prefetch(ahead + i * along)
            ties = ties + where(x[i] == top, full(row, 1.0), 0.0)
            others = add(others, where(x[i] == top, 0.0, exp(x[i] - top)), i)
        ties, rest = total(row, (ties, full(row, 0.0))), total(row, others)
        keep(row, tile, TOP, top)
        keep(row, tile, 1, ties)
        keep(row, tile, 2, rest)
    top = merged_top(row, top)
    if row.tiles > 1:
        all_ties, others = no_terms(row), no_terms(row)
        for i in range(states(row, 0)):
            own_top, ties, rest = field(row, TOP)[i], field(row, 1)[i], field(row, 2)[i]
            all_ties = add(all_ties, where(own_top == top, ties, 0.0), i)
            others = add(others, where(own_top == top, rest, (ties + rest) * weigh(own_top, top, full(row, 1.0))[0]), i)
        ties, rest = total(row, all_ties), total(row, others)
    buffer(row, OUTPUT)[0] = top + log1p(ties - 1.0 + rest)
    finish_record(row, 1)


@inline
def _inverse_rms(row: Row) -> tuple[Vector, Vector]:
    """It is NaN if the squares overflow, where 0 would give a quietly uniform row.

    With it comes the maximum, or 0 if that is larger: the largest value of a row is never below -rms.
    """
    top = squares = full(row, 0.0)
    for tile in tiles(row, 0):
        count = enter(row, tile)
        x, top, sum = fetch(row, INPUT, 0.0), full(row, 0.0), no_terms(row)
        for i in range(count):
            top, sum = maximum(x[i], top), add(sum, x[i] * x[i], i)
        top, squares = largest(row, top), total(row, sum)
        keep(row, tile, TOP, top)
        keep(row, tile, 1, squares)
    squares = merged_sum(row, 0, 1, squares)
    return unless_finite(squares, 1.0 / sqrt(squares / row.width + row.eps)), merged_top(row, top)


def rms_softmax(row: Row, slot: int, fill: float) -> None:
    scale, top = _inverse_rms(row)
    sum = full(row, 0.0)
    for tile in tiles(row, 1):
        count = enter(row, tile)
        sum = exponentials(row, fetch(row, INPUT, -INF), count, top, scale, terms_of(row))
        keep(row, tile, 2, sum)
    share = 1.0 / merged_sum(row, 1, 2, sum)
    for tile in tiles(row, 2):
        count = enter(row, tile)
        y, terms = destination(row), terms_of(row)
        if not keeps_terms(row):
            exponentials(row, fetch(row, INPUT, -INF), count, top, scale, terms)
        for i in range(count):
            y[i] = terms[i] * share
        finish(row, y, share)


@inline
def _sum_and_dot(row: Row, a: Vectors, b: Vectors, count: int) -> tuple[Vector, Vector]:
    sum = dot = no_terms(row)
    (ahead, along), (beside, along_it) = next_converted(row, INPUT), next_converted(row, GRAD)
    for i in range(count):
        prefetch(ahead + i * along)
        prefetch(beside + i * along_it)
        sum, dot = add(sum, a[i], i), add(dot, a[i] * b[i], i)
    return total(row, sum), total(row, dot)


@inline
def _sum(row: Row, values: Vectors, count: int) -> Vector:
    sum = no_terms(row)
    ahead, along = next_converted(row, GRAD)
    for i in range(count):
        prefetch(ahead + i * along)
        sum = add(sum, values[i], i)
    return total(row, sum)


def softmax_backward(row: Row, slot: int, fill: float) -> None:
    sum = dot = full(row, 0.0)
    for tile in tiles(row, 0):
        count = enter(row, tile)
        sum, dot = _sum_and_dot(row, fetch(row, INPUT, 0.0), upstream(row), count)
        keep(row, tile, 1, sum)
        keep(row, tile, 2, dot)
    sum = merged_sum(row, 0, 1, sum)
    mean = merged_sum(row, 0, 2, dot) / where(sum > 0.5, sum, 1.0)
    is_empty = sum == (0.0 if row.drops else -1.0)
    for tile in tiles(row, 1):
        count = enter(row, tile)
        y, dy, dz = fetch(row, INPUT, 0.0), fetch(row, GRAD, 0.0), destination(row)
        ahead, along = next_converted(row, OUTPUT)
        for i in range(count):
            prefetch(ahead + i * along)
            dz[i] = where(is_empty, 0.0, y[i] * (dy[i] - mean))
        finish_gradient(row, dz)


def log_softmax_backward(row: Row, slot: int, fill: float) -> None:
    sum = alive = full(row, 1.0)
    for tile in tiles(row, 0):
        count = enter(row, tile)
        sum = _sum(row, upstream(row), count)
        if row.drops:
            y, alive = fetch(row, INPUT, -INF), full(row, 0.0)
            for i in range(count):
                alive = where(y[i] == -INF, alive, 1.0)
            alive = total(row, (alive, alive))
        keep(row, tile, 1, sum)
        keep(row, tile, 2, alive)
    sum, is_empty = 0.0 - merged_sum(row, 0, 1, sum), merged_sum(row, 0, 2, alive) == 0.0
    for tile in tiles(row, 1):
        count = enter(row, tile)
        y, dy, dz = fetch(row, INPUT, -INF), fetch(row, GRAD, 0.0), destination(row)
        ahead, along = next_converted(row, OUTPUT)
        for i in range(count):
            prefetch(ahead + i * along)
            dz[i] = where(is_empty, 0.0, fma(exp(y[i]), sum, dy[i]))
        finish_gradient(row, dz)


def rms_softmax_backward(row: Row, slot: int, fill: float) -> None:
    scale, top = _inverse_rms(row)
    sum = of_dy = of_z = of_both = full(row, 0.0)
    terms = buffer(row, OUTPUT)
    for tile in tiles(row, 1):
        count = enter(row, tile)
        x, dy = fetch(row, INPUT, -INF), fetch(row, GRAD, 0.0)
        sum = exponentials(row, x, count, top, scale, terms)
        of_dy, with_z, with_both = _sum_and_dot(row, terms, dy, count)[1], no_terms(row), no_terms(row)
        for i in range(count):
            moment = terms[i] * maximum((x[i] - top) * scale, LEAST_POWER)
            with_z, with_both = add(with_z, moment, i), add(with_both, moment * dy[i], i)
        of_z, of_both = total(row, with_z), total(row, with_both)
        keep(row, tile, 2, sum)
        keep(row, tile, 3, of_dy)
        keep(row, tile, 4, of_z)
        keep(row, tile, 5, of_both)
    share = 1.0 / merged_sum(row, 1, 2, sum)
    mean_dy = merged_sum(row, 1, 3, of_dy) * share
    pull = (merged_sum(row, 1, 5, of_both) - mean_dy * merged_sum(row, 1, 4, of_z)) * share * scale / row.width
    for tile in tiles(row, 2):
        count = enter(row, tile)
        x, dy, dx = fetch(row, INPUT, -INF), fetch(row, GRAD, 0.0), destination(row)
        if row.tiles > 1:
            exponentials(row, x, count, top, scale, terms)
        for i in range(count):
            dx[i] = scale * (terms[i] * ((dy[i] - mean_dy) * share) - x[i] * pull)
        finish(row, dx, share)

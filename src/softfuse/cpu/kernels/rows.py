"""softmax, log_softmax, logsumexp and rms_softmax, and their gradients.

cuda/kernels/rows/operations.cuh derives the formulas.
"""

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
    MAX,
    add,
    correction,
    empty_sum,
    field,
    max_of_tile,
    merged_exp_sum,
    merged_max,
    merged_sum,
    nan_unless_finite,
    origin,
    save_state,
    total,
    vectors_to_merge,
)
from softfuse.cpu.kernels.tiles import (
    Row,
    buffer,
    conversion_prefetch,
    destination,
    enter_tile,
    fetch,
    keeps_terms,
    lane_maxima,
    logits,
    max_of_logits,
    prefetch_target,
    read_fields,
    row_max,
    scale_of,
    store_gradient,
    store_record,
    store_tile,
    terms_buffer,
    tiles,
    upstream,
)
from softfuse.cpu.structs import GRAD, INPUT, OUTPUT


@inline
def exponentials(row: Row, u: Vectors, count: int, top: Vector, scale: Vector, terms: Vectors) -> Vector:
    """Writes exp(scale * (u - top)) to `terms` and returns their sum, while prefetching the next tile."""
    sum, start = empty_sum(row), origin(top)
    ahead, vector_stride = prefetch_target(row, INPUT)
    other_ahead, other_stride = prefetch_target(row, row.prefetch_slot)
    for i in range(count):
        prefetch(ahead + i * vector_stride)
        prefetch(other_ahead + i * other_stride)
        terms[i] = term = exp((u[i] - start) * scale)
        sum = add(sum, term, i)
    return total(row, sum)


@inline
def _softmax_state(row: Row, scale: Vector, save_terms: bool) -> tuple[Vector, Vector]:
    """The row's maximum and sum of exponentials.

    If the call can mask out entries, a fully masked row gets a sum of 1, so that its probabilities are zeros.
    """
    top = sum = full(row, 0.0)
    for tile in tiles(row, 0):
        count = enter_tile(row, tile)
        u = logits(row)
        top = max_of_logits(row, u, count)
        sum = exponentials(row, u, count, top, scale, terms_buffer(row) if save_terms else buffer(row, OUTPUT))
        save_state(row, tile, MAX, top)
        save_state(row, tile, 1, sum)
    top = merged_max(row, top)
    sum = merged_exp_sum(row, 1, top, scale, sum)
    if row.masks:
        return top, where(sum == 0.0, 1.0, nan_unless_finite(top, sum))
    return top, nan_unless_finite(top, sum)


@inline
def _store_probabilities(row: Row, top: Vector, scale: Vector, normaliser: Vector) -> None:
    """Writes normaliser * exp(scale * (u - top)), reusing the first round's exponentials if they were kept."""
    for tile in tiles(row, 1):
        count = enter_tile(row, tile)
        y, terms, tile_top, factor = destination(row), terms_buffer(row), max_of_tile(row, tile, top), normaliser
        if row.tiles > 1:
            factor = where(tile_top == top, normaliser, normaliser * correction(tile_top, top, scale)[0])
        if not keeps_terms(row):
            exponentials(row, logits(row), count, tile_top, scale, terms)
        for i in range(count):
            y[i] = terms[i] * factor
        store_tile(row, y, factor * 0.0)


def softmax(row: Row, slot: int, fill: float) -> None:
    scale = scale_of(row)
    top, sum = _softmax_state(row, scale, True)
    _store_probabilities(row, top, scale, 1.0 / sum)


def logsumexp_backward(row: Row, slot: int, fill: float) -> None:
    """As in torch, the finite values of a row that holds +inf get a gradient of zero."""
    scale = full(row, 1.0)
    top, sum = _softmax_state(row, scale, True)
    _store_probabilities(row, top, scale, read_fields(row, GRAD)[0] / where(top == INF, 1.0, sum))


def log_softmax(row: Row, slot: int, fill: float) -> None:
    scale = scale_of(row)
    top, sum = _softmax_state(row, scale, False)
    start, log_sum = origin(top), log(sum)
    for tile in tiles(row, 1):
        count = enter_tile(row, tile)
        u, y = logits(row), destination(row)
        for i in range(count):
            y[i] = (u[i] - start) * scale - log_sum
        store_tile(row, y, -INF - log_sum)


def logsumexp(row: Row, slot: int, fill: float) -> None:
    """The terms at the maximum (`ties`) are counted separately, so that tiny terms are not lost by adding them to 1."""
    top = ties = rest = full(row, 0.0)
    for tile in tiles(row, 0):
        count = enter_tile(row, tile)
        x, ties, others = fetch(row, INPUT, -INF), full(row, 0.0), empty_sum(row)
        top = row_max(row, lane_maxima(row, x, count))
        ahead, vector_stride = prefetch_target(row, INPUT)
        for i in range(count):
            prefetch(ahead + i * vector_stride)
            ties = ties + where(x[i] == top, full(row, 1.0), 0.0)
            others = add(others, where(x[i] == top, 0.0, exp(x[i] - top)), i)
        ties, rest = total(row, (ties, full(row, 0.0))), total(row, others)
        save_state(row, tile, MAX, top)
        save_state(row, tile, 1, ties)
        save_state(row, tile, 2, rest)
    top = merged_max(row, top)
    if row.tiles > 1:
        all_ties, others = empty_sum(row), empty_sum(row)
        for i in range(vectors_to_merge(row, 0)):
            tile_top, ties, rest = field(row, MAX)[i], field(row, 1)[i], field(row, 2)[i]
            all_ties = add(all_ties, where(tile_top == top, ties, 0.0), i)
            others = add(
                others, where(tile_top == top, rest, (ties + rest) * correction(tile_top, top, full(row, 1.0))[0]), i
            )
        ties, rest = total(row, all_ties), total(row, others)
    buffer(row, OUTPUT)[0] = top + log1p(ties - 1.0 + rest)
    store_record(row, 1)


@inline
def _inverse_rms(row: Row) -> tuple[Vector, Vector]:
    """Returns 1 / rms, and the larger of the row's maximum and 0.

    1 / rms is NaN if the squares overflow, because 0 would silently give a uniform row. 0 is a safe stand-in for a
    negative maximum, because a row's maximum is never below -rms.
    """
    top = squares = full(row, 0.0)
    for tile in tiles(row, 0):
        count = enter_tile(row, tile)
        x, top, sum = fetch(row, INPUT, 0.0), full(row, 0.0), empty_sum(row)
        for i in range(count):
            top, sum = maximum(x[i], top), add(sum, x[i] * x[i], i)
        top, squares = row_max(row, top), total(row, sum)
        save_state(row, tile, MAX, top)
        save_state(row, tile, 1, squares)
    squares = merged_sum(row, 0, 1, squares)
    return nan_unless_finite(squares, 1.0 / sqrt(squares / row.width + row.eps)), merged_max(row, top)


def rms_softmax(row: Row, slot: int, fill: float) -> None:
    scale, top = _inverse_rms(row)
    sum = full(row, 0.0)
    for tile in tiles(row, 1):
        count = enter_tile(row, tile)
        sum = exponentials(row, fetch(row, INPUT, -INF), count, top, scale, terms_buffer(row))
        save_state(row, tile, 2, sum)
    normaliser = 1.0 / merged_sum(row, 1, 2, sum)
    for tile in tiles(row, 2):
        count = enter_tile(row, tile)
        y, terms = destination(row), terms_buffer(row)
        if not keeps_terms(row):
            exponentials(row, fetch(row, INPUT, -INF), count, top, scale, terms)
        for i in range(count):
            y[i] = terms[i] * normaliser
        store_tile(row, y, normaliser)


@inline
def _sum_and_dot(row: Row, a: Vectors, b: Vectors, count: int) -> tuple[Vector, Vector]:
    sum = dot = empty_sum(row)
    ahead, vector_stride = conversion_prefetch(row, INPUT)
    other_ahead, other_stride = conversion_prefetch(row, GRAD)
    for i in range(count):
        prefetch(ahead + i * vector_stride)
        prefetch(other_ahead + i * other_stride)
        sum, dot = add(sum, a[i], i), add(dot, a[i] * b[i], i)
    return total(row, sum), total(row, dot)


@inline
def _sum(row: Row, values: Vectors, count: int) -> Vector:
    sum = empty_sum(row)
    ahead, vector_stride = conversion_prefetch(row, GRAD)
    for i in range(count):
        prefetch(ahead + i * vector_stride)
        sum = add(sum, values[i], i)
    return total(row, sum)


def softmax_backward(row: Row, slot: int, fill: float) -> None:
    sum = dot = full(row, 0.0)
    for tile in tiles(row, 0):
        count = enter_tile(row, tile)
        sum, dot = _sum_and_dot(row, fetch(row, INPUT, 0.0), upstream(row), count)
        save_state(row, tile, 1, sum)
        save_state(row, tile, 2, dot)
    sum = merged_sum(row, 0, 1, sum)
    # The saved probabilities are rounded and do not quite sum to 1, so the mean divides by their actual sum.
    mean = merged_sum(row, 0, 2, dot) / where(sum > 0.5, sum, 1.0)
    is_empty = sum == (0.0 if row.masks else -1.0)
    for tile in tiles(row, 1):
        count = enter_tile(row, tile)
        y, dy, dz = fetch(row, INPUT, 0.0), fetch(row, GRAD, 0.0), destination(row)
        ahead, vector_stride = conversion_prefetch(row, OUTPUT)
        for i in range(count):
            prefetch(ahead + i * vector_stride)
            dz[i] = where(is_empty, 0.0, y[i] * (dy[i] - mean))
        store_gradient(row, dz)


def log_softmax_backward(row: Row, slot: int, fill: float) -> None:
    sum = unmasked = full(row, 1.0)
    for tile in tiles(row, 0):
        count = enter_tile(row, tile)
        sum = _sum(row, upstream(row), count)
        if row.masks:
            y, unmasked = fetch(row, INPUT, -INF), full(row, 0.0)
            for i in range(count):
                unmasked = where(y[i] == -INF, unmasked, 1.0)
            unmasked = total(row, (unmasked, unmasked))
        save_state(row, tile, 1, sum)
        save_state(row, tile, 2, unmasked)
    sum, is_empty = 0.0 - merged_sum(row, 0, 1, sum), merged_sum(row, 0, 2, unmasked) == 0.0
    for tile in tiles(row, 1):
        count = enter_tile(row, tile)
        y, dy, dz = fetch(row, INPUT, -INF), fetch(row, GRAD, 0.0), destination(row)
        ahead, vector_stride = conversion_prefetch(row, OUTPUT)
        for i in range(count):
            prefetch(ahead + i * vector_stride)
            dz[i] = where(is_empty, 0.0, fma(exp(y[i]), sum, dy[i]))
        store_gradient(row, dz)


def rms_softmax_backward(row: Row, slot: int, fill: float) -> None:
    scale, top = _inverse_rms(row)
    # sum_dy, sum_z and sum_z_dy are sums weighted by exp(z), where z = scale * (x - top).
    sum = sum_dy = sum_z = sum_z_dy = full(row, 0.0)
    terms = buffer(row, OUTPUT)
    for tile in tiles(row, 1):
        count = enter_tile(row, tile)
        x, dy = fetch(row, INPUT, -INF), fetch(row, GRAD, 0.0)
        sum = exponentials(row, x, count, top, scale, terms)
        sum_dy, z_terms, z_dy_terms = _sum_and_dot(row, terms, dy, count)[1], empty_sum(row), empty_sum(row)
        for i in range(count):
            moment = terms[i] * maximum((x[i] - top) * scale, LEAST_POWER)
            z_terms, z_dy_terms = add(z_terms, moment, i), add(z_dy_terms, moment * dy[i], i)
        sum_z, sum_z_dy = total(row, z_terms), total(row, z_dy_terms)
        save_state(row, tile, 2, sum)
        save_state(row, tile, 3, sum_dy)
        save_state(row, tile, 4, sum_z)
        save_state(row, tile, 5, sum_z_dy)
    normaliser = 1.0 / merged_sum(row, 1, 2, sum)
    mean_dy = merged_sum(row, 1, 3, sum_dy) * normaliser
    rms_term = (
        (merged_sum(row, 1, 5, sum_z_dy) - mean_dy * merged_sum(row, 1, 4, sum_z)) * normaliser * scale / row.width
    )
    for tile in tiles(row, 2):
        count = enter_tile(row, tile)
        x, dy, dx = fetch(row, INPUT, -INF), fetch(row, GRAD, 0.0), destination(row)
        if row.tiles > 1:
            exponentials(row, x, count, top, scale, terms)
        for i in range(count):
            dx[i] = scale * (terms[i] * ((dy[i] - mean_dy) * normaliser) - x[i] * rms_term)
        store_tile(row, dx, normaliser)

"""Operations on a row of logits and one token, as in cuda/kernels/logits.cuh. reference/logits.py names the fields."""

from softfuse.cpu.kernels.compiler import inline
from softfuse.cpu.kernels.functions import INF, NAN, exp, log
from softfuse.cpu.kernels.rows import exponentials
from softfuse.cpu.kernels.simd import (
    Vector,
    Vectors,
    flat,
    fma,
    full,
    maximum,
    prefetch,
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
    total,
    unless_finite,
    weigh,
)
from softfuse.cpu.kernels.tiles import (
    Row,
    buffer,
    destination,
    drop,
    enter,
    fetch,
    finish_gradient,
    finish_record,
    integer,
    logits,
    numbers,
    operand_of,
    scale_of,
    tiles,
    token_at,
    top_of_logits,
    upcoming,
    vectors_for,
)
from softfuse.cpu.records import GRAD, INPUT, OUTPUT, RECORD, TOKEN, TOKEN_WEIGHT, WEIGHT

SUM, PICKED, MOMENT = 1, 2, 3
GAP, MASS = 3, 4
"""The fields of a tile's state."""


@inline
def _by_row(row: Row, lanes: Vectors) -> Vector:
    """From a value for each of the group's rows."""
    return lanes[0] if row.columns else full(row, flat(lanes)[0])


@inline
def _pick(row: Row, u: Vectors) -> Vector:
    """The token's u, or 0 if it is not in this tile."""
    lanes = buffer(row, TOKEN)
    lanes[0] = full(row, 0.0)
    for lane in range(row.count):
        at = token_at(row, lane)
        if at >= 0:
            flat(lanes)[lane] = flat(u)[at]
    return _by_row(row, lanes)


@inline
def _validity(row: Row) -> Vector:
    """1 for a token in the row, 0 for one that is ignored, and NaN for any other."""
    lanes = buffer(row, TOKEN)
    for lane in range(row.count):
        token = integer(row, TOKEN, lane)
        flat(lanes)[lane] = 0.0 if row.ignores and token == row.ignore_index else 1.0 if 0 <= token < row.width else NAN
    return _by_row(row, lanes)


@inline
def _class_weights(row: Row) -> Vectors:
    if operand_of(row, WEIGHT).size:
        return fetch(row, WEIGHT, 0.0)
    ones = buffer(row, WEIGHT)
    for i in range(vectors_for(row, row.kept)):
        ones[i] = full(row, 1.0)
    drop(row, ones, 0.0)
    return ones


@inline
def _smoothing_state(row: Row, u: Vectors, count: int, top: Vector) -> tuple[Vector, Vector]:
    """The sum of weight * (maximum - u), and that of the weights."""
    weights, gaps, gap, mass, start = (
        _class_weights(row),
        buffer(row, OUTPUT),
        no_terms(row),
        no_terms(row),
        origin(top),
    )
    for i in range(count):
        gaps[i] = start - u[i]
    drop(row, gaps, 0.0)
    for i in range(count):
        gap, mass = add(gap, weights[i] * gaps[i], i), add(mass, weights[i], i)
    return total(row, gap), total(row, mass)


@inline
def _loss_state(row: Row) -> tuple[Vector, Vector, Vector, Vector, Vector]:
    top = sum = picked = gap = mass = full(row, 0.0)
    one = full(row, 1.0)
    for tile in tiles(row, 0):
        count = enter(row, tile)
        u = logits(row)
        top, picked = top_of_logits(row, u, count), _pick(row, u)
        sum = exponentials(row, u, count, top, one, buffer(row, OUTPUT))
        keep(row, tile, TOP, top)
        keep(row, tile, SUM, sum)
        keep(row, tile, PICKED, picked)
        if row.smoothing:
            gap, mass = _smoothing_state(row, u, count, top)
            keep(row, tile, GAP, gap)
            keep(row, tile, MASS, mass)
    top = merged_top(row, top)
    if row.smoothing and row.tiles > 1:
        gaps = no_terms(row)
        for i in range(states(row, 0)):
            own_top, gap = field(row, TOP)[i], field(row, GAP)[i]
            gaps = add(gaps, where(own_top == -INF, gap, fma(field(row, MASS)[i], top - own_top, gap)), i)
        gap, mass = total(row, gaps), merged_sum(row, 0, MASS, mass)
    return top, carried(row, SUM, top, one, sum), merged_sum(row, 0, PICKED, picked), gap, mass


@inline
def _entropy_state(row: Row, scale: Vector) -> tuple[Vector, Vector, Vector, Vector]:
    top = sum = picked = moment = full(row, 0.0)
    for tile in tiles(row, 0):
        count = enter(row, tile)
        u, terms, moments = logits(row), no_terms(row), no_terms(row)
        top, picked = top_of_logits(row, u, count), _pick(row, u)
        start = origin(top)
        ahead, along = upcoming(row, INPUT)
        for i in range(count):
            prefetch(ahead + i * along)
            power = (u[i] - start) * scale
            term = exp(power)
            terms, moments = add(terms, term, i), add(moments, term * maximum(power, LEAST_POWER), i)
        sum, moment = total(row, terms), total(row, moments)
        keep(row, tile, TOP, top)
        keep(row, tile, SUM, sum)
        keep(row, tile, PICKED, picked)
        keep(row, tile, MOMENT, moment)
    top = merged_top(row, top)
    if row.tiles > 1:
        moments = no_terms(row)
        for i in range(states(row, 0)):
            weight, power = weigh(field(row, TOP)[i], top, scale)
            shifted = fma(field(row, SUM)[i], maximum(power, LEAST_POWER), field(row, MOMENT)[i])
            moments = add(moments, weight * shifted, i)
        moment = total(row, moments)
    return top, carried(row, SUM, top, scale, sum), merged_sum(row, 0, PICKED, picked), moment


def cross_entropy(row: Row, slot: int, fill: float) -> None:
    top, sum, picked, gap, mass = _loss_state(row)
    validity, log_sum = _validity(row), log(unless_finite(top, sum))
    weight = numbers(row, TOKEN_WEIGHT)[0] if operand_of(row, TOKEN_WEIGHT).size else full(row, 1.0)
    pull, spread = (1.0 - row.smoothing) * weight * validity, row.smoothing / row.width if row.smoothing else 0.0
    loss = pull * (log_sum - (picked - top))
    if row.smoothing:
        loss, pull = loss + spread * fma(mass, log_sum, gap), pull + spread * mass
    if row.z_loss:
        logsumexp = top + log_sum
        loss, pull = loss + row.z_loss * logsumexp * logsumexp, pull + 2.0 * row.z_loss * logsumexp
    record = buffer(row, OUTPUT)
    record[0], record[1] = where(validity == 0.0, 0.0, loss), where(validity == 0.0, 0.0, weight)
    record[2], record[3], record[4], record[5] = top, log_sum, pull, full(row, spread)
    finish_record(row, 1)


def token_logprobs(row: Row, slot: int, fill: float) -> None:
    scale = scale_of(row)
    top, sum, picked, moment = _entropy_state(row, scale)
    record, log_sum = buffer(row, OUTPUT), log(unless_finite(top, sum))
    record[0], record[1] = ((picked - top) * scale - log_sum) * _validity(row), log_sum - moment / sum
    record[2], record[3] = top, log_sum
    finish_record(row, 1)


def cross_entropy_shard(row: Row, slot: int, fill: float) -> None:
    record = buffer(row, OUTPUT)
    record[0], record[1], record[2], record[3], record[4] = _loss_state(row)
    finish_record(row, 1)


def token_logprobs_shard(row: Row, slot: int, fill: float) -> None:
    record = buffer(row, OUTPUT)
    record[0], record[1], record[2], record[3] = _entropy_state(row, scale_of(row))
    finish_record(row, 1)


@inline
def _add_at_token(row: Row, values: Vectors, amount: Vector) -> None:
    lanes = buffer(row, TOKEN)
    lanes[0] = amount
    for lane in range(row.count):
        at = token_at(row, lane)
        if at >= 0:
            flat(values)[at] += flat(lanes)[lane]


def cross_entropy_backward(row: Row, slot: int, fill: float) -> None:
    record, grad = numbers(row, RECORD), numbers(row, GRAD)[0]
    top, log_sum, pull, spread = record[2], record[3], grad * record[4], grad * record[5]
    for tile in tiles(row, 0):
        count = enter(row, tile)
        u, dz = logits(row), destination(row)
        for i in range(count):
            dz[i] = exp(u[i] - top - log_sum) * pull
        if row.smoothing:
            weights = _class_weights(row)
            for i in range(count):
                dz[i] = dz[i] - spread * weights[i]
        _add_at_token(row, dz, (row.smoothing - 1.0) * grad * record[1])
        finish_gradient(row, dz)


def token_logprobs_backward(row: Row, slot: int, fill: float) -> None:
    record, grad, scale = numbers(row, RECORD), numbers(row, GRAD), scale_of(row)
    logprob, top, log_sum, of_entropy = record[0], record[2], record[3], 0.0 - grad[1]
    push = where(logprob == logprob, of_entropy * record[1] - grad[0], NAN)
    for tile in tiles(row, 0):
        count = enter(row, tile)
        u, dz = logits(row), destination(row)
        for i in range(count):
            log_p = (u[i] - top) * scale - log_sum
            dz[i] = exp(log_p) * fma(of_entropy, maximum(log_p, LEAST_POWER), push)
        _add_at_token(row, dz, grad[0])
        finish_gradient(row, dz)

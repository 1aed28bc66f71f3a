"""cross_entropy and token_logprobs: operations on a row of logits and one token, as in cuda/kernels/rows/logits.cuh.

reference/logits.py defines the fields of the states and records: gap, mass, moment, pull and spread.
"""

from softfuse.cpu.kernels.compiler import inline
from softfuse.cpu.kernels.functions import INF, NAN, exp, log
from softfuse.cpu.kernels.rows import exponentials
from softfuse.cpu.kernels.simd import (
    Vector,
    Vectors,
    fma,
    full,
    maximum,
    prefetch,
    scalars,
    where,
)
from softfuse.cpu.kernels.state import (
    LEAST_POWER,
    MAX,
    add,
    correction,
    empty_sum,
    field,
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
    destination,
    enter_tile,
    fetch,
    fill_past_end,
    logits,
    max_of_logits,
    operand_of,
    prefetch_target,
    read_fields,
    read_integer,
    scale_of,
    store_gradient,
    store_record,
    tiles,
    token_at,
    vectors_for,
)
from softfuse.cpu.structs import GRAD, INPUT, OUTPUT, RECORD, TOKEN, TOKEN_WEIGHT, WEIGHT

SUM, TOKEN_LOGIT, MOMENT = 1, 2, 3
GAP, MASS = 3, 4
"""The indices of the fields of a tile's state, after MAX. An entropy has MOMENT, and a loss has GAP and MASS."""


@inline
def _per_row_vector(row: Row, lanes: Vectors) -> Vector:
    """Converts one value for each row of the group into a vector, in which each lane holds the value of its row."""
    return lanes[0] if row.columns else full(row, scalars(lanes)[0])


@inline
def _token_logit(row: Row, u: Vectors) -> Vector:
    """The token's u, or 0 if it is not in this tile."""
    lanes = buffer(row, TOKEN)
    lanes[0] = full(row, 0.0)
    for lane in range(row.count):
        at = token_at(row, lane)
        if at >= 0:
            scalars(lanes)[lane] = scalars(u)[at]
    return _per_row_vector(row, lanes)


@inline
def _validity(row: Row) -> Vector:
    """1 for a token within the row, 0 for an ignored token, and NaN for an out-of-range one."""
    lanes = buffer(row, TOKEN)
    for lane in range(row.count):
        token = read_integer(row, TOKEN, lane)
        scalars(lanes)[lane] = (
            0.0 if row.ignores and token == row.ignore_index else 1.0 if 0 <= token < row.width else NAN
        )
    return _per_row_vector(row, lanes)


@inline
def _class_weights(row: Row) -> Vectors:
    if operand_of(row, WEIGHT).size:
        return fetch(row, WEIGHT, 0.0)
    ones = buffer(row, WEIGHT)
    for i in range(vectors_for(row, row.kept)):
        ones[i] = full(row, 1.0)
    fill_past_end(row, ones, 0.0)
    return ones


@inline
def _smoothing_state(row: Row, u: Vectors, count: int, top: Vector) -> tuple[Vector, Vector]:
    """The tile's gap, sum(class weight * (top - u)), and its mass, sum(class weight)."""
    weights, gaps, gap, mass, start = (
        _class_weights(row),
        buffer(row, OUTPUT),
        empty_sum(row),
        empty_sum(row),
        origin(top),
    )
    for i in range(count):
        gaps[i] = start - u[i]
    fill_past_end(row, gaps, 0.0)
    for i in range(count):
        gap, mass = add(gap, weights[i] * gaps[i], i), add(mass, weights[i], i)
    return total(row, gap), total(row, mass)


@inline
def _loss_state(row: Row) -> tuple[Vector, Vector, Vector, Vector, Vector]:
    top = sum = token_logit = gap = mass = full(row, 0.0)
    one = full(row, 1.0)
    for tile in tiles(row, 0):
        count = enter_tile(row, tile)
        u = logits(row)
        top, token_logit = max_of_logits(row, u, count), _token_logit(row, u)
        sum = exponentials(row, u, count, top, one, buffer(row, OUTPUT))
        save_state(row, tile, MAX, top)
        save_state(row, tile, SUM, sum)
        save_state(row, tile, TOKEN_LOGIT, token_logit)
        if row.smoothing:
            gap, mass = _smoothing_state(row, u, count, top)
            save_state(row, tile, GAP, gap)
            save_state(row, tile, MASS, mass)
    top = merged_max(row, top)
    if row.smoothing and row.tiles > 1:
        gaps = empty_sum(row)
        for i in range(vectors_to_merge(row, 0)):
            tile_top, gap = field(row, MAX)[i], field(row, GAP)[i]
            gaps = add(gaps, where(tile_top == -INF, gap, fma(field(row, MASS)[i], top - tile_top, gap)), i)
        gap, mass = total(row, gaps), merged_sum(row, 0, MASS, mass)
    return top, merged_exp_sum(row, SUM, top, one, sum), merged_sum(row, 0, TOKEN_LOGIT, token_logit), gap, mass


@inline
def _entropy_state(row: Row, scale: Vector) -> tuple[Vector, Vector, Vector, Vector]:
    top = sum = token_logit = moment = full(row, 0.0)
    for tile in tiles(row, 0):
        count = enter_tile(row, tile)
        u, terms, moments = logits(row), empty_sum(row), empty_sum(row)
        top, token_logit = max_of_logits(row, u, count), _token_logit(row, u)
        start = origin(top)
        ahead, vector_stride = prefetch_target(row, INPUT)
        for i in range(count):
            prefetch(ahead + i * vector_stride)
            power = (u[i] - start) * scale
            term = exp(power)
            terms, moments = add(terms, term, i), add(moments, term * maximum(power, LEAST_POWER), i)
        sum, moment = total(row, terms), total(row, moments)
        save_state(row, tile, MAX, top)
        save_state(row, tile, SUM, sum)
        save_state(row, tile, TOKEN_LOGIT, token_logit)
        save_state(row, tile, MOMENT, moment)
    top = merged_max(row, top)
    if row.tiles > 1:
        moments = empty_sum(row)
        for i in range(vectors_to_merge(row, 0)):
            weight, power = correction(field(row, MAX)[i], top, scale)
            shifted = fma(field(row, SUM)[i], maximum(power, LEAST_POWER), field(row, MOMENT)[i])
            moments = add(moments, weight * shifted, i)
        moment = total(row, moments)
    return top, merged_exp_sum(row, SUM, top, scale, sum), merged_sum(row, 0, TOKEN_LOGIT, token_logit), moment


def cross_entropy(row: Row, slot: int, fill: float) -> None:
    top, sum, token_logit, gap, mass = _loss_state(row)
    validity, log_sum = _validity(row), log(nan_unless_finite(top, sum))
    weight = read_fields(row, TOKEN_WEIGHT)[0] if operand_of(row, TOKEN_WEIGHT).size else full(row, 1.0)
    pull, spread = (1.0 - row.smoothing) * weight * validity, row.smoothing / row.width if row.smoothing else 0.0
    loss = pull * (log_sum - (token_logit - top))
    if row.smoothing:
        loss, pull = loss + spread * fma(mass, log_sum, gap), pull + spread * mass
    if row.z_loss:
        logsumexp = top + log_sum
        loss, pull = loss + row.z_loss * logsumexp * logsumexp, pull + 2.0 * row.z_loss * logsumexp
    record = buffer(row, OUTPUT)
    record[0], record[1] = where(validity == 0.0, 0.0, loss), where(validity == 0.0, 0.0, weight)
    record[2], record[3], record[4], record[5] = top, log_sum, pull, full(row, spread)
    store_record(row, 1)


def token_logprobs(row: Row, slot: int, fill: float) -> None:
    scale = scale_of(row)
    top, sum, token_logit, moment = _entropy_state(row, scale)
    record, validity, log_sum = buffer(row, OUTPUT), _validity(row), log(nan_unless_finite(top, sum))
    logprob, entropy = ((token_logit - top) * scale - log_sum) * validity, log_sum - moment / sum
    record[0], record[1] = where(validity == 0.0, 0.0, logprob), where(validity == 0.0, 0.0, entropy)
    record[2], record[3] = top, log_sum
    store_record(row, 1)


def cross_entropy_shard(row: Row, slot: int, fill: float) -> None:
    record = buffer(row, OUTPUT)
    record[0], record[1], record[2], record[3], record[4] = _loss_state(row)
    store_record(row, 1)


def token_logprobs_shard(row: Row, slot: int, fill: float) -> None:
    record = buffer(row, OUTPUT)
    record[0], record[1], record[2], record[3] = _entropy_state(row, scale_of(row))
    store_record(row, 1)


@inline
def _add_at_token(row: Row, values: Vectors, amount: Vector) -> None:
    lanes = buffer(row, TOKEN)
    lanes[0] = amount
    for lane in range(row.count):
        at = token_at(row, lane)
        if at >= 0:
            scalars(values)[at] += scalars(lanes)[lane]


def cross_entropy_backward(row: Row, slot: int, fill: float) -> None:
    record, grad = read_fields(row, RECORD), read_fields(row, GRAD)[0]
    top, log_sum, pull, spread = record[2], record[3], grad * record[4], grad * record[5]
    for tile in tiles(row, 0):
        count = enter_tile(row, tile)
        u, dz = logits(row), destination(row)
        for i in range(count):
            dz[i] = exp(u[i] - top - log_sum) * pull
        if row.smoothing:
            weights = _class_weights(row)
            for i in range(count):
                dz[i] = dz[i] - spread * weights[i]
        _add_at_token(row, dz, (row.smoothing - 1.0) * grad * record[1])
        store_gradient(row, dz)


def token_logprobs_backward(row: Row, slot: int, fill: float) -> None:
    record, grad, scale = read_fields(row, RECORD), read_fields(row, GRAD), scale_of(row)
    logprob, top, log_sum, slope = record[0], record[2], record[3], 0.0 - grad[1]
    offset = where(logprob == logprob, slope * record[1] - grad[0], NAN)
    for tile in tiles(row, 0):
        count = enter_tile(row, tile)
        u, dz = logits(row), destination(row)
        for i in range(count):
            log_p = (u[i] - top) * scale - log_sum
            dz[i] = exp(log_p) * fma(slope, maximum(log_p, LEAST_POWER), offset)
        _add_at_token(row, dz, grad[0])
        store_gradient(row, dz)

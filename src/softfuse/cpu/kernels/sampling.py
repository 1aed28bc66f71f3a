"""Draws one token from a row, in the steps of cuda/kernels/sample.cuh, and with the same random number."""

from typing import Any

import numpy as np

from softfuse.core.call import MAX_FACTOR
from softfuse.cpu.kernels.compiler import inline
from softfuse.cpu.kernels.functions import INF, NAN, exp, log
from softfuse.cpu.kernels.selection import CUT, FLOOR, LOWEST, MAXIMA, SCALE, SUMS, TOP, UNLISTED, candidates
from softfuse.cpu.kernels.simd import (
    address_of,
    as_float64,
    first_lane,
    flat,
    from_value,
    full,
    lesser,
    maximum,
    sum_of_lanes,
    true_lanes,
    where,
)
from softfuse.cpu.kernels.state import add, field, no_terms
from softfuse.cpu.kernels.tiles import (
    Row,
    buffer,
    doubles_at,
    enter,
    fetch,
    finish_record,
    highest,
    integer,
    integers_at,
    largest,
    numbers,
    operand_of,
    place,
    run,
    tiles,
)
from softfuse.cpu.records import (
    DRAWN,
    HISTOGRAM,
    INPUT,
    LANES,
    MIN_P,
    OUTPUT,
    POSITION,
    SEED,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    WHOLE,
)

RUN = 4
"""In vectors."""
WORD, HALF = np.uint64(0xFFFFFFFF), np.uint64(32)


@inline
def _uniform(seed: int, position: int) -> float:
    """As in reference/philox.py."""
    k0, k1 = np.uint64(seed) & WORD, np.uint64(seed) >> HALF
    c0, c1, c2, c3 = np.uint64(position) & WORD, np.uint64(position) >> HALF, np.uint64(0), np.uint64(0)
    for _ in range(10):
        a, b = c0 * np.uint64(0xD2511F53), c2 * np.uint64(0xCD9E8D57)
        c0, c1, c2, c3 = (b >> HALF ^ c1 ^ k0) & WORD, b & WORD, (a >> HALF ^ c3 ^ k1) & WORD, a & WORD
        k0, k1 = k0 + np.uint64(0x9E3779B9), k1 + np.uint64(0xBB67AE85)
    return ((c0 << HALF | c1) >> np.uint64(11)) * 2.0**-53


@inline
def _setting(row: Row, slot: int, otherwise: float) -> float:
    return flat(numbers(row, slot))[0] if operand_of(row, slot).size else otherwise


@inline
def _integer_setting(row: Row, slot: int, otherwise: int) -> int:
    return integer(row, slot, 0) if operand_of(row, slot).size else otherwise


@inline
def _find_cut(row: Row) -> None:
    """A row that has no token to give gets a floor of NaN, which no logit reaches."""
    cut, top = flat(field(row, CUT)), first_lane(largest(row, highest(row, field(row, MAXIMA), row.tiles)))
    row.top_k, row.top_p = _integer_setting(row, TOP_K, row.top_k), _setting(row, TOP_P, row.top_p)
    cut[TOP], cut[SCALE], cut[FLOOR] = top, min(max(1.0 / abs(row.temperature), 1 / MAX_FACTOR), MAX_FACTOR), LOWEST
    in_range = (0.0 <= row.temperature < INF) & (0.0 <= row.top_p <= 1.0) & (0.0 <= row.min_p <= 1.0)
    if not in_range or abs(top) == INF:
        cut[FLOOR] = NAN
    elif row.temperature == 0.0:
        cut[FLOOR] = top
    elif row.search:
        run(row.search, row, 0, 0.0)


@inline
def _weigh(row: Row, tile: int) -> float:
    """Leaves the weights of the tile's tokens in the output's buffer, and returns their sum."""
    cut, weights, sum = flat(field(row, CUT)), buffer(row, OUTPUT), no_terms(row)
    top, scale, floor, least = cut[TOP], cut[SCALE], cut[FLOOR], log(full(row, row.min_p))
    x, count = candidates(row, UNLISTED, tile, floor)
    for i in range(count):
        weight = full(row, 0.0)
        if true_lanes(x[i] >= floor):
            power = (x[i] - top) * scale
            weight = where((x[i] >= floor) & (power >= least), exp(power), 0.0)
        weights[i], sum = weight, add(sum, weight, i)
    return first_lane(sum_of_lanes(as_float64(sum[0]) + as_float64(sum[1])))


@inline
def _land(weights: Any, count: int, fraction: float) -> tuple[int, float, float]:
    """The weight that lies a fraction of the way through them, how far into it that is, and their sum."""
    sum = 0.0
    for i in range(count):
        sum += weights[i]
    found, left, before = -1, fraction * sum, 0.0
    for i in range(count):
        if weights[i] > 0:
            found = i
            if before + weights[i] > left:
                break
            before += weights[i]
    return found, (left - before) / weights[found] if found >= 0 else 0.0, sum


@inline
def _pick(row: Row, fraction: float) -> int:
    """A place in the tile that was weighed last: first a run of tokens, and then one of them.

    The weights are added up anew, and in float64, so that the rounding of the tile's sum favours no token.
    """
    weights, count = buffer(row, OUTPUT), (row.size + LANES - 1) // LANES
    sums, runs = doubles_at(address_of(buffer(row, HISTOGRAM))), (count + RUN - 1) // RUN
    for each in range(runs):
        sum = as_float64(full(row, 0.0))
        for i in range(each * RUN, lesser(each * RUN + RUN, count)):
            sum = sum + as_float64(weights[i])
        sums[each] = first_lane(sum_of_lanes(sum))
    each, fraction, _ = _land(sums, runs, fraction)
    start = each * RUN * LANES
    return start + _land(flat(from_value(weights, start)), lesser(row.size - start, RUN * LANES), fraction)[0]


def sample(row: Row, slot: int, fill: float) -> None:
    row.temperature, row.min_p = _setting(row, TEMPERATURE, row.temperature), _setting(row, MIN_P, row.min_p)
    sums = doubles_at(address_of(field(row, SUMS)))
    for tile in tiles(row, 0):
        count = enter(row, tile)
        x, top = fetch(row, INPUT, -INF), full(row, -INF)
        for i in range(count):
            top = maximum(where(x[i] == x[i], x[i], INF), top)
        field(row, MAXIMA)[tile] = top
    if (row.phase == 1) | (row.phase == WHOLE):
        _find_cut(row)
    for tile in tiles(row, 2):
        sums[tile] = _weigh(row, tile)
    if row.phase < 3:
        return

    chance = _uniform(_integer_setting(row, SEED, row.seed), _integer_setting(row, POSITION, row.position))
    tile, fraction, sum = _land(sums, row.tiles, chance if row.temperature else 0.0)
    token, logprob, cut = -1, full(row, NAN), flat(field(row, CUT))
    if tile >= 0:
        if row.tiles > 1:
            _weigh(row, tile)
        at = _pick(row, fraction)
        power = (flat(fetch(row, INPUT, -INF))[at] - cut[TOP]) * cut[SCALE]
        token, logprob = row.start + at, power - log(full(row, sum)) if row.temperature else full(row, 0.0)
    integers_at(place(row, DRAWN))[0], buffer(row, OUTPUT)[0] = token, logprob
    finish_record(row, 3)

"""Draws one token from a row, with the same steps and the same random number as cuda/kernels/sampling/sample.cuh.

The four phases find the tiles' maxima, find the threshold of the filters, sum each tile's weights, and draw.
"""

from typing import Any

import numpy as np

from softfuse.core.call import MAX_FACTOR
from softfuse.cpu.kernels.compiler import inline
from softfuse.cpu.kernels.functions import INF, NAN, exp, log
from softfuse.cpu.kernels.selection import LOWEST, MAX, MAXIMA, PARAMS, SCALE, SUMS, THRESHOLD, UNLISTED, candidates
from softfuse.cpu.kernels.simd import (
    address_of,
    as_float64,
    first_lane,
    full,
    lane_mask,
    lesser,
    maximum,
    offset_by,
    scalars,
    sum_of_lanes,
    where,
)
from softfuse.cpu.kernels.state import add, empty_sum, field
from softfuse.cpu.kernels.tiles import (
    Row,
    buffer,
    call_routine,
    doubles_at,
    enter_tile,
    fetch,
    group_address,
    integers_at,
    lane_maxima,
    operand_of,
    read_fields,
    read_integer,
    row_max,
    store_record,
    tiles,
)
from softfuse.cpu.structs import (
    ALL_PHASES,
    DRAW,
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
)

SEGMENT = 4
"""The vectors in a segment. A draw picks a tile, then a segment of that tile, then a token."""
WORD, HALF = np.uint64(0xFFFFFFFF), np.uint64(32)


@inline
def _uniform(seed: int, position: int, draw: int) -> float:
    """A Philox4x32-10 random number in [0, 1), equal to `uniform` in reference/philox.py."""
    k0, k1 = np.uint64(seed) & WORD, np.uint64(seed) >> HALF
    c0, c1 = np.uint64(position) & WORD, np.uint64(position) >> HALF
    c2, c3 = np.uint64(draw) & WORD, np.uint64(draw) >> HALF
    for _ in range(10):
        a, b = c0 * np.uint64(0xD2511F53), c2 * np.uint64(0xCD9E8D57)
        c0, c1, c2, c3 = (b >> HALF ^ c1 ^ k0) & WORD, b & WORD, (a >> HALF ^ c3 ^ k1) & WORD, a & WORD
        k0, k1 = k0 + np.uint64(0x9E3779B9), k1 + np.uint64(0xBB67AE85)
    return ((c0 << HALF | c1) >> np.uint64(11)) * 2.0**-53


@inline
def _setting(row: Row, slot: int, otherwise: float) -> float:
    return scalars(read_fields(row, slot))[0] if operand_of(row, slot).size else otherwise


@inline
def _integer_setting(row: Row, slot: int, otherwise: int) -> int:
    return read_integer(row, slot, 0) if operand_of(row, slot).size else otherwise


@inline
def _find_threshold(row: Row) -> None:
    """Fills the row's PARAMS. An invalid row or setting gets a threshold of NaN, which no logit reaches."""
    params, top = scalars(field(row, PARAMS)), first_lane(row_max(row, lane_maxima(row, field(row, MAXIMA), row.tiles)))
    row.top_k, row.top_p = _integer_setting(row, TOP_K, row.top_k), _setting(row, TOP_P, row.top_p)
    params[MAX], params[SCALE], params[THRESHOLD] = (
        top,
        min(max(1.0 / abs(row.temperature), 1 / MAX_FACTOR), MAX_FACTOR),
        LOWEST,
    )
    in_range = (0.0 <= row.temperature < INF) & (0.0 <= row.top_p <= 1.0) & (0.0 <= row.min_p <= 1.0)
    if not in_range or abs(top) == INF:
        params[THRESHOLD] = NAN
    elif row.temperature == 0.0:
        params[THRESHOLD] = top
    elif row.search:
        call_routine(row.search, row, 0, 0.0)


@inline
def _tile_weights(row: Row, tile: int) -> float:
    """Leaves the weights of the tile's tokens in the output's buffer, and returns their sum."""
    params, weights, sum = scalars(field(row, PARAMS)), buffer(row, OUTPUT), empty_sum(row)
    top, scale, threshold, log_min_p = params[MAX], params[SCALE], params[THRESHOLD], log(full(row, row.min_p))
    x, count = candidates(row, UNLISTED, tile, threshold)
    for i in range(count):
        weight = full(row, 0.0)
        if lane_mask(x[i] >= threshold):
            power = (x[i] - top) * scale
            weight = where((x[i] >= threshold) & (power >= log_min_p), exp(power), 0.0)
        weights[i], sum = weight, add(sum, weight, i)
    return first_lane(sum_of_lanes(as_float64(sum[0]) + as_float64(sum[1])))


@inline
def _invert_cdf(weights: Any, count: int, fraction: float) -> tuple[int, float, float]:
    """Finds the weight in which the cumulative sum passes `fraction` of the total.

    Returns its index (-1 if no weight is positive), the fraction of that weight at which this happens, and the total.
    """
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
def _pick_in_tile(row: Row, fraction: float) -> int:
    """Picks a position in the tile that `_tile_weights` last processed: first a segment, and then a token in it.

    The weights are summed again, in float64, so that the rounding error of the tile's sum favours no token.
    """
    weights, count = buffer(row, OUTPUT), (row.size + LANES - 1) // LANES
    sums, segments = doubles_at(address_of(buffer(row, HISTOGRAM))), (count + SEGMENT - 1) // SEGMENT
    for segment in range(segments):
        sum = as_float64(full(row, 0.0))
        for i in range(segment * SEGMENT, lesser(segment * SEGMENT + SEGMENT, count)):
            sum = sum + as_float64(weights[i])
        sums[segment] = first_lane(sum_of_lanes(sum))
    segment, fraction, _ = _invert_cdf(sums, segments, fraction)
    start = segment * SEGMENT * LANES
    return (
        start + _invert_cdf(scalars(offset_by(weights, start)), lesser(row.size - start, SEGMENT * LANES), fraction)[0]
    )


def sample(row: Row, slot: int, fill: float) -> None:
    row.temperature, row.min_p = _setting(row, TEMPERATURE, row.temperature), _setting(row, MIN_P, row.min_p)
    sums = doubles_at(address_of(field(row, SUMS)))
    for tile in tiles(row, 0):
        count = enter_tile(row, tile)
        x, top = fetch(row, INPUT, -INF), full(row, -INF)
        for i in range(count):
            top = maximum(where(x[i] == x[i], x[i], INF), top)
        field(row, MAXIMA)[tile] = top
    if (row.phase == 1) | (row.phase == ALL_PHASES):
        _find_threshold(row)
    for tile in tiles(row, 2):
        sums[tile] = _tile_weights(row, tile)
    if row.phase < 3:
        return

    seed, position = _integer_setting(row, SEED, row.seed), _integer_setting(row, POSITION, row.position)
    uniform = _uniform(seed, position, _integer_setting(row, DRAW, row.draw))
    tile, fraction, sum = _invert_cdf(sums, row.tiles, uniform if row.temperature else 0.0)
    token, logprob, params = -1, full(row, NAN), scalars(field(row, PARAMS))
    if tile >= 0:
        if row.tiles > 1:
            _tile_weights(row, tile)
        at = _pick_in_tile(row, fraction)
        power = (scalars(fetch(row, INPUT, -INF))[at] - params[MAX]) * params[SCALE]
        token, logprob = row.start + at, power - log(full(row, sum)) if row.temperature else full(row, 0.0)
    integers_at(group_address(row, DRAWN))[0], buffer(row, OUTPUT)[0] = token, logprob
    store_record(row, 3)

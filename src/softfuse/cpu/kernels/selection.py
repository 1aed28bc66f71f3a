"""Finds the threshold at which top-k and top-p cut a row, by radix selection instead of a sort.

Each pass builds a histogram, by bit pattern, of the values within a range, and the bin that holds the threshold becomes
the next range. Once the candidates fit a shortlist, the passes read only the shortlist.
A value's weight is exp(scale * (value - maximum)).
"""

from typing import Any

import numpy as np

from softfuse.cpu.kernels.compiler import inline
from softfuse.cpu.kernels.functions import INF, exp, log
from softfuse.cpu.kernels.simd import (
    Vectors,
    address_of,
    as_bits,
    as_float64,
    as_floats,
    first_lane,
    full,
    greater,
    lane_mask,
    lesser,
    lowest_bit,
    maximum,
    offset_by,
    scalars,
    sum_of_lanes,
    where,
)
from softfuse.cpu.kernels.state import field
from softfuse.cpu.kernels.tiles import Row, buffer, doubles_at, enter_tile, fetch
from softfuse.cpu.structs import BINS, HISTOGRAM, INPUT, LANES, LISTED, OUTPUT, SHORTLIST

MAXIMA, SUMS, PARAMS = range(3)
"""The fields of sampling's state: each tile's lane maxima, each tile's weight in float64, and the row's PARAMS."""
MAX, SCALE, THRESHOLD = range(3)
"""The indices within PARAMS of the row's maximum, 1 / temperature, and the smallest logit that is kept."""
LOWEST = float(np.finfo(np.float32).min)
UNLISTED = -1
"""The value of `listed`, the shortlist's length, when there is no shortlist and the row itself must be read."""


@inline
def _ordered_key(x: float) -> Any:
    """Maps a float to an integer that sorts in the same order, with -0 equal to 0."""
    bits = np.int64(as_bits(np.float32(x) + np.float32(0)))
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@inline
def _key_to_float(key: int) -> float:
    return as_floats(np.int32(key ^ (key >> 31 & 0x7FFFFFFF)))


@inline
def candidates(row: Row, listed: int, tile: int, threshold: float) -> tuple[Vectors, int]:
    """A tile's vectors and their number, which is 0 if no value in the tile reaches `threshold`.

    If there is a shortlist, of `listed` values, it stands in for tile 0 and the other tiles are empty.
    """
    if listed != UNLISTED:
        return buffer(row, LISTED), 0 if tile else (listed + LANES - 1) // LANES
    if not lane_mask(field(row, MAXIMA)[tile] >= threshold):
        return buffer(row, LISTED), 0
    count = enter_tile(row, tile)
    return fetch(row, INPUT, -INF), count


@inline
def _shortlist(row: Row, threshold: float) -> int:
    """Shortlists the values that reach `threshold`, and returns their number, or UNLISTED if they do not fit."""
    chosen, listed = scalars(buffer(row, LISTED)), 0
    for tile in range(row.tiles):
        x, count = candidates(row, UNLISTED, tile, threshold)
        for i in range(count):
            lanes = lane_mask(x[i] >= threshold)
            if lanes and listed + LANES > SHORTLIST:
                return UNLISTED
            while lanes:
                chosen[listed] = scalars(x)[i * LANES + lowest_bit(lanes)]
                listed, lanes = listed + 1, lanes & lanes - 1
    for position in range(listed, (listed + LANES - 1) // LANES * LANES):
        chosen[position] = -INF
    return listed


@inline
def _radix_select(row: Row, listed: int, threshold: float, need: float, by_weight: bool) -> float:
    """The largest value such that the count, or the weight, of the values at or above it reaches `need`.

    Only values that reach `threshold` take part. If they fall short of `need`, the result is `threshold`.
    """
    top, scale = scalars(field(row, PARAMS))[MAX], scalars(field(row, PARAMS))[SCALE]
    sums, weights = doubles_at(address_of(buffer(row, HISTOGRAM))), buffer(row, OUTPUT)
    bins = BINS if listed == UNLISTED else greater(listed // 2, 16)
    low, high, weights[0] = _ordered_key(threshold), _ordered_key(top), full(row, 1.0)
    while low < high:
        shift = 0
        while high - low >> shift >= bins:
            shift += 1
        bin, least, most = high - low >> shift, _key_to_float(low), full(row, _key_to_float(high))
        for each in range(bin + 1):
            sums[each] = 0.0
        for tile in range(row.tiles):
            x, count = candidates(row, listed, tile, least)
            for i in range(count):
                lanes = lane_mask((x[i] >= least) & (most >= x[i]))
                if lanes and by_weight:
                    weights[0] = exp((x[i] - top) * scale)
                while lanes:
                    lane, lanes = lowest_bit(lanes), lanes & lanes - 1
                    key = _ordered_key(scalars(x)[i * LANES + lane])
                    if low <= key <= high:
                        sums[key - low >> shift] += scalars(weights)[lane]
        while bin >= 0 and sums[bin] < need:
            need, bin = need - sums[bin], bin - 1
        if bin < 0:
            break
        low, high = low + (bin << shift), lesser(low + (bin + 1 << shift) - 1, high)
    return _key_to_float(low)


@inline
def _list_maxima(row: Row) -> int:
    """Shortlists the maxima of about 4 * k disjoint parts of the row, and returns their number.

    They are values of the row, so their k-th largest is a lower bound on the row's k-th largest.
    """
    chosen, slots, slot = buffer(row, LISTED), lesser(4 * row.top_k // LANES + 1, SHORTLIST // LANES), 0
    for i in range(slots):
        chosen[i] = full(row, -INF)
    for tile in range(row.tiles):
        x, count = offset_by(field(row, MAXIMA), tile * LANES), 1
        if row.tiles < slots:
            x, count = candidates(row, UNLISTED, tile, LOWEST)
        for i in range(count):
            chosen[slot], slot = maximum(x[i], chosen[slot]), slot + 1 if slot + 1 < slots else 0
    return slots * LANES


@inline
def _total_weight(row: Row, listed: int, threshold: float) -> float:
    top, scale, sum = scalars(field(row, PARAMS))[MAX], scalars(field(row, PARAMS))[SCALE], as_float64(full(row, 0.0))
    for tile in range(row.tiles):
        x, count = candidates(row, listed, tile, threshold)
        for i in range(count):
            sum = sum + as_float64(where(x[i] >= threshold, exp((x[i] - top) * scale), 0.0))
    return first_lane(sum_of_lanes(sum))


def search(row: Row, slot: int, fill: float) -> None:
    """Sets THRESHOLD to the smallest logit that top-k and then top-p keep.

    Step 0 finds a lower bound for top-k, step 1 applies top-k, and step 2 applies top-p.
    """
    params, threshold, listed = scalars(field(row, PARAMS)), first_lane(full(row, LOWEST)), UNLISTED
    has_top_k = 0 < row.top_k < row.width
    for step in range(0 if has_top_k else 2, 3 if row.top_p < 1.0 else 2):
        need = np.float64(row.top_k)
        if step == 0:
            listed = _list_maxima(row)
        elif step == 2:
            weight = _total_weight(row, listed, threshold)
            # A lower bound for top-p: all the values below this exponent together weigh less than top-p leaves out.
            power = first_lane(log(full(row, 0.5 * (1.0 - row.top_p) * weight / row.width)))
            need = max(row.top_p * weight, np.float64(0.5))  # The maximum weighs 1, and is kept even by a top_p of 0.
            threshold = max(threshold, params[MAX] + power / params[SCALE])
        if step == 1 or listed == UNLISTED:
            listed = _shortlist(row, threshold)
        threshold = _radix_select(row, listed, threshold, need, step == 2)
    params[THRESHOLD] = threshold

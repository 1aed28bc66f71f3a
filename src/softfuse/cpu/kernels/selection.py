"""Where top-k and top-p cut a row, found without a sort.

A round adds up the values of a bracket in a histogram of their bits, and the bin that holds the cut is the next
bracket. Once the candidates fit a shortlist, the rounds look at that alone.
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
    flat,
    from_value,
    full,
    greater,
    lesser,
    lowest_bit,
    maximum,
    sum_of_lanes,
    true_lanes,
    where,
)
from softfuse.cpu.kernels.state import field
from softfuse.cpu.kernels.tiles import Row, buffer, doubles_at, enter, fetch
from softfuse.cpu.records import BINS, HISTOGRAM, INPUT, LANES, LISTED, OUTPUT, SHORTLIST

MAXIMA, SUMS, CUT = range(3)
"""The fields of the state: each lane's maximum in each tile, each tile's weight as a float64, and the row's numbers."""
TOP, SCALE, FLOOR = range(3)
"""Those numbers."""
LOWEST = float(np.finfo(np.float32).min)
UNLISTED = -1


@inline
def _key(x: float) -> Any:
    """Integers in the order of the floats, with -0 as 0."""
    bits = np.int64(as_bits(np.float32(x) + np.float32(0)))
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@inline
def _value(key: int) -> float:
    return as_floats(np.int32(key ^ (key >> 31 & 0x7FFFFFFF)))


@inline
def candidates(row: Row, listed: int, tile: int, floor: float) -> tuple[Vectors, int]:
    """The vectors of a tile that has a value of at least `floor`. A shortlist of `listed` values is the only tile."""
    if listed != UNLISTED:
        return buffer(row, LISTED), 0 if tile else (listed + LANES - 1) // LANES
    if not true_lanes(field(row, MAXIMA)[tile] >= floor):
        return buffer(row, LISTED), 0
    count = enter(row, tile)
    return fetch(row, INPUT, -INF), count


@inline
def _shortlist(row: Row, floor: float) -> int:
    """How many values are at least `floor`, or UNLISTED if they do not fit."""
    chosen, listed = flat(buffer(row, LISTED)), 0
    for tile in range(row.tiles):
        x, count = candidates(row, UNLISTED, tile, floor)
        for i in range(count):
            lanes = true_lanes(x[i] >= floor)
            if lanes and listed + LANES > SHORTLIST:
                return UNLISTED
            while lanes:
                chosen[listed] = flat(x)[i * LANES + lowest_bit(lanes)]
                listed, lanes = listed + 1, lanes & lanes - 1
    for position in range(listed, (listed + LANES - 1) // LANES * LANES):
        chosen[position] = -INF
    return listed


@inline
def _cut(row: Row, listed: int, floor: float, need: float, weighs: bool) -> float:
    """The largest value at which the count, or the weight, from the top down reaches `need`. Or else `floor`."""
    top, scale = flat(field(row, CUT))[TOP], flat(field(row, CUT))[SCALE]
    sums, weights = doubles_at(address_of(buffer(row, HISTOGRAM))), buffer(row, OUTPUT)
    bins = BINS if listed == UNLISTED else greater(listed // 2, 16)
    low, high, weights[0] = _key(floor), _key(top), full(row, 1.0)
    while low < high:
        shift = 0
        while high - low >> shift >= bins:
            shift += 1
        bin, least, most = high - low >> shift, _value(low), full(row, _value(high))
        for each in range(bin + 1):
            sums[each] = 0.0
        for tile in range(row.tiles):
            x, count = candidates(row, listed, tile, least)
            for i in range(count):
                lanes = true_lanes((x[i] >= least) & (most >= x[i]))
                if lanes and weighs:
                    weights[0] = exp((x[i] - top) * scale)
                while lanes:
                    lane, lanes = lowest_bit(lanes), lanes & lanes - 1
                    key = _key(flat(x)[i * LANES + lane])
                    if low <= key <= high:
                        sums[key - low >> shift] += flat(weights)[lane]
        while bin >= 0 and sums[bin] < need:
            need, bin = need - sums[bin], bin - 1
        if bin < 0:
            break
        low, high = low + (bin << shift), lesser(low + (bin + 1 << shift) - 1, high)
    return _value(low)


@inline
def _list_maxima(row: Row) -> int:
    """Those of a few times k parts of the row. They are values of it, so its k-th largest is no smaller than theirs."""
    chosen, slots, slot = buffer(row, LISTED), lesser(4 * row.top_k // LANES + 1, SHORTLIST // LANES), 0
    for i in range(slots):
        chosen[i] = full(row, -INF)
    for tile in range(row.tiles):
        x, count = from_value(field(row, MAXIMA), tile * LANES), 1
        if row.tiles < slots:
            x, count = candidates(row, UNLISTED, tile, LOWEST)
        for i in range(count):
            chosen[slot], slot = maximum(x[i], chosen[slot]), slot + 1 if slot + 1 < slots else 0
    return slots * LANES


@inline
def _weight(row: Row, listed: int, floor: float) -> float:
    top, scale, sum = flat(field(row, CUT))[TOP], flat(field(row, CUT))[SCALE], as_float64(full(row, 0.0))
    for tile in range(row.tiles):
        x, count = candidates(row, listed, tile, floor)
        for i in range(count):
            sum = sum + as_float64(where(x[i] >= floor, exp((x[i] - top) * scale), 0.0))
    return first_lane(sum_of_lanes(sum))


def search(row: Row, slot: int, fill: float) -> None:
    """Sets the floor: the smallest logit that top-k, and then top-p, keep."""
    numbers, floor, listed = flat(field(row, CUT)), first_lane(full(row, LOWEST)), UNLISTED
    counts = 0 < row.top_k < row.width
    for step in range(0 if counts else 2, 3 if row.top_p < 1.0 else 2):
        need = np.float64(row.top_k)
        if step == 0:
            listed = _list_maxima(row)
        elif step == 2:
            weight = _weight(row, listed, floor)
            # All the values below this one together weigh less than what top-p leaves out.
            power = first_lane(log(full(row, 0.5 * (1.0 - row.top_p) * weight / row.width)))
            need = max(row.top_p * weight, np.float64(0.5))  # The maximum weighs 1, and is kept even by a top_p of 0.
            floor = max(floor, numbers[TOP] + power / numbers[SCALE])
        if step == 1 or listed == UNLISTED:
            listed = _shortlist(row, floor)
        floor = _cut(row, listed, floor, need, step == 2)
    numbers[FLOOR] = floor

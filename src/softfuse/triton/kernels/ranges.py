"""Which tile a program owns, and which tiles of the other sequence it visits.

The other sequence is the keys for a program that owns queries, and the queries for one that owns keys. A range is four
tile indices, (start, inner_start, inner_stop, stop). Tiles outside [start, stop) are fully masked, and are skipped.
Tiles in [inner_start, inner_stop) are the interior, which needs no masking. The rest are edge tiles.
"""

import triton
import triton.language as tl

from softfuse.triton.kernels.memory import address

SCAN_TILES = tl.constexpr(2)
"""How many tiles of a mask `softfuse_mask_spans` reads at a time."""


@triton.jit
def locate_program(batch: tl.tensor, heads: tl.tensor, tiles: tl.tensor, together: tl.tensor) -> tl.tuple:
    """Maps the program id to (batch, head, tile).

    Heads run in groups of `together`, whose operands fit in the L2 cache. The heads of a group advance through their
    tiles side by side.
    """
    first = tl.program_id(0) // (tiles * together) * together
    index_in_group, group_size = tl.program_id(0) - first * tiles, tl.minimum(together, batch * heads - first)
    head = first + index_in_group % group_size
    return head // heads, head % heads, index_in_group // group_size


@triton.jit
def tile_range(place: tl.tuple, band: tl.tuple, others: tl.tensor, spans: tl.tuple, C: tl.tuple) -> tl.tuple:
    """Returns the range of tiles to visit.

    With `band` = (low, high), owned row i pairs with rows i + low to i + high of the other sequence, which has `others`
    rows. `spans`, if given, holds the ranges that `softfuse_mask_spans` found in a boolean mask.
    """
    batch, head, first, count = place
    low, high = band
    last = tl.minimum(first + C.BLOCK_M, count) - 1
    start = tl.maximum(first + low, 0) // C.BLOCK_N
    inner_start = tl.cdiv(tl.maximum(last + low, 0), C.BLOCK_N)
    inner_stop = tl.minimum(tl.maximum(first + high + 1, 0), others) // C.BLOCK_N
    stop = tl.cdiv(tl.minimum(tl.maximum(last + high + 1, 0), others), C.BLOCK_N)
    if spans is not None:
        span = address(spans, batch, head, first // C.BLOCK_M, 0)
        start, inner_start = tl.maximum(start, tl.load(span)), tl.maximum(inner_start, tl.load(span + 1))
        inner_stop, stop = tl.minimum(inner_stop, tl.load(span + 2)), tl.minimum(stop, tl.load(span + 3))
    elif C.masked:
        inner_stop = inner_start
    stop = tl.maximum(stop, start)
    inner_start = tl.minimum(tl.maximum(inner_start, start), stop)
    return start, inner_start, tl.minimum(tl.maximum(inner_stop, inner_start), stop), stop


@triton.jit
def tile_count(tiles: tl.tuple, EDGE: tl.constexpr) -> tl.tensor:
    start, inner_start, inner_stop, stop = tiles
    count = inner_stop - inner_start
    if EDGE:
        count = stop - start - count
    return count


@triton.jit
def nth(tiles: tl.tuple, n: tl.tensor, EDGE: tl.constexpr) -> tl.tensor:
    """Returns the index of the range's n-th edge tile (if EDGE) or n-th interior tile."""
    start, inner_start, inner_stop, _ = tiles
    tile = inner_start + n
    if EDGE:
        tile = start + n + tl.where(start + n < inner_start, 0, inner_stop - inner_start)
    return tile


@triton.jit
def in_band(place: tl.tuple, band: tl.tuple, start: tl.tensor, others: tl.tensor, C: tl.tuple) -> tl.tensor:
    """Returns which entries of a score tile lie in the band. Its columns are the other sequence's rows from `start`."""
    rows, columns = place[2] + tl.arange(0, C.BLOCK_M)[:, None], tl.arange(0, C.BLOCK_N)[None, :]
    last = tl.where(rows < place[3], tl.minimum(rows + band[1], others - 1), -1)
    return (columns >= rows + band[0] - start) & (columns <= last - start)


@triton.jit(do_not_specialize=["heads"])
def softfuse_mask_spans(
    mask: tl.tuple, spans: tl.tuple, heads: int, rows: int, columns: int, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> None:
    """Finds the range for each BLOCK_M rows of a boolean mask, reading it once for all the heads that share it."""
    tiles = tl.cdiv(rows, BLOCK_M)
    batch, head, tile = tl.program_id(0) // tiles // heads, tl.program_id(0) // tiles % heads, tl.program_id(0) % tiles
    own = tile * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    count = tl.cdiv(columns, BLOCK_N)
    start, inner_start, inner_stop, stop, full_count = count, count, 0, 0, 0
    for first in range(0, count, SCAN_TILES):
        others = first * BLOCK_N + tl.arange(0, SCAN_TILES * BLOCK_N)[None, :]
        kept = tl.load(address(mask, batch, head, own, others), (own < rows) & (others < columns), 0) != 0
        kept = tl.sum(tl.sum(kept.to(tl.int32), 0).reshape(SCAN_TILES, BLOCK_N), 1)
        full, numbers = kept == tl.sum((own < rows).to(tl.int32)) * BLOCK_N, first + tl.arange(0, SCAN_TILES)
        start = tl.minimum(start, tl.min(tl.where(kept > 0, numbers, count)))
        stop = tl.maximum(stop, tl.max(tl.where(kept > 0, numbers + 1, 0)))
        inner_start = tl.minimum(inner_start, tl.min(tl.where(full, numbers, count)))
        inner_stop = tl.maximum(inner_stop, tl.max(tl.where(full, numbers + 1, 0)))
        full_count += tl.sum(full.to(tl.int32))
    span = address(spans, batch, head, tile, 0)
    tl.store(span, start)
    tl.store(span + 1, inner_start)
    tl.store(span + 2, tl.where(inner_stop - inner_start == full_count, inner_stop, 0))
    tl.store(span + 3, stop)

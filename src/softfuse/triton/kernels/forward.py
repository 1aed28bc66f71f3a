"""The forward pass (prefill). A program owns BLOCK_M queries, and merges in BLOCK_N keys at a time."""

import triton
import triton.language as tl

from softfuse.triton.arguments import Sizes
from softfuse.triton.kernels.cache import find_pages, finish_state, gather, load_queries
from softfuse.triton.kernels.memory import load_block, load_tile, to_registers
from softfuse.triton.kernels.ranges import in_band, nth, tile_count, tile_range
from softfuse.triton.kernels.scores import apply_mask, scale_and_cap
from softfuse.triton.kernels.sequences import count_turns, locate
from softfuse.triton.kernels.state import INF, store_results
from softfuse.triton.kernels.step import absorb_values, initial_state, key_products, may_have_leaked, without_non_finite


@triton.jit
def _positions(start: tl.tensor, first: tl.tensor, sequence: tl.tuple, C: tl.tuple, EDGE: tl.constexpr) -> tl.tensor:
    """Returns the positions of a tile of paged keys, for the queries from `first` on.

    A key that none of these queries attends to may have no page. Its row repeats the nearest key that one of them does.
    """
    positions = start + tl.arange(0, C.BLOCK_N)[:, None]
    if EDGE:
        last = tl.minimum(first + C.BLOCK_M, sequence.queries) - 1
        positions = tl.minimum(tl.maximum(positions, first + sequence.low), last + sequence.high)
    return positions.to(tl.uint32)


@triton.jit
def _attend(
    state: tl.tuple, bad_page: tl.tensor, work: tl.tuple, C: tl.tuple, EDGE: tl.constexpr, NAN_SAFE: tl.constexpr
) -> tl.tuple:
    """Merges the edge tiles (if EDGE) or the interior tiles into `state`, and notes any page outside the cache."""
    q, factor, key, value, table, pages, mask, place, tiles, sequence, scaling = work
    batch, head, first, _ = place
    for n in tl.range(tile_count(tiles, EDGE), num_stages=1 if NAN_SAFE or (EDGE and not C.masked) else C.stages):
        start = nth(tiles, n, EDGE) * C.BLOCK_N
        if table is None:
            other = (sequence.key_batch, head // C.group, start, sequence.keys)
            k, v = load_tile(key, other, C.BLOCK_N, C.dim), load_tile(value, other, C.BLOCK_N, C.value_dim)
        else:
            positions = _positions(start, first, sequence, C, EDGE)
            page, slot, bad_page = find_pages(table, pages, sequence.key_batch, positions, bad_page, C)
            k, v = gather(key, value, (page, head // C.group, slot), tl.full([1, 1], True, tl.int1), C)
        scores, _slope = scale_and_cap(key_products(q, k, C) * factor, scaling)
        if NAN_SAFE:
            scores, v = without_non_finite(scores, v, C)
        if EDGE:
            keep = in_band(place, (sequence.low, sequence.high), start, sequence.keys, C)
            if C.masked:
                ends = (sequence.queries, sequence.keys)
                entries = load_block(mask, (batch, head, first, start), ends, C.BLOCK_M, C.BLOCK_N)
                scores, keep = apply_mask(scores, keep, entries)
            scores = tl.where(keep, scores, -INF)
        state = absorb_values(state, scores, v, q, scaling.unit, C)
    return state, bad_page


@triton.jit
def _write_output(owned: tl.tuple, inputs: tl.tuple, cache: tl.tuple, results: tl.tuple, C: tl.tuple) -> None:
    """Computes and stores the results of one tile of queries."""
    sequence, head, first = owned
    query, key, value, mask, spans, sinks, scaling = inputs
    table, pages, scales = cache
    place, rows = (sequence.query_batch, head, first, sequence.queries), first + tl.arange(0, C.BLOCK_M)
    live, tiles = rows < sequence.queries, tile_range(place, (sequence.low, sequence.high), sequence.keys, spans, C)
    if table is None:
        q, factor = load_tile(query, place, C.BLOCK_M, C.dim), 1.0
    else:
        q, factor = load_queries(query, (place[0], head, rows[:, None]), live[:, None], scales, head // C.group, C)
    work = (to_registers(q, C), factor, key, value, table, pages, mask, place, tiles, sequence, scaling)

    state, bad_page = _attend(initial_state(C), tl.zeros([C.BLOCK_N, 1], tl.int32), work, C, True, False)
    if may_have_leaked(state, C):  # Only an edge tile masks anything, so redo those.
        state, bad_page = _attend(initial_state(C), bad_page, work, C, True, True)
    state, bad_page = _attend(state, bad_page, work, C, False, False)

    if table is not None:
        state = finish_state(state, sequence.is_overlong | (tl.max(bad_page) > 0), scales, head // C.group, C)
    at = (place[0], head + 0 * rows, rows, live)
    store_results(results, state, sinks, at, scaling.unit, C.value_dim, sequence.is_real)


@triton.jit(do_not_specialize=["pages", "few", *Sizes._fields])
def softfuse_attention(
    query: tl.tuple, key: tl.tuple, value: tl.tuple, mask: tl.tuple, spans: tl.tuple,
    sinks: tl.tuple, results: tl.tuple, table: tl.tuple, lengths: tl.tuple, scales: tl.tuple, pages: int, few: int,
    boundaries: tl.tuple, batch: int, heads: int, queries: int, keys: int, low: int, high: int, together: int,
    scaling: tl.tuple, C: tl.tuple,
) -> None:  # fmt: skip
    """With a block `table`, the sequences that have at most `few` queries are left to the decode kernel."""
    # See the package's docstring.
    scales, results = (scales[0], scales[1], scales[2]), (results[0], results[1], results[2])
    if C.ragged:
        boundaries = boundaries[0], boundaries[1]
    inputs = (query, key, value, mask, spans, sinks, scaling)
    sizes, turns = count_turns(Sizes(batch, heads, queries, keys, low, high, together), boundaries, False, C)
    for turn in tl.range(turns, num_stages=1, disable_licm=True):
        sequence, head, first = locate(sizes, boundaries, lengths, turn, False, C)
        has_work = first < sequence.queries if C.ragged else True
        if C.ragged and table is not None:
            has_work &= ~sequence.is_real | (sequence.queries > few)
        if has_work:
            _write_output((sequence, head, first), inputs, (table, pages, scales), results, C)

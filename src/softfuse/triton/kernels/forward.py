"""The forward pass (prefill). A program owns BLOCK_M queries, and merges in BLOCK_N keys at a time."""

import triton
import triton.language as tl

from softfuse.triton.arguments import Sizes
from softfuse.triton.kernels.memory import has_non_finite, is_finite, load_block, load_tile, to_registers
from softfuse.triton.kernels.ranges import in_band, locate_program, nth, tile_count, tile_range
from softfuse.triton.kernels.scores import apply_mask, scale_and_cap
from softfuse.triton.kernels.state import INF, absorb, empty, product, store_results


@triton.jit
def _attend(state: tl.tuple, work: tl.tuple, C: tl.tuple, EDGE: tl.constexpr, NAN_SAFE: tl.constexpr) -> tl.tuple:
    """Merges the edge tiles (if EDGE) or the interior tiles into `state`.

    NAN_SAFE zeroes each value row that is not finite, so that it cannot leak through a masked score. That key's scores
    become +inf, so that a query that does attend to it still gets NaN.
    """
    q, key, value, mask, place, tiles, sizes, scaling = work
    batch, head, first, _ = place
    for n in tl.range(tile_count(tiles, EDGE), num_stages=1 if NAN_SAFE or (EDGE and not C.masked) else C.stages):
        start = nth(tiles, n, EDGE) * C.BLOCK_N
        other = (batch, head // C.group, start, sizes.keys)
        k, v = load_tile(key, other, C.BLOCK_N, C.dim), load_tile(value, other, C.BLOCK_N, C.value_dim)
        scores, _slope = scale_and_cap(product(q, k.T), scaling)
        if NAN_SAFE:
            finite = tl.min(is_finite(v).to(tl.int32), 1) == 1
            scores, v = tl.where(finite[None, :], scores, INF), tl.where(finite[:, None], v, tl.zeros_like(v))
        if EDGE:
            keep = in_band(place, (sizes.low, sizes.high), start, sizes.keys, C)
            if C.masked:
                entries = load_block(
                    mask, (batch, head, first, start), (sizes.queries, sizes.keys), C.BLOCK_M, C.BLOCK_N
                )
                scores, keep = apply_mask(scores, keep, entries)
            scores = tl.where(keep, scores, -INF)
        state = absorb(state, scores, v, scaling.unit)
    return state


@triton.jit(do_not_specialize=Sizes._fields)
def softfuse_attention(
    query: tl.tuple, key: tl.tuple, value: tl.tuple, mask: tl.tuple, spans: tl.tuple,
    sinks: tl.tuple, results: tl.tuple,
    batch: int, heads: int, queries: int, keys: int, low: int, high: int, together: int,
    scaling: tl.tuple, C: tl.tuple,
) -> None:  # fmt: skip
    sizes, count = Sizes(batch, heads, queries, keys, low, high, together), tl.cdiv(queries, C.BLOCK_M)
    batch, head, tile = locate_program(batch, heads, count, together)
    # With a causal mask the last queries have the most work, so they start first.
    first = (count - 1 - tile) * C.BLOCK_M
    place = (batch, head, first, queries)
    tiles = tile_range(place, (low, high), keys, spans, C)
    work = (to_registers(load_tile(query, place, C.BLOCK_M, C.dim), C), key, value, mask, place, tiles, sizes, scaling)

    state = _attend(empty(C.BLOCK_M, C.value_dim), work, C, True, False)
    if has_non_finite(state[2]):  # A masked NaN may have leaked through 0 * NaN, so redo the edge tiles.
        state = _attend(empty(C.BLOCK_M, C.value_dim), work, C, True, True)
    state = _attend(state, work, C, False, False)

    rows = first + tl.arange(0, C.BLOCK_M)
    store_results(results, state, sinks, (batch, head + 0 * rows, rows, rows < queries), scaling.unit, C.value_dim)

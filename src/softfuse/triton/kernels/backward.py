"""The backward pass, which recomputes the probabilities one tile at a time.

One kernel owns queries and computes dQ, and a second owns keys and computes dK and dV. So each sum has one owner and a
fixed order. The first kernel saves three `terms` per query for the second: the maximum score, the base-2 logarithm of
the softmax denominator, and `mean`, the probability-weighted mean of dP (FlashAttention's D) minus any upstream
gradient of the logsumexp.
"""

import triton
import triton.language as tl

from softfuse.triton.arguments import Sizes
from softfuse.triton.kernels.memory import (
    address,
    has_non_finite,
    is_finite,
    load_block,
    load_tile,
    padded,
    store_tile,
    to_registers,
)
from softfuse.triton.kernels.ranges import in_band, nth, tile_count, tile_range
from softfuse.triton.kernels.scores import apply_mask, scale_and_cap
from softfuse.triton.kernels.sequences import count_turns, locate
from softfuse.triton.kernels.state import LOG2_E, product


@triton.jit
def _probabilities(scores: tl.tensor, maximum: tl.tensor, log_total: tl.tensor, unit: tl.tensor) -> tl.tensor:
    return tl.exp2(tl.fma(scores - maximum, unit * LOG2_E, -log_total))


@triton.jit
def _over_keys(dq: tl.tensor, work: tl.tuple, C: tl.tuple, EDGE: tl.constexpr, NAN_SAFE: tl.constexpr) -> tl.tensor:
    """Adds the edge tiles (if EDGE) or the interior tiles to `dq`. NAN_SAFE zeroes non-finite keys in dS @ K."""
    q, do, terms, key, value, mask, place, tiles, sequence, scaling = work
    maximum, log_total, mean = terms
    batch, head, first, _ = place
    for n in tl.range(tile_count(tiles, EDGE), num_stages=1 if NAN_SAFE or (EDGE and not C.masked) else C.stages):
        start = nth(tiles, n, EDGE) * C.BLOCK_N
        other = (sequence.key_batch, head // C.group, start, sequence.keys)
        k, v = load_tile(key, other, C.BLOCK_N, C.dim), load_tile(value, other, C.BLOCK_N, C.value_dim)
        products, dp = product(q, k.T), product(do, v.T)
        scores, slope = scale_and_cap(products, scaling)
        if EDGE:
            keep = in_band(place, (sequence.low, sequence.high), start, sequence.keys, C)
            if C.masked:
                entries = load_block(
                    mask, (batch, head, first, start), (sequence.queries, sequence.keys), C.BLOCK_M, C.BLOCK_N
                )
                scores, keep = apply_mask(scores, keep, entries)
        ds = _probabilities(scores, maximum[:, None], log_total[:, None], scaling.unit) * (dp - mean[:, None]) * slope
        if EDGE:
            ds = tl.where(keep, ds, 0.0)
        if NAN_SAFE:
            k = tl.where(is_finite(k), k, tl.zeros_like(k))
        dq = product(ds, k, dq)
    return dq


@triton.jit
def _write_query_gradient(owned: tl.tuple, inputs: tl.tuple, saved: tl.tuple, results: tl.tuple, C: tl.tuple) -> None:
    """Computes and stores dQ and the terms for one tile of queries."""
    sequence, head, first = owned
    query, key, value, grad, mask, spans, scaling = inputs
    output, record, grad_lse = saved
    grad_query, terms = results
    batch, queries = sequence.query_batch, sequence.queries
    place, rows = (batch, head, first, queries), first + tl.arange(0, C.BLOCK_M)
    q, do = load_tile(query, place, C.BLOCK_M, C.dim), load_tile(grad, place, C.BLOCK_M, C.value_dim)

    maximum = tl.load(address(record, batch, head, rows, 0), rows < queries, 0.0)
    log_total = tl.load(address(record, batch, head, rows, 1), rows < queries, 0.0)
    mean = tl.sum(load_tile(output, place, C.BLOCK_M, C.value_dim).to(tl.float32) * do.to(tl.float32), 1)
    if grad_lse is not None:
        mean -= tl.load(address(grad_lse, batch, head, rows, 0), rows < queries, 0.0)
    stored = rows < queries if C.ragged else None  # A dense sequence's terms are padded to whole tiles.
    tl.store(address(terms, batch, head, 0, rows), maximum, stored)
    tl.store(address(terms, batch, head, 1, rows), log_total, stored)
    tl.store(address(terms, batch, head, 2, rows), mean, stored)

    tiles = tile_range(place, (sequence.low, sequence.high), sequence.keys, spans, C)
    q, do = to_registers(q, C), to_registers(do, C)
    work = (q, do, (maximum, log_total, mean), key, value, mask, place, tiles, sequence, scaling)
    zeros = tl.zeros([C.BLOCK_M, padded(C.dim)], tl.float32)
    dq = _over_keys(zeros, work, C, True, False)
    if has_non_finite(dq):  # A masked NaN may have leaked through 0 * NaN, so redo the edge tiles.
        dq = _over_keys(zeros, work, C, True, True)
    # Without this check the loop might run zero times, and ptxas would then serialise the matrix products.
    if tile_count(tiles, False) > 0:
        dq = _over_keys(dq, work, C, False, False)
    store_tile(grad_query, place, dq * scaling.scale, C.dim)


@triton.jit(do_not_specialize=Sizes._fields)
def softfuse_attention_queries(
    query: tl.tuple, key: tl.tuple, value: tl.tuple, grad: tl.tuple, mask: tl.tuple, spans: tl.tuple,
    saved: tl.tuple, results: tl.tuple,
    boundaries: tl.tuple, batch: int, heads: int, queries: int, keys: int, low: int, high: int, together: int,
    scaling: tl.tuple, C: tl.tuple,
) -> None:  # fmt: skip
    saved, results = (saved[0], saved[1], saved[2]), (results[0], results[1])  # See the package's docstring.
    if C.ragged:
        boundaries = boundaries[0], boundaries[1]
    inputs = (query, key, value, grad, mask, spans, scaling)
    sizes, turns = count_turns(Sizes(batch, heads, queries, keys, low, high, together), boundaries, False, C)
    for turn in tl.range(turns, num_stages=1, disable_licm=True):
        sequence, head, first = locate(sizes, boundaries, None, turn, False, C)
        if not C.ragged or first < sequence.queries:
            _write_query_gradient((sequence, head, first), inputs, saved, results, C)


@triton.jit
def _over_queries(sums: tl.tuple, work: tl.tuple, C: tl.tuple, EDGE: tl.constexpr, NAN_SAFE: tl.constexpr) -> tl.tuple:
    """Adds the edge tiles (if EDGE) or the interior tiles to (dk, dv), for every query head of the group.

    The scores are transposed here: a key is a row and a query is a column. NAN_SAFE treats every tile as an edge tile,
    and zeroes non-finite queries in the product for dk.
    """
    dk, dv = sums
    k, v, query, grad, terms, mask, place, tiles, sequence, scaling = work
    batch, key_head, first = sequence.query_batch, place[1], place[2]
    if NAN_SAFE:
        tiles = (tiles[0], tiles[0], tiles[0], tiles[3])
    for n in tl.range(
        tile_count(tiles, EDGE) * C.group, num_stages=1 if NAN_SAFE or (EDGE and not C.masked) else C.stages
    ):
        tile = n // C.group
        head, start = (key_head - tile) * C.group + n, nth(tiles, tile, EDGE) * C.BLOCK_N
        other = (batch, head, start, sequence.queries)
        q, do = load_tile(query, other, C.BLOCK_N, C.dim), load_tile(grad, other, C.BLOCK_N, C.value_dim)
        ends = (3, sequence.queries if C.ragged else start + C.BLOCK_N)
        maximum = load_block(terms, (batch, head, 0, start), ends, 1, C.BLOCK_N)
        log_total = load_block(terms, (batch, head, 1, start), ends, 1, C.BLOCK_N)
        mean = load_block(terms, (batch, head, 2, start), ends, 1, C.BLOCK_N)
        scores, slope = scale_and_cap(product(k, q.T), scaling)
        if EDGE:
            keep = in_band(place, (-sequence.high, -sequence.low), start, sequence.queries, C)
            if C.masked:
                entries = load_block(
                    mask, (batch, head, start, first), (sequence.queries, sequence.keys), C.BLOCK_N, C.BLOCK_M
                )
                scores, keep = apply_mask(scores, keep, entries.T)
        p = _probabilities(scores, maximum, log_total, scaling.unit)
        if EDGE:
            p = tl.where(keep, p, 0.0)
        dv = product(p, do, dv)
        ds = p * (product(v, do.T) - mean) * slope
        if EDGE:
            ds = tl.where(keep, ds, 0.0)
        if NAN_SAFE:
            q = tl.where(is_finite(q), q, tl.zeros_like(q))
        dk = product(ds, q, dk)
    return dk, dv


@triton.jit
def _write_key_gradients(owned: tl.tuple, inputs: tl.tuple, results: tl.tuple, C: tl.tuple) -> None:
    """Computes and stores dK and dV for one tile of keys."""
    sequence, key_head, first = owned
    query, key, value, grad, mask, spans, terms, scaling = inputs
    grad_key, grad_value = results
    place = (sequence.key_batch, key_head, first, sequence.keys)
    k, v = load_tile(key, place, C.BLOCK_M, C.dim), load_tile(value, place, C.BLOCK_M, C.value_dim)
    tiles = tile_range(place, (-sequence.high, -sequence.low), sequence.queries, spans, C)
    work = (to_registers(k, C), to_registers(v, C), query, grad, terms, mask, place, tiles, sequence, scaling)
    sums = (tl.zeros([C.BLOCK_M, padded(C.dim)], tl.float32), tl.zeros([C.BLOCK_M, padded(C.value_dim)], tl.float32))
    # The interior tiles go first. In the other order, ptxas would serialise the matrix products.
    dk, dv = _over_queries(_over_queries(sums, work, C, False, False), work, C, True, False)
    # If a gradient is not wanted, its result is None and the compiler removes the work for it.
    if grad_value is not None:
        store_tile(grad_value, place, dv, C.value_dim)
    if grad_key is not None:
        # A NaN in a fully masked query may have leaked through 0 * NaN, so redo all the tiles.
        if has_non_finite(dk):
            dk = _over_queries(sums, work, C, True, True)[0]
        store_tile(grad_key, place, dk * scaling.scale, C.dim)


@triton.jit(do_not_specialize=Sizes._fields)
def softfuse_attention_keys(
    query: tl.tuple, key: tl.tuple, value: tl.tuple, grad: tl.tuple, mask: tl.tuple, spans: tl.tuple,
    terms: tl.tuple, results: tl.tuple,
    boundaries: tl.tuple, batch: int, heads: int, queries: int, keys: int, low: int, high: int, together: int,
    scaling: tl.tuple, C: tl.tuple,
) -> None:  # fmt: skip
    results = results[0], results[1]  # See the package's docstring.
    if C.ragged:
        boundaries = boundaries[0], boundaries[1]
    inputs = (query, key, value, grad, mask, spans, terms, scaling)
    sizes, turns = count_turns(Sizes(batch, heads, queries, keys, low, high, together), boundaries, True, C)
    for turn in tl.range(turns, num_stages=1, disable_licm=True):
        sequence, key_head, first = locate(sizes, boundaries, None, turn, True, C)
        if not C.ragged or first < sequence.keys:
            _write_key_gradients((sequence, key_head, first), inputs, results, C)

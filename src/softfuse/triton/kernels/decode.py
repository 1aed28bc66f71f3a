"""Decode: one query per head, or a few, attend to a sequence of keys, which may be paged.

For split-KV, the key tiles of all the sequences are numbered consecutively, and each worker takes an equal range of
them. Workers compute their key ranges from the lengths on the device, so the host plans nothing. A worker consists of
one program per head tile: a KV head, with up to BLOCK_M rows. A row is one query in one of the heads that share it.

A worker finishes any sequence that lies wholly within its range. Any other sequence leaves a partial state (a part)
with each worker whose range it overlaps, and a second kernel merges the parts. A worker has two slots for parts: slot 0
for a sequence that began in an earlier worker's range, and slot 1 for a sequence that begins in its own.

`pending` lists the merges to do, as (sequence or -1, first worker, last worker). It has one entry per sequence, or one
per worker if there are fewer workers than sequences.

With `boundaries` for the queries, a sequence that has more than `few` of them is left to the forward kernel. Here it
counts as a sequence without queries or keys.
"""

import triton
import triton.language as tl

from softfuse.triton import tuning
from softfuse.triton.arguments import Decoded
from softfuse.triton.kernels.cache import find_pages, finish_state, gather, load_queries
from softfuse.triton.kernels.memory import address, padded
from softfuse.triton.kernels.overlap import DEPENDENT_LAUNCH, await_predecessor, prefetch
from softfuse.triton.kernels.scores import apply_mask, scale_and_cap
from softfuse.triton.kernels.sequences import token_range
from softfuse.triton.kernels.state import INF, empty, store_results, weigh
from softfuse.triton.kernels.step import absorb_values, initial_state, key_products, may_have_leaked, without_non_finite

WARP = tl.constexpr(tuning.WARP)
MAX_SCANNED = tl.constexpr(tuning.MAX_SCANNED)
PARTS_PER_STEP = tl.constexpr(32)
"""How many parts the merge kernel reads at a time."""
LINE_VALUES = tl.constexpr(16)
"""How many values of the queries, or of the block table, one prefetch is taken to cover."""
MIN_WORKER_TILES = tl.constexpr(2)
FEW_TILES = tl.constexpr(16)
"""A sequence of fewer tiles than this counts as one tile longer, which is about the cost of starting a sequence."""


@triton.jit
def _queries_of(sequences: tl.tuple, sequence: tl.tensor) -> tl.tuple:
    """Returns a sequence's index along the queries' batch dim, and how many of its queries this kernel takes."""
    index, count = sequence, 1
    if sequences.boundaries is not None:
        index, count = token_range(sequences.boundaries, sequence, sequences.batch, sequences.tokens)
        count = tl.where(count <= sequences.few, count, 0)
    return index, count


@triton.jit
def _sequence_range(sequences: tl.tuple, sequence: tl.tensor, C: tl.tuple) -> tl.tuple:
    """Returns a sequence's first and end key positions, its tile count, and whether its length exceeds the capacity."""
    length, queries = sequences.capacity + 0 * sequence, _queries_of(sequences, sequence)[1]
    if sequences.lengths is not None:
        length = tl.load(address(sequences.lengths, sequence, 0, 0, 0), sequence < sequences.batch, 0)
    stop = tl.where(queries > 0, tl.minimum(tl.maximum(length, 0), sequences.capacity).to(tl.int32), 0)
    start = tl.maximum(stop - sequences.window - tl.maximum(queries - 1, 0), 0)
    tiles = tl.cdiv(stop - start, C.BLOCK_N)
    tiles = tl.where(sequence < sequences.batch, tiles + (tiles < FEW_TILES).to(tl.int32), 0)
    return start, stop, tiles, length > sequences.capacity


@triton.jit
def _worker_range(sequences: tl.tuple, worker: tl.tensor, workers: tl.tensor, C: tl.tuple) -> tl.tuple:
    """Locates a worker's key range, in tiles.

    Returns the tiles per worker, the end of this worker's range, the sequence in which the range begins, and the number
    of tiles before that sequence.
    """
    total, count = 0, C.scanned if C.scanned < MAX_SCANNED else sequences.batch
    for first in range(0, count, C.scanned):
        total += tl.sum(_sequence_range(sequences, first + tl.arange(0, C.scanned), C)[2])
    size = tl.maximum(tl.cdiv(total, workers), MIN_WORKER_TILES)
    sequence, before, scanned = 0, 0, 0
    for first in range(0, count, C.scanned):
        tiles = _sequence_range(sequences, first + tl.arange(0, C.scanned), C)[2]
        earlier = tl.where(scanned + tl.cumsum(tiles, 0) <= worker * size, tiles, 0)
        sequence += tl.sum((earlier > 0).to(tl.int32))
        before += tl.sum(earlier)
        scanned += tl.sum(tiles)
    return size, tl.minimum((worker + 1) * size, total), sequence, before


@triton.jit
def _over_keys(work: tl.tuple, C: tl.tuple, NAN_SAFE: tl.constexpr) -> tl.tuple:
    """Returns the softmax state of the keys from `start` to `stop`, and which of them had a page outside the cache.

    A masked load costs more than the rest of the loop, so a tile's unused rows repeat the last key. `own` is the
    position of each row's query.
    """
    q, factor, key, value, table, pages, mask, sequence, key_head, start, stop, own, window, scaling = work
    state, bad_page = initial_state(C), tl.zeros([C.BLOCK_N, 1], tl.int32)
    for first in tl.range(start, stop, C.BLOCK_N, num_stages=1 if NAN_SAFE else C.stages):
        kept, read = tl.arange(0, C.BLOCK_N) < stop - first, tl.full([1, 1], True, tl.int1)
        page, slot = sequence, tl.minimum(first + tl.arange(0, C.BLOCK_N), stop - 1).to(tl.uint32)[:, None]
        if table is not None:
            page, slot, bad_page = find_pages(table, pages, sequence, slot, bad_page, C)
        if mask is not None:
            entries = tl.load(address(mask, sequence, 0, 0, first + tl.arange(0, C.BLOCK_N)), kept, 0)
            bias, kept = apply_mask(tl.zeros([C.BLOCK_N], tl.float32), kept, entries)
            read = kept[:, None]
        k, v = gather(key, value, (page, key_head, slot), read, C)
        scores, _slope = scale_and_cap(key_products(q, k, C) * factor, scaling)
        if NAN_SAFE:
            scores, v = without_non_finite(scores, v, C)
        if mask is not None:
            scores += bias[None, :]
        keep = kept[None, :]
        if C.ragged:
            # A part ends only between tiles, so the band also masks the unused rows. A later key's age wraps around.
            keep = ((own - first)[:, None] - tl.arange(0, C.BLOCK_N)[None, :]).to(tl.uint32) < window.to(tl.uint32)
        state = absorb_values(state, tl.where(keep, scores, -INF), v, q, scaling.unit, C)
    return state, bad_page


@triton.jit
def _attend(
    inputs: tl.tuple, sequences: tl.tuple, sequence: tl.tensor, tile: tl.tuple, keys: tl.tuple, C: tl.tuple
) -> tl.tuple:
    """Returns the state of a head tile over one range of a sequence's keys, and its `at` for `store_results`.

    A page outside the cache, or an overlong sequence, makes the state NaN.
    """
    query, key, value, table, pages, mask, scales, scaling = inputs
    key_head, first_row = tile
    start, stop, length, overlong = keys
    index, queries = _queries_of(sequences, sequence)
    rows = first_row + tl.arange(0, C.BLOCK_M)
    heads, tokens, live = key_head * C.group + rows % C.group, rows // C.group, rows < queries * C.group
    if C.ragged:
        stop = tl.where(first_row < queries * C.group, stop, start)
    q, factor = load_queries(query, (index, heads[:, None], tokens[:, None]), live[:, None], scales, key_head, C)
    own, window = length - queries + tokens, sequences.window
    work = (q, factor, key, value, table, pages, mask, sequence, key_head, start, stop, own, window, scaling)
    state, bad_page = _over_keys(work, C, False)
    if C.ragged and may_have_leaked(state, C):
        state, bad_page = _over_keys(work, C, True)
    state = finish_state(state, overlong | (tl.max(bad_page) > 0), scales, key_head, C)
    return state, (index, heads, tokens, live)


@triton.jit
def _prefetch_operands(query: tl.tuple, table: tl.tuple, sequences: tl.tuple, heads: tl.tensor, C: tl.tuple) -> None:
    """Prefetches this program's share of the lengths, the queries and the block table.

    A worker has to read those one after another before it can ask for its first keys. This way, it waits for HBM once.
    """
    index = tl.program_id(0) * WARP + tl.arange(0, WARP)
    token, line = index % sequences.tokens, index // sequences.tokens
    lines: tl.constexpr = (C.dim + LINE_VALUES - 1) // LINE_VALUES
    prefetch(address(query, token, line // lines, 0, line % lines * LINE_VALUES), line < heads * lines)
    if table is not None:
        sequence, entry = index % sequences.batch, index // sequences.batch * LINE_VALUES
        prefetch(address(sequences.lengths, sequence, 0, 0, 0), entry == 0)
        prefetch(address(table, sequence, entry, 0, 0), entry < sequences.capacity // C.page)


@triton.jit
def _part_addresses(parts: tl.tuple, slots: tl.tensor, rows: tl.tensor, DIM: tl.constexpr) -> tl.tuple:
    """Returns the addresses of the parts' maxima, totals and weighted values. `slots` or `rows` is a vector."""
    start = address(parts, slots, rows, 0, 0)
    return start + padded(DIM), start + padded(DIM) + 1, start[:, None] + tl.arange(0, padded(DIM))[None, :]


@triton.jit(do_not_specialize=["batch", "tokens", "few", "key_heads", "pages", "capacity", "window"])
def softfuse_decode(
    query: tl.tuple, key: tl.tuple, value: tl.tuple, table: tl.tuple, lengths: tl.tuple, mask: tl.tuple,
    scales: tl.tuple, sinks: tl.tuple, results: tl.tuple, parts: tl.tuple, pending: tl.tensor,
    boundaries: tl.tuple, batch: int, tokens: int, few: int, key_heads: int, pages: int, capacity: int, window: int,
    scaling: tl.tuple, C: tl.tuple,
) -> None:  # fmt: skip
    head_tiles = key_heads * tl.cdiv(C.group * few if C.ragged else C.group, C.BLOCK_M)
    worker, head_tile = tl.program_id(0) // head_tiles, tl.program_id(0) % head_tiles
    tile = (head_tile % key_heads, head_tile // key_heads * C.BLOCK_M)
    inputs = (query, key, value, table, pages, mask, scales, scaling)
    sequences = Decoded(lengths, boundaries, batch, tokens if C.ragged else batch, few, capacity, window)
    if C.capability >= DEPENDENT_LAUNCH:
        _prefetch_operands(query, table, sequences, key_heads * C.group, C)
    await_predecessor(C)
    if C.scanned > 0:
        workers = tl.num_programs(0) // head_tiles
        size, end, sequence, before = _worker_range(sequences, worker, workers, C)
        tl.store(pending + 3 * worker, -1, (head_tile == 0) & (workers < batch))
        while before < end:
            start, stop, tiles, overlong = _sequence_range(sequences, sequence, C)
            first, last = tl.maximum(worker * size - before, 0), tl.minimum(end - before, tiles)
            keys = (start + first * C.BLOCK_N, tl.minimum(start + last * C.BLOCK_N, stop), stop, overlong)
            state, at = _attend(inputs, sequences, sequence, tile, keys, C)
            if (first == 0) & (last == tiles):
                store_results(results, state, sinks, at, scaling.unit, C.value_dim)
            else:
                slot, rows, live = 2 * worker + (first == 0).to(tl.int32), at[2] * key_heads * C.group + at[1], at[3]
                maximum, total, weighted = _part_addresses(parts, slot, rows, C.value_dim)
                tl.store(maximum, state[0], live)
                tl.store(total, state[1], live)
                tl.store(weighted, state[2], live[:, None])
            if (first == 0) & (head_tile == 0):
                entry = pending + 3 * tl.where(workers < batch, worker, sequence)
                tl.store(entry, tl.where(last < tiles, sequence, -1))
                tl.store(entry + 1, worker)
                tl.store(entry + 2, (before + tiles - 1) // size)
            sequence += 1
            before += tiles
    else:
        start, stop, _tiles, overlong = _sequence_range(sequences, worker, C)
        state, at = _attend(inputs, sequences, worker, tile, (start, stop, stop, overlong), C)
        store_results(results, state, sinks, at, scaling.unit, C.value_dim)


@triton.jit(do_not_specialize=["batch", "tokens", "few", "heads"])
def softfuse_decode_merge(
    parts: tl.tuple, pending: tl.tensor, sinks: tl.tuple, results: tl.tuple,
    boundaries: tl.tuple, batch: int, tokens: int, few: int, heads: int, unit: float, C: tl.tuple,
) -> None:  # fmt: skip
    """Each program merges the parts of one query in one head, for one entry of `pending`."""
    entry, row = pending + 3 * (tl.program_id(0) // (few * heads)), tl.program_id(0) % (few * heads)
    token, head = row // heads, row % heads
    await_predecessor(C)
    sequence, worker, last = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    index, queries = _queries_of(Decoded(None, boundaries, batch, tokens, few, None, None), sequence)
    if (sequence >= 0) & (token < queries):
        maximum, total, weighted = empty(1, C.value_dim)
        for first in range(worker, last + 1, PARTS_PER_STEP):
            others = first + tl.arange(0, PARTS_PER_STEP)
            live, slots = others <= last, 2 * others + (others == worker).to(tl.int32)
            maxima, totals, sums = _part_addresses(parts, slots, row, C.value_dim)
            maximum, decay, weights = weigh(maximum, tl.load(maxima, live, -INF)[None, :], unit)
            total = total * decay + tl.sum(weights * tl.load(totals, live, 0.0)[None, :], 1)
            weighted = weighted * decay[:, None] + tl.sum(weights.T * tl.load(sums, live[:, None], 0.0), 0)[None, :]
        only = tl.arange(0, 1)
        at = (index, head + only, token + only, only == 0)
        store_results(results, (maximum, total, weighted), sinks, at, unit, C.value_dim)

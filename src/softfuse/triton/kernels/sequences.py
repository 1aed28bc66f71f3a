"""Finds the sequence, the head and the tile that a forward or backward program owns.

In a ragged batch, the sequences lie end to end between `boundaries` = (the queries', the keys' or None). The tokens
before the first boundary, and those after the last, count as two more sequences, numbered -1 and `batch`. They have no
tokens on the other side, so the ordinary code gives them zeros.

The host does not know the lengths, so the grid has a *slot* for every tile that there could be. If sequence s starts at
token t, its tiles take the slots from t // BLOCK_M + s + 1 on. That always leaves it enough of them, and a program can
search the boundaries for its slot without a prefix sum. Each sequence wastes at most one slot. With BLOCK_M = 4:

    tokens     | 0 1 2 3 4 5 | 6 | 7 8 9 10 |
    sequence -1       0        1      2       3
    slots     0      1 2       3     4 5      6

If the sequences far outnumber the tiles, the host caps the grid. Each program then drops the empty sequences at the end
of the batch, so that the tokens after the last boundary take the next slots. It takes one of the remaining slots in
each *turn*, a whole grid apart.
"""

import triton
import triton.language as tl

from softfuse.triton.arguments import Sequence, Sizes
from softfuse.triton.kernels.memory import address
from softfuse.triton.kernels.ranges import locate_program

PROBES = tl.constexpr(128)
"""How many boundaries one step of the search reads."""


@triton.jit
def _first_token(boundaries: tl.tuple, sequence: tl.tensor, batch: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    stored = tl.load(address(boundaries, sequence, 0, 0, 0), (sequence >= 0) & (sequence <= batch), 0)
    return tl.where(sequence > batch, tokens, tl.minimum(tl.maximum(stored, 0), tokens).to(tl.int32))


@triton.jit
def token_range(boundaries: tl.tuple, sequence: tl.tensor, batch: tl.tensor, tokens: tl.tensor) -> tl.tuple:
    """Returns a sequence's first token and its count. They lie within the tensor, whatever the boundaries hold."""
    first = _first_token(boundaries, sequence, batch, tokens)
    return first, tl.maximum(_first_token(boundaries, sequence + 1, batch, tokens) - first, 0)


@triton.jit
def _sequence_of(
    target: tl.tensor, boundaries: tl.tuple, batch: tl.tensor, tokens: tl.tensor, IS_SLOT: tl.constexpr, C: tl.tuple
) -> tl.tensor:
    """Returns the last sequence that starts at or before `target`, which is a slot if IS_SLOT, and otherwise a token.

    Each step narrows the candidates by a factor of PROBES, so the search ends even if the boundaries fall.
    """
    sequence, candidates = -1, batch + 2
    while candidates > 1:
        step = tl.cdiv(candidates, PROBES)
        offsets = tl.arange(0, PROBES) * step
        starts = _first_token(boundaries, sequence + offsets, batch, tokens)
        if IS_SLOT:
            starts = starts // C.BLOCK_M + sequence + offsets + 1
        passed = tl.max(tl.where((offsets < candidates) & (starts <= target), offsets, 0))
        sequence, candidates = sequence + passed, tl.minimum(step, candidates - passed)
    return sequence


@triton.jit
def _owned(sizes: tl.tuple, BY_KEYS: tl.constexpr, C: tl.tuple) -> tl.tuple:
    """Returns the numbers of heads and of rows that the programs divide among themselves."""
    return sizes.heads // C.group if BY_KEYS else sizes.heads, sizes.keys if BY_KEYS else sizes.queries


@triton.jit
def count_turns(sizes: tl.tuple, boundaries: tl.tuple, BY_KEYS: tl.constexpr, C: tl.tuple) -> tl.tuple:
    """Returns the sizes to give to `locate`, and the program's number of turns.

    Unless the grid is capped, that number is the constant 1, and the compiler removes the loop over the turns.
    """
    turns = 1
    if C.capped:
        heads, rows = _owned(sizes, BY_KEYS, C)
        own = boundaries[1] if BY_KEYS else boundaries[0]
        last_token = _first_token(own, sizes.batch, sizes.batch, rows) - 1
        batch = _sequence_of(last_token, own, sizes.batch, rows, False, C) + 1
        sizes = Sizes(batch, sizes.heads, sizes.queries, sizes.keys, sizes.low, sizes.high, sizes.together)
        stride = tl.num_programs(0) // heads
        _batch, _head, slot = locate_program(1, heads, stride, sizes.together)
        turns = tl.cdiv(rows // C.BLOCK_M + batch + 2 - slot, stride)
    return sizes, turns


@triton.jit
def locate(
    sizes: tl.tuple, boundaries: tl.tuple, lengths: tl.tuple, turn: tl.tensor, BY_KEYS: tl.constexpr, C: tl.tuple
) -> tl.tuple:
    """Returns the program's `Sequence`, its head, and its first row. It owns keys if BY_KEYS, and otherwise queries.

    A ragged batch's program has nothing to do in this turn if that row lies past the end of its sequence. With a causal
    mask, the last queries and the first keys have the most work, so they start first.
    """
    heads, rows = _owned(sizes, BY_KEYS, C)
    if C.ragged:
        slots = rows // C.BLOCK_M + sizes.batch + 2
        stride = tl.num_programs(0) // heads if C.capped else slots
        _batch, head, slot = locate_program(1, heads, stride, sizes.together)
        slot += turn * stride
        slot = slot if BY_KEYS else slots - 1 - slot
        index = _sequence_of(slot, boundaries[1] if BY_KEYS else boundaries[0], sizes.batch, rows, True, C)
        sequence = _describe(index, sizes, boundaries, lengths, BY_KEYS, C)
        tile = slot - index - 1 - (sequence.key_batch if BY_KEYS else sequence.query_batch) // C.BLOCK_M
        first = tl.minimum(tile.to(tl.uint32), tl.cdiv(rows, C.BLOCK_M).to(tl.uint32)).to(tl.int32) * C.BLOCK_M
    else:
        tiles = tl.cdiv(rows, C.BLOCK_M)
        batch, head, tile = locate_program(sizes.batch, heads, tiles, sizes.together)
        sequence = Sequence(batch, batch, sizes.queries, sizes.keys, sizes.low, sizes.high, True, False)
        first = (tile if BY_KEYS else tiles - 1 - tile) * C.BLOCK_M
    return sequence, head, first


@triton.jit
def _describe(
    index: tl.tensor, sizes: tl.tuple, boundaries: tl.tuple, lengths: tl.tuple, BY_KEYS: tl.constexpr, C: tl.tuple
) -> tl.tuple:
    """Describes a sequence of a ragged batch. With `lengths` its keys are paged, and `sizes.keys` is their capacity."""
    is_real, is_overlong = (index >= 0) & (index < sizes.batch), False
    query_batch, queries = token_range(boundaries[0], index, sizes.batch, sizes.queries)
    if lengths is None:
        key_batch, keys = token_range(boundaries[1], index, sizes.batch, sizes.keys)
    else:
        length = tl.load(address(lengths, index, 0, 0, 0), is_real, 0)
        key_batch, keys = index, tl.minimum(tl.maximum(length, 0), sizes.keys).to(tl.int32)
        is_overlong = length > sizes.keys
    if BY_KEYS:
        queries = tl.where(is_real, queries, 0)
    else:
        keys = tl.where(is_real, keys, 0)
    # A band that is aligned bottom right moves with the difference between the two lengths.
    shift = 0 if C.top_left else (keys - queries) - (sizes.keys - sizes.queries)
    return Sequence(query_batch, key_batch, queries, keys, sizes.low + shift, sizes.high + shift, is_real, is_overlong)

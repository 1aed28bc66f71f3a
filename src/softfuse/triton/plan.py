"""Which kernel serves a call, and with what grid. A pure function of shapes and a description of the card."""

from typing import NamedTuple

from softfuse.core.attention import FLOAT8, Attention, Keys
from softfuse.core.call import Tensors
from softfuse.triton import tuning
from softfuse.triton.tuning import Card, Tiles

MAX_LENGTH = 2**29
"""Up to this many tokens, sums of positions stay within 32 bits."""
MIN_BLOCK = 16
"""The shortest side of a tensor core's tile."""


class Plan(NamedTuple):
    kind: str
    """One of "prefill", "backward", "decode" and "merge"."""
    card: Card
    tiles: Tiles
    programs: int
    workers: int | None = None
    """How many workers split-KV divides the keys among. None if each sequence has one worker to itself."""
    key_tiles: Tiles | None = None
    """The tiles of a backward pass's second kernel, which gives the gradients of the keys and values."""
    few: int = 1
    """The most queries of one sequence that the decode kernel takes."""
    chunk_tiles: Tiles | None = None
    """In a paged call with boundaries, the tiles of the forward kernel, which takes the other sequences."""

    def __str__(self) -> str:
        tiles, programs = self.tiles, f"{self.kind}: {self.programs:,} programs"
        if self.kind == "merge":
            return f"{programs} of {tiles.block_m} rows"
        if self.kind != "decode":
            return f"{programs} of {tiles.block_m} queries, {tiles.block_n} keys at a time"
        shared = f"split among {self.workers} workers and merged" if self.workers else "one worker for each sequence"
        text = f"{programs}, {tiles.block_n} keys at a time, {shared}"
        if self.chunk_tiles:
            text += f"; a sequence of more than {self.few} queries is prefilled, {self.chunk_tiles.block_m} at a time"
        return text


class Grid(NamedTuple):
    programs: int
    is_capped: bool
    """Whether there are fewer programs than a ragged batch has slots."""


class LengthClass(NamedTuple):
    """All that a forward pass's plan may know of the number of keys. So one plan serves a growing KV cache."""

    fits: bool
    may_split: bool
    is_long: bool
    scans_mask: bool
    """Whether a boolean mask is large enough for a launch that finds its empty tiles."""


def length_class(batch: int, queries: int, keys: int, window: int | None) -> LengthClass:
    seen = min(keys, window or keys)
    may_split = seen >= tuning.MIN_SPLIT_KEYS and batch * (seen // MIN_BLOCK + 2) < 2**30  # Tiles are counted in int32.
    scans_mask = queries * keys >= tuning.MIN_SCANNED_SCORES
    return LengthClass(max(queries, keys) <= MAX_LENGTH, may_split, seen >= tuning.LONG_RUN, scans_mask)


def query_counts(tensors: Tensors) -> tuple[int, int]:
    """The number of sequences, and the queries of each. For a ragged batch, the queries of all of them."""
    batch, _, queries, _ = tensors["query"].shape
    return (tensors["cu_seq_q"].shape[0] - 1, batch * queries) if "cu_seq_q" in tensors else (batch, queries)


def key_count(call: Attention, tensors: Tensors) -> int:
    """For paged keys, the most that a row of the block table can hold."""
    return tensors["key"].shape[2] * (tensors["table"].shape[1] if call.keys is Keys.PAGED else 1)


def cdiv(size: int, step: int) -> int:
    return -(-size // step)


def padded(dim: int) -> int:
    """A tile's side is a power of two, and at least 16."""
    return max(16, 1 << (dim - 1).bit_length())


def plan_merge(tensors: Tensors, card: Card) -> Plan:
    _, batch, heads, queries, dim = tensors["output0"].shape
    tiles = Tiles(max(tuning.MERGED_VALUES // padded(dim), 1), 1, 4, 1)
    return Plan("merge", card, tiles, batch * cdiv(heads * queries, tiles.block_m))


def tiled_grid(tensors: Tensors, owner: str, tiles: Tiles, card: Card) -> Grid:
    """One program for each tile of the `owner`'s rows, or for each slot of a ragged batch. See kernels/sequences.py.

    The grid is capped if packed sequences far outnumber the tiles. That of a paged call is not, because there it is
    usual for most sequences to be real and to have a single query.
    """
    (batch, queries), heads = query_counts(tensors), tensors[owner].shape[1]
    rows = queries if owner == "query" else tensors[owner].shape[2]
    if "cu_seq_q" not in tensors:
        return Grid(heads * batch * cdiv(rows, tiles.block_m), False)
    whole_tiles = rows // tiles.block_m
    room = max(whole_tiles, cdiv(tuning.CAPPED_PROGRAMS * card.multiprocessors, max(heads, 1)))
    is_capped = "table" not in tensors and batch > tuning.CAPPED_RATIO * room
    return Grid(heads * (whole_tiles + (room if is_capped else batch) + 2), is_capped)


def plan(call: Attention, tensors: Tensors, length: LengthClass, card: Card, invariant: bool) -> Plan:
    (batch, queries), query = query_counts(tensors), tensors["query"]
    heads, key_heads, dim = query.shape[1], tensors["key"].shape[1], max(query.shape[3], tensors["value"].shape[3])
    mask, paged, ragged = tensors.get("mask"), call.keys is Keys.PAGED, "cu_seq_q" in tensors

    def tiles_for(kernel: str, is_long: bool = False) -> Tiles:
        # A ragged batch's tiles must not follow its size, or a sequence's bits would depend on its neighbours.
        is_plain = call.softcap is None and mask is None and (kernel == "decode" or not ragged)
        kernel += "_fp8" if tensors["key"].dtype in FLOAT8 else ""
        found = tuning.tiles(kernel, dim, query.itemsize, card, is_plain, is_long)
        return tuning.through_table(found) if paged else found

    if call.wanted:
        tiles = tiles_for("queries")
        programs = tiled_grid(tensors, "query", tiles, card).programs
        return Plan("backward", card, tiles, programs, key_tiles=tiles_for("keys"))
    shared_mask = mask is None or mask.shape[1] == 1 or mask.stride(1) == 0
    if not (paged or (queries == 1 and shared_mask and not invariant and not ragged)):
        tiles = tiles_for("forward", length.is_long and queries >= tuning.LONG_RUN)
        return Plan("prefill", card, tiles, tiled_grid(tensors, "query", tiles, card).programs)

    tiles, group = tiles_for("decode"), max(heads // key_heads, 1)
    rows = heads // key_heads
    if ragged and not invariant:
        rows *= _expected_queries(batch, queries, group, length.may_split and batch * heads <= card.multiprocessors)
        tiles = tuning.with_rows(tiles, padded(rows), dim, query.itemsize)
    row_tiles = cdiv(rows, tiles.block_m)
    few, chunk_tiles = (row_tiles * tiles.block_m // group, tiles_for("forward")) if ragged else (1, None)
    per_worker = key_heads * row_tiles
    if invariant or not batch * per_worker * queries or not length.may_split:
        return Plan("decode", card, tiles, batch * per_worker if queries else 0, None, None, few, chunk_tiles)
    if paged and batch * per_worker <= card.multiprocessors and length.is_long and tiles == tiles_for("decode"):
        tiles = tiles_for("decode", is_long=True)
    workers = max(card.multiprocessors * tiles.resident // per_worker, 1)
    return Plan("decode", card, tiles, workers * per_worker, workers, None, few, chunk_tiles)


def _expected_queries(batch: int, tokens: int, group: int, needs_split: bool) -> int:
    """How many queries of a sequence the decode kernel should have room for. The host knows only their mean.

    Tokens that divide evenly suggest draft tokens. Otherwise a large batch is probably single decodes beside a few long
    chunks, and taller tiles would only slow the decodes down.
    """
    mean = max(cdiv(tokens, max(batch, 1)), 1)
    limit = tuning.MAX_SPLIT_ROWS if needs_split else tuning.MAX_DECODE_ROWS if mean * batch == tokens else 0
    return mean if mean * group <= limit else 1

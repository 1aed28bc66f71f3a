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

    def __str__(self) -> str:
        tiles, programs = self.tiles, f"{self.kind}: {self.programs:,} programs"
        if self.kind == "merge":
            return f"{programs} of {tiles.block_m} rows"
        if self.kind != "decode":
            return f"{programs} of {tiles.block_m} queries, {tiles.block_n} keys at a time"
        shared = f"split among {self.workers} workers and merged" if self.workers else "one worker for each sequence"
        return f"{programs}, {tiles.block_n} keys at a time, {shared}"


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


def plan(call: Attention, tensors: Tensors, length: LengthClass, card: Card, invariant: bool) -> Plan:
    (batch, heads, queries, dim), (_, key_heads, _, value_dim) = tensors["query"].shape, tensors["value"].shape
    mask, paged = tensors.get("mask"), call.keys is Keys.PAGED

    def tiles_for(kernel: str, is_long: bool = False) -> Tiles:
        is_plain = call.softcap is None and mask is None
        kernel += "_fp8" if tensors["key"].dtype in FLOAT8 else ""
        found = tuning.tiles(kernel, max(dim, value_dim), tensors["query"].itemsize, card, is_plain, is_long)
        return found._replace(stages=found.stages + tuning.TABLE_STAGES) if paged and found.stages > 2 else found

    if call.wanted:
        tiles = tiles_for("queries")
        return Plan("backward", card, tiles, batch * heads * cdiv(queries, tiles.block_m), key_tiles=tiles_for("keys"))
    shared_mask = mask is None or mask.shape[1] == 1 or mask.stride(1) == 0
    if not (paged or (queries == 1 and shared_mask and not invariant)):
        tiles = tiles_for("forward", length.is_long and queries >= tuning.LONG_RUN)
        return Plan("prefill", card, tiles, batch * heads * cdiv(queries, tiles.block_m))

    tiles = tiles_for("decode")
    per_worker = key_heads * cdiv(heads // key_heads, tiles.block_m)
    if invariant or not batch * per_worker or not length.may_split:
        return Plan("decode", card, tiles, batch * per_worker)
    tiles = tiles_for("decode", paged and batch * per_worker <= card.multiprocessors and length.is_long)
    workers = max(card.multiprocessors * tiles.resident // per_worker, 1)
    return Plan("decode", card, tiles, workers * per_worker, workers)

"""Which kernel serves a call, and with what grid. A pure function of shapes and a description of the card."""

from typing import NamedTuple

from softfuse.core.attention import Attending
from softfuse.core.call import Tensors
from softfuse.triton import tuning
from softfuse.triton.tuning import Card, Tiles


class Plan(NamedTuple):
    kind: str
    """One of "prefill", "backward", "decode" and "merge"."""
    card: Card
    tiles: Tiles
    programs: int
    workers: int | None = None
    """Among which decoding splits the keys. None if each sequence has its own."""
    key_tiles: Tiles | None = None
    """Of a backward pass's second kernel."""

    def __str__(self) -> str:
        tiles, programs = self.tiles, f"{self.kind}: {self.programs:,} programs"
        if self.kind == "merge":
            return f"{programs} of {tiles.block_m} rows"
        if self.kind != "decode":
            return f"{programs} of {tiles.block_m} queries, {tiles.block_n} keys at a time"
        shared = f"split among {self.workers} workers and merged" if self.workers else "one worker for each sequence"
        return f"{programs}, {tiles.block_n} keys at a time, {shared}"


def cdiv(size: int, step: int) -> int:
    return -(-size // step)


def padded(dim: int) -> int:
    """A tile's side is a power of two, and a tensor core's is 16."""
    return max(16, 1 << (dim - 1).bit_length())


def plan(call: Attending, tensors: Tensors, card: Card, invariant: bool) -> Plan:
    if call.name == "merge_attention":
        _, batch, heads, queries, dim = tensors["output0"].shape
        tiles = Tiles(max(tuning.MERGED_VALUES // padded(dim), 1), 1, 4, 1)
        return Plan("merge", card, tiles, batch * cdiv(heads * queries, tiles.block_m))
    (batch, heads, queries, dim), (_, key_heads, keys, value_dim) = tensors["query"].shape, tensors["value"].shape
    mask, paged = tensors.get("mask"), "table" in tensors
    keys *= tensors["table"].shape[1] if paged else 1
    run = min(keys, call.window or keys)

    def tiles_for(kernel: str, is_long: bool = False) -> Tiles:
        is_plain = call.softcap is None and mask is None
        found = tuning.tiles(kernel, max(dim, value_dim), tensors["key"].itemsize, card, is_plain, is_long)
        return found._replace(stages=found.stages + tuning.TABLE_STAGES) if paged and found.stages > 2 else found

    if call.wanted:
        tiles = tiles_for("queries")
        return Plan("backward", card, tiles, batch * heads * cdiv(queries, tiles.block_m), key_tiles=tiles_for("keys"))
    shared_mask = mask is None or mask.shape[1] == 1 or mask.stride(1) == 0
    if not (paged or (queries == 1 and shared_mask and not invariant)):
        tiles = tiles_for("forward", min(queries, run) >= tuning.LONG_RUN)
        return Plan("prefill", card, tiles, batch * heads * cdiv(queries, tiles.block_m))

    tiles = tiles_for("decode")
    lanes = key_heads * cdiv(heads // key_heads, tiles.block_m)
    countable = batch * (run // tiles.block_n + 2) < 2**30
    if invariant or not batch * lanes or run < tuning.MIN_SPLIT_KEYS or not countable:
        return Plan("decode", card, tiles, batch * lanes)
    tiles = tiles_for("decode", paged and batch * lanes <= card.multiprocessors and run >= tuning.LONG_RUN)
    workers = max(card.multiprocessors * tiles.resident // lanes, 1)
    return Plan("decode", card, tiles, workers * lanes, workers)

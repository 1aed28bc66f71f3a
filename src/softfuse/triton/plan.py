"""Which kernel serves a call, and with what grid. A pure function of shapes and a description of the card."""

from typing import NamedTuple

from softfuse.attending import Attending
from softfuse.call import Tensors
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

    def __str__(self) -> str:
        tiles, programs = self.tiles, f"{self.kind}: {self.programs:,} programs"
        if self.kind == "merge":
            return f"{programs} of {tiles.owned} rows"
        if self.kind != "decode":
            return f"{programs} of {tiles.owned} queries, {tiles.step} keys at a time"
        shared = f"split among {self.workers} workers and merged" if self.workers else "one worker for each sequence"
        return f"{programs}, {tiles.step} keys at a time, {shared}"


def cdiv(size: int, step: int) -> int:
    return -(-size // step)


def padded(dim: int) -> int:
    """A tile's side is a power of two, and a tensor core's is 16."""
    return max(16, 1 << (dim - 1).bit_length())


def tiles_for(kernel: str, call: Attending, tensors: Tensors, card: Card) -> Tiles:
    key, is_plain = tensors["key"], call.softcap is None and "mask" not in tensors
    run = min(tensors["query"].shape[2], key.shape[2], call.window or key.shape[2])
    return tuning.tiles(kernel, max(key.shape[3], tensors["value"].shape[3]), key.itemsize, card, is_plain, run)


def plan(call: Attending, tensors: Tensors, card: Card, invariant: bool) -> Plan:
    if call.name == "merge_attention":
        _, batch, heads, queries, dim = tensors["output0"].shape
        tiles = Tiles(max(tuning.MERGED_VALUES // padded(dim), 1), 1, 4, 1)
        return Plan("merge", card, tiles, batch * cdiv(heads * queries, tiles.owned))
    (batch, heads, queries, _), (_, key_heads, keys, _) = tensors["query"].shape, tensors["value"].shape
    mask, paged = tensors.get("mask"), "table" in tensors
    shared_mask = mask is None or mask.shape[1] == 1 or mask.stride(1) == 0
    decodes = paged or (queries == 1 and shared_mask and not call.wanted and not invariant)
    kernel = "decode" if decodes else "queries" if call.wanted else "forward"
    tiles = tiles_for(kernel, call, tensors, card)
    if not decodes:
        return Plan("backward" if call.wanted else "prefill", card, tiles, batch * heads * cdiv(queries, tiles.owned))
    lanes = key_heads * cdiv(heads // key_heads, tiles.owned)
    capacity = tensors["table"].shape[1] * keys if paged else keys
    if invariant or not batch * lanes or min(capacity, call.window or capacity) < tuning.MIN_SPLIT_KEYS:
        return Plan("decode", card, tiles, batch * lanes)
    workers = max(card.multiprocessors * tuning.WORKERS_PER_MULTIPROCESSOR // lanes, 1)
    return Plan("decode", card, tiles, workers * lanes, workers)

"""Attention tile sizes. Hopper's are measured; those of other GPUs are chosen to fit 99 KiB of shared memory."""

from typing import NamedTuple

MAX_DIM = 256
WARP = 32
MAX_SCANNED = 512
"""The most sequence lengths that a decode program reads at a time. If it reads fewer, they are the whole batch."""
TERMS_PADDING = 128
"""The backward pass pads its per-query terms to a multiple of this many queries. No tile may be longer."""
CACHED_BYTES = 16 * 2**20
"""The L2 cache budget for the operands of the heads that run together. See `ranges.locate_program`."""
MIN_SCANNED_SCORES = 2**18
"""Below this many scores per head, finding a mask's empty tiles is not worth the extra launch."""
MIN_SPLIT_KEYS = 512
"""Below this many keys, split-KV is not worth its second launch."""
CAPPED_PROGRAMS = 4
"""A capped grid has room for one packed sequence per tile, and for enough to give each SM this many programs."""
CAPPED_RATIO = 8
"""A grid is capped if the packed sequences outnumber that room by more than this factor."""
MERGED_VALUES = 4096
"""How many output values one program of `merge_attention` computes."""
DEPENDENT_LAUNCH = 90
"""The `Card.capability` from which the decode kernels use programmatic dependent launch."""


class Tiles(NamedTuple):
    block_m: int
    """BLOCK_M: the rows that a program owns. They are keys in the kernel for dK and dV, and queries elsewhere."""
    block_n: int
    """BLOCK_N: the rows of the other sequence that a program visits in each step."""
    warps: int
    stages: int
    registers: int | None = None
    """A cap on the registers per thread, which lets one more program fit on an SM."""
    in_registers: bool = False
    """Whether the program's own rows are kept in registers instead of shared memory."""
    separate_gradients: bool = False
    """Whether dK and dV take one launch each, because both accumulators do not fit in registers."""
    resident: int = 2
    """The number of decode programs per SM."""


class Card(NamedTuple):
    multiprocessors: int
    is_hopper: bool
    """Hopper loads tiles with TMA, through tensor descriptors, and has 227 KiB of shared memory."""
    capability: int = 80
    """The compute capability, times ten. The default asks for no instruction that a supported GPU lacks."""


# The tables are keyed by kernel and by head dim, rounded up. "queries" and "keys" are the two backward kernels.
# "_fp8" marks a kernel on an fp8 cache. Its decode tiles hold twice the keys, to keep as many bytes in flight.
_HOPPER = {
    "forward": {64: Tiles(64, 64, 4, 3), 128: Tiles(64, 64, 4, 3, in_registers=True), 256: Tiles(128, 64, 8, 2)},
    "queries": {64: Tiles(64, 64, 4, 3), 128: Tiles(64, 64, 4, 3, in_registers=True), 256: Tiles(128, 32, 8, 2)},
    "keys": {64: Tiles(64, 64, 4, 3), 128: Tiles(64, 64, 4, 2), 256: Tiles(128, 32, 8, 2, separate_gradients=True)},
    "decode": {64: Tiles(16, 64, 4, 3), 128: Tiles(16, 64, 4, 3), 256: Tiles(16, 32, 4, 3)},
    "decode_fp8": {64: Tiles(16, 128, 4, 3, resident=3), 128: Tiles(16, 128, 4, 3), 256: Tiles(16, 64, 4, 3)},
    "forward_fp8": {64: Tiles(128, 64, 8, 3), 128: Tiles(128, 64, 8, 3), 256: Tiles(128, 32, 8, 2)},
}
_HOPPER_PLAIN = {
    ("forward", 64): Tiles(64, 64, 4, 3, registers=128, in_registers=True),
    ("queries", 64): Tiles(64, 64, 4, 2, registers=128),
    ("queries", 256): Tiles(128, 32, 8, 3),
    ("keys", 64): Tiles(64, 64, 4, 3, registers=168),
    ("keys", 256): Tiles(128, 32, 8, 3, separate_gradients=True),
}
"""Overrides for calls with no mask and no softcap. These tiles leave no room on chip for either."""
_HOPPER_LONG = {("forward", 128): Tiles(128, 128, 8, 3), ("decode", 128): Tiles(16, 128, 4, 3, resident=1)}
"""Further overrides for long sequences. One program fills an SM, which suits a few long-running programs."""
LONG_RUN = 4096
"""The sequence length from which `_HOPPER_LONG` may apply."""
_PORTABLE = {
    "forward": {64: Tiles(128, 64, 4, 2), 128: Tiles(128, 32, 8, 2), 256: Tiles(64, 32, 4, 2)},
    "queries": {64: Tiles(64, 64, 4, 2), 128: Tiles(64, 32, 4, 2), 256: Tiles(32, 16, 4, 2)},
    "keys": {64: Tiles(64, 32, 4, 2), 128: Tiles(64, 32, 4, 2), 256: Tiles(32, 16, 4, 2)},
    "decode": {64: Tiles(16, 64, 4, 3), 128: Tiles(16, 32, 4, 3), 256: Tiles(16, 32, 4, 3)},
    "decode_fp8": {64: Tiles(16, 64, 4, 3), 128: Tiles(16, 64, 4, 3), 256: Tiles(16, 32, 4, 3)},
    "forward_fp8": {64: Tiles(128, 64, 4, 2), 128: Tiles(128, 32, 8, 2), 256: Tiles(64, 32, 4, 2)},
}
_FLOAT32 = {64: Tiles(32, 32, 4, 2), 128: Tiles(32, 16, 4, 1), 256: Tiles(16, 16, 4, 1)}
_HOPPER_FLOAT32 = {64: Tiles(64, 32, 4, 2), 128: Tiles(64, 32, 4, 1), 256: _FLOAT32[256]}
MAX_DECODE_ROWS = 64
"""The most rows of a decode tile. A row is one query in one head."""
MAX_SPLIT_ROWS = 256
"""In a small batch, sequences with up to this many rows for each KV head take the decode kernel, for its split-KV."""
MERGING = Tiles(1, 1, 1, 1)
"""The launch settings of split-KV's merge kernel. A single warp merges a head's parts, so it needs no barrier."""


def tiles(kernel: str, dim: int, itemsize: int, card: Card, is_plain: bool, is_long: bool) -> Tiles:
    bucket = 64 if dim <= 64 else 128 if dim <= 128 else MAX_DIM
    if itemsize == 4 and kernel.startswith("decode"):
        return _FLOAT32[bucket]._replace(block_m=16)
    if itemsize == 4:
        return (_HOPPER_FLOAT32 if card.is_hopper else _FLOAT32)[bucket]
    if not card.is_hopper:
        return _PORTABLE[kernel][bucket]
    special = {} if not is_plain else _HOPPER_PLAIN | _HOPPER_LONG if is_long else _HOPPER_PLAIN
    return special.get((kernel, bucket), _HOPPER[kernel][bucket])


def through_table(tiles: Tiles) -> Tiles:
    """Triton divides a loop's prefetch distance between the block table's loads and the tiles', so this doubles it."""
    return tiles._replace(stages=2 * tiles.stages - 1)


def with_rows(tiles: Tiles, rows: int, dim: int, itemsize: int) -> Tiles:
    """A decode tile for up to so many rows, which is a power of two. A taller tile leaves room for fewer keys."""
    rows = min(rows, MAX_DECODE_ROWS if dim <= 128 else MAX_DECODE_ROWS // 2)
    if itemsize == 4 or rows <= tiles.block_m:
        return tiles
    return tiles._replace(block_m=rows, block_n=min(tiles.block_n, 64 if dim <= 128 else 32), resident=2)


def scanned_lengths(batch: int) -> int:
    """How many sequence lengths a decode program reads at a time. One warp's worth needs no barrier."""
    return WARP if batch <= WARP else 128 if batch <= 128 else MAX_SCANNED

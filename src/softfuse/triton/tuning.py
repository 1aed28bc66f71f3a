"""Tile sizes, as plain values. Hopper's are measured; the others' are chosen to fit 99 KiB of shared memory."""

from typing import NamedTuple

MAX_DIM = 256
TERMS_PADDING = 128
"""No tile is longer."""
CACHED_BYTES = 16 * 2**20
"""The operands of heads that run together, which stay in the L2 cache."""
MIN_SCANNED_SCORES = 2**18
"""A smaller mask is not worth a launch to find its empty tiles."""
MIN_SPLIT_KEYS = 512
"""Nor are fewer keys worth one to merge their parts."""
MERGED_VALUES = 4096


class Tiles(NamedTuple):
    block_m: int
    """The rows that a program holds."""
    block_n: int
    """The rows of the other sequence that it takes at a time."""
    warps: int
    stages: int
    registers: int | None = None
    """A limit that lets one more program share a multiprocessor."""
    in_registers: bool = False
    """Whether the owned rows wait in registers, and not in shared memory."""
    separate_gradients: bool = False
    """Whether the gradients of keys and of values take a launch each, as the registers do not hold both."""
    resident: int = 2
    """Decoding programs on each multiprocessor."""


class Card(NamedTuple):
    multiprocessors: int
    is_hopper: bool
    """It copies tiles through tensor descriptors, and has 227 KiB of shared memory."""


_HOPPER = {
    "forward": {64: Tiles(64, 64, 4, 3), 128: Tiles(64, 64, 4, 3, in_registers=True), 256: Tiles(128, 64, 8, 2)},
    "queries": {64: Tiles(64, 64, 4, 3), 128: Tiles(64, 64, 4, 3, in_registers=True), 256: Tiles(128, 32, 8, 2)},
    "keys": {64: Tiles(64, 64, 4, 3), 128: Tiles(64, 64, 4, 2), 256: Tiles(128, 32, 8, 2, separate_gradients=True)},
    "decode": {64: Tiles(16, 64, 4, 3), 128: Tiles(16, 64, 4, 3), 256: Tiles(16, 32, 4, 3)},
}
_HOPPER_PLAIN = {
    ("forward", 64): Tiles(64, 64, 4, 3, registers=128, in_registers=True),
    ("queries", 64): Tiles(64, 64, 4, 2, registers=128),
    ("queries", 256): Tiles(128, 32, 8, 3),
    ("keys", 64): Tiles(64, 64, 4, 3, registers=168),
    ("keys", 256): Tiles(128, 32, 8, 3, separate_gradients=True),
}
"""These leave no room for a mask or a softcap."""
_HOPPER_LONG = {("forward", 128): Tiles(128, 128, 8, 3), ("decode", 128): Tiles(16, 128, 4, 3, resident=1)}
"""One program fills a multiprocessor, which suits few and long runs."""
LONG_RUN = 4096
_PORTABLE = {
    "forward": {64: Tiles(128, 64, 4, 2), 128: Tiles(128, 32, 8, 2), 256: Tiles(64, 32, 4, 2)},
    "queries": {64: Tiles(64, 64, 4, 2), 128: Tiles(64, 32, 4, 2), 256: Tiles(32, 16, 4, 2)},
    "keys": {64: Tiles(64, 32, 4, 2), 128: Tiles(64, 32, 4, 2), 256: Tiles(32, 16, 4, 2)},
    "decode": {64: Tiles(16, 64, 4, 3), 128: Tiles(16, 32, 4, 3), 256: Tiles(16, 32, 4, 3)},
}
_FLOAT32 = {64: Tiles(32, 32, 4, 2), 128: Tiles(32, 16, 4, 1), 256: Tiles(16, 16, 4, 1)}
_HOPPER_FLOAT32 = {64: Tiles(64, 32, 4, 2), 128: Tiles(64, 32, 4, 1), 256: _FLOAT32[256]}
TABLE_STAGES = 2
"""Triton shares the stages between a block table and the tiles that it leads to."""
MERGING = Tiles(1, 1, 1, 1)
"""One warp joins a head's parts with no barrier."""


def tiles(kernel: str, dim: int, itemsize: int, card: Card, is_plain: bool, is_long: bool) -> Tiles:
    bucket = 64 if dim <= 64 else 128 if dim <= 128 else MAX_DIM
    if itemsize == 4 and kernel == "decode":
        return _FLOAT32[bucket]._replace(block_m=16)
    if itemsize == 4:
        return (_HOPPER_FLOAT32 if card.is_hopper else _FLOAT32)[bucket]
    if not card.is_hopper:
        return _PORTABLE[kernel][bucket]
    special = {} if not is_plain else _HOPPER_PLAIN | _HOPPER_LONG if is_long else _HOPPER_PLAIN
    return special.get((kernel, bucket), _HOPPER[kernel][bucket])


def scanned_lengths(batch: int) -> int:
    """One warp's worth needs no barrier."""
    return 32 if batch <= 64 else 512

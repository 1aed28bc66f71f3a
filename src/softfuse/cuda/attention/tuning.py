"""The tilings of the attention kernels. Those of dims 64, 96, 128 and 256 are measured; the others just fit."""

from typing import NamedTuple

from softfuse.cuda.hopper import WARPGROUP_ROWS

MAX_DIM = 256
CACHED_BYTES = 8 * 2**20
"""The L2 cache budget for the streamed operands of the heads that run together."""
FEW_QUERIES = 64
"""Up to this many queries, at least half of every forward tile is empty."""
MIN_ITEMS_PER_BLOCK = 1.5
"""With fewer items than this, the keys pass splits each KV head's group of query heads among several items."""
MIN_SPLIT_ROWS = 4096
"""Below this many queries in a group, splitting it is not worth the launches that add up the partial sums."""
MAX_PACKED_HEADS = 16
"""The most query heads in a tile of packed sequences. More might leave much of a tile empty."""
MAX_BOX_ROWS = 16
"""The most slots of a page that one TMA instruction loads. A box that a length ends in is loaded row by row."""
MIN_BOX_ROWS = 4
"""With smaller boxes there are so many TMA instructions that Triton's loads are faster."""
FEW_FLOAT8_ROWS = 16
"""With an 8-bit cache, Triton's decode kernel is faster if the queries fill no more rows than this, on average."""
MERGE_THREADS = 256
ITEMS_PER_BLOCK = 4
"""Split-KV aims at this many items for each block, unless one each is enough to keep them evenly busy."""
MIN_SPLIT_STEPS = 4
"""A tile of queries with no more steps than this is not worth splitting."""
PART_TILES = 4
"""The scratch of split-KV holds at most this many full tiles of partial results for each block."""
NARROW_ROWS = WARPGROUP_ROWS
"""A paged sequence whose queries fill no more rows than this is bound by memory."""
NARROW_PERCENT = 75
"""Such sequences start on this much of their fair share of the blocks, so that their short items are left for last."""


class Tiling(NamedTuple):
    """Each field is also a constant of the kernel's `Pass` struct, in capitals."""

    warpgroups: int
    """The consumer warpgroups. Each owns 64 rows, and has 240 registers a thread, or 160 if there are three."""
    block_n: int
    """The streamed rows of one step."""
    own_stages: int
    qk_stages: int
    vo_stages: int
    staging_panels: int
    """How many panels of 64 columns a warp may have on their way to global memory."""
    held_qk: int = 0
    held_vo: int = 0
    """How many columns of each own operand stay in registers, at most."""
    prefetches: bool = False
    """Whether the next item's own rows are brought into the L2 cache while their only buffer is still in use."""
    delays_wait: bool = False
    """Whether the exponentials come before the waits for a step's later products. If not, more overlaps them."""
    late_columns: int = 0
    """Forward: how many columns are still exponentiated after that wait, where they overlap the weights' rounding."""
    staggers: bool = False
    """dK and dV: whether a step takes two turns on the tensor cores, which needs fewer registers than one."""

    @property
    def block_m(self) -> int:
        return self.warpgroups * WARPGROUP_ROWS


Table = dict[tuple[int, int], Tiling]

# Each table is keyed by the largest (dim, value dim) that a tiling serves. The first that is large enough applies.
# The numbers are the warpgroups, BLOCK_N, the stages of the own, qk and vo rings, and the staging panels.
FORWARD = {
    (64, 64): Tiling(3, 128, 2, 2, 2, 1),
    (96, 96): Tiling(3, 96, 1, 2, 2, 2, prefetches=True),
    (128, 128): Tiling(2, 128, 1, 3, 2, 2, held_qk=128, delays_wait=True, late_columns=80),
    (192, 128): Tiling(2, 128, 1, 2, 2, 1, prefetches=True, delays_wait=True),
    (192, 192): Tiling(2, 96, 1, 2, 2, 2, prefetches=True, delays_wait=True),
    (256, 256): Tiling(2, 64, 1, 2, 2, 2, prefetches=True),
}
PAGED_FORWARD = {(64, 64): Tiling(2, 128, 2, 5, 5, 1, held_qk=64)} | {
    dims: tiling for dims, tiling in FORWARD.items() if tiling.warpgroups == 2
}
"""A paged call may be bound by memory, which needs many bytes in flight and few idle rows."""
MAX_FLOAT8_DIM = 192
"""A block that has converters starts with 128 registers a thread, and ptxas needs a wgmma to fit in those."""
FLOAT8_FORWARD = {
    (64, 64): Tiling(2, 128, 2, 4, 4, 1, held_qk=64),
    (128, 128): Tiling(2, 96, 1, 3, 4, 1, held_qk=128, delays_wait=True),
    (192, 192): Tiling(2, 64, 1, 3, 3, 1, prefetches=True),
}
"""An 8-bit cache leaves the consumers 208 registers, and its tiles need more stages, since conversion delays them."""
BACKWARD = {
    (64, 64): {
        "dq": Tiling(3, 64, 2, 4, 4, 1),
        "dkv": Tiling(2, 64, 1, 4, 4, 2, held_qk=64, held_vo=64),
    },
    (96, 96): {
        "dq": Tiling(2, 64, 1, 4, 4, 2, held_qk=96, held_vo=96, delays_wait=True),
        "dkv": Tiling(2, 64, 1, 4, 2, 4, held_qk=96, prefetches=True, staggers=True, delays_wait=True),
    },
    (128, 128): {
        "dq": Tiling(2, 64, 1, 4, 4, 2, held_qk=128, held_vo=128, delays_wait=True),
        "dkv": Tiling(2, 64, 1, 4, 2, 4, prefetches=True, staggers=True, delays_wait=True),
    },
    (192, 128): {
        "dq": Tiling(2, 64, 1, 3, 3, 1, held_qk=64, prefetches=True, delays_wait=True),
        "dkv": Tiling(2, 32, 1, 4, 4, 3, prefetches=True, staggers=True, delays_wait=True),
    },
    (256, 256): {
        "dq": Tiling(2, 32, 1, 3, 2, 1, held_qk=128, prefetches=True, delays_wait=True),
        "dk": Tiling(2, 32, 1, 3, 2, 1, held_qk=128, prefetches=True, delays_wait=True),
        "dv": Tiling(2, 64, 1, 2, 2, 2, prefetches=True, delays_wait=True),
    },
}
"""Past these dims, dK and dV do not fit in registers together, so each has a pass of its own."""


def tilings(is_backward: bool, dim: int, value_dim: int, forward: Table = FORWARD) -> dict[str, Tiling]:
    """The passes of a call, by name and in order. `forward` is the table for a forward pass."""
    table = BACKWARD if is_backward else {dims: {"forward": tiling} for dims, tiling in forward.items()}
    return next(found for (most, most_values), found in table.items() if dim <= most and value_dim <= most_values)

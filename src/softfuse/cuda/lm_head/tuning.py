"""The tilings of the LM head's products, and the sizes that its plans aim for."""

import functools
from typing import NamedTuple

from softfuse.cuda import hopper

BLOCK_M, BLOCK_K, PAIR = 128, 64, 2
PAIR_ROWS = PAIR * BLOCK_M
CONSUMER_WARPS = 8
THREADS = 3 * hopper.WARPGROUP_THREADS
ROW_THREADS, LONE_THREADS = 256, 1024
"""In a block of the kernels between the products, and of those among them that have a single block."""

COLUMN_STEP = 768
"""A slice of the vocabulary is whole tiles, both as the logits' columns and as the rows of the head's gradient."""
INVARIANT_COLUMNS = 4 * COLUMN_STEP
MAX_BLOCK_LOGITS = 2**29
"""Larger blocks would only take more memory."""
FORWARD_BYTES = 56 * 2**20
"""The scratch that a forward pass takes if it keeps no slopes."""
CACHED_BYTES = 12 * 2**20
"""The L2 cache budget for the rows of the input that the head streams past."""
SQUARE_GROUP = 8
"""With many columns, a gradient product runs this many pairs of row tiles side by side, so that a wave is square."""
MAX_SPLITS, SPLIT_BYTES = 32, 64 * 2**20
"""The most splits of the input's gradient, and the most scratch that they may add."""
BIAS_FEATURES = 8
"""The bias's gradient is the head's product with a column of ones. TMA needs that column's rows to be this wide."""


class Tiling(NamedTuple):
    """Each field is also a constant of the kernel, in capitals."""

    block_n: int
    turns: bool = False
    """Whether each consumer warpgroup has a tile of its own, so that an epilogue overlaps the other's product."""
    staging_panels: int = 2
    """How many panels of 64 columns a warp may have on their way to global memory."""

    @property
    def stages(self) -> int:
        """As many as fit the shared memory."""
        panel_row = 2 * hopper.PANEL_COLUMNS
        staging = CONSUMER_WARPS * self.staging_panels * hopper.WARP_ROWS * panel_row
        stage = (BLOCK_M + self.block_n + -self.block_n % hopper.PANEL_COLUMNS) * panel_row
        return (hopper.SHARED_BYTES - 1024 - staging) // stage


LOGITS = Tiling(192, turns=True, staging_panels=1)
GRADIENT_WIDTHS = (256, 224, 192, 128, 64)
TILE_OVERHEAD = 32
"""A narrow tile loads more for each product, so a tile is taken to cost as much as one that is this much wider."""


@functools.cache
def gradient_tiling(features: int) -> Tiling:
    """The width that wastes least. One that is not whole panels must divide the features."""
    usable = [width for width in GRADIENT_WIDTHS if width % hopper.PANEL_COLUMNS == 0 or features % width == 0]
    return Tiling(min(usable, key=lambda width: -(-features // width) * (width + TILE_OVERHEAD)))


def gradient_tiles(features: int) -> int:
    """How many tiles a gradient product has side by side."""
    return -(-features // gradient_tiling(features).block_n)

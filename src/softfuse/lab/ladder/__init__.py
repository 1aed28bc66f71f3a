"""The ladder from a naive softmax to a fused one. docs/ladder.md explains each rung."""

from softfuse.lab.ladder.rungs import (
    RUNGS,
    TooWide,
    block_one_tree,
    block_two_trees,
    library,
    thread_per_row,
    thread_per_row_online,
    triton_online_over_tiles,
    triton_row_on_chip,
    unfused_chain,
    warp_per_row,
    without_maximum,
)

__all__ = [
    "RUNGS",
    "TooWide",
    "block_one_tree",
    "block_two_trees",
    "library",
    "thread_per_row",
    "thread_per_row_online",
    "triton_online_over_tiles",
    "triton_row_on_chip",
    "unfused_chain",
    "warp_per_row",
    "without_maximum",
]

"""Merges attention results over separate sets of keys. Each result acts as the softmax state (lse, 1, output)."""

import triton
import triton.language as tl

from softfuse.triton.arguments import View
from softfuse.triton.kernels.memory import address, load_rows
from softfuse.triton.kernels.state import INF, empty, store_results, weigh


@triton.jit
def _offset_view(view: tl.tuple, steps: tl.tensor, stride: tl.tensor) -> tl.tuple:
    return View(view.data + tl.cast(steps, tl.int64) * stride, view.batch, view.head, view.row, view.column)


@triton.jit(do_not_specialize=["depth", "heads", "queries"])
def softfuse_merge_attention(
    stacks: tl.tuple, results: tl.tuple, depth: int, heads: int, queries: int, ROWS: tl.constexpr, DIM: tl.constexpr
) -> None:
    """Each stack holds `depth` partial results, as (outputs, stride between outputs, lses, stride between lses)."""
    tiles = tl.cdiv(heads * queries, ROWS)
    sequence, places = tl.program_id(0) // tiles, tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    head, row, live = places // queries, places % queries, places < heads * queries
    maximum, total, weighted = empty(ROWS, DIM)
    for stack in tl.static_range(len(stacks)):
        for part in range(depth):
            outputs, output_stride, lses, lse_stride = stacks[stack]
            lse = tl.load(address(_offset_view(lses, part, lse_stride), sequence, head, row, 0), live, -INF)
            lse, at = lse.to(tl.float32)[:, None], (sequence, head[:, None], row[:, None])
            output = load_rows(_offset_view(outputs, part, output_stride), at, live[:, None], DIM).to(tl.float32)
            maximum, decay, weight = weigh(maximum, lse, 1.0)
            total = total * decay + tl.sum(weight, 1)
            weighted = weighted * decay[:, None] + tl.where(lse == -INF, 0.0, weight * output)
    store_results(results, (maximum, total, weighted), None, (sequence, head, row, live), 1.0, DIM)

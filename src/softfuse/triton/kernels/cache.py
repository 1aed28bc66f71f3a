"""Reads a paged KV cache: looks up the pages, gathers the keys and values, and applies their scales.

`scales` is (the keys' tensor, the values' tensor, the values' number). Each may be None.
"""

import triton
import triton.language as tl

from softfuse.triton.kernels.float8 import join_halves, load_pairs, split_queries
from softfuse.triton.kernels.memory import address, load_rows, padded
from softfuse.triton.kernels.state import INF


@triton.jit
def find_pages(
    table: tl.tuple, pages: tl.tensor, sequence: tl.tensor, positions: tl.tensor, bad: tl.tensor, C: tl.tuple
) -> tl.tuple:
    """Returns the page and the slot of each position, and `bad` with a 1 wherever the page lies outside the cache.

    Such a page is clamped into the cache, because a masked load costs more than the rest of a decode loop.
    """
    page = tl.load(address(table, sequence, positions // C.page, 0, 0))
    inside = tl.minimum(page.to(tl.uint32), (pages - 1).to(tl.uint32))
    return inside, positions % C.page, tl.where(page == inside.to(tl.int32), bad, 1)


@triton.jit
def gather(key: tl.tuple, value: tl.tuple, at: tl.tuple, read: tl.tensor, C: tl.tuple) -> tl.tuple:
    """Returns the keys and values at `at` = (pages, head, slots). An fp8 cache has no mask, and ignores `read`."""
    if C.exponent_bits > 0:
        k = load_pairs(key, at, C.dim, query_columns(C.dim, C.exponent_bits) // 2, C)
        v = load_pairs(value, at, C.value_dim, padded(C.value_dim) // 2, C)
    else:
        k, v = load_rows(key, at, read, C.dim), load_rows(value, at, read, C.value_dim)
    return k, v


@triton.constexpr_function
def query_columns(dim: int, exponent_bits: int) -> int:
    """A product sums over at least 16 columns, and so does each half of a product with fp8 keys."""
    return int(padded(max(dim, 32) if exponent_bits else dim))


@triton.jit
def load_queries(
    query: tl.tuple, at: tl.tuple, live: tl.tensor, scales: tl.tuple, key_head: tl.tensor, C: tl.tuple
) -> tl.tuple:
    """Returns the queries at `at` = (batch, heads, rows), and the factor that their products with stored keys lack."""
    columns = tl.arange(0, query_columns(C.dim, C.exponent_bits))[None, :]
    q, factor = tl.load(address(query, at[0], at[1], at[2], columns), live & (columns < C.dim), 0.0), 1.0
    if C.exponent_bits > 0:
        q, factor = split_queries(q)
    if scales[0] is not None:
        factor *= tl.load(address(scales[0], key_head, 0, 0, 0))
    return q, factor


@triton.jit
def finish_state(state: tl.tuple, faulty: tl.tensor, scales: tl.tuple, key_head: tl.tensor, C: tl.tuple) -> tl.tuple:
    """Turns a state over stored values into one over the values that they stand for. If `faulty`, it becomes NaN."""
    maximum, total, weighted = state
    if C.exponent_bits > 0:
        weighted = join_halves(weighted)
    if scales[1] is not None:
        weighted *= tl.load(address(scales[1], key_head, 0, 0, 0))
    if scales[2] is not None:
        weighted *= scales[2]
    return maximum, tl.where(faulty, INF - INF, total), weighted

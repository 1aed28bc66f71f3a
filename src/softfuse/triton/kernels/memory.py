"""Loads and stores tiles of a (batch, heads, rows, columns) tensor, given as a `View` or as a TMA tensor descriptor.

A `place` locates a tile: (batch, head, first row, number of rows in the tensor). Out-of-bounds elements read as zero.
"""

import triton
import triton.language as tl

from softfuse.triton import plan

padded = triton.constexpr_function(plan.padded)


@triton.jit
def address(view: tl.tuple, batch: tl.tensor, head: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    start = view.data + tl.cast(batch, tl.int64) * view.batch + tl.cast(head, tl.int64) * view.head
    return start + tl.cast(row, tl.int64) * view.row + tl.cast(column, tl.int64) * view.column


@triton.jit
def load_rows(view: tl.tuple, at: tl.tuple, live: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Gathers the rows at `at` = (batch, head, row), each a scalar or a column vector. `live` masks the rows."""
    columns = tl.arange(0, padded(DIM))[None, :]
    return tl.load(address(view, at[0], at[1], at[2], columns), live & (columns < DIM), 0.0)


@triton.jit
def store_rows(view: tl.tuple, at: tl.tuple, live: tl.tensor, tile: tl.tensor, DIM: tl.constexpr) -> None:
    columns = tl.arange(0, padded(DIM))[None, :]
    tl.store(address(view, at[0], at[1], at[2], columns), tile.to(view.data.dtype.element_ty), live & (columns < DIM))


@triton.jit
def load_block(source: tl.tuple, at: tl.tuple, ends: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """Loads the block that starts at `at` = (batch, head, row, column). `ends` is the tensor's (rows, columns)."""
    if isinstance(source, tl.tensor_descriptor):
        block = source.load([at[0], at[1], at[2], at[3]]).reshape(ROWS, COLUMNS)
    else:
        rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
        offsets = rows.to(tl.int64) * source.row + columns.to(tl.int64) * source.column
        inside = (rows < ends[0] - at[2]) & (columns < ends[1] - at[3])
        block = tl.load(address(source, at[0], at[1], at[2], at[3]) + offsets, inside, 0)
    return block


@triton.jit
def load_tile(source: tl.tuple, place: tl.tuple, ROWS: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    return load_block(source, (place[0], place[1], place[2], 0), (place[3], DIM), ROWS, padded(DIM))


@triton.jit
def store_tile(view: tl.tuple, place: tl.tuple, tile: tl.tensor, DIM: tl.constexpr) -> None:
    batch, head, first, count = place
    rows = first + tl.arange(0, tile.shape[0])[:, None]
    store_rows(view, (batch, head, rows), rows < count, tile, DIM)


@triton.jit
def to_registers(tile: tl.tensor, C: tl.tuple) -> tl.tensor:
    """Moves a `tl.dot` operand to registers, if the tuning asks for that.

    Triton leaves a loaded operand in shared memory but keeps a computed one in registers, so this applies a select that
    changes no value.
    """
    if C.in_registers and C.exponent_bits == 0:
        tile = tl.where(tl.program_id(1) == 0, tile, tl.zeros_like(tile))
    return tile


@triton.jit
def is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x.to(tl.float32)) < float("inf")


@triton.jit
def has_non_finite(tile: tl.tensor) -> tl.tensor:
    return ~is_finite(tl.sum(tile))

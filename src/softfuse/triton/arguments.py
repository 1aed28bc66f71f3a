"""The tuples that cross from Python into the kernels. `core.attention.Scaling` is one too."""

from typing import Any, NamedTuple


class View(NamedTuple):
    """A pointer and four strides. A stride of 0 broadcasts."""

    data: Any
    batch: int
    head: int
    row: int
    column: int

    def transposed(self) -> "View":
        return View(self.data, self.batch, self.head, self.column, self.row)


class Sizes(NamedTuple):
    """A kernel takes these as separate arguments, because Triton specialises on every integer inside a tuple."""

    batch: int
    heads: int
    queries: int
    keys: int
    low: int
    high: int
    """`low` and `high` are those of `Attention.band`."""
    together: int
    """How many heads advance through their tiles together. See `ranges.locate_program`."""


class Constants(NamedTuple):
    """What a kernel is compiled for. The first four come from `Tiles`."""

    BLOCK_M: int
    BLOCK_N: int
    stages: int
    in_registers: bool
    group: int
    """The query heads for each KV head."""
    dim: int
    value_dim: int
    masked: bool
    page: int
    """The page size, or 0 for dense keys."""
    scanned: int
    """How many sequence lengths a split-KV worker reads at a time to find its key range. 0 without split-KV."""
    exponent_bits: int
    """4 or 5 for an fp8 cache, and otherwise 0."""
    paired: bool
    """Whether the layout of an fp8 cache lets two adjacent values be loaded as one."""
    capability: int
    """That of `Card`."""

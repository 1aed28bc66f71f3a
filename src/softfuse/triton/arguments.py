"""The tuples that cross from Python into the kernels, or between their functions. So does `core.attention.Scaling`."""

from typing import Any, NamedTuple


class View(NamedTuple):
    """A pointer and four strides. A stride of 0 broadcasts.

    In a ragged batch, `batch` is the stride between tokens, and a sequence's index along it is its first token.
    """

    data: Any
    batch: int
    head: int
    row: int
    column: int

    def transposed(self) -> "View":
        return View(self.data, self.batch, self.head, self.column, self.row)


class Sizes(NamedTuple):
    """A kernel takes these as separate arguments, because Triton specialises on every integer inside a tuple.

    In a ragged batch, `queries` and `keys` count the tokens of all the sequences. Paged keys count a table row's slots.
    """

    batch: int
    heads: int
    queries: int
    keys: int
    low: int
    high: int
    """`low` and `high` are those of `Attention.band`."""
    together: int
    """How many heads advance through their tiles together. See `ranges.locate_program`."""


class Sequence(NamedTuple):
    """The sequence that a forward or backward program works on. The lengths and the band are its own."""

    query_batch: Any
    key_batch: Any
    """Its index along the batch dim of the queries, and along that of the keys or of the block table."""
    queries: Any
    keys: Any
    low: Any
    high: Any
    is_real: Any
    """False for the tokens that lie outside a ragged batch's boundaries."""
    is_overlong: Any
    """Whether its length runs past the block table."""


class Decoded(NamedTuple):
    """The sequences of a decode launch."""

    lengths: Any
    boundaries: Any
    batch: Any
    tokens: Any
    few: Any
    """The most queries that a sequence may have in this launch."""
    capacity: Any
    """The most keys that a sequence can have."""
    window: Any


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
    ragged: bool
    """Whether the sequences lie end to end between boundaries: packed ones, or the queries of a paged call."""
    top_left: bool
    """Whether a ragged batch aligns each sequence's first query with its first key, instead of last with last."""
    capped: bool
    """Whether a ragged batch's grid has fewer programs than slots, so that a program may take several in turn."""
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

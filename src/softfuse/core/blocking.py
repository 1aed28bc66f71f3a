"""Cuts the LM head's logits into blocks whose scratch fits a bound, and orders those blocks.

A gradient is summed in float32 and rounded once. So the input's gradient needs sums for as long as its chunk of rows is
open, and the head's for as long as its slice of the vocabulary is. There are three ways to give both:

- All rows are one chunk. Each slice of the head's gradient is complete after one block.
- There are several chunks, and sums are held for the whole head.
- There are several chunks and two sweeps, one for each gradient. Each computes the logits, which costs a product.
"""

import bisect
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from softfuse.core.call import Tensors
from softfuse.core.lm_head import Head, Sizes

DEFAULT_MAX_MEMORY = 4 * 2**30
ROW_BYTES, TOKEN_BYTES, CLASS_BYTES = 256, 96, 32
"""Bounds on the small tensors that a pass makes: for each row, each token, and each class weight or bias."""
ALLOCATOR_SHARE = 64
"""One part in this many of `max_memory` is left for the allocator, which rounds sizes up."""
BLOCK_OVERHEAD = 256
"""A block of R x C logits is taken to cost as much as one of (R + BLOCK_OVERHEAD) x (C + BLOCK_OVERHEAD)."""
HOLDING_PENALTY = 1.1
"""Sums for the whole head are large, so they must save this much time to be chosen."""
WIDTHS_TRIED = 8


class Block(NamedTuple):
    rows: slice
    columns: slice


class Steps(Protocol):
    """What a backward pass does with a block."""

    def load_rows(self, rows: slice) -> None: ...
    def differentiate(self, block: Block) -> None: ...
    def add_to_input(self, block: Block) -> None: ...
    def finish_input(self, rows: slice) -> None: ...
    def add_to_head(self, block: Block) -> None: ...
    def finish_head(self, columns: slice) -> None: ...


class Blocking(NamedTuple):
    rows: int
    columns: int
    holds_head: bool = False
    """Whether there are sums for the whole head's gradient, and not only for a slice."""

    def chunks(self, rows: int) -> list[slice]:
        return _cut(rows, self.rows)

    def slices(self, classes: int) -> list[slice]:
        return _cut(classes, self.columns)

    def held_classes(self, classes: int) -> int:
        """How many rows of the head's gradient have sums at one time."""
        return classes if self.holds_head else self.columns

    def head_sums(self, columns: slice) -> slice:
        """Where the sums of a slice of the head's gradient lie."""
        return columns if self.holds_head else slice(0, columns.stop - columns.start)

    def sweeps(self, rows: int, wanted: Sequence[str]) -> list[tuple[bool, bool]]:
        """For each pass over the logits, whether it gives the input's gradient, and whether the head's."""
        input, head = "input" in wanted, any(role != "input" for role in wanted)
        is_split = input and head and self.rows < rows and not self.holds_head
        return [(True, False), (False, True)] if is_split else [(input, head)]

    def run(self, steps: Steps, rows: int, classes: int, wanted: Sequence[str]) -> None:
        """Runs a backward pass. A step that adds must start its sums at a block that has the first column, or row."""
        loaded = None
        for gives_input, gives_head in self.sweeps(rows, wanted):
            for block in self._blocks(rows, classes, by_rows=gives_input):
                if block.rows != loaded:
                    steps.load_rows(loaded := block.rows)
                steps.differentiate(block)
                if gives_input:
                    steps.add_to_input(block)
                if gives_head:
                    steps.add_to_head(block)
                    if block.rows.stop == rows:
                        steps.finish_head(block.columns)
                if gives_input and block.columns.stop == classes:
                    steps.finish_input(block.rows)

    def _blocks(self, rows: int, classes: int, by_rows: bool) -> Iterator[Block]:
        chunks, slices = self.chunks(rows), self.slices(classes)
        if by_rows:
            return (Block(chunk, each) for chunk in chunks for each in slices)
        return (Block(chunk, each) for each in slices for chunk in chunks)


class Limits(NamedTuple):
    """The blocks that a backend can take, and what they cost it."""

    scratch: Callable[[Blocking], int]
    """In bytes. It must not fall as a block widens."""
    heights: Sequence[int]
    """Descending."""
    widths: Sequence[int]
    """Ascending. The last may pass the vocabulary's size."""
    max_logits: float = float("inf")
    """A limit on a block's size, which the smallest block may pass."""
    slowdown: Callable[[Blocking], float] = lambda blocking: 1.0

    def least(self, sizes: Sizes) -> int:
        """The least scratch. A single chunk may need less than several, since it needs no sums for the head."""
        narrowest = [Blocking(rows, min(self.widths[0], max(sizes.classes, 1))) for rows in self.heights]
        return min(self.scratch(each) for each in narrowest if self.allow(each))

    def allow(self, blocking: Blocking) -> bool:
        is_smallest = blocking.rows == self.heights[-1] and blocking.columns <= self.widths[0]
        return is_smallest or blocking.rows * blocking.columns <= self.max_logits


def halvings(rows: int, step: int) -> list[int]:
    """The heights that cut `rows` into 1, 2, 4 and so on equal chunks. All but the first are multiples of `step`."""
    heights = [max(rows, 1)]
    while heights[-1] > step:
        heights.append(round_up(-(-heights[-1] // 2), step))
    return heights


def multiples(classes: int, step: int) -> range:
    return range(step, max(classes, 1) + step, step)


def round_up(size: int, step: int) -> int:
    return size + -size % step


def choose(limits: Limits, sizes: Sizes, wanted: Sequence[str], budget: int) -> Blocking:
    """The fastest blocking, by a rough model, within `budget` bytes. That must be at least `limits.least`."""
    classes = max(sizes.classes, 1)

    def cost(blocking: Blocking) -> float:
        products = len(blocking.sweeps(sizes.rows, wanted)) + len(wanted[:2])
        overhead = (1 + BLOCK_OVERHEAD / blocking.rows) * (1 + BLOCK_OVERHEAD / blocking.columns)
        return products * overhead * limits.slowdown(blocking) * (HOLDING_PENALTY if blocking.holds_head else 1)

    def fitting(rows: int, holds_head: bool) -> list[Blocking]:
        def blocking(width: int) -> Blocking:
            return Blocking(rows, min(width, classes), holds_head)

        def is_too_large(width: int) -> bool:
            return not limits.allow(blocking(width)) or limits.scratch(blocking(width)) > budget

        count = bisect.bisect(limits.widths, False, key=is_too_large)
        return [blocking(width) for width in limits.widths[max(count - WIDTHS_TRIED, 0) : count]]

    may_hold = "input" in wanted and len(wanted) > 1
    found: list[Blocking] = []
    for rows in limits.heights:
        found += fitting(rows, False) + (fitting(rows, True) if may_hold and rows < sizes.rows else [])
        if found and cost(min(found, key=cost)) <= (1 + len(wanted[:2])) * (1 + BLOCK_OVERHEAD / -(-rows // 2)):
            break  # No shorter chunk can be faster.
    return min(found, key=cost)


def reserved_bytes(call: Head, tensors: Tensors, ranks: int) -> int:
    """A bound on the scratch that does not depend on the blocks: the bookkeeping, and any slopes that are kept."""
    sizes, widening = Sizes.of(tensors), max(tensors["input"].itemsize // 4, 1)
    has_vectors = "weight" in tensors or "linear_bias" in tensors
    per_row = (ROW_BYTES + TOKEN_BYTES * sizes.tokens) * (1 + ranks // 2)
    total = widening * (sizes.rows * per_row + (sizes.classes * CLASS_BYTES if has_vectors else 0))
    # A caller who set no bound is never refused, even with millions of rows.
    total = min(total, DEFAULT_MAX_MEMORY // 2) if call.max_memory is None else total
    return total + sizes.slopes_bytes if call.keeps_slopes else total


def budget_of(call: Head, reserved: int, least: int = 0) -> int:
    """What `max_memory` leaves for the blocks, beside `reserved` bytes. Raises if that is below `least`."""
    bound = DEFAULT_MAX_MEMORY if call.max_memory is None else call.max_memory
    budget = bound - bound // ALLOCATOR_SHARE - reserved
    if least and budget < least:
        enough = (reserved + least) * ALLOCATOR_SHARE // (ALLOCATOR_SHARE - 1)
        raise ValueError(
            f"{call.name}: max_memory of {bound:,} bytes is too small for this call; pass at least {enough}"
        )
    return budget


def _cut(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]

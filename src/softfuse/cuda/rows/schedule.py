"""Who owns a row, and where it waits."""

from dataclasses import dataclass
from typing import Literal

WARP = 32
MIN_THREADS = 128
"""Rows with fewer threads than this share a block."""


@dataclass(frozen=True)
class Device:
    """The plain facts about a GPU that a plan depends on."""

    name: str
    capability: tuple[int, int]
    shared_bytes: int
    """The most that one block may use."""
    max_cluster: int
    """1 on a GPU without clusters."""
    l2_bytes: int = 0
    bytes_per_second: float = 0
    """Of its memory, at the peak."""
    threads: int = 0
    """That can be resident at once."""

    @property
    def architecture(self) -> str:
        return "sm_{}{}".format(*self.capability)

    @property
    def has_bulk_copy(self) -> bool:
        return self.capability >= (9, 0)


@dataclass(frozen=True)
class Schedule:
    lanes: int
    """Threads of one block that work on the same row."""
    chunks: int
    """Chunks that a thread has in hand at once. A chunk is 16 bytes of a row, or one value if not `vector`."""
    cluster: int = 1
    """Blocks per row that exchange their states on chip."""
    hold: Literal["registers", "shared", "both", "stream"] = "registers"
    """With "both", one tile stays in registers and the rest in shared memory. "stream" reads for each pass."""
    split: bool = False
    """Whether a row's blocks leave partial states for another launch to merge."""
    columns: int = 1
    """Rows that are interleaved thread by thread."""
    vector: bool = True
    direct: bool = False
    """Whether single values always travel by themselves, and are never staged."""

    def __post_init__(self) -> None:
        span = self.lanes * self.columns
        rules = {
            "lanes, chunks, cluster and columns are positive": min(span, self.lanes, self.chunks, self.cluster) > 0,
            "columns divides a warp": self.columns > 0 and WARP % self.columns == 0,
            "lanes × columns divides a warp or is whole warps": span > 0 and 0 in (WARP % span, span % WARP),
            "a block has at most 1,024 threads": span <= 1024,
            "a row that has its blocks to itself has whole warps": not self._owns_blocks or span % WARP == 0,
            "shared memory holds the vectors of one row": not self.uses_shared or (self.vector and self.columns == 1),
            "a split row has no cluster and no shared memory": not self.split
            or not (self.cluster > 1 or self.uses_shared),
        }
        for rule, kept in rules.items():
            if not kept:
                raise ValueError(f"{self!r} breaks the rule that {rule}")

    @property
    def uses_shared(self) -> bool:
        return self.hold in ("shared", "both")

    @property
    def stages(self) -> bool:
        """Whether rows that lie back to back pass through shared memory. See kernels/dense.cuh."""
        return not (self.vector or self.direct) and self.kind == "warp" and self.hold == "registers"

    @property
    def _owns_blocks(self) -> bool:
        return self.cluster > 1 or self.split or self.uses_shared

    @property
    def threads(self) -> int:
        """Per block."""
        span = self.lanes * self.columns
        return span if self._owns_blocks or span > WARP else MIN_THREADS

    @property
    def tile(self) -> int:
        """Chunks of one row that a block has in hand at once."""
        return self.lanes * self.chunks

    @property
    def kind(self) -> Literal["warp", "block", "cluster", "split", "column"]:
        if self.columns > 1:
            return "column"
        if self.split:
            return "split"
        if self.cluster > 1:
            return "cluster"
        return "block" if self.lanes > WARP else "warp"

    def __str__(self) -> str:
        blocks = f"{self.cluster} blocks × " if self.cluster > 1 else "split into blocks of " if self.split else ""
        owner = f"{blocks}{_count(self.lanes, 'thread')} per row"
        if self.columns > 1:
            owner += f", {self.columns} rows side by side"
        load = _count(self.chunks, "value" if not self.vector else "vector" if self.columns == 1 else "chunk")
        where = {
            "registers": f"{load} each in registers",
            "shared": f"held in shared memory, {load} at a time",
            "both": f"{load} each in registers and the rest in shared memory",
            "stream": f"streamed {load} at a time",
        }
        return f"{self.kind}: {owner}, {where[self.hold]}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"

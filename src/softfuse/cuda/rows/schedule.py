"""How threads and blocks are assigned to a row, and where they keep it between its read and its write."""

from dataclasses import dataclass
from typing import Literal

from softfuse.cuda.runtime.device import WARP, Device

__all__ = ["WARP", "Device", "Schedule"]

MIN_THREADS = 128
"""The size of a block whose rows have at most a warp each."""


@dataclass(frozen=True)
class Schedule:
    lanes: int
    """The threads of one block that work on the same row."""
    chunks: int
    """How many chunks a thread holds at once. A chunk is 16 bytes of a row, or one value if not `vector`."""
    cluster: int = 1
    """The blocks of one row, which exchange their states through distributed shared memory."""
    hold: Literal["registers", "shared", "both", "stream"] = "registers"
    """With "both", one tile is in registers and the rest in shared memory. "stream" rereads the row in each pass."""
    split: bool = False
    """Whether a row's blocks leave partial states for another launch to merge."""
    columns: int = 1
    """How many rows are interleaved thread by thread, for a dim that is not the innermost."""
    vector: bool = True
    direct: bool = False
    """Whether single values always go straight to and from global memory, and are never staged in shared memory."""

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
        """Whether contiguous rows are staged in shared memory. See kernels/rows/dense.cuh."""
        return not (self.vector or self.direct) and self.kind == "warp" and self.hold == "registers"

    @property
    def _owns_blocks(self) -> bool:
        return self.cluster > 1 or self.split or self.uses_shared

    @property
    def threads(self) -> int:
        """The threads of a block."""
        span = self.lanes * self.columns
        return span if self._owns_blocks or span > WARP else MIN_THREADS

    @property
    def tile(self) -> int:
        """The chunks of one row that a block holds in registers at once."""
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

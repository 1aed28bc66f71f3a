"""The facts about a GPU that a plan may depend on."""

from dataclasses import dataclass

WARP = 32
MAX_BLOCKS = 2**31 - 1
"""The largest grid."""


@dataclass(frozen=True)
class Device:
    name: str
    capability: tuple[int, int]
    shared_bytes: int
    """The most shared memory that one block may use."""
    max_cluster: int
    """The most blocks in a cluster: 1 on a GPU without clusters."""
    l2_bytes: int = 0
    bytes_per_second: float = 0
    """The peak bandwidth of its memory."""
    threads: int = 0
    """How many threads can be resident at once."""
    multiprocessors: int = 0

    @property
    def architecture(self) -> str:
        return "sm_{}{}".format(*self.capability)

    @property
    def has_bulk_copy(self) -> bool:
        """Whether it has TMA."""
        return self.capability >= (9, 0)

"""What a client asks a runtime to run."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

from torch import Tensor

from softfuse.core.backend import Launch
from softfuse.core.errors import Unsupported
from softfuse.cuda.runtime.source import Source
from softfuse.cuda.runtime.structs import Struct
from softfuse.cuda.runtime.tensor_maps import MapLayout

Use = Literal["input", "output", "scratch", "persistent"]
"""What kernels may do with an operand. They only read an input, and only write an output. They may do both to scratch,
which starts undefined, and to persistent memory, which keeps its contents from one program to the next."""


class Operand(NamedTuple):
    """The memory behind one of the struct's pointers. A GPU needs none of this, but the emulator enforces it."""

    use: Use
    layout: Tensor
    """A meta tensor."""


class KernelLaunch(NamedTuple):
    entry: str
    """The name of a kernel that takes one struct."""
    blocks: int
    threads: int
    shared_bytes: int = 0
    """The dynamic shared memory of each block."""
    cluster: int = 1
    """The blocks in a cluster, as the kernel was compiled."""
    cooperative: bool = False
    dependent: Literal["never", "default_stream", "always"] = "never"
    """Where to use programmatic dependent launch. Such a kernel must wait for earlier ones before it touches memory."""


class Program(NamedTuple):
    """Launches that run in order, all with the same arguments."""

    source: Source
    launches: tuple[KernelLaunch, ...]
    arguments: Struct
    operands: tuple[Operand, ...]
    """One for each address that a launch takes."""
    pointed: tuple[int | None, ...] | None = None
    """The operand behind each of the struct's first pointers, or None for a null one. By default, all in order."""
    mapped: tuple[int | None, ...] = ()
    """The operand behind each of the struct's tensor maps, or None for one that is not used."""

    @property
    def pointers(self) -> Sequence[int | None]:
        return range(len(self.operands)) if self.pointed is None else self.pointed


class Launcher(Protocol):
    """A loaded program."""

    def __call__(self, arguments: bytes, maps: Sequence[MapLayout] = ()) -> Launch:
        """Takes the packed struct, and the layout of each tensor map that is used."""


class ClusterTooLarge(Unsupported):
    """Small cards, and slices of a card, have too few SMs in one GPC for the largest clusters."""

"""The contract between `dispatch` and a backend."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from softfuse.core.call import Tensors


class Settings(NamedTuple):
    """What `use_backend`, `batch_invariant` and `use_schedule` set. A backward pass keeps its forward pass's."""

    backend: str | None = None
    invariant: bool = False
    schedule: Any = None


class AnyCall(Protocol):
    """The checked arguments of a call, other than its tensors."""

    @property
    def name(self) -> str:
        """The name of the operation, and of its operator in `torch.ops.softfuse`."""

    @property
    def variant(self) -> Hashable:
        """All of the call that a plan may depend on. Calls of one variant differ only in launch arguments."""


C = TypeVar("C", bound=AnyCall)

Launch = Callable[..., None]
"""Takes the address of each operand, and runs the kernels on the current stream."""
Layouts = tuple[tuple[Sequence[int], Sequence[int]], ...]
"""The shape and the strides of each resizable operand. Leading dims that broadcast may be missing."""


@dataclass(frozen=True)
class Prepared(Generic[C]):
    """Compiled kernels, ready for any call of one variant on any tensors of one layout."""

    plan: Any
    """The backend's own record of its decisions, for `explain`."""
    operands: tuple[str, ...]
    """The roles that a launch takes, in order: inputs, outputs and scratch."""
    bind: Callable[[C, Layouts], Launch | None]
    """Turns a call's numbers, such as its temperature, into launch arguments. None if the layouts need another plan."""
    scratch: Tensors = field(default_factory=dict)
    """Meta tensors that describe what each call has to allocate, besides its outputs."""
    resizable: Mapping[str, int] = field(default_factory=dict)
    """The operands whose strides and length are launch arguments too, so that a growing KV cache needs no new plan.
    Each role has the dim whose size may change, counted back from the last."""
    epilogue: Callable[[Tensors], None] | None = None
    """Torch operations that complete the outputs after the launch. It takes every operand."""
    prologue: Callable[[Tensors], None] | None = None
    """Likewise, torch operations that fill in scratch before the launch."""
    takes_tensors: bool = False
    """Whether a launch takes its operands as one `Tensors`, in place of addresses. It can then interleave its kernels
    with torch's operations and with collectives."""


class Backend(Protocol[C]):
    """A module that has kernels for a family of operations."""

    NAME: str
    """As `use_backend` and `explain` spell it."""

    def serves(self, device_type: str, forced: bool) -> bool: ...

    def unsupported_reason(self, call: C, tensors: Tensors) -> str | None:
        """Why it has no kernel, as far as is known without a device or a compiler. Dynamo must be able to trace it."""

    def prepare(self, call: C, operands: Tensors, settings: Settings) -> Prepared[C]:
        """Plans and compiles, or raises `Unsupported`. An output that is yet to be allocated is a meta tensor."""

"""What a call would run."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from softfuse.cuda import traffic
from softfuse.cuda.operations import OPERATIONS
from softfuse.cuda.plan import Plan
from softfuse.ops import backends, checks, routing, rows
from softfuse.ops.out import check_out
from softfuse.ops.settings import current

_OPERATIONS: dict[str, Callable[..., Tensor]] = {name: getattr(rows, name) for name in routing.NAMES}
_ACCESS = {
    "aligned": "aligned vectors",
    "shifted": "vectors, realigned in registers",
    "strided": "single values",
    "paired": "pairs of values",
    "per_row": "one value per row",
}


@dataclass(frozen=True)
class Explanation:
    operation: str
    backend: str
    """One of "cuda", "triton", "cpu" and "reference"."""
    reason: str | None
    """Why no kernel serves; None if one does."""
    bytes_read: int
    bytes_written: int
    """For the reference, both counts are lower bounds."""
    copies_input: bool
    """Whether a cast, or dims that do not merge, cost a copy first. The byte counts leave it out."""
    plan: Plan | None = None
    """The engine's own record. Its fields may change between releases."""

    @property
    def schedule(self) -> str | None:
        """One of "warp", "block", "cluster", "split" and "column"; None for the reference."""
        return self.plan.kernel.schedule.kind if self.plan else None

    def __str__(self) -> str:
        lines = {"backend": self.backend}
        moved = f"{self.bytes_read:,} read, {self.bytes_written:,} written"
        if self.plan:
            kernel, layout = self.plan.kernel, self.plan.layout
            reads, writes = (_ACCESS[kernel.operands[i][1]] for i in (0, -1))
            lines["rows"] = f"{layout.rows:,} of width {layout.width:,}"
            lines["schedule"] = str(kernel.schedule)
            if kernel.schedule.vector:
                lines["access"] = f"reads {reads}; writes {writes}"
            lines["bytes"] = moved + (f", {self.plan.scratch_bytes:,} of scratch" if self.plan.scratch_bytes else "")
        else:
            lines["reason"] = str(self.reason)
            lines["bytes"] = f"at least {moved}"
        if self.copies_input:
            lines["copy"] = "the input is cast or rearranged first"
        return "\n".join([self.operation, *(f"  {label:<9} {text}" for label, text in lines.items())])

    __repr__ = __str__


def explain(op: Callable[..., Tensor] | str, *args: Any, **kwargs: Any) -> Explanation:
    """What `op(*args, **kwargs)` would run; print it. It raises what the call would, and compiles what it needs."""
    name = next((name for name, function in _OPERATIONS.items() if op is function or op == name), None)
    if name is None:
        raise ValueError(f"explain: op must be one of softfuse's {', '.join(_OPERATIONS)}, not {op!r}")
    call = inspect.signature(_OPERATIONS[name]).bind(*args, **kwargs)
    call.apply_defaults()
    input, out = call.arguments["input"], call.arguments.get("out")
    if "eps" in call.arguments:
        call.arguments["eps"] = checks.check_eps(name, call.arguments["eps"])
    if name == "logsumexp":
        request, _ = checks.reduction(name, **call.arguments)
    else:
        request = checks.normalisation(name, **call.arguments)
    if out is not None:
        check_out(request, input, out)

    held, settings = request.input, current.settings
    copies = held is not input and not torch._C._is_alias_of(held, input)  # type: ignore[attr-defined]
    found = routing.formula_reason(request, settings) or backends.select(
        name, [held], request.dim, request.dtype, request.eps, settings, out
    )
    if isinstance(found, str):
        least = traffic.count(OPERATIONS[name], held.shape, request.dim, [held.dtype, request.dtype])
        return Explanation(name, "reference", found, least.read, least.written, copies)
    moved = found.plan.traffic
    return Explanation(name, "cuda", None, moved.read, moved.written, copies, found.plan)

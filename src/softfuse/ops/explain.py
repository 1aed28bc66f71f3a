"""What a call would run."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from softfuse.core import traffic
from softfuse.core.attention import Attending
from softfuse.core.call import Call, Options, Tensors
from softfuse.cpu import backend as cpu
from softfuse.cpu.plan import Schedule
from softfuse.cuda.rows.plan import Plan
from softfuse.dispatch import backends
from softfuse.dispatch.settings import current
from softfuse.ops.attention import dense as attention
from softfuse.ops.attention import paged as decoding
from softfuse.ops.attention.family import ATTENTION
from softfuse.ops.checks import spellings
from softfuse.ops.checks.out import check_out
from softfuse.ops.rows import functions as rows
from softfuse.ops.rows import losses as logits
from softfuse.ops.rows import shards
from softfuse.ops.rows.family import ROWS
from softfuse.ops.sampling import function as sampling
from softfuse.ops.sampling.checks import check_sample
from softfuse.triton import plan as tiled
from softfuse.triton import traffic as tiled_traffic


def _check_logsumexp(**arguments: Any) -> tuple[Call, Tensors]:
    call, held, _ = rows.check_logsumexp(**arguments)
    return call, {"input": held}


def _check_cross_entropy(size_average: Any, reduce: Any, reduction: str, **others: Any) -> tuple[Call, Tensors]:
    return logits.check_cross_entropy(reduction=spellings.current_reduction(size_average, reduce, reduction), **others)


_CHECKS: dict[Callable[..., Any], Callable[..., tuple[Call, Tensors]]] = {
    rows.softmax: partial(rows.check_softmax, "softmax"),
    rows.log_softmax: partial(rows.check_softmax, "log_softmax"),
    rows.logsumexp: _check_logsumexp,
    rows.rms_softmax: rows.check_rms_softmax,
    logits.cross_entropy: _check_cross_entropy,
    logits.token_logprobs: logits.check_token_logprobs,
}
_ATTENTION_CHECKS: dict[Callable[..., Any], Callable[..., tuple[Attending, Tensors, Any]]] = {
    attention.attention: attention.check_attention,
    decoding.paged_attention: decoding.check_paged,
    decoding.merge_attention: decoding.check_merge,
}
_ACCESS = {
    "aligned": "aligned vectors",
    "shifted": "vectors, realigned in registers",
    "strided": "single values",
    "paired": "pairs of values",
    "staged": "vectors, through shared memory",
    "per_row": "a value or a few per row",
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
    """For the reference, both counts are lower bounds. What `lengths` or `ignore_index` drop is counted as read."""
    copies_input: bool
    """Whether a cast, or dims that do not merge, cost a copy first. The byte counts leave it out."""
    plan: Plan | None = None
    """The engine's own record. Its fields may change between releases."""
    tiling: tiled.Plan | None = None
    """The same, for the attention kernels."""
    threading: Schedule | None = None
    """The same, for the CPU kernels."""

    @property
    def schedule(self) -> str | None:
        """One of "warp", "block", "cluster", "row", "split", "column", "prefill", "decode" and "merge", or None."""
        if other := self.tiling or self.threading:
            return other.kind
        return self.plan.kernel.schedule.kind if self.plan else None

    def __str__(self) -> str:
        lines = {"backend": self.backend}
        moved = f"{self.bytes_read:,} read, {self.bytes_written:,} written"
        if self.plan:
            kernel, layout = self.plan.kernel, self.plan.layout
            words = _ACCESS if kernel.schedule.vector else _ACCESS | {"aligned": _ACCESS["strided"]}
            reads, writes = (words[kernel.operands[i][1]] for i in (0, -1))
            lines["rows"] = f"{layout.rows:,} of width {layout.width:,}"
            lines["schedule"] = str(kernel.schedule)
            lines["access"] = f"reads {reads}; writes {writes}"
            lines["bytes"] = moved + (f", {self.plan.scratch_bytes:,} of scratch" if self.plan.scratch_bytes else "")
        elif other := self.tiling or self.threading:
            lines |= {"schedule": str(other), "bytes": moved}
        else:
            lines["reason"] = str(self.reason)
            lines["bytes"] = f"at least {moved}"
        if self.copies_input:
            lines["copy"] = "the input is cast or rearranged first"
        return "\n".join([self.operation, *(f"  {label:<9} {text}" for label, text in lines.items())])

    __repr__ = __str__


def explain(op: Callable[..., Any] | str, *args: Any, **kwargs: Any) -> Explanation:
    """What `op(*args, **kwargs)` would run; print it. It raises what the call would, and may compile a kernel."""
    known = (*_CHECKS, sampling.sample, *_ATTENTION_CHECKS)
    function = next((function for function in known if op is function or op == function.__name__), None)
    if function is None:
        names = ", ".join(function.__name__ for function in known)
        raise ValueError(f"explain: op must be one of softfuse's {names}, not {op!r}")
    if hasattr(function, "__wrapped__"):
        args, kwargs = spellings.respell(function.__name__, *args, **kwargs)
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    if function in _ATTENTION_CHECKS:
        return _explain_attention(function, bound.arguments)
    if function is sampling.sample:
        return _explain_sample(bound.arguments)
    input, out = next(iter(bound.arguments.values())), bound.arguments.get("out")
    call, tensors = _CHECKS[function](**bound.arguments)
    if out is not None and (call.name == "logsumexp" or not check_out(call, tensors, input, out)):
        out = None  # The result is copied into it.
    held, settings = tensors["input"], current.settings
    if "probabilities" in tensors:
        call, tensors = (
            Call("log_softmax", call.dim, call.dtype, Options(softcap=call.options.softcap)),
            {"input": held},
        )
    name = call.name
    if call.options.group:
        call, tensors = shards.for_state(call, tensors, 0)

    copies = held is not input and not torch._C._is_alias_of(held, input)  # type: ignore[attr-defined]
    return _of_rows(name, call, tensors, ROWS.explained(call, tensors, settings, out), copies)


def _of_rows(name: str, call: Call, tensors: Tensors, found: backends.RowKernel | str, copies: bool) -> Explanation:
    if isinstance(found, str):
        least = traffic.of_call(call, tensors)
        return Explanation(name, "reference", found, least.read, least.written, copies)
    moved = traffic.of_call(call, tensors, found.plan.passes)
    if isinstance(found, cpu.Prepared):
        schedule = found.plan.schedule(torch.get_num_threads())
        return Explanation(name, "cpu", None, moved.read, moved.written, copies, threading=schedule)
    return Explanation(name, "cuda", None, moved.read, moved.written, copies, found.plan)


def _explain_sample(arguments: dict[str, Any]) -> Explanation:
    request, tensors = check_sample(**arguments)
    logits, settings = tensors["input"], current.settings
    if arguments["seed"] is None:
        tensors["seed"] = logits.new_empty((*logits.shape[:-1], 1), dtype=torch.int64)
    call, operands = sampling.engine_call(request, tensors)
    return _of_rows(call.name, call, operands, sampling.SAMPLING.explained(request, tensors, settings), False)


def _explain_attention(function: Callable[..., Any], arguments: dict[str, Any]) -> Explanation:
    call, tensors, _ = _ATTENTION_CHECKS[function](**arguments)
    given = [x for value in arguments.values() for x in (value if isinstance(value, list | tuple) else [value])]
    given = [x for x in given if isinstance(x, torch.Tensor)]
    copies = not all(any(torch._C._is_alias_of(held, x) for x in given) for held in tensors.values())  # type: ignore[attr-defined]
    found, moved = ATTENTION.explained(call, tensors, current.settings), tiled_traffic.of_call(call, tensors)
    if isinstance(found, str):
        return Explanation(call.name, "reference", found, moved.read, moved.written, copies)
    return Explanation(call.name, "triton", None, moved.read, moved.written, copies, tiling=found)

"""What a call would run."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from softfuse.core import private, traffic
from softfuse.core.call import Call, Options, Tensors
from softfuse.cpu.plan import Schedule
from softfuse.cuda.attention.plan import Plan as HopperPlan
from softfuse.cuda.lm_head.plan import Plan as FusedPlan
from softfuse.cuda.rows.plan import Plan
from softfuse.dispatch import routes
from softfuse.dispatch.backends import Choice
from softfuse.dispatch.family import Family
from softfuse.dispatch.settings import current
from softfuse.ops.attention import dense, merge, packed, paged
from softfuse.ops.attention.family import ATTENTION, MERGE
from softfuse.ops.checks import spellings
from softfuse.ops.checks.out import check_out
from softfuse.ops.divergence.family import DIVERGENCE
from softfuse.ops.divergence.function import check_divergence, divergence
from softfuse.ops.lm_head import checks as head_checks
from softfuse.ops.lm_head import chunked
from softfuse.ops.lm_head.backends import reference_plan
from softfuse.ops.lm_head.family import LM_HEAD
from softfuse.ops.lm_head.functions import linear_cross_entropy, linear_token_logprobs
from softfuse.ops.rows import functions, losses, shards
from softfuse.ops.rows.family import ROWS
from softfuse.ops.sampling.checks import check_sampling
from softfuse.ops.sampling.family import SAMPLING
from softfuse.ops.sampling.function import sample, sampling_probs, top_logprobs
from softfuse.triton import plan as tiled
from softfuse.triton import traffic as tiled_traffic


def _check_logsumexp(**arguments: Any) -> tuple[Call, Tensors]:
    call, checked, _ = functions.check_logsumexp(**arguments)
    return call, {"input": checked}


def _check_cross_entropy(size_average: Any, reduce: Any, reduction: str, **others: Any) -> tuple[Call, Tensors]:
    return losses.check_cross_entropy(reduction=spellings.current_reduction(size_average, reduce, reduction), **others)


_CHECKS: dict[Callable[..., Any], Callable[..., tuple[Call, Tensors]]] = {
    functions.softmax: partial(functions.check_softmax, "softmax"),
    functions.log_softmax: partial(functions.check_softmax, "log_softmax"),
    functions.logsumexp: _check_logsumexp,
    functions.rms_softmax: functions.check_rms_softmax,
    losses.cross_entropy: _check_cross_entropy,
    losses.token_logprobs: losses.check_token_logprobs,
}
_ATTENTION_CHECKS: dict[Callable[..., Any], Callable[..., tuple[Any, ...]]] = {
    dense.attention: dense.check_attention,
    packed.varlen_attention: packed.check_packed,
    paged.paged_attention: paged.check_paged,
    merge.merge_attention: merge.check_merge,
}
_HEAD_CHECKS: dict[Callable[..., Any], Callable[..., head_checks.Checked | head_checks.Unfused]] = {
    linear_cross_entropy: lambda options, **others: head_checks.check_loss(**others),
    linear_token_logprobs: head_checks.check_logprobs,
}
_SAMPLERS: tuple[Callable[..., Any], ...] = (sample, sampling_probs, top_logprobs)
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
    """Why no kernel serves, or None if one does."""
    bytes_read: int
    bytes_written: int
    """For the reference, both counts are lower bounds. What `lengths` or `ignore_index` skip is counted as read."""
    copies_input: bool
    """Whether a cast, or dims that do not merge, cost a copy first. The byte counts leave it out."""
    plan: Plan | None = None
    """The CUDA backend's plan for rows. Its fields may change between releases, as may those of the next two."""
    tiling: tiled.Plan | HopperPlan | None = None
    """The plan of an attention operation, on either backend."""
    threading: Schedule | None = None
    """The CPU backend's schedule."""
    refusals: tuple[tuple[str, str], ...] = ()
    """Each backend that was passed over, in order of preference, with its reason."""
    head: FusedPlan | chunked.Plan | None = None
    """The plan of an LM head. It has `products` and `scratch_bytes`, for the forward and backward passes together."""

    @property
    def schedule(self) -> str | None:
        """One of "warp", "block", "cluster", "row", "split", "column", "prefill", "decode", "merge", "fused" and
        "chunked", or None."""
        if other := self.tiling or self.threading or self.head:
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
        elif self.head:
            lines |= {"reason": self.reason} if self.reason else {}
            lines |= {"schedule": str(self.head), "bytes": f"at least {moved}; {self.head.scratch_bytes:,} of scratch"}
            if isinstance(self.head, chunked.Plan) and self.head.why_not_fused:
                lines["not fused"] = self.head.why_not_fused
        else:
            lines["reason"] = str(self.reason)
            lines["bytes"] = f"at least {moved}"
        lines |= {f"not {backend}": why for backend, why in self.refusals if why != self.reason}
        if self.copies_input:
            lines["copy"] = "the input is cast or rearranged first"
        return "\n".join([self.operation, *(f"  {label:<9} {text}" for label, text in lines.items())])

    __repr__ = __str__


def explain(op: Callable[..., Any] | str, *args: Any, **kwargs: Any) -> Explanation:
    """What `op(*args, **kwargs)` would run; print it. It raises what the call would, and may compile a kernel."""
    known = (*_CHECKS, divergence, *_SAMPLERS, *_ATTENTION_CHECKS, *_HEAD_CHECKS)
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
    if function in _HEAD_CHECKS:
        return _explain_head(function, bound.arguments)
    if function in _SAMPLERS:
        return _explain_sampling(function.__name__, bound.arguments)
    if function is divergence:
        return _explain_rows(DIVERGENCE, "divergence", *check_divergence(**bound.arguments), False)
    input, out = next(iter(bound.arguments.values())), bound.arguments.get("out")
    call, tensors = _CHECKS[function](**bound.arguments)
    if out is not None and call.name != "logsumexp" and check_out(call, tensors, input, out):
        tensors["output"] = out
    checked, name = tensors["input"], call.name
    if "probabilities" in tensors:
        call = Call("log_softmax", call.dim, call.dtype, Options(softcap=call.options.softcap))
        name, tensors = call.name, {"input": checked}
    if call.options.group:
        call, tensors = shards.for_state(call, tensors, 0)
    return _explain_rows(ROWS, name, call, tensors, checked is not input and not private.is_alias_of(checked, input))


def _explain_rows(family: Family[Call], name: str, call: Call, tensors: Tensors, copies: bool) -> Explanation:
    choice = routes.explained(family, call, tensors, current.settings)
    plan: Any = choice.prepared.plan if choice.prepared else None
    moved = traffic.of_call(call, tensors, plan.passes if plan else 1)
    if choice.backend == "cpu":
        return _explanation(name, choice, moved, copies, threading=plan.schedule(torch.get_num_threads()))
    return _explanation(name, choice, moved, copies, plan=plan)


def _explain_sampling(name: str, arguments: dict[str, Any]) -> Explanation:
    call, tensors = check_sampling(name, arguments)
    if name == "sample" and arguments["seed"] is None:
        logits = tensors["input"]
        tensors["seed"] = logits.new_empty((*logits.shape[:-1], 1), dtype=torch.int64)
    return _explain_rows(SAMPLING, call.name, call, tensors, False)


def _explain_attention(function: Callable[..., Any], arguments: dict[str, Any]) -> Explanation:
    call, tensors = _ATTENTION_CHECKS[function](**arguments)[:2]
    given = [x for value in arguments.values() for x in (value if isinstance(value, list | tuple) else [value])]
    given = [x for x in given if isinstance(x, torch.Tensor)]
    copies = not all(any(private.is_alias_of(checked, x) for x in given) for checked in tensors.values())
    choice = routes.explained(
        MERGE if function is merge.merge_attention else ATTENTION, call, tensors, current.settings
    )
    moved = tiled_traffic.of_call(call, {role: tensor for role, tensor in tensors.items() if role != "output"})
    return _explanation(call.name, choice, moved, copies, tiling=choice.prepared.plan if choice.prepared else None)


def _explain_head(function: Callable[..., Any], arguments: dict[str, Any]) -> Explanation:
    checked, name = _HEAD_CHECKS[function](**arguments), function.__name__
    if isinstance(checked, head_checks.Unfused):
        tensors, choice, plan = checked.head, Choice("reference", None, {}, {}, checked.reason), None
    else:
        call, tensors, _ = checked
        choice = routes.explained(LM_HEAD, call, tensors, current.settings)
        plan = choice.prepared.plan if choice.prepared else None
        plan = plan if plan or choice.is_formula else reference_plan(call, tensors, current.settings)
    read, written = (sum(traffic.stored(x) * x.itemsize for x in each.values()) for each in (tensors, choice.outputs))
    copies = not all(private.is_alias_of(tensors[role], arguments[role]) for role in ("input", "linear_weight"))
    return _explanation(name, choice, traffic.Traffic(read, written), copies, head=plan)


def _explanation(name: str, choice: Choice, moved: traffic.Traffic, copies: bool, **plans: Any) -> Explanation:
    refusals = tuple(choice.refusals.items())
    return Explanation(
        name, choice.backend, choice.reason, moved.read, moved.written, copies, refusals=refusals, **plans
    )

"""Attention, for routing.py. Its calls have several results, and several inputs with gradients."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from softfuse import reference
from softfuse.core.attention import RESULTS, Attending, empty_results
from softfuse.core.call import Tensors
from softfuse.core.errors import Unavailable
from softfuse.dispatch import backends, modes
from softfuse.dispatch import replay as shortcut
from softfuse.dispatch.recomputed import recomputed
from softfuse.dispatch.routes import Family, Route
from softfuse.dispatch.settings import Settings, current
from softfuse.ops import checks
from softfuse.ops.attention import flops
from softfuse.triton import backend as engine
from softfuse.triton.plan import Plan

SCHEMA = (
    "(Tensor[] tensors, str roles, float? scale, float? softcap, str? causal, SymInt? window, float dropout,"
    " str wanted, str? backend, bool invariant) -> Tensor[]"
)
"""With `wanted`, an operator is its own backward pass."""


class _Attention(Family[Attending, Plan, list[Tensor]]):
    empty = staticmethod(empty_results)

    def objection(self, call: Attending, tensors: Tensors, settings: Settings) -> str | None:
        return (
            _learns_mask(tensors)
            or backends.refusal("triton", call.name, settings)
            or engine.objection(call, tensors, settings.backend == "triton")
        )

    def prepare(self, call: Attending, tensors: Tensors, settings: Settings, out: Tensor | None) -> Plan:
        return engine.prepare(call, tensors, settings.invariant)

    def launch(self, kernel: Plan, call: Attending, tensors: Tensors, out: Tensor | None) -> list[Tensor]:
        return engine.run(call, tensors, kernel, out)

    def fallback(self, call: Attending, tensors: Tensors, settings: Settings) -> list[Tensor]:
        results = empty_results(call, tensors)
        if not results[0].is_meta:
            if settings.invariant:
                found = reference.attend_one_by_one(call, _trimmed(tensors))
            else:
                found = reference.attend(call, _unexpanded(call, _trimmed(tensors)))
            for result, values in zip(results, found, strict=False):
                result.copy_(values)
            for state in results[len(found) :]:
                state.zero_()
        return results

    def formula(self, call: Attending, tensors: Tensors, settings: Settings) -> list[Tensor]:
        # Left to itself, reverse mode would keep every probability.
        reverse_only = torch._C._are_functorch_transforms_active() and forward_ad._current_level < 0
        if call.name != "attention" or call.wanted or not reverse_only or not modes.allows_functions():
            return reference.attend(call, _trimmed(tensors))
        roles = tuple(tensors)
        floating = " ".join(role for role in roles if tensors[role].is_floating_point())
        gradient = partial(_attend, call._replace(wanted=floating), (*roles, "grad", "grad_lse"))
        return list(recomputed(partial(_attend, call, roles), gradient, *tensors.values()))

    def formula_in_operator(self, call: Attending, tensors: Tensors, settings: Settings) -> list[Tensor]:
        found = reference.attend(call, tensors)
        return [*found, *empty_results(call, tensors)[len(found) :]]

    def missing_gradient(self, call: Attending, tensors: Tensors) -> str | None:
        if call.name == "paged_attention":
            return "no kernel gives the gradient of paged attention"
        return "no kernel gives a second derivative" if call.wanted else None

    def recorded(
        self, call: Attending, tensors: Tensors, settings: Settings, run: Route[Attending, list[Tensor]]
    ) -> list[Tensor]:
        if reason := _learns_mask(tensors):  # A kernel's backward pass needs its own record, so both change backend.
            backends.allow_fallback(call.name, reason, settings)
            settings = settings._replace(backend="reference")
        return list(_Fused.apply((call, settings, tuple(tensors), run), *tensors.values()))

    def pack(self, call: Attending, tensors: Tensors, settings: Settings) -> Sequence[Any]:
        return list(tensors.values()), " ".join(tensors), *call[1:], *settings[:2]

    def unpack(self, name: str, arguments: Sequence[Any]) -> tuple[Attending, Tensors, Settings]:
        inputs, roles, *options, backend, invariant = arguments
        return Attending(name, *options), dict(zip(roles.split(), inputs, strict=True)), Settings(backend, invariant)

    def compute(self, call: Attending, tensors: Tensors, settings: Settings, out: Tensor | None = None) -> list[Tensor]:
        try:
            return super().compute(call, tensors, settings, out)
        except Unavailable:  # Triton compiles at the first launch. Now `prepare` knows of the failure, and refuses.
            return super().compute(call, tensors, settings, out)

    def _closed(self, call: Attending, tensors: Tensors, settings: Settings, out: Tensor | None) -> list[Tensor]:
        if not torch.compiler.is_compiling() and torch._C._len_torch_dispatch_stack():
            flops.tell_counters()
        return super()._closed(call, tensors, settings, out)

    def select(self, call: Attending, tensors: Tensors, settings: Settings, out: Tensor | None = None) -> Plan | str:
        if call.wanted and call.name == "merge_attention":  # Whichever backend is forced.
            return "the gradient of a merge is a torch formula"
        return super().select(call, tensors, settings, out)


def _attend(call: Attending, roles: Sequence[str], *inputs: Tensor) -> list[Tensor]:
    return reference.attend(call, dict(zip(roles, inputs, strict=True)))


def _trimmed(tensors: Tensors) -> Tensors:
    """Without the columns of a block table that no sequence reaches, if the lengths can be read without a wait."""
    if "table" not in tensors or not modes.can_look(tensors["lengths"]):
        return tensors
    longest = int(max(checks.extremes(tensors["lengths"])[1], 0))
    return {**tensors, "table": tensors["table"][:, : -(-longest // tensors["key"].shape[2])]}


def _unexpanded(call: Attending, tensors: Tensors) -> Tensors:
    """Keys and values that are expanded over sequences or heads, with size 1 there, so that nothing copies them."""
    tensors = dict(tensors)
    for role in ("key", "value") if call.name == "attention" else ():
        for dim in (0, 1):
            if tensors[role].stride(dim) == 0 and tensors[role].shape[dim] > 1 and role not in call.wanted.split():
                tensors[role] = tensors[role].narrow(dim, 0, 1)
    return tensors


def _learns_mask(tensors: Tensors) -> str | None:
    learns = "mask" in tensors and modes.wants_gradient([tensors["mask"]])
    return "no kernel gives the gradient of a mask" if learns else None


ATTENTION = _Attention()
for _name in ("attention", "paged_attention", "merge_attention"):
    ATTENTION.define(_name, SCHEMA)


def remember(
    key: shortcut.Key | None,
    given: Tensors,
    call: Attending,
    tensors: Tensors,
    results: Sequence[Tensor],
    *shapes: Tensor,
) -> None:
    """For the shortcut, whose results are then laid out as `shapes`, which are views of the first of `results`.

    An "output" that is given is written to.
    """
    if not key:
        return
    named = dict(zip(RESULTS, results, strict=False))
    chosen = ATTENTION.repeatable(call, tensors, current.settings, given, **named)
    if chosen is None:
        return
    program, device = engine.program(call, tensors | named, chosen), results[0].device
    laid_out = zip(RESULTS, (*shapes, *results[len(shapes) :]), strict=False)
    layouts = [(role, x.shape, x.stride(), x.dtype) for role, x in laid_out if role not in given]

    def run(given: Tensors) -> list[Tensor]:
        operands = dict(given)
        for role, shape, strides, dtype in layouts:
            operands[role] = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        program(operands)
        return [operands["output"], operands["lse"]]

    shortcut.keep(key, given.values(), run)


class _Fused(torch.autograd.Function):
    """Takes (call, settings, roles, run), and a tensor for each role."""

    @staticmethod
    def forward(ctx: Any, task: tuple[Any, ...], *inputs: Tensor) -> tuple[Tensor, ...]:
        call, settings, roles, run = task
        results = tuple(run(call, dict(zip(roles, inputs, strict=True)), settings))
        kept = results if call.name == "attention" else ()
        ctx.save_for_backward(*inputs, *kept)
        ctx.mark_non_differentiable(*results[2:])
        ctx.set_materialize_grads(False)
        ctx.task = (call, settings, roles, results[0].shape)
        return results

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_lse: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        call, settings, roles, shape = ctx.task
        tensors = dict(zip(roles + RESULTS, ctx.saved_tensors, strict=False))
        tensors["grad"] = tensors[roles[0]].new_zeros(shape) if grad is None else grad
        if grad_lse is not None:
            tensors["grad_lse"] = grad_lse
        wanted = [role for role, needed in zip(roles, ctx.needs_input_grad[1:], strict=True) if needed]
        found = ATTENTION.backward(call._replace(wanted=" ".join(wanted)), tensors, settings)
        gradients = dict(zip(wanted, found, strict=True))
        return None, *[gradients.get(role) for role in roles]

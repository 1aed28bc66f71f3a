"""The three routes of routing.py, for attention: its calls have several results, and several inputs with gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from softfuse import reference
from softfuse.attending import RESULTS, Attending, empty_results
from softfuse.call import Tensors
from softfuse.common.errors import Unavailable, Unsupported
from softfuse.ops import backends, contexts
from softfuse.ops.recomputed import recomputed
from softfuse.ops.settings import Settings
from softfuse.triton import engine
from softfuse.triton.plan import Plan

LEARNS_MASK = "no kernel gives the gradient of a mask"


def select(call: Attending, tensors: Tensors, settings: Settings) -> Plan | str:
    """A kernel's plan, or the reason why the reference has to serve."""
    reason, broken = backends.refusal("triton", call.name, settings), False
    reason = reason or engine.objection(call, tensors, settings.backend == "triton")
    if reason is None:
        try:
            return engine.prepare(call, tensors, settings.invariant)
        except Unsupported as error:
            reason, broken = str(error), isinstance(error, Unavailable)
    return backends.fall_back(call.name, reason, settings, broken)


def settings_for(call: Attending, tensors: Tensors, settings: Settings) -> Settings:
    """Both passes of a call go to one backend, since a kernel's backward pass needs its own record."""
    if "mask" not in tensors or not contexts.wants_gradient([tensors["mask"]]):
        return settings
    backends.allow_fallback(call.name, LEARNS_MASK, settings)
    return settings._replace(backend="reference")


def formula_reason(call: Attending, tensors: Tensors, settings: Settings) -> str | None:
    """Raises if there is one and a backend is forced."""
    reason = _looks_inside(call, tensors)
    if reason:
        backends.allow_fallback(call.name, reason, settings)
    return reason


def _looks_inside(call: Attending, tensors: Tensors) -> str | None:
    if call.name == "paged_attention" and contexts.wants_gradient(tensors.values()):
        return "no kernel gives the gradient of paged attention"
    return next(filter(None, map(contexts.needs_formula, tensors.values())), None)


def forward(call: Attending, tensors: Tensors, settings: Settings, out: Tensor | None = None) -> Sequence[Tensor]:
    """A kernel on the direct route writes the first result to `out`. Every other way gives a new tensor."""
    if formula_reason(call, tensors, settings):
        return _by_formula(call, tensors)
    settings = settings_for(call, tensors, settings)
    if any(map(contexts.needs_operator, tensors.values())):
        return _by_operator(call, tensors, settings)
    if contexts.wants_gradient(tensors.values()):
        return _recorded(call, tensors, settings, lambda: compute(call, tensors, settings))
    return compute(call, tensors, settings, out)


def repeatable(
    call: Attending,
    tensors: Tensors,
    settings: Settings,
    given: Tensors,
    results: Sequence[Tensor],
    shapes: Sequence[Tensor],
) -> Callable[[Tensors], list[Tensor]] | None:
    """If a call took the direct route to a kernel, on views of the `given` tensors: that route, for any like them.

    It gives results that are laid out as `shapes`, which are views of the first of `results`. An "output" that is given
    is written to.
    """
    operands = tensors | dict(zip(RESULTS, results, strict=False))
    if not contexts.are_addressed(given, operands) or isinstance(chosen := select(call, tensors, settings), str):
        return None
    program, device = engine.program(call, operands, chosen), results[0].device
    laid_out = zip(RESULTS, (*shapes, *results[len(shapes) :]), strict=False)
    layouts = [(role, x.shape, x.stride(), x.dtype) for role, x in laid_out if role not in given]

    def run(given: Tensors) -> list[Tensor]:
        operands = dict(given)
        for role, shape, strides, dtype in layouts:
            operands[role] = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        program(operands)
        return [operands["output"], operands["lse"]]

    return run


def explained(call: Attending, tensors: Tensors, settings: Settings) -> Plan | str:
    """What `select` will say when `forward` gets to it, or why it will not."""
    learns_mask = settings_for(call, tensors, settings) != settings
    return formula_reason(call, tensors, settings) or (LEARNS_MASK if learns_mask else select(call, tensors, settings))


def compute(call: Attending, tensors: Tensors, settings: Settings, out: Tensor | None = None) -> list[Tensor]:
    tensors = {role: tensor.clone() if contexts.is_lazy(tensor) else tensor for role, tensor in tensors.items()}
    if call.wanted and call.name == "merge_attention":
        chosen: Plan | str = "the gradient of a merge is a torch formula"
    else:
        chosen = select(call, tensors, settings)
    if not isinstance(chosen, str):
        out = None if out is None or contexts.is_lazy(out) else out
        if out is not None:
            torch.autograd.graph.increment_version(out)
        return engine.run(call, tensors, chosen, out)
    results = empty_results(call, tensors)
    if not results[0].is_meta:
        found = (reference.attend_one_by_one if settings.invariant else reference.attend)(call, tensors)
        for result, values in zip(results, found, strict=False):
            result.copy_(values)
        for state in results[len(found) :]:
            state.zero_()
    return results


def _by_formula(call: Attending, tensors: Tensors) -> Sequence[Tensor]:
    """For autograd or a transform to look into."""
    roles = tuple(tensors)

    def formula(call: Attending, roles: Sequence[str]) -> Callable[..., list[Tensor]]:
        return lambda *inputs: reference.attend(call, dict(zip(roles, inputs, strict=True)))

    # Left to itself, reverse mode would keep every probability.
    reverse_only = torch._C._are_functorch_transforms_active() and forward_ad._current_level < 0
    if call.name != "attention" or call.wanted or not reverse_only or not contexts.allows_functions():
        return reference.attend(call, tensors)
    floating = " ".join(role for role in roles if tensors[role].is_floating_point())
    gradient = formula(call._replace(wanted=floating), (*roles, "grad", "grad_lse"))
    return recomputed(formula(call, roles), gradient, *tensors.values())


def _recorded(
    call: Attending, tensors: Tensors, settings: Settings, run: Callable[[], Sequence[Tensor]]
) -> Sequence[Tensor]:
    results: Sequence[Tensor] = _Fused.apply((call, settings, tuple(tensors), run), *tensors.values())
    return results


class _Fused(torch.autograd.Function):
    """Takes (call, settings, roles, run), and a tensor for each role."""

    @staticmethod
    def forward(ctx: Any, task: tuple[Any, ...], *inputs: Tensor) -> tuple[Tensor, ...]:
        call, settings, roles, run = task
        results = tuple(run())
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
        call = call._replace(wanted=" ".join(wanted))
        if contexts.wants_gradient(tensors.values()) or _looks_inside(call, tensors):
            found = _by_formula(call, tensors)
        elif any(map(contexts.needs_operator, tensors.values())):
            found = _by_operator(call, tensors, settings)
        else:
            found = compute(call, tensors, settings)
        gradients = dict(zip(wanted, found, strict=True))
        return None, *[gradients.get(role) for role in roles]


def _by_operator(call: Attending, tensors: Tensors, settings: Settings) -> Sequence[Tensor]:
    operator = getattr(torch.ops.softfuse, call.name)
    results: list[Tensor] = operator(list(tensors.values()), " ".join(tensors), *call[1:], *settings[:2])
    return results


_library = torch.library.Library("softfuse", "FRAGMENT")


def _define(name: str) -> None:
    """As in operators.py. With `wanted`, the operator is its own backward pass."""
    options = "float? scale, float? softcap, str? causal, SymInt? window, float dropout, str wanted"
    schema = f"{name}(Tensor[] tensors, str roles, {options}, str? backend, bool invariant) -> Tensor[]"
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))

    def unpack(inputs: Sequence[Tensor], roles: str, *rest: Any) -> tuple[Attending, Tensors, Settings]:
        return Attending(name, *rest[:-2]), dict(zip(roles.split(), inputs, strict=True)), Settings(*rest[-2:])

    def differentiate(*arguments: Any) -> Any:
        call, tensors, settings = unpack(*arguments)
        wanted, settings = contexts.wants_gradient(tensors.values()), settings_for(call, tensors, settings)

        def below_autograd() -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return _by_operator(call, tensors, settings)

        if any(map(contexts.is_transformed, tensors.values())) or (wanted and (call.wanted or "table" in tensors)):
            found = reference.attend(call, tensors)
            return [*found, *empty_results(call, tensors)[len(found) :]]
        return list(_recorded(call, tensors, settings, below_autograd)) if wanted else below_autograd()

    run = torch._disable_dynamo(lambda *arguments: compute(*unpack(*arguments)))  # type: ignore[attr-defined]
    _library.impl(name, run, "CompositeExplicitAutograd")
    _library.impl(name, differentiate, "Autograd")
    torch.library.register_fake(
        f"softfuse::{name}", lambda *arguments: empty_results(*unpack(*arguments)[:2]), lib=_library
    )


for _name in ("attention", "paged_attention", "merge_attention"):
    _define(_name)

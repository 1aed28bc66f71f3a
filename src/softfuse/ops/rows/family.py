"""The family of the row operations and the losses. Here `logsumexp` keeps its dim, and a loss outputs its record."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from softfuse import reference
from softfuse.core import private
from softfuse.core.backend import Settings
from softfuse.core.call import Call, Options, Results, Tensors
from softfuse.core.operations import OPERATIONS
from softfuse.core.tensors import wraps_its_data
from softfuse.cpu import backend as cpu
from softfuse.cuda.rows import backend as cuda
from softfuse.dispatch import backends, operators, routes
from softfuse.dispatch.family import Family, Finish, Operator, Route, Run, only
from softfuse.ops.rows import in_place, shards, signatures, sums
from softfuse.ops.rows.reduction import Reduction

BACKENDS = (cuda, cpu)
SAVES_OUTPUT = ("softmax", "log_softmax")
"""These compute their gradient from their output. The others compute it from their input."""


def _outputs(call: Call, tensors: Tensors) -> Tensors:
    input, dim = tensors["input"], call.dim
    shape = OPERATIONS[call.name].shapes(input.shape, dim)[-1]
    if _exchanges(call):
        shape[dim] += shards.START_FIELDS
    elif call.name == "token_logprobs":  # Each field is contiguous, so that it can be returned without a copy.
        return {"output": input.new_empty([shape[-1], *shape[:-1]], dtype=call.dtype).movedim(0, -1)}
    return {"output": input.new_empty(shape, dtype=call.dtype)}


def _reference(call: Call, tensors: Tensors, settings: Settings) -> Results:
    (output,) = _by_torch(call, tensors, settings, unused=("output",))
    return (output.movedim(-1, 0).contiguous().movedim(0, -1) if call.name == "token_logprobs" else output,)


def _formula(call: Call, tensors: Tensors, settings: Settings) -> Results:
    if call.options.group:  # Whatever looks inside would miss what the other ranks hold.
        name = call.name.removesuffix("_backward")
        raise NotImplementedError(
            f"{name}: group= supports plain tensors, and the first gradient of the logits in reverse mode only"
        )
    # A saved record has no derivatives, so the formula works it out again.
    return _by_torch(call, tensors, settings, unused=("output", "record"))


def _by_torch(call: Call, tensors: Tensors, settings: Settings, unused: tuple[str, ...]) -> Results:
    inputs = {role: tensor for role, tensor in tensors.items() if role not in unused}
    return ((reference.run_row_by_row if settings.invariant else reference.run)(call, inputs),)


def _prefers_formula(call: Call, tensors: Tensors, settings: Settings) -> str | None:
    input = tensors["input"]
    if settings.invariant and wraps_its_data(type(input)):
        kind = type(input).__name__
        raise RuntimeError(f"{call.name}: batch_invariant() cannot hold for input of type {kind}; pass a plain tensor")
    # These stay opaque even where the reference serves. The invariant reference loops over rows, which a compiler must
    # not unroll and autograd must not regroup. A sharded call has a collective inside. For a loss's formula, autograd
    # would keep several float32 copies of the logits.
    opaque = settings.invariant or call.options.group or ("token" in tensors and not torch.compiler.is_compiling())
    if opaque and call.dtype.is_floating_point and not input.is_meta:
        return None
    return backends.unsupported_reason(BACKENDS, call, tensors, settings)


def _missing_gradient(call: Call, tensors: Tensors) -> str | None:
    if "temperatures" in tensors and tensors["temperatures"].requires_grad:
        return "no kernel gives the gradient of a temperature"
    return "no kernel gives a second derivative" if "grad" in tensors else None


def _own_route(call: Call) -> Route[Call] | None:
    return _sharded if _exchanges(call) else None


def _exchanges(call: Call) -> bool:
    """Whether ranks exchange their states in this call. A sharded backward pass needs no exchange."""
    return bool(call.options.group) and call.name in signatures.FORWARD


def _sharded(call: Call, tensors: Tensors, settings: Settings) -> Results:
    return (shards.forward(call, tensors, partial(routes.compute, ROWS, settings=settings)),)


def _differentiate(call: Call, tensors: Tensors, settings: Settings, run: Run, finish: Finish) -> Any:
    if call.options.inplace_backward and private.has_saved_tensor_hooks():
        # Autograd would not notice that another gradient needs the logits.
        call = call._replace(options=call.options._replace(inplace_backward=False))
    # A loss is reduced inside the same function, because a second node in the graph would cost as much host time again.
    reduction = finish if isinstance(finish, Reduction) else None
    result = _Differentiated.apply((call, settings, tuple(tensors), run, reduction), *tensors.values())
    return result if reduction else finish((result,))


class _Differentiated(torch.autograd.Function):
    """Takes (call, settings, roles, run, reduction), and then a tensor for each role. The first is the input."""

    @staticmethod
    def forward(ctx: Any, task: tuple[Call, Settings, tuple[str, ...], Run, Reduction | None], *inputs: Tensor) -> Any:
        call, settings, roles, run, reduction = task
        (output,), input = run(inputs), inputs[0]
        saved_roles = roles
        if call.name in SAVES_OUTPUT:
            inputs = (output, *inputs[1:])
            if call.options.softcap is not None:
                inputs, saved_roles = (*inputs, input), (*roles, "logits")
        elif "token" in roles:
            inputs, saved_roles = (*inputs, output), (*roles, "record")
        ctx.save_for_backward(*inputs)
        divisor = None
        if reduction:
            output, divisor = reduction.reduce(output)
        ctx.task = (call, settings, saved_roles, input.dtype, reduction, divisor)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        call, settings, roles, dtype, reduction, divisor = ctx.task
        tensors = dict(zip(roles, ctx.saved_tensors, strict=True))
        tensors["grad"] = reduction.gradient(grad, divisor, tensors["record"]) if reduction else grad
        if call.options.group:
            call, tensors = shards.for_backward(call, tensors)
        call = Call(f"{call.name}_backward", call.dim, dtype, call.options)
        wanted = zip(roles, ctx.needs_input_grad[1:], strict=False)
        return None, *[_GRADIENTS[role](call, tensors, settings) if needed else None for role, needed in wanted]


def _input_gradient(call: Call, tensors: Tensors, settings: Settings) -> Tensor:
    if call.options.inplace_backward and in_place.may_overwrite(tensors["input"]):
        tensors = {**tensors, "output": tensors["input"].detach()}
    return routes.backward(ROWS, call, tensors, settings)[0]


def _mask_gradient(call: Call, tensors: Tensors, settings: Settings) -> Tensor:
    """The mask is added last, so its gradient is that of a call with no scale, softcap or temperature."""
    mask, grad = tensors["mask"], tensors["grad"]
    dtype = mask.dtype if mask.shape == grad.shape else torch.promote_types(mask.dtype, torch.float32)
    call = Call(call.name, call.dim, torch.promote_types(dtype, call.dtype), Options(causal=call.options.causal))
    needed = {role: tensor for role, tensor in tensors.items() if role not in ("logits", "temperatures")}
    broadcast = [dim for dim, size in enumerate(mask.shape) if size != grad.shape[dim]]
    return sums.total(routes.backward(ROWS, call, needed, settings)[0], broadcast).to(mask.dtype)


_GRADIENTS = {"input": _input_gradient, "mask": _mask_gradient}

ROWS: Family[Call] = Family(
    backends=BACKENDS,
    outputs=_outputs,
    reference=_reference,
    formula=_formula,
    operator=Operator(signatures.pack, signatures.unpack, only, _formula),
    missing_gradient=_missing_gradient,
    differentiate=_differentiate,
    prefers_formula=_prefers_formula,
    own_route=_own_route,
)
for _name in signatures.NAMES:
    operators.define(ROWS, _name, signatures.schema(_name))

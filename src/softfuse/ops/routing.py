"""How a call meets the rest of torch. There are three routes, in rising order of host time:

- direct: a plain tensor in eager mode goes to a backend, inside an `autograd.Function` if it needs a gradient;
- operator: whatever traces or intercepts torch operations sees one `torch.library` operator (operators.py);
- formula: what has to look inside the operation (torch.func, forward AD, DTensor) gets the reference.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from softfuse.call import Call, Options, Tensors, Unary
from softfuse.ops import backends, contexts, overlap, shards, signatures
from softfuse.ops.settings import Settings

SAVES_OUTPUT = ("softmax", "log_softmax")
"""The others compute their gradient from the input."""


def learns_temperature(tensors: Tensors) -> bool:
    return "temperatures" in tensors and contexts.wants_gradient([tensors["temperatures"]])


def _looks_inside(tensors: Tensors) -> str | None:
    for tensor in tensors.values():
        if reason := contexts.needs_formula(tensor):
            return reason
    return "no kernel gives the gradient of a temperature" if learns_temperature(tensors) else None


def formula_reason(call: Call, tensors: Tensors, settings: Settings) -> str | None:
    """Raises if there is one and a backend is forced."""
    reason = backends.objection(call.name, tensors, settings) or _looks_inside(tensors)
    if reason:
        backends.allow_fallback(call.name, reason, settings)
    return reason


def by_formula(call: Call, tensors: Tensors, settings: Settings) -> Tensor:
    """For autograd or a transform to look into, which would miss what the other ranks hold."""
    if call.options.group:
        name = call.name.removesuffix("_backward")
        raise NotImplementedError(
            f"{name}: group= supports plain tensors, and the first gradient of the logits in reverse mode only"
        )
    # A saved record has no derivatives, so the formula works it out again.
    return backends.by_reference(call, {role: tensor for role, tensor in tensors.items() if role != "record"}, settings)


def compute(call: Call, tensors: Tensors, settings: Settings) -> Tensor:
    sharded = call.options.group and call.name in signatures.FORWARD
    return shards.forward(call, tensors, settings) if sharded else backends.compute(call, tensors, settings)


def forward(call: Call, tensors: Tensors, settings: Settings) -> Tensor:
    input = tensors["input"]
    if settings.invariant and contexts.wraps_its_data(type(input)):
        kind = type(input).__name__
        raise RuntimeError(f"{call.name}: batch_invariant() cannot hold for input of type {kind}; pass a plain tensor")
    # The invariant reference loops over rows, which a compiler must not unroll and autograd must not regroup.
    # A sharded call has a collective inside. Of a loss's formula, autograd would keep several float32 copies.
    lean = "token" in tensors and not torch.compiler.is_compiling()
    opaque = (settings.invariant or call.options.group or lean) and call.dtype.is_floating_point and not input.is_meta
    if formula_reason(call, tensors, settings) and (not opaque or _looks_inside(tensors)):
        return by_formula(call, tensors, settings)
    if any(contexts.needs_operator(tensor) for tensor in tensors.values()):
        return _by_operator(call, tensors, settings)
    if contexts.wants_gradient(tensors.values()):
        return recorded(call, tensors, settings, lambda: compute(call, tensors, settings))
    return compute(call, tensors, settings)


def repeatable(call: Call, input: Tensor, shape: Sequence[int], settings: Settings) -> Unary | None:
    """If a call of one tensor takes the direct route to a kernel: that route, for any tensor like this one."""
    tensors = {"input": input}
    if backends.objection(call.name, tensors, settings) or not contexts.is_direct(input) or contexts.is_lazy(input):
        return None
    kernel = backends.select(call, tensors, settings)
    if isinstance(kernel, str):
        return None
    plain = kernel.unary(shape)
    if not input.requires_grad:
        return plain
    with_dim = kernel.unary(kernel.shape)

    def differentiable(input: Tensor, address: int) -> Tensor:
        if not torch.is_grad_enabled():
            return plain(input, address)
        result: Tensor = _Fused.apply((call, settings, ("input",), lambda: with_dim(input, address)), input)
        return result.view(shape) if call.name == "logsumexp" else result

    return differentiable


def recorded(call: Call, tensors: Tensors, settings: Settings, run: Callable[[], Tensor]) -> Tensor:
    """`run()`, which is the call's forward pass, with its backward pass recorded."""
    if call.options.inplace_backward and contexts.has_saved_tensor_hooks():
        # Autograd would not notice that another gradient needs the logits.
        call = call._replace(options=call.options._replace(inplace_backward=False))
    result: Tensor = _Fused.apply((call, settings, tuple(tensors), run), *tensors.values())
    return result


def _by_operator(call: Call, tensors: Tensors, settings: Settings) -> Tensor:
    result: Tensor = getattr(torch.ops.softfuse, call.name)(*signatures.pack(call, tensors, settings))
    return result


def _backward(call: Call, tensors: Tensors, settings: Settings) -> Tensor:
    if contexts.wants_gradient(tensors.values()) or _looks_inside(tensors):
        return by_formula(call, tensors, settings)
    if any(contexts.needs_operator(tensor) for tensor in tensors.values()):
        return _by_operator(call, tensors, settings)
    logits = tensors["input"]
    in_place = call.options.inplace_backward and not overlap.overlaps_itself(logits)
    return backends.compute(call, tensors, settings, logits.detach() if in_place else None)


class _Fused(torch.autograd.Function):
    """Takes (call, settings, roles, run), and a tensor for each role. The first is the input."""

    @staticmethod
    def forward(
        ctx: Any, task: tuple[Call, Settings, tuple[str, ...], Callable[[], Tensor]], *inputs: Tensor
    ) -> Tensor:
        call, settings, roles, run = task
        output, input = run(), inputs[0]
        more: tuple[str, ...] = ()
        if call.name in SAVES_OUTPUT:
            inputs = (output, *inputs[1:])
            if call.options.softcap is not None:
                inputs, more = (*inputs, input), ("logits",)
        elif "token" in roles:
            inputs, more = (*inputs, output), ("record",)
        ctx.save_for_backward(*inputs)
        ctx.task = (call, settings, roles, more, input.dtype)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        call, settings, roles, more, dtype = ctx.task
        tensors = dict(zip(roles + more, ctx.saved_tensors, strict=True), grad=grad)
        if call.options.group:
            call, tensors = shards.for_backward(call, tensors)
        call = Call(f"{call.name}_backward", call.dim, dtype, call.options)
        gradients = {"input": _backward, "mask": _mask_gradient}
        wanted = zip(roles, ctx.needs_input_grad[1:], strict=True)
        return None, *[gradients[role](call, tensors, settings) if needed else None for role, needed in wanted]


def _mask_gradient(call: Call, tensors: Tensors, settings: Settings) -> Tensor:
    """The mask is added last, so its gradient is that of a call with no scale, softcap or temperature."""
    mask, grad = tensors["mask"], tensors["grad"]
    dtype = mask.dtype if mask.shape == grad.shape else torch.promote_types(mask.dtype, torch.float32)
    call = Call(call.name, call.dim, torch.promote_types(dtype, call.dtype), Options(causal=call.options.causal))
    needed = {role: tensor for role, tensor in tensors.items() if role not in ("logits", "temperatures")}
    return _backward(call, needed, settings).sum_to_size(mask.shape).to(mask.dtype)

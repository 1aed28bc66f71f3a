"""The row operations and the losses, for routing.py. Here `logsumexp` keeps its dim, and a loss gives its record."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from softfuse.core.call import Call, Options, Tensors, Unary
from softfuse.core.operations import OPERATIONS
from softfuse.core.subclasses import wraps_its_data
from softfuse.dispatch import backends, modes
from softfuse.dispatch.backends import RowKernel
from softfuse.dispatch.routes import Family, Route
from softfuse.dispatch.settings import Settings
from softfuse.ops.rows import in_place, shards, signatures, sums

SAVES_OUTPUT = ("softmax", "log_softmax")
"""The others compute their gradient from the input."""


class _Rows(Family[Call, RowKernel, Tensor]):
    pack = staticmethod(signatures.pack)
    unpack = staticmethod(signatures.unpack)
    prepare = staticmethod(backends.row_kernel)
    fallback = staticmethod(backends.row_reference)

    def objection(self, call: Call, tensors: Tensors, settings: Settings) -> str | None:
        return backends.row_objection(call.name, tensors, settings) or call.options.float32_objection

    def launch(self, kernel: RowKernel, call: Call, tensors: Tensors, out: Tensor | None) -> Tensor:
        return kernel(tensors, out)

    def formula(self, call: Call, tensors: Tensors, settings: Settings) -> Tensor:
        if call.options.group:  # Whatever looks inside would miss what the other ranks hold.
            name = call.name.removesuffix("_backward")
            raise NotImplementedError(
                f"{name}: group= supports plain tensors, and the first gradient of the logits in reverse mode only"
            )
        # A saved record has no derivatives, so the formula works it out again.
        return self.fallback(call, {role: tensor for role, tensor in tensors.items() if role != "record"}, settings)

    def prefers_formula(self, call: Call, tensors: Tensors, settings: Settings) -> str | None:
        input = tensors["input"]
        if settings.invariant and wraps_its_data(type(input)):
            kind = type(input).__name__
            raise RuntimeError(
                f"{call.name}: batch_invariant() cannot hold for input of type {kind}; pass a plain tensor"
            )
        # The invariant reference loops over rows, which a compiler must not unroll and autograd must not regroup.
        # A sharded call has a collective inside. Of a loss's formula, autograd would keep several float32 copies.
        closed = settings.invariant or call.options.group or ("token" in tensors and not torch.compiler.is_compiling())
        if closed and call.dtype.is_floating_point and not input.is_meta:
            return None
        return self.objection(call, tensors, settings)

    def missing_gradient(self, call: Call, tensors: Tensors) -> str | None:
        if "temperatures" in tensors and tensors["temperatures"].requires_grad:
            return "no kernel gives the gradient of a temperature"
        return "no kernel gives a second derivative" if "grad" in tensors else None

    def recorded(self, call: Call, tensors: Tensors, settings: Settings, run: Route[Call, Tensor]) -> Tensor:
        if call.options.inplace_backward and modes.has_saved_tensor_hooks():
            # Autograd would not notice that another gradient needs the logits.
            call = call._replace(options=call.options._replace(inplace_backward=False))
        task = (call, settings, tuple(tensors), lambda: run(call, tensors, settings))
        result: Tensor = _Fused.apply(task, *tensors.values())
        return result

    def empty(self, call: Call, tensors: Tensors) -> Tensor:
        shape = OPERATIONS[call.name].shapes(tensors["input"].shape, call.dim)[-1]
        if _exchanges(call):
            shape[call.dim] += shards.START_FIELDS
        return tensors["input"].new_empty(shape, dtype=call.dtype)

    def compute(self, call: Call, tensors: Tensors, settings: Settings, out: Tensor | None = None) -> Tensor:
        if _exchanges(call):
            return shards.forward(call, tensors, partial(self.compute, settings=settings))
        return super().compute(call, tensors, settings, out)


def _exchanges(call: Call) -> bool:
    return bool(call.options.group) and call.name in signatures.FORWARD


ROWS = _Rows()
for _name in signatures.NAMES:
    ROWS.define(_name, signatures.schema(_name))


def unary(call: Call, input: Tensor, shape: Sequence[int], settings: Settings) -> Unary | None:
    """If a call of one tensor takes the direct route to a kernel: that route, for any tensor like this one."""
    tensors = {"input": input}
    if ROWS.objection(call, tensors, settings) or not modes.is_direct(input) or modes.is_lazy(input):
        return None
    kernel = ROWS.select(call, tensors, settings)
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


def is_fused(result: Tensor) -> bool:
    """Whether its gradient goes to the operation's own backward pass."""
    return isinstance(result.grad_fn, _Fused._backward_cls)  # type: ignore[attr-defined]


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
        gradients = {"input": _input_gradient, "mask": _mask_gradient}
        wanted = zip(roles, ctx.needs_input_grad[1:], strict=True)
        return None, *[gradients[role](call, tensors, settings) if needed else None for role, needed in wanted]


def _input_gradient(call: Call, tensors: Tensors, settings: Settings) -> Tensor:
    logits = tensors["input"]
    overwrites = call.options.inplace_backward and in_place.may_overwrite(logits)
    return ROWS.backward(call, tensors, settings, logits.detach() if overwrites else None)


def _mask_gradient(call: Call, tensors: Tensors, settings: Settings) -> Tensor:
    """The mask is added last, so its gradient is that of a call with no scale, softcap or temperature."""
    mask, grad = tensors["mask"], tensors["grad"]
    dtype = mask.dtype if mask.shape == grad.shape else torch.promote_types(mask.dtype, torch.float32)
    call = Call(call.name, call.dim, torch.promote_types(dtype, call.dtype), Options(causal=call.options.causal))
    needed = {role: tensor for role, tensor in tensors.items() if role not in ("logits", "temperatures")}
    broadcast = [dim for dim, size in enumerate(mask.shape) if size != grad.shape[dim]]
    return sums.total(ROWS.backward(call, needed, settings), broadcast).to(mask.dtype)

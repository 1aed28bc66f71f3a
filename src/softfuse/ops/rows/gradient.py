"""The autograd node of the row operations and the losses."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from softfuse.core import private
from softfuse.core.backend import Settings
from softfuse.core.call import Call, Options, Tensors
from softfuse.dispatch import routes
from softfuse.dispatch.family import Family, Finish, Inputs, Run, first_output, unwrapped_apply
from softfuse.ops.rows import in_place, shards, sums
from softfuse.ops.rows.reduction import Reduction

SAVES_OUTPUT = ("softmax", "log_softmax")
"""These compute their gradient from their output. The others compute it from their input."""


def differentiate(
    family: Family[Call], call: Call, inputs: Inputs, settings: Settings, run: Run, finish: Finish
) -> Run:
    """See `Family.differentiate`."""
    # A loss is reduced inside the node, because a second node would cost as much host time again.
    reduction = finish if isinstance(finish, Reduction) else None
    apply = partial(_apply, _Setup(family, call, inputs, settings, run, reduction))
    return apply if reduction or finish is first_output else lambda *tensors: finish((apply(*tensors),))


class _Setup:
    """All that the node knows before it meets any tensor. A replay works this out once."""

    def __init__(
        self,
        family: Family[Call],
        call: Call,
        inputs: Inputs,
        settings: Settings,
        run: Run,
        reduction: Reduction | None,
    ) -> None:
        self.family, self.settings, self.run, self.reduction = family, settings, run, reduction
        self.call = Call(f"{call.name}_backward", call.dim, inputs["input"][0], call.options)
        places, output = {role: n for n, role in enumerate(inputs)}, len(inputs)
        if call.name in SAVES_OUTPUT:
            places |= {"input": output} if call.options.softcap is None else {"input": output, "logits": 0}
        elif "token" in inputs:
            places["record"] = output
        self.roles = (*places, "grad")
        self.saved = tuple(places.values())
        """Which of the inputs and the output, counted in that order, the backward pass needs."""
        self.wanted = [role if needs_gradient else None for role, (_, needs_gradient) in inputs.items()]
        self.view = reduction.with_record_gradient if reduction else dict
        self.no_gradients = (None,) * (len(inputs) - 1)
        is_plain = not (any(self.wanted[1:]) or call.options.group or call.options.inplace_backward)
        self.plain_backward = routes.backward(family, self.call, self.roles, settings, self.view) if is_plain else None

    def gradients(self, given: tuple[Tensor, ...], may_overwrite: bool) -> list[Tensor | None]:
        """The general form of `plain_backward`."""
        call, tensors = self.call, self.view(dict(zip(self.roles, given, strict=True)))
        if call.options.group:
            call, tensors = shards.for_backward(call, tensors)
        found: Tensors = {}
        if "mask" in self.wanted:
            found["mask"] = self._mask_gradient(call, tensors)
        if "input" in self.wanted:
            if may_overwrite and in_place.may_overwrite(tensors["input"]):
                tensors["output"] = tensors["input"].detach()
            found["input"] = self._backward(call, tensors)
        return [found[role] if role else None for role in self.wanted]

    def _mask_gradient(self, call: Call, tensors: Tensors) -> Tensor:
        """The mask is added last, so its gradient is that of a call with no scale, softcap or temperature."""
        mask, grad = tensors["mask"], tensors["grad"]
        dtype = mask.dtype if mask.shape == grad.shape else torch.promote_types(mask.dtype, torch.float32)
        call = Call(call.name, call.dim, torch.promote_types(dtype, call.dtype), Options(causal=call.options.causal))
        needed = {role: tensor for role, tensor in tensors.items() if role not in ("logits", "temperatures")}
        broadcast = [dim for dim, size in enumerate(mask.shape) if size != grad.shape[dim]]
        return sums.total(self._backward(call, needed), broadcast).to(mask.dtype)

    def _backward(self, call: Call, tensors: Tensors) -> Tensor:
        return routes.backward(self.family, call, tuple(tensors), self.settings)(*tensors.values())[0]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, setup: _Setup, *inputs: Tensor) -> Tensor:
        output: Tensor = setup.run(*inputs)[0]
        ctx.save_for_backward(*map((*inputs, output).__getitem__, setup.saved))
        divisor = None
        if setup.reduction:
            output, divisor = setup.reduction.reduce(output)
        # Under saved-tensor hooks, autograd would not notice that another gradient still needs the logits.
        ctx.state = setup, divisor, setup.call.options.inplace_backward and not private.has_saved_tensor_hooks()
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        setup, divisor, may_overwrite = ctx.state
        if divisor is not None:
            grad = torch.div(grad, divisor)
        if setup.plain_backward:
            return None, *setup.plain_backward(*ctx.saved_tensors, grad), *setup.no_gradients
        return None, *setup.gradients((*ctx.saved_tensors, grad), may_overwrite)


_apply = unwrapped_apply(_Node)

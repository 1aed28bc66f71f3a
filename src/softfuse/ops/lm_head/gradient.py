"""The autograd node of the LM head. Its backward pass changes nothing that it has saved, so it may run twice."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from softfuse.core.backend import Settings
from softfuse.core.call import Results
from softfuse.core.lm_head import Head
from softfuse.dispatch import routes
from softfuse.dispatch.family import Family, Finish, Inputs, Run, unwrapped_apply


class _Setup(NamedTuple):
    family: Family[Head]
    call: Head
    """The backward pass."""
    roles: tuple[str, ...]
    """Of the inputs."""
    settings: Settings
    run: Run


def differentiate(
    family: Family[Head], call: Head, inputs: Inputs, settings: Settings, run: Run, finish: Finish
) -> Run:
    """See `Family.differentiate`."""
    wanted = tuple(role for role, (_, needs_gradient) in inputs.items() if needs_gradient)
    setup = _Setup(family, call._replace(wanted=wanted, is_backward=True), tuple(inputs), settings, run)
    return lambda *tensors: finish(_apply(setup, *tensors))


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, setup: _Setup, *inputs: Tensor) -> Results:
        outputs: Results = setup.run(*inputs)
        ctx.save_for_backward(*inputs, *outputs[-len(setup.call.saved) :])
        ctx.mark_non_differentiable(*outputs[1 if setup.call.on_logits.is_loss else 2 :])
        ctx.set_materialize_grads(False)
        ctx.setup = setup
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_entropy: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        family, call, roles, settings, _run = ctx.setup
        tensors = dict(zip((*roles, *call.saved), ctx.saved_tensors, strict=True))
        tensors["grad"] = tensors["record"].new_zeros(tensors["token"].shape) if grad is None else grad
        if grad_entropy is not None and not call.on_logits.is_loss:
            tensors["grad_entropy"] = grad_entropy
        found = routes.backward(family, call, tuple(tensors), settings)(*tensors.values())
        return None, *map(dict(zip(call.wanted, found, strict=True)).get, roles)


_apply = unwrapped_apply(_Node)

"""The autograd node of attention and of its merge."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from softfuse.core.attention import SAVED, Attention, Merge
from softfuse.core.backend import Settings
from softfuse.core.call import Results
from softfuse.dispatch import routes
from softfuse.dispatch.family import Family, Finish, Inputs, Run, first_output, unwrapped_apply


def differentiate(
    family: Family[Attention | Merge],
    call: Attention | Merge,
    inputs: Inputs,
    settings: Settings,
    run: Run,
    finish: Finish,
) -> Run:
    """See `Family.differentiate`."""
    apply = partial(_apply, _Setup(family, call, inputs, settings, run, gives_only_output=finish is first_output))
    return apply if finish is first_output else lambda *tensors: finish(apply(*tensors))


class _Setup:
    """All that the node knows before it meets any tensor. A replay works this out once."""

    def __init__(
        self,
        family: Family[Attention | Merge],
        call: Attention | Merge,
        inputs: Inputs,
        settings: Settings,
        run: Run,
        gives_only_output: bool,
    ) -> None:
        self.run, self.gives_only_output, self.saves_outputs = run, gives_only_output, isinstance(call, Attention)
        wanted = tuple(role for role, (_, needs_gradient) in inputs.items() if needs_gradient)
        self.places = [wanted.index(role) if role in wanted else None for role in inputs]
        """Where each input's gradient is among the backward pass's outputs."""
        roles = (*inputs, *(SAVED if self.saves_outputs else ()), "grad")
        backward: Callable[..., Callable[..., Results]] = partial(routes.backward, family, call._replace(wanted=wanted))
        self.backward, self.backward_with_lse = backward(roles, settings), backward((*roles, "grad_lse"), settings)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, setup: _Setup, *inputs: Tensor) -> Tensor | Results:
        outputs: Results = setup.run(*inputs)
        ctx.save_for_backward(*inputs, *(outputs if setup.saves_outputs else ()))
        ctx.setup = setup
        if setup.gives_only_output:
            return outputs[0]
        ctx.mark_non_differentiable(*outputs[2:])
        ctx.set_materialize_grads(False)
        ctx.shape = outputs[0].shape
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_lse: Tensor | None = None, *_: Any) -> tuple[Tensor | None, ...]:
        setup, saved = ctx.setup, ctx.saved_tensors
        if grad is None:
            grad = saved[0].new_zeros(ctx.shape)
        elif grad.stride(-1) != 1:  # As from `output.sum()`. Every tile of keys would read it one value at a time.
            grad = grad.contiguous()
        found = setup.backward(*saved, grad) if grad_lse is None else setup.backward_with_lse(*saved, grad, grad_lse)
        return None, *[None if place is None else found[place] for place in setup.places]


_apply = unwrapped_apply(_Node)

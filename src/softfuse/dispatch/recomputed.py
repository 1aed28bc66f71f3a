"""Activation checkpointing for a formula: the backward pass keeps only its inputs. It works under torch.func."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Formula = Callable[..., Sequence[Tensor]]


def recomputed(formula: Formula, gradient: Formula | None, *inputs: Tensor) -> Sequence[Tensor]:
    """Returns `formula(*inputs)`, and saves only the inputs.

    `gradient(*inputs, *grads)` returns a gradient for each floating input. If it is None, the backward pass runs the
    formula again and differentiates that.
    """
    results: Sequence[Tensor] = _Recomputed.apply(formula, gradient, *inputs)
    return results


class _Recomputed(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(formula: Formula, gradient: Formula | None, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(formula(*inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.formula, ctx.gradient, *tensors = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors

        def replace_floating(floating: Sequence[Tensor], others: Sequence[Any]) -> list[Any]:
            given = iter(floating)
            return [next(given) if x.is_floating_point() else other for x, other in zip(inputs, others, strict=True)]

        if ctx.gradient:
            gradients = recomputed(ctx.gradient, None, *inputs, *grads)
        else:
            floating = [x for x in inputs if x.is_floating_point()]
            vjp = torch.func.vjp(lambda *xs: tuple(ctx.formula(*replace_floating(xs, inputs))), *floating)[1]
            gradients = vjp(grads)
        return None, None, *replace_floating(gradients, [None] * len(inputs))

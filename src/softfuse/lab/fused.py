"""The benchmark's cases that take a mask or tokens: those inputs, torch's way, and the check against float64."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import softfuse
from softfuse.lab import accuracy
from softfuse.lab.cases import DTYPES, LOSSES, MASKED, Case
from softfuse.lab.jobs import SCALE
from softfuse.lab.verify import SLAB_VALUES

DROPPED_SHARE = 0.25


def companions(case: Case, generator: torch.Generator) -> tuple[Tensor, ...]:
    """What follows the logits in a call. A mask is random, and shared by the heads."""
    shapes = {role: tensor.shape for role, tensor in case.jobs[0].operands("meta")[1].items()}
    if "token" in shapes:
        return (torch.randint(case.shape[-1], case.shape[:-1], generator=generator, device=generator.device),)
    if "mask" not in shapes:
        return ()
    keep = torch.rand(shapes["mask"], generator=generator, device=generator.device) >= DROPPED_SHARE
    keep[..., 0] = True  # Torch has no answer for an empty row.
    return (keep if case.operation == "bool_masked_softmax" else keep.to(DTYPES[case.dtype]).log(),)


def arguments(case: Case, x: Tensor, *more: Tensor) -> tuple[Callable[..., Any], tuple[Tensor, ...], dict[str, Any]]:
    """softfuse's function, and what to pass it."""
    if case.operation in MASKED:
        return softfuse.softmax, (x,), {"scale": SCALE, **({"mask": more[0]} if more else {"is_causal": True})}
    if case.operation in LOSSES:
        return softfuse.cross_entropy, flat(x, *more), {"inplace_backward": case.operation == "inplace_cross_entropy"}
    return softfuse.token_logprobs, (x, *more), {}


def flat(x: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    return x.flatten(0, -2), tokens.flatten()


def causal_softmax(x: Tensor) -> Tensor:
    future = torch.ones(x.shape[-2:], dtype=torch.bool, device=x.device).triu(1)
    return torch.softmax((x * SCALE).masked_fill(future, -math.inf), -1)


def _token_logprobs(x: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    logprobs = torch.log_softmax(x, -1, dtype=torch.float32)
    return logprobs.gather(-1, tokens[..., None]).squeeze(-1), -(logprobs.exp() * logprobs).sum(-1)


IN_TORCH: dict[str, Callable[..., Any]] = {
    "causal_softmax": causal_softmax,
    "bool_masked_softmax": lambda x, mask: torch.softmax((x * SCALE).where(mask, -math.inf), -1),
    "additive_masked_softmax": lambda x, mask: torch.softmax(torch.add(mask, x, alpha=SCALE), -1),
    **dict.fromkeys(LOSSES, lambda x, tokens: torch.nn.functional.cross_entropy(*flat(x.float(), tokens))),
    "token_logprobs": _token_logprobs,
}
"""Losses and log-probabilities are float32, as in transformers."""


def errors(case: Case, inputs: Sequence[Tensor], upstream: Sequence[Tensor], found: Sequence[Tensor]) -> list[float]:
    """Of the results, and of the gradient if `found` ends with one. The oracle takes a slab of rows at a time."""
    x, width, is_loss = inputs[0], case.shape[-1], case.operation in LOSSES
    rows = math.prod(case.shape[:-1])
    results = found[: len(found) - case.backward]

    def slabs(tensor: Tensor) -> Sequence[Tensor]:
        whole = (
            tensor.expand(x.shape).reshape(rows, width)
            if tensor.dim() == x.dim()
            else tensor.expand(x.shape[:-1]).reshape(rows)
        )
        return torch.split(whole, max(1, SLAB_VALUES // width))

    companion = (
        inputs[1] if len(inputs) > 1 else x.new_ones((1,) * (x.dim() - 2) + x.shape[-2:], dtype=torch.bool).tril()
    )
    worst, total = [0.0] * (1 + case.backward), x.new_zeros((), dtype=torch.float64)
    for values, other, *rest in zip(*map(slabs, (x, companion, *found, *upstream)), strict=True):
        leaf = values.double().requires_grad_(case.backward)
        exact = _exact(case, leaf, other, rows)
        if is_loss:
            total += exact[0].detach().sum()
        else:
            name = "softmax" if case.operation in MASKED else "log_softmax"
            worst[0] = max(worst[0], *(accuracy.error(name, *pair) for pair in zip(rest, exact, strict=False)))
        if case.backward:
            (grad,) = torch.autograd.grad(exact, leaf, [each.double() for each in rest[len(found) :]])
            worst[1] = max(worst[1], accuracy.gradient_error(rest[len(results)], grad))
    if is_loss:
        worst[0] = accuracy.error("log_softmax", results[0], total)
    return worst


def _exact(case: Case, x: Tensor, other: Tensor, rows: int) -> tuple[Tensor, ...]:
    if case.operation in LOSSES:
        return (-accuracy.token_logprobs(x, other)[0] / rows,)
    if case.operation not in MASKED:
        return accuracy.token_logprobs(x, other)
    return (accuracy.masked("softmax", x * SCALE, other if other.dtype == torch.bool else other == 0),)

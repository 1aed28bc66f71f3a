"""The benchmark's cases with a mask, tokens or a teacher: those inputs, softfuse's call, and torch's."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import softfuse
from softfuse.lab import verify
from softfuse.lab.bench.cases import BETAS, DIVERGENCES, DTYPES, LOSSES, MASKED, Case
from softfuse.lab.jobs import SCALE

MASKED_SHARE = 0.25


def extra_inputs(case: Case, generator: torch.Generator) -> tuple[Tensor, ...]:
    """The mask, tokens or teacher that follow the logits in a call. A mask is random, and broadcast over the heads."""
    if case.operation in DIVERGENCES:
        return (verify.logits(case.shape, generator).to(DTYPES[case.dtype]),)
    shapes = {role: tensor.shape for role, tensor in case.jobs[0].operands("meta")[1].items()}
    if "token" in shapes:
        return (torch.randint(case.shape[-1], case.shape[:-1], generator=generator, device=generator.device),)
    if "mask" not in shapes:
        return ()
    keep = torch.rand(shapes["mask"], generator=generator, device=generator.device) >= MASKED_SHARE
    keep[..., 0] = True  # torch gives NaN for a fully masked row.
    return (keep if case.operation == "bool_masked_softmax" else keep.to(DTYPES[case.dtype]).log(),)


def arguments(case: Case, x: Tensor, *more: Tensor) -> tuple[Callable[..., Any], tuple[Tensor, ...], dict[str, Any]]:
    """softfuse's function, and what to pass it."""
    if case.operation in MASKED:
        return softfuse.softmax, (x,), {"scale": SCALE, **({"mask": more[0]} if more else {"is_causal": True})}
    if case.operation in LOSSES:
        return softfuse.cross_entropy, flat(x, *more), {"inplace_backward": case.operation == "inplace_cross_entropy"}
    if case.operation in DIVERGENCES:
        return softfuse.divergence, (x, *more), {"beta": BETAS[case.operation]}
    return softfuse.token_logprobs, (x, *more), {}


def flat(x: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    return x.flatten(0, -2), tokens.flatten()


def causal_softmax(x: Tensor) -> Tensor:
    future = torch.ones(x.shape[-2:], dtype=torch.bool, device=x.device).triu(1)
    return torch.softmax((x * SCALE).masked_fill(future, -math.inf), -1)


def _token_logprobs(x: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    logprobs = torch.log_softmax(x, -1, dtype=torch.float32)
    return logprobs.gather(-1, tokens[..., None]).squeeze(-1), -(logprobs.exp() * logprobs).sum(-1)


def _divergence(beta: float, student: Tensor, teacher: Tensor) -> Tensor:
    log_q, log_p = (torch.log_softmax(x, -1, dtype=torch.float32) for x in (student, teacher))

    def kl(log_a: Tensor, log_b: Tensor) -> Tensor:
        return (log_a.exp() * (log_a - log_b)).sum(-1).mean()

    if beta in (0, 1):
        return kl(log_q, log_p) if beta else kl(log_p, log_q)
    log_m = torch.logaddexp(log_p + math.log(beta), log_q + math.log(1 - beta))
    return beta * kl(log_p, log_m) + (1 - beta) * kl(log_q, log_m)


IN_TORCH: dict[str, Callable[..., Any]] = {
    "causal_softmax": causal_softmax,
    "bool_masked_softmax": lambda x, mask: torch.softmax((x * SCALE).where(mask, -math.inf), -1),
    "additive_masked_softmax": lambda x, mask: torch.softmax(torch.add(mask, x, alpha=SCALE), -1),
    **dict.fromkeys(LOSSES, lambda x, tokens: torch.nn.functional.cross_entropy(*flat(x.float(), tokens))),
    "token_logprobs": _token_logprobs,
    **{operation: partial(_divergence, beta) for operation, beta in BETAS.items()},
}
"""The torch equivalent of each operation. Losses and log-probabilities are computed in float32, as in transformers."""

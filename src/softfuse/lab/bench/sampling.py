"""The benchmark's sampling cases: their logits, and each contender's call."""

import math
from typing import Any

import torch
from torch import Tensor

import softfuse
from softfuse.lab.bench.cases import DTYPES, SAMPLING, Case

PEAKED, FLAT = 5.0, 1.0
"""Standard deviations of the logits. Of 151,936, top-p 0.9 keeps up to a few hundred if peaked, about 60% if flat."""


def logits(case: Case, generator: torch.Generator) -> Tensor:
    x = torch.randn(case.shape, generator=generator, device=generator.device)
    return x.mul_(FLAT if case.operation.startswith("flat") else PEAKED).to(DTYPES[case.dtype])


def settings(case: Case, device: torch.device) -> dict[str, Any]:
    """Each row has a seed of its own, unless the case is unseeded."""
    seeds = {"seed": torch.arange(case.shape[0], device=device), "position": 1}
    return SAMPLING[case.operation] | ({} if case.operation == "unseeded_sample" else seeds)


def by_softfuse(x: Tensor, given: dict[str, Any]) -> tuple[Tensor, Tensor]:
    return softfuse.sample(x, **given)


def by_sorting(x: Tensor, given: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """The usual sort-based sampler. It ignores the seeds, and draws from torch's generator."""
    if "top_p" not in given:
        return _draw(x.float())
    ordered, order = x.float().sort(descending=True)
    if "top_k" in given and given["top_k"] < x.shape[-1]:
        ordered = ordered.masked_fill(ordered < ordered[:, given["top_k"] - 1, None], -math.inf)
    return _within_top_p(ordered, order, given["top_p"])


def by_topk(x: Tensor, given: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """A sampler that replaces the sort with `torch.topk`, which works when the whole batch shares one small k."""
    ordered, order = x.float().topk(min(given["top_k"], x.shape[-1]))
    return _within_top_p(ordered, order, given["top_p"])


def _within_top_p(ordered: Tensor, order: Tensor, top_p: float) -> tuple[Tensor, Tensor]:
    probabilities = ordered.softmax(-1)
    ranks, logprobs = _draw(ordered.masked_fill(probabilities.cumsum(-1) - probabilities >= top_p, -math.inf))
    return order.gather(-1, ranks[:, None])[:, 0], logprobs


def _draw(x: Tensor) -> tuple[Tensor, Tensor]:
    """Samples by the exponential race, argmax(p / Exp(1)). Unlike `torch.multinomial`, it never waits for the GPU."""
    probabilities = x.softmax(-1)
    tokens = (probabilities / torch.empty_like(x).exponential_()).argmax(-1)
    return tokens, probabilities.gather(-1, tokens[:, None])[:, 0].log()

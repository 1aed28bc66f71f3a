"""The benchmark's sampling cases: their inputs, each contender's call, and its error."""

import math
from typing import Any

import torch
from torch import Tensor

import softfuse
from softfuse.lab import accuracy
from softfuse.lab.bench.cases import DTYPES, PENALISED, SAMPLING, TOP_LOGPROBS, Case

PEAKED, FLAT = 5.0, 1.0
"""Standard deviations of the logits. Of 151,936, top-p 0.9 keeps up to a few hundred if peaked, about 60% if flat."""
PENALTIES = {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "presence_penalty": 0.5}
GENERATED, PROMPT = 512, 1024
"""How many tokens each penalised row has generated, and how many its prompt has."""


def logits(case: Case, generator: torch.Generator) -> Tensor:
    x = torch.randn(case.shape, generator=generator, device=generator.device)
    return x.mul_(FLAT if case.operation.startswith("flat") else PEAKED).to(DTYPES[case.dtype])


def settings(case: Case, generator: torch.Generator) -> dict[str, Any]:
    """Each row has a seed of its own, unless the case is unseeded."""
    if case.operation in TOP_LOGPROBS:
        return {"n": min(TOP_LOGPROBS[case.operation], case.shape[1])}
    given: dict[str, Any] = dict(SAMPLING[case.operation])
    if case.sampler == "sample" and case.operation != "unseeded_sample":
        given |= {"seed": torch.arange(case.shape[0], device=generator.device), "position": 1}
    return given | PENALTIES | _history_and_grammar(case, generator) if case.operation == PENALISED else given


def without_seeds(given: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if name not in ("seed", "position")}


def _history_and_grammar(case: Case, generator: torch.Generator) -> dict[str, Tensor]:
    """int32 counts, a boolean prompt, and a packed mask that allows the first token and half of the others."""
    rows, width = case.shape

    def integers(low: int, high: int, count: int) -> Tensor:
        return torch.randint(low, high, (rows, count), generator=generator, device=generator.device)

    def counts(tokens: int) -> Tensor:
        drawn = integers(0, width, tokens)
        return drawn.new_zeros(case.shape).scatter_add(1, drawn, torch.ones_like(drawn)).int()

    allowed = integers(-(2**31), 2**31, (width + 31) // 32).int()
    allowed[:, 0] |= 1
    return {"counts": counts(GENERATED), "in_prompt": counts(PROMPT) > 0, "allowed": allowed}


def by_softfuse(case: Case, x: Tensor, given: dict[str, Any]) -> tuple[Tensor, ...]:
    found = getattr(softfuse, case.sampler)(x, **given)
    return (found,) if isinstance(found, Tensor) else tuple(found[:2])


def by_torch(case: Case, x: Tensor, given: dict[str, Any], sorts: bool = True) -> tuple[Tensor, ...]:
    """The usual sampler. It ignores the seeds, and draws from torch's generator.

    Unless it `sorts`, it uses `torch.topk`, which works when the whole batch shares one small k.
    """
    if case.operation in TOP_LOGPROBS:
        logprobs, ids = torch.log_softmax(x, -1, dtype=torch.float32).topk(given["n"])
        return ids, logprobs
    x = _penalised(x.float(), given) if case.operation == PENALISED else x.float()
    if "top_p" not in given:
        return _draw(x)
    ordered, order = x.sort(descending=True) if sorts else x.topk(min(given["top_k"], x.shape[-1]))
    if "top_k" in given and given["top_k"] < ordered.shape[-1]:
        ordered = ordered.masked_fill(ordered < ordered[:, given["top_k"] - 1, None], -math.inf)
    probabilities = ordered.softmax(-1)
    ordered = ordered.masked_fill(probabilities.cumsum(-1) - probabilities >= given["top_p"], -math.inf)
    if case.sampler == "sampling_probs":
        return (torch.zeros_like(x).scatter_(-1, order, ordered.softmax(-1)),)
    ranks, logprobs = _draw(ordered)
    return order.gather(-1, ranks[:, None])[:, 0], logprobs


def _penalised(x: Tensor, given: dict[str, Any]) -> Tensor:
    counts, penalty = given["counts"], given["repetition_penalty"]
    is_generated = counts > 0
    x = (x / penalty).where(x > 0, x * penalty).where(is_generated | given["in_prompt"], x)
    x = x.sub(counts, alpha=given["frequency_penalty"]).add(is_generated, alpha=-given["presence_penalty"])
    bits = given["allowed"][..., None] >> torch.arange(32, dtype=torch.int32, device=x.device) & 1
    return torch.where(bits.flatten(1)[:, : x.shape[1]].bool(), x, -math.inf)


def _draw(x: Tensor) -> tuple[Tensor, Tensor]:
    """Samples by the exponential race, argmax(p / Exp(1)). Unlike `torch.multinomial`, it never waits for the GPU."""
    probabilities = x.softmax(-1)
    tokens = (probabilities / torch.empty_like(x).exponential_()).argmax(-1)
    return tokens, probabilities.gather(-1, tokens[:, None])[:, 0].log()


def error(case: Case, x: Tensor, given: dict[str, Any], found: tuple[Tensor, ...]) -> float:
    """A distribution's error is the total variation distance, in the worst row. The others' are in log-probability."""
    if case.sampler == "sample":
        return accuracy.sampling_error(x, *found, **given)
    if case.sampler == "sampling_probs":
        distances = (found[0] - accuracy.filtered(x, **given).exp()).abs().sum(-1) / 2
        return float(distances.nan_to_num(math.inf).max())
    exact, (ids, logprobs) = accuracy.formula("log_softmax", x), found
    truths = exact.topk(given["n"]).values, exact.gather(-1, ids.clamp(0, x.shape[-1] - 1))
    return max(accuracy.error("log_softmax", logprobs, truth) for truth in truths)

"""`sample`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from softfuse.core.call import Request, Results
from softfuse.dispatch import replay, routes
from softfuse.dispatch.settings import current
from softfuse.dispatch.sites import Site
from softfuse.ops.sampling.checks import check_generator, check_sample, value_checks, with_request
from softfuse.ops.sampling.family import NAME, SAMPLING
from softfuse.reference import factories

SEEDS = 2**62


class Sampled(NamedTuple):
    tokens: Tensor
    logprobs: Tensor


def sample(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = None,
    min_p: float | Tensor | None = None,
    seed: int | Tensor | None = None,
    position: int | Tensor | None = None,
    generator: torch.Generator | None = None,
) -> Sampled:
    """A token from each row of `logits` (..., V), and its log-probability after temperature, top-k, top-p and min-p.

    Each setting is a number, or a tensor with one value for each row. Temperature 0 takes the first maximum. With
    `seed`, a draw depends only on its row's logits, settings, seed and `position`. A row with NaN or +inf, or with no
    finite logit, gives token -1.
    """
    given: tuple[Any, ...] = (logits,)
    roles: tuple[str, ...] = ("input",)
    numbers: tuple[Any, ...] = ()
    for role, value in zip(Request._fields, (seed, position, top_k, temperature, top_p, min_p), strict=True):
        if isinstance(value, Tensor):
            given, roles, value = (*given, value), (*roles, role), None
        numbers += (value,)
    key = replay.key_of((NAME, roles), (generator is None,), numbers)
    if run := replay.find(key, given, numbers):
        if seed is None:
            check_generator(generator, logits.device)
            given += (_new_seeds(logits, generator),)
        return run(given)  # type: ignore[no-any-return]

    call, tensors = check_sample(logits, temperature, top_k, top_p, min_p, seed, position, generator)
    if seed is None:
        tensors["seed"], roles = _new_seeds(logits, generator), (*roles, "seed")
    site = Site(key, roles, given, numbers, with_request, value_checks(roles, tensors))
    return routes.forward(SAMPLING, call, tensors, current.settings, _sampled, site)  # type: ignore[no-any-return]


def _new_seeds(logits: Tensor, generator: torch.Generator | None) -> Tensor:
    return factories.randint(logits, SEEDS, (*logits.shape[:-1], 1), generator)


def _sampled(results: Results) -> Sampled:
    return Sampled(results[0], results[1])

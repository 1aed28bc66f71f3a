"""`sample`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from softfuse.core.call import Request, Results
from softfuse.dispatch import routes
from softfuse.dispatch.replay import key_of, replay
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
    roles: tuple[str | None, ...] = ("input",)
    numbers: tuple[Any, ...] = ()
    for role, value in zip(Request._fields, (seed, position, top_k, temperature, top_p, min_p), strict=True):
        if isinstance(value, Tensor):
            given, roles, value = (*given, value), (*roles, role), None
        numbers += (value,)
    if seed is None:
        given, roles = (*given, generator), (*roles, None)
    key = key_of((NAME, roles), (generator is None,), numbers)
    if (result := replay(key, given, numbers)) is not None:
        return result  # type: ignore[no-any-return]

    call, tensors = check_sample(logits, temperature, top_k, top_p, min_p, seed, position, generator)
    site = Site(key, roles, given, numbers, with_request, value_checks(roles, tensors))
    if seed is None:
        tensors["seed"], site = _new_seeds(*given), site._replace(derived={"seed": _new_seeds})
    return routes.forward(SAMPLING, call, tensors, current.settings, _sampled, site)  # type: ignore[no-any-return]


def _new_seeds(logits: Tensor, *given: Any) -> Tensor:
    """A seed for each row of an unseeded call, whose last given argument is its generator."""
    check_generator(given[-1], logits.device)
    return factories.randint(logits, SEEDS, (*logits.shape[:-1], 1), given[-1])


def _sampled(results: Results) -> Sampled:
    return Sampled(results[0], results[1])

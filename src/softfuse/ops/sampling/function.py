"""`sample`, `sampling_probs` and `top_logprobs`."""

from collections.abc import Callable
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from softfuse.core.call import PENALTIES, PER_TOKEN_ROLES, Request, Results
from softfuse.dispatch import routes
from softfuse.dispatch.family import Finish, first_output
from softfuse.dispatch.replay import replay
from softfuse.dispatch.settings import current
from softfuse.dispatch.sites import Site
from softfuse.ops.sampling.checks import check_generator, check_sampling, value_checks, with_request
from softfuse.ops.sampling.family import SAMPLING
from softfuse.reference import factories

SEEDS = 2**62
MAX_FORMS = 1024
"""The most combinations of argument types whose `_Form` is cached."""

_SETTINGS = ("top_k", "temperature", "top_p", "min_p", "softcap", *PENALTIES, *PER_TOKEN_ROLES)
_ARGUMENTS = {
    "sample": ("logits", *_SETTINGS, "seed", "position", "draw", "generator"),
    "sampling_probs": ("logits", *_SETTINGS),
    "top_logprobs": ("logits", "temperature", "softcap", "tokens", "n"),
}
"""The order in which each function hands its arguments to `_run`."""
_SEED = _ARGUMENTS["sample"].index("seed")
_ROLES = {"logits": "input", "tokens": "token", "generator": None}
"""The roles that differ from the argument's name."""


class Sampled(NamedTuple):
    tokens: Tensor
    logprobs: Tensor


class TopLogprobs(NamedTuple):
    ids: Tensor
    logprobs: Tensor
    token_logprobs: Tensor | None
    ranks: Tensor | None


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
    softcap: float | Tensor | None = None,
    bias: Tensor | None = None,
    allowed: Tensor | None = None,
    counts: Tensor | None = None,
    in_prompt: Tensor | None = None,
    repetition_penalty: float | Tensor = 1.0,
    frequency_penalty: float | Tensor = 0.0,
    presence_penalty: float | Tensor = 0.0,
    draw: int | Tensor = 0,
) -> Sampled:
    """A token from each row of `logits` (..., V), and its log-probability under the distribution it was drawn from.

    The settings apply in this order: softcap, bias, the repetition penalty, the frequency and presence penalties,
    `allowed`, temperature, top-k, top-p and min-p. Each number may be a tensor with one value for each row.
    Temperature 0 takes the first maximum. `counts` (..., V) says how often each token has been generated. `allowed` and
    `in_prompt` are boolean (..., V), or int32 (..., ceil(V / 32)) with token t at bit t % 32 of word t // 32.

    With `seed`, a draw depends only on its row's logits, settings, seed, `position` and `draw`, which numbers the
    independent draws at one position. A row with NaN or +inf, or with no finite logit, gives token -1.
    """
    values = (logits, top_k, temperature, top_p, min_p, softcap, repetition_penalty, frequency_penalty)
    more = (presence_penalty, bias, counts, in_prompt, allowed, seed, position, draw, generator)
    return _run("sample", values + more, _sampled)  # type: ignore[no-any-return]


def sampling_probs(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = None,
    min_p: float | Tensor | None = None,
    softcap: float | Tensor | None = None,
    bias: Tensor | None = None,
    allowed: Tensor | None = None,
    counts: Tensor | None = None,
    in_prompt: Tensor | None = None,
    repetition_penalty: float | Tensor = 1.0,
    frequency_penalty: float | Tensor = 0.0,
    presence_penalty: float | Tensor = 0.0,
) -> Tensor:
    """The distribution (..., V) that `sample` draws from under the same settings, in float32.

    It is zero outside the kept tokens, and one-hot at temperature 0. A row for which `sample` gives -1 is NaN.
    """
    values = (logits, top_k, temperature, top_p, min_p, softcap, repetition_penalty, frequency_penalty)
    more = (presence_penalty, bias, counts, in_prompt, allowed)
    return _run("sampling_probs", values + more, first_output)  # type: ignore[no-any-return]


def top_logprobs(
    logits: Tensor,
    n: int,
    tokens: Tensor | None = None,
    *,
    temperature: float | Tensor = 1.0,
    softcap: float | Tensor | None = None,
) -> TopLogprobs:
    """The ids (..., n) and log-probabilities of each row's `n` most likely tokens, descending, ties to the lower id.

    With `tokens` (...), it also gives their log-probabilities and ranks. A rank is one more than the number of larger
    logits. A row with NaN or +inf, or with no finite logit, gives -1 and NaN.
    """
    finish = _top if tokens is None else _top_and_token
    return _run("top_logprobs", (logits, temperature, softcap, tokens, n), finish)  # type: ignore[no-any-return]


class _Form(NamedTuple):
    """How arguments of certain types divide into the given tensors and the numbers of a replay."""

    roles: tuple[str | None, ...]
    given: Callable[[tuple[Any, ...]], tuple[Any, ...]]
    number_names: tuple[str, ...]
    numbers: Callable[[tuple[Any, ...]], tuple[Any, ...]]
    other_types: tuple[type, ...]
    """The types of the numbers, and of n."""


@lru_cache(MAX_FORMS)
def _form(name: str, types: tuple[type, ...]) -> _Form:
    names, kinds = _ARGUMENTS[name], dict(zip(_ARGUMENTS[name], types, strict=True))
    given = [each for each in names if each == "logits" or issubclass(kinds[each], Tensor)]
    others = [each for each in names if each not in (*given, "generator")]
    numbers = [each for each in others if each in Request._fields]
    given += ["generator"] * (kinds.get("seed") is type(None))

    def getter(chosen: list[str]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
        places = [names.index(each) for each in chosen]
        return itemgetter(*places) if len(places) > 1 else lambda values: tuple(values[place] for place in places)

    roles = tuple(_ROLES.get(each, each) for each in given)
    return _Form(roles, getter(given), tuple(numbers), getter(numbers), tuple(kinds[each] for each in others))


def _run(name: str, values: tuple[Any, ...], finish: Finish) -> Any:
    """The last of `values` is the generator for `sample`, and n for `top_logprobs`."""
    if not (is_tracing := is_dynamo_compiling()):
        form = _form(name, tuple(map(type, values)))
        option = values[-1] if name == "top_logprobs" else values[-1] is None
        key, given, numbers = ((name, form.roles), option, form.other_types), form.given(values), form.numbers(values)
        if (result := replay(key, given, numbers)) is not None:
            return result

    call, tensors = check_sampling(name, dict(zip(_ARGUMENTS[name], values, strict=True)))
    derived = {}
    if name == "sample" and values[_SEED] is None:
        tensors["seed"], derived["seed"] = _new_seeds(values[0], values[-1]), _new_seeds
    site = None
    if not is_tracing:
        with_numbers = partial(with_request, tuple(tensors), dict(zip(form.number_names, numbers, strict=True)))
        site = Site(key, form.roles, given, numbers, with_numbers, value_checks(form.roles, tensors), derived)
    return routes.forward(SAMPLING, call, tensors, current.settings, finish, site)


def _new_seeds(logits: Tensor, *given: Any) -> Tensor:
    """A seed for each row of an unseeded call, whose last given argument is its generator."""
    check_generator(given[-1], logits.device)
    return factories.randint(logits, SEEDS, (*logits.shape[:-1], 1), given[-1])


def _sampled(results: Results) -> Sampled:
    return Sampled(results[0], results[1])


def _top(results: Results) -> TopLogprobs:
    return TopLogprobs(results[0], results[3], None, None)


def _top_and_token(results: Results) -> TopLogprobs:
    return TopLogprobs(results[0], results[3], results[1], results[2])

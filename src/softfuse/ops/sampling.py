"""`sample`: its way through the three routes of routing.py."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from softfuse.call import Call, Options, Request, Tensors
from softfuse.ops import backends, contexts, shortcut
from softfuse.ops.sampling_checks import NAME, RANGES, check_generator, check_integer, check_range, check_sample
from softfuse.ops.settings import Settings, current
from softfuse.reference import sampling as reference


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
    settings = {"seed": seed, "position": position, "top_k": top_k, "temperature": temperature}
    settings |= {"top_p": top_p, "min_p": min_p}
    given: dict[str, Any] = {"input": logits} | {role: x for role, x in settings.items() if isinstance(x, Tensor)}
    # A seed and a position change from call to call, so only their types are remembered.
    values = [None if role in given else x for role, x in settings.items()]
    kinds = [None if x is None else type(x).__name__ for x in (*values[:2], generator)]
    known = shortcut.key_of(NAME, (*kinds, *values[2:]), given)
    if run := shortcut.find(known, given):
        return run(given, *values[:2], generator)  # type: ignore[no-any-return]

    request, tensors = check_sample(logits, temperature, top_k, top_p, min_p, seed, position, generator)
    if seed is None:
        tensors["seed"] = _random_seeds((*logits.shape[:-1], 1), logits.device, generator)
    tokens, logprobs = _forward(request, tensors, current.settings)
    if known and (run := _repeatable(request, tensors, given)):
        shortcut.keep(known, given.values(), run)
    return Sampled(tokens, logprobs)


def _random_seeds(shape: tuple[int, ...], device: torch.device, generator: torch.Generator | None) -> Tensor:
    if generator is None:  # Compilers know only this form.
        return torch.randint(2**62, shape, device=device)
    return torch.randint(2**62, shape, device=device, generator=generator)


def formula_reason(tensors: Tensors, settings: Settings) -> str | None:
    """Raises if there is one and a backend is forced."""
    reason = next(filter(None, map(contexts.needs_formula, tensors.values())), None)
    if not reason and contexts.wants_gradient(tensors.values()):
        reason = "no kernel gives the gradient of a sampled token's log-probability; use torch.no_grad()"
    if reason:
        backends.allow_fallback(NAME, reason, settings)
    return reason


def engine_call(request: Request, tensors: Tensors) -> tuple[Call, Tensors]:
    logits = tensors["input"]
    call = Call(NAME, logits.dim() - 1, torch.float32, Options(filters=request.filters(tensors)))
    return call, {**tensors, "drawn": logits.new_empty((*logits.shape[:-1], 1), dtype=torch.int64)}


def select(request: Request, tensors: Tensors, settings: Settings) -> backends.Kernel | str:
    """Every row is cut in the same places, so that no draw depends on where its row lies."""
    return backends.select(*engine_call(request, tensors), settings._replace(invariant=True))


def _forward(request: Request, tensors: Tensors, settings: Settings) -> tuple[Tensor, Tensor]:
    if formula_reason(tensors, settings):
        return _by_formula(request, tensors)
    if any(map(contexts.needs_operator, tensors.values())):
        results: tuple[Tensor, Tensor] = torch.ops.softfuse.sample(
            list(tensors.values()), " ".join(tensors), *request, settings.backend
        )
        return results
    return _compute(request, tensors, settings)


def _by_formula(request: Request, tensors: Tensors) -> tuple[Tensor, Tensor]:
    tokens, logprobs = reference.sample(request, tensors)
    return tokens.squeeze(-1).contiguous(), logprobs.squeeze(-1).contiguous()


def _compute(request: Request, tensors: Tensors, settings: Settings) -> tuple[Tensor, Tensor]:
    tensors = {role: tensor.clone() if contexts.is_lazy(tensor) else tensor for role, tensor in tensors.items()}
    kernel = select(request, tensors, settings)
    return _by_formula(request, tensors) if isinstance(kernel, str) else _launch(kernel, request, tensors)


def _launch(kernel: backends.Kernel, request: Request, tensors: Tensors) -> Sampled:
    tokens, logprobs = _empty_results(tensors["input"])
    kernel({**tensors, "drawn": tokens}, logprobs, request)
    return Sampled(tokens, logprobs)


def _empty_results(logits: Tensor) -> tuple[Tensor, Tensor]:
    rows, wide = logits.shape[:-1], torch.promote_types(logits.dtype, torch.float32)
    return logits.new_empty(rows, dtype=torch.int64), logits.new_empty(rows, dtype=wide)


def _repeatable(request: Request, tensors: Tensors, given: Tensors) -> Callable[..., Sampled] | None:
    """If the call took the direct route to a kernel, on views of the `given` tensors: that route, for any like them."""
    if not contexts.are_addressed(given, tensors):
        return None
    kernel, is_unseeded = select(request, tensors, current.settings), "seed" in tensors and "seed" not in given
    if isinstance(kernel, str):
        return None

    visible = [role for role, x in given.items() if role in RANGES and contexts.can_look(x)]

    def run(given: Tensors, seed: Any, position: Any, generator: Any) -> Sampled:
        for role in visible:
            check_range(role, given[role])
        if is_unseeded:
            logits = given["input"]
            check_generator(generator, logits.device)
            given = {**given, "seed": _random_seeds(logits.shape[:-1], logits.device, generator)}
        seed = 0 if seed is None else check_integer("seed", seed)
        position = 0 if position is None else check_integer("position", position)
        return _launch(kernel, Request(seed, position, *request[2:]), given)

    return run


def _define() -> torch.library.Library:
    """As in operators.py."""
    library = torch.library.Library("softfuse", "FRAGMENT")
    request = "SymInt seed, SymInt position, SymInt top_k, float temperature, float top_p, float min_p"
    schema = f"sample(Tensor[] tensors, str roles, {request}, str? backend) -> (Tensor, Tensor)"
    library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))

    def unpack(inputs: list[Tensor], roles: str, *rest: Any) -> tuple[Request, Tensors, Settings]:
        return Request(*rest[:-1]), dict(zip(roles.split(), inputs, strict=True)), Settings(rest[-1])

    def differentiate(*arguments: Any) -> Any:
        request, tensors, _ = unpack(*arguments)
        if contexts.wants_gradient(tensors.values()) or any(map(contexts.is_transformed, tensors.values())):
            return _by_formula(request, tensors)
        with torch._C._AutoDispatchBelowAutograd():
            return torch.ops.softfuse.sample(*arguments)

    run = torch._disable_dynamo(lambda *arguments: _compute(*unpack(*arguments)))  # type: ignore[attr-defined]
    library.impl(NAME, run, "CompositeExplicitAutograd")
    library.impl(NAME, differentiate, "Autograd")
    torch.library.register_fake("softfuse::sample", lambda inputs, *_: _empty_results(inputs[0]), lib=library)
    return library


_library = _define()

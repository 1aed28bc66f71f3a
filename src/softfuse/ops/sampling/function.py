"""`sample`, which runs on the row engines and has a family of its own."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from softfuse.core.allocation import allocator
from softfuse.core.call import Call, Options, Request, Tensors
from softfuse.dispatch import backends, modes
from softfuse.dispatch import replay as shortcut
from softfuse.dispatch.backends import RowKernel
from softfuse.dispatch.routes import Family
from softfuse.dispatch.settings import Settings, current
from softfuse.ops.sampling.checks import NAME, RANGES, check_generator, check_integer, check_range, check_sample
from softfuse.reference import factories
from softfuse.reference import sampling as reference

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
    given, numbers = {"input": logits}, []
    for role, value in zip(Request._fields, (seed, position, top_k, temperature, top_p, min_p), strict=True):
        if isinstance(value, Tensor):
            given[role], value = value, None
        numbers.append(value)
    # A seed and a position change from call to call, so they are checked on each.
    known = shortcut.key_of(NAME, (seed is None, generator is None, *numbers[2:]), given)
    if run := shortcut.find(known, given):
        return run(given, numbers[0], numbers[1], generator)  # type: ignore[no-any-return]

    request, tensors = check_sample(logits, temperature, top_k, top_p, min_p, seed, position, generator)
    if seed is None:
        tensors["seed"] = factories.randint(logits, SEEDS, (*logits.shape[:-1], 1), generator)
    tokens, logprobs = SAMPLING.forward(request, tensors, current.settings)
    if known and (kernel := SAMPLING.repeatable(request, tensors, current.settings, given)):
        shortcut.keep(known, given.values(), _repeated(kernel, request, given, seed is None))
    return Sampled(tokens, logprobs)


class _Sampling(Family[Request, RowKernel, tuple[Tensor, Tensor]]):
    def objection(self, call: Request, tensors: Tensors, settings: Settings) -> str | None:
        return backends.row_objection(NAME, tensors, settings)

    def prepare(self, call: Request, tensors: Tensors, settings: Settings, out: Tensor | None) -> RowKernel:
        """Every row is cut in the same places, so that no draw depends on where its row lies."""
        return backends.row_kernel(*engine_call(call, tensors), settings._replace(invariant=True), None)

    def launch(self, kernel: RowKernel, call: Request, tensors: Tensors, out: Tensor | None) -> tuple[Tensor, Tensor]:
        tokens, logprobs = self.empty(call, tensors)
        kernel({**tensors, "drawn": tokens}, logprobs, call)
        return tokens, logprobs

    def fallback(self, call: Request, tensors: Tensors, settings: Settings) -> tuple[Tensor, Tensor]:
        tokens, logprobs = reference.sample(call, tensors)
        return tokens.squeeze(-1).contiguous(), logprobs.squeeze(-1).contiguous()

    def missing_gradient(self, call: Request, tensors: Tensors) -> str:
        return "no kernel gives the gradient of a sampled token's log-probability; use torch.no_grad()"

    def pack(self, call: Request, tensors: Tensors, settings: Settings) -> Sequence[Any]:
        return list(tensors.values()), " ".join(tensors), *call, settings.backend

    def unpack(self, name: str, arguments: Sequence[Any]) -> tuple[Request, Tensors, Settings]:
        inputs, roles, *request, backend = arguments
        return Request(*request), dict(zip(roles.split(), inputs, strict=True)), Settings(backend)

    def empty(self, call: Request, tensors: Tensors) -> tuple[Tensor, Tensor]:
        logits = tensors["input"]
        rows, wide = logits.shape[:-1], torch.promote_types(logits.dtype, torch.float32)
        return logits.new_empty(rows, dtype=torch.int64), logits.new_empty(rows, dtype=wide)


SAMPLING = _Sampling()
SAMPLING.define(
    NAME,
    "(Tensor[] tensors, str roles, SymInt seed, SymInt position, SymInt top_k, float temperature, float top_p,"
    " float min_p, str? backend) -> (Tensor, Tensor)",
)


def engine_call(request: Request, tensors: Tensors) -> tuple[Call, Tensors]:
    logits = tensors["input"]
    call = Call(NAME, logits.dim() - 1, torch.float32, Options(filters=request.filters(tensors)))
    return call, {**tensors, "drawn": logits.new_empty((*logits.shape[:-1], 1), dtype=torch.int64)}


def _repeated(kernel: RowKernel, request: Request, given: Tensors, is_unseeded: bool) -> Callable[..., Sampled]:
    """The direct route, for any tensors like the `given` ones."""
    shape, device, rest = given["input"].shape[:-1], given["input"].device, request[2:]
    new_tokens, new_logprobs = allocator(shape, torch.int64, device), allocator(shape, kernel.dtype, device)
    visible = [role for role, x in given.items() if role in RANGES and modes.can_look(x)]

    def run(given: Tensors, seed: Any, position: Any, generator: Any) -> Sampled:
        for role in visible:
            check_range(role, given[role])
        if is_unseeded:
            check_generator(generator, device)
            given["seed"] = factories.randint(given["input"], SEEDS, shape, generator)
        seed = 0 if seed is None else check_integer("seed", seed)
        position = 0 if position is None else check_integer("position", position)
        given["drawn"] = tokens = new_tokens()
        return Sampled(tokens, kernel(given, new_logprobs(), Request(seed, position, *rest)))

    return run

"""The benchmark's LM head cases: their inputs, softfuse's and torch's calls, the floor, and the float64 check."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import softfuse
from softfuse.cuda import hopper
from softfuse.cuda.lm_head.backend import FEATURES_MULTIPLE
from softfuse.lab import timing, verify
from softfuse.lab.bench import fused
from softfuse.lab.bench.cases import BOUNDED, DTYPES, FROZEN, HEAD_LOSSES, IGNORING, WITH_ENTROPY, Case

MAX_MEMORY = 256 * 2**20
IGNORE_INDEX = -100
SLAB_VALUES = {"cuda": 2**27, "cpu": 2**22}
"""The values that the inputs, the float64 results and their errors are computed from at a time, by type of device."""
FLOOR_ROWS = 8192
"""The floor multiplies this many rows at a time, so that its logits fit the memory."""
MAX_LOSS_SCALE = 2**15
VALUE_LIMIT = 1e-3
"""The largest absolute error of softfuse's loss, log-probabilities and entropy, which are float32 throughout."""
GRADIENTS = ("input_grad", "weight_grad")


class Inputs(NamedTuple):
    input: Tensor
    weight: Tensor
    target: Tensor
    upstream: tuple[Tensor, ...]
    """The gradient of each result. It is empty if the case has no backward pass."""
    every_target: Tensor
    """The targets before any is ignored."""


def inputs(case: Case, generator: torch.Generator, draws_targets: bool = True) -> Inputs:
    """The logits have a spread of 3 around -10, and the targets are drawn from them, as in a trained model.

    Without `draws_targets` they are uniform, which spares a product.
    """
    (tokens, hidden, vocabulary), device = case.shape, generator.device
    normal = partial(torch.randn, generator=generator, device=device)
    x, weight = normal(tokens, hidden), normal(vocabulary, hidden).mul_(3 / hidden**0.5)
    x[:, 0], weight[:, 0] = 10, -1
    x, weight = x.to(DTYPES[case.dtype]), weight.to(DTYPES[case.dtype])
    if draws_targets:
        slabs = (_probabilities(x[rows], weight) for rows in _slabs(x, vocabulary))
        every = torch.cat([slab.multinomial(1, generator=generator)[:, 0] for slab in slabs])
    else:
        every = torch.randint(vocabulary, (tokens,), generator=generator, device=device)
    target = every.clone()
    if case.operation == IGNORING:
        target[torch.randperm(tokens, generator=generator, device=device)[: 3 * tokens // 4]] = IGNORE_INDEX
    if case.operation in HEAD_LOSSES:
        # Training in float16 scales the loss, because the gradient of a mean would underflow.
        scale = min(tokens, MAX_LOSS_SCALE) if case.dtype == "float16" else 1
        upstream = [x.new_full((), scale, dtype=torch.float32)]
    else:
        upstream = [normal(tokens) for _ in _results(case)]
    return Inputs(x, weight, target, tuple(upstream) if case.backward else (), every)


def _probabilities(x: Tensor, weight: Tensor) -> Tensor:
    return (x @ weight.T).float().softmax(-1)


def _slabs(x: Tensor, width: int) -> list[slice]:
    """Cuts the rows of `x` into slabs, given how many values each row gives rise to."""
    step = max(SLAB_VALUES[x.device.type] // width, 1)
    return [slice(first, first + step) for first in range(0, len(x), step)]


def _results(case: Case) -> tuple[str, ...]:
    if case.operation in HEAD_LOSSES:
        return ("loss",)
    return ("logprobs", "entropy") if case.operation == WITH_ENTROPY else ("logprobs",)


def _gradients(case: Case) -> tuple[str, ...]:
    return GRADIENTS[: 1 if case.operation == FROZEN else 2] if case.backward else ()


def _leaves(case: Case, given: Inputs) -> list[Tensor]:
    """The input and the head, each asking for a gradient if the case gives it one."""
    operands = zip(GRADIENTS, (given.input, given.weight), strict=True)
    return [x.detach().requires_grad_(name in _gradients(case)) for name, x in operands]


def step(case: Case, function: Callable[..., Any], given: Inputs) -> tuple[Tensor, ...]:
    """The results of a new forward pass, followed by any gradients. Most peers allow one backward pass for each."""
    leaves = _leaves(case, given)
    returned = function(*leaves, given.target)
    results = returned if isinstance(returned, tuple) else (returned,)
    if not case.backward:
        return results
    gradients = torch.autograd.grad(results, [leaf for leaf in leaves if leaf.requires_grad], given.upstream)
    return *(result.detach() for result in results), *gradients


def _public(case: Case) -> tuple[Callable[..., Any], dict[str, int]]:
    """softfuse's function, and its options."""
    function = softfuse.linear_cross_entropy if case.operation in HEAD_LOSSES else softfuse.linear_token_logprobs
    return function, {"max_memory": MAX_MEMORY} if case.operation == BOUNDED else {}


def by_softfuse(case: Case, x: Tensor, weight: Tensor, target: Tensor) -> Any:
    function, options = _public(case)
    found = function(x, weight, target, **options)
    return found if case.operation in HEAD_LOSSES else tuple(found[: len(_results(case))])


def explain(case: Case, given: Inputs) -> softfuse.Explanation:
    function, options = _public(case)
    return softfuse.explain(function, *_leaves(case, given), given.target, **options)


def should_be_fused(case: Case, device: torch.device) -> bool:
    is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device) == hopper.CAPABILITY
    return is_hopper and DTYPES[case.dtype] in hopper.C_TYPES and case.shape[1] % FEATURES_MULTIPLE == 0


def check_schedule(explanation: softfuse.Explanation, expected: str) -> None:
    """Raises if a call would take another path than the one that its time is to be reported for."""
    if explanation.schedule != expected:
        why = getattr(explanation.head, "why_not_fused", None) or explanation.reason
        raise RuntimeError(f"{explanation.schedule or 'reference'}, not {expected}" + (f": {why}" if why else ""))


def column_major(given: Inputs) -> Inputs:
    """The same values, with a head that TMA cannot address, so that softfuse takes its chunked path on Hopper too."""
    return given._replace(weight=given.weight.T.contiguous().T)


def in_torch(case: Case) -> Callable[..., Any]:
    """The logits round to the input's dtype, and the rest is float32, as in transformers."""
    loss = torch.nn.functional.cross_entropy
    if case.operation in HEAD_LOSSES:
        return lambda x, weight, target: loss((x @ weight.T).float(), target)
    if case.operation == WITH_ENTROPY:
        return lambda x, weight, target: fused.IN_TORCH["token_logprobs"](x @ weight.T, target)
    return lambda x, weight, target: -loss((x @ weight.T).float(), target, reduction="none")


def products(case: Case, given: Inputs) -> timing.Call:
    """The floor: torch's matrix products alone, one for the logits and one for each gradient, over all the rows.

    A GPU's clock depends on the values that it multiplies, so real probabilities stand for the logits' gradient.
    """
    x, weight, gradients = given.input, given.weight, _gradients(case)
    first = x[: FLOOR_ROWS if gradients else 0]
    slopes = x.new_empty(len(first), len(weight))
    for rows in _slabs(first, len(weight)):
        slopes[rows] = _probabilities(first[rows], weight)

    def call() -> None:
        for chunk in x.split(FLOOR_ROWS):
            torch.mm(chunk, weight.T)
            if "input_grad" in gradients:
                torch.mm(slopes[: len(chunk)], weight)
            if "weight_grad" in gradients:
                torch.mm(slopes[: len(chunk)].T, chunk)

    return call


def exact(case: Case, given: Inputs) -> dict[str, Tensor]:
    """What `step` returns, by name and in float64. It is computed by slabs of rows."""
    weight, is_counted, gradients = given.weight.double(), given.target != IGNORE_INDEX, _gradients(case)
    tokens, upstream = given.every_target[:, None], [each.double() for each in given.upstream]
    shares = is_counted.double() / is_counted.sum()
    if upstream and case.operation in HEAD_LOSSES:
        upstream = [-upstream[0] * shares]
    found = {name: weight.new_zeros(len(tokens)) for name in ("logprobs", "entropy")}
    found |= {name: weight.new_zeros(x.shape) for name, x in zip(gradients, (given.input, weight), strict=False)}
    for rows in _slabs(given.input, len(weight)):
        x = given.input[rows].double()
        logprobs = (x @ weight.T).log_softmax(-1)
        found["logprobs"][rows] = logprobs.gather(1, tokens[rows])[:, 0]
        if case.operation == WITH_ENTROPY:
            found["entropy"][rows] = -logprobs.exp().mul_(logprobs).sum(-1)
        if not gradients:
            continue
        factor = grad = upstream[0][rows, None]
        if case.operation == WITH_ENTROPY:
            factor = (logprobs + found["entropy"][rows, None]).mul_(upstream[1][rows, None]).add_(grad)
        logits_grad = logprobs.exp_().mul_(-factor).scatter_add_(1, tokens[rows], grad)
        found["input_grad"][rows] = logits_grad @ weight
        if "weight_grad" in gradients:
            found["weight_grad"].addmm_(logits_grad.T, x)
    found["loss"] = -(found["logprobs"] * shares).sum()
    return {name: found[name] for name in (*_results(case), *gradients)}


def errors(found: Sequence[Tensor], truth: dict[str, Tensor]) -> dict[str, float]:
    """The largest absolute error of each result, and for each gradient the norm of the difference over its own norm."""
    return {name: _error(name, ours, truth[name]) for name, ours in zip(truth, found, strict=True)}


def _error(name: str, found: Tensor, truth: Tensor) -> float:
    if found.shape != truth.shape:
        return math.inf
    if name in GRADIENTS:
        norms = [(truth[rows] - found[rows]).norm() for rows in _slabs(truth, truth.shape[1])]
        error = torch.stack(norms).norm() / truth.norm().clamp(min=torch.finfo(truth.dtype).tiny)
    else:
        error = (found.double() - truth).abs().max()
    return float(error.nan_to_num(math.inf, math.inf))


def limit(name: str, case: Case, is_own: bool) -> float:
    """The error above which a result counts as wrong. A peer's are wider, because it may round its logits."""
    epsilon = torch.finfo(DTYPES[case.dtype]).eps
    if name in GRADIENTS:
        return max((8 if is_own else 16) * epsilon, verify.FLOAT32_LIMIT)
    return VALUE_LIMIT if is_own else max(32 * epsilon, VALUE_LIMIT)

"""The checks against float64 that every value of a result must pass before its call is timed."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from softfuse.lab import accuracy
from softfuse.lab.bench.cases import AVERAGED, BETAS, LOSSES, MASKED, Case
from softfuse.lab.jobs import SCALE

SLAB_VALUES = 2**24
"""The float64 formulas process this many values at a time, to bound their memory."""
FLOAT32_LIMIT = 1e-4


def logits(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """The random logits that measurements run on: 3 * randn."""
    return torch.randn(tuple(shape), generator=generator, device=generator.device).mul_(3)


def run_with_peak_memory(
    call: Callable[[], tuple[Tensor, ...]], x: Tensor
) -> tuple[tuple[Tensor, ...], int | None, int | None]:
    """Runs a call. Returns its results, and its peak GPU memory in bytes without and with them (None on a CPU)."""
    # The allocator reuses freed memory. Fill it with NaN, so that an earlier correct result cannot pass for this one.
    poison = [torch.full_like(x, math.nan) for _ in range(4)]
    del poison
    if not x.is_cuda:
        return call(), None, None
    torch.cuda.reset_peak_memory_stats(x.device)
    before = torch.cuda.memory_allocated(x.device)
    results = call()
    peak = torch.cuda.max_memory_allocated(x.device)
    return results, peak - torch.cuda.memory_allocated(x.device), peak - before


def errors(case: Case, inputs: Sequence[Tensor], upstream: Sequence[Tensor], found: Sequence[Tensor]) -> list[float]:
    """The worst error of a row operation's results and, with a backward pass, that of the gradient, `found[-1]`."""
    x, width = inputs[0], case.shape[case.dim]
    rows, step = x.numel() // width, max(1, SLAB_VALUES // width)
    if case.operation == "causal_softmax":
        inputs = (x, x.new_ones((1,) * (x.dim() - 2) + x.shape[-2:], dtype=torch.bool).tril())

    def by_row(tensor: Tensor) -> Tensor:
        if tensor.dim() == x.dim():
            return tensor.expand(x.shape).movedim(case.dim, -1).reshape(rows, width)
        return tensor.expand(x.select(case.dim, 0).shape).reshape(rows)

    groups = [[by_row(tensor) for tensor in group] for group in (inputs, upstream, found)]
    judged_as = "log_softmax" if case.operation == "token_logprobs" else case.operation
    worst, loss = [0.0] * (1 + case.backward), x.new_zeros((), dtype=torch.float64)
    for first in range(0, rows, step):
        (values, *extra_inputs), dy, ours = ([tensor[first : first + step] for tensor in group] for group in groups)
        leaf = values.double().requires_grad_(case.backward)
        exact = _exact(case, leaf, *extra_inputs)
        if case.operation in AVERAGED:
            loss += exact[0].detach().sum()
        else:
            worst[0] = max(worst[0], *(accuracy.error(judged_as, *pair) for pair in zip(ours, exact, strict=False)))
        if case.backward:
            (grad,) = torch.autograd.grad(exact, leaf, [each.double() for each in dy])
            worst[1] = max(worst[1], accuracy.gradient_error(ours[-1], grad))
    if case.operation in AVERAGED:
        worst[0] = accuracy.error("log_softmax", found[0], loss)
    return worst


def _exact(case: Case, x: Tensor, second: Tensor | None = None) -> tuple[Tensor, ...]:
    """The float64 results for a slab of rows, given the call's second input. A mean gives each row's share."""
    if second is None:
        return (accuracy.formula(case.operation, x),)
    if case.operation in MASKED:
        return (accuracy.masked("softmax", x * SCALE, second if second.dtype == torch.bool else second == 0),)
    if case.operation in BETAS:
        return (accuracy.divergence(x, second, BETAS[case.operation]) / math.prod(case.shape[:-1]),)
    logprobs, entropy = accuracy.token_logprobs(x, second)
    return (-logprobs / math.prod(case.shape[:-1]),) if case.operation in LOSSES else (logprobs, entropy)


def matrix_error(operation: str, x: Tensor, result: Tensor) -> float:
    return errors(Case(operation, tuple(x.shape), "float32"), [x], [], [result])[0]


def finite(error: float) -> float | None:
    """The error, or None if it is not finite, because JSON has no infinity."""
    return error if math.isfinite(error) else None


def wrong(error: float) -> str:
    return "wrong: NaN or infinity" if math.isinf(error) else f"wrong: relative error {error:.2g}"


def failed(error: Exception) -> str:
    cause = str(error).strip().partition("\n")[0][:120]
    return f"failed: {type(error).__name__} {cause}".strip()

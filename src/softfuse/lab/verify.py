"""Nothing is timed until every value of its result has been checked against float64."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from softfuse.lab import accuracy
from softfuse.lab.cases import Case

SLAB_VALUES = 2**24
"""The oracle works on this many values at a time."""
FLOAT32_LIMIT = 1e-4


def logits(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """The input of every measurement."""
    return torch.randn(tuple(shape), generator=generator, device=generator.device).mul_(3)


def watched(call: Callable[[], tuple[Tensor, ...]], x: Tensor) -> tuple[tuple[Tensor, ...], int | None, int | None]:
    """The results, the peak memory beyond them, and the same with them."""
    # The allocator hands out freed memory again, which must not still hold a right answer.
    poison = [torch.full_like(x, math.nan) for _ in range(4)]
    del poison
    if not x.is_cuda:
        return call(), None, None
    torch.cuda.reset_peak_memory_stats(x.device)
    before = torch.cuda.memory_allocated(x.device)
    results = call()
    peak = torch.cuda.max_memory_allocated(x.device)
    return results, peak - torch.cuda.memory_allocated(x.device), peak - before


def errors(case: Case, x: Tensor, upstream: Tensor | None, result: Tensor, grad: Tensor | None = None) -> list[float]:
    """Of the result, and of the gradient if there is one."""
    name, width = case.operation, case.shape[case.dim]

    def slabs(tensor: Tensor) -> Sequence[Tensor]:
        rows = tensor.movedim(case.dim, -1).reshape(-1, width) if tensor.dim() == x.dim() else tensor.reshape(-1)
        return torch.split(rows, max(1, SLAB_VALUES // width))

    inputs = slabs(x)
    pairs = zip(slabs(result), inputs, strict=True)
    found = [max(accuracy.error(name, ours, accuracy.formula(name, rows)) for ours, rows in pairs)]
    if upstream is not None and grad is not None:
        triples = zip(slabs(grad), inputs, slabs(upstream), strict=True)
        found.append(max(accuracy.gradient_error(ours, accuracy.gradient(name, v, dy)) for ours, v, dy in triples))
    return found


def matrix_error(operation: str, x: Tensor, result: Tensor) -> float:
    return errors(Case(operation, tuple(x.shape), "float32"), x, None, result)[0]


def finite(error: float) -> float | None:
    """For a saved run: JSON has no infinity."""
    return error if math.isfinite(error) else None


def wrong(error: float) -> str:
    return "wrong: NaN or infinity" if math.isinf(error) else f"wrong: relative error {error:.2g}"


def failed(error: Exception) -> str:
    cause = str(error).strip().partition("\n")[0][:120]
    return f"failed: {type(error).__name__} {cause}".strip()

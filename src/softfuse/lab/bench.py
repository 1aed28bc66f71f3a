"""Check, then time: every contender on the same input, in the same run."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

import softfuse
from softfuse.lab import accuracy, timing
from softfuse.lab.cases import DTYPES, Case
from softfuse.lab.contenders import SOFTFUSE, Contender, NotOffered
from softfuse.lab.runs import Measurement, Result

SLAB_VALUES = 2**24
"""The oracle works on this many values at a time."""
WORKING_COPIES = 12
"""Room for a case: its input, gradients and results, and the temporaries of eager torch."""


def measure(
    case: Case, device: torch.device, peers: Sequence[Contender], excuse: Callable[[Contender], str | None]
) -> Result:
    """`excuse` is asked just before each contender's turn, and may give a reason to pass it over."""
    generator = torch.Generator(device).manual_seed(0)
    dtype = DTYPES[case.dtype]
    x = torch.randn(case.shape, generator=generator, device=device).mul_(3).to(dtype)
    upstream = None
    if case.backward:
        shape = x.select(case.dim, 0).shape if case.operation == "logsumexp" else x.shape
        upstream = torch.randn(shape, generator=generator, device=device, dtype=dtype)

    measurements = {"copy": Measurement(timing.device_time(lambda: torch.neg(x), device))}
    for contender in (SOFTFUSE, *peers):
        if reason := excuse(contender):
            measurements[contender.name] = Measurement(note=f"skipped: {reason}")
            continue
        try:
            measurements[contender.name] = _check_then_time(contender, case, x, upstream)
        except NotOffered:
            continue
        except Exception as error:  # A peer may fail in any way, and the table should say so.
            cause = str(error).strip().partition("\n")[0][:120]
            measurements[contender.name] = Measurement(note=f"failed: {type(error).__name__} {cause}".strip())
    explanation = softfuse.explain(case.operation, x, case.dim)
    schedule = str(explanation.plan.kernel.schedule) if explanation.plan else None
    return Result(case, explanation.backend, schedule, measurements)


def overheads(device: torch.device) -> dict[str, float]:
    """What a call costs the host. The tensor is small, so that the GPU never holds the host back."""
    x = torch.randn(8, 1024, device=device)
    times = timing.host_times({"softfuse": lambda: softfuse.softmax(x, -1), "torch": lambda: torch.softmax(x, -1)})
    return {
        "host_microseconds": times["softfuse"],
        "torch_host_microseconds": times["torch"],
        "first_call_seconds": timing.first_call_seconds(device),
    }


def _check_then_time(contender: Contender, case: Case, x: Tensor, upstream: Tensor | None) -> Measurement:
    function = contender.build(case)

    def call() -> tuple[Tensor, ...]:
        if upstream is None:
            return (function(x),)
        leaf = x.detach().requires_grad_()
        result = function(leaf)
        return result.detach(), *torch.autograd.grad(result, leaf, upstream)

    call()
    results, extra_bytes = _watched(call, x)
    errors = _errors(case, x, upstream, *results)
    del results
    error = errors[-1] if math.isfinite(errors[-1]) else None
    # Epsilons, for the result and the gradient. A peer may round between steps; gradients start from rounded results.
    allowed = (1, 8) if contender is SOFTFUSE else (4, 16)
    if any(error > max(units * torch.finfo(x.dtype).eps, 1e-4) for error, units in zip(errors, allowed, strict=False)):
        found = "NaN or infinity" if math.isinf(max(errors)) else f"relative error {max(errors):.2g}"
        return Measurement(error=error, note=f"wrong: {found}")
    return Measurement(timing.device_time(call, x.device), error, extra_bytes)


def _watched(call: Callable[[], tuple[Tensor, ...]], x: Tensor) -> tuple[tuple[Tensor, ...], int | None]:
    """The results, and the peak memory beyond them."""
    # The allocator hands out freed memory again, which must not still hold a right answer.
    poison = [torch.full_like(x, math.nan) for _ in range(4)]
    del poison
    if not x.is_cuda:
        return call(), None
    torch.cuda.reset_peak_memory_stats(x.device)
    results = call()
    return results, torch.cuda.max_memory_allocated(x.device) - torch.cuda.memory_allocated(x.device)


def _errors(case: Case, x: Tensor, upstream: Tensor | None, result: Tensor, grad: Tensor | None = None) -> list[float]:
    """Of the result, and of the gradient if there is one. Every value counts."""
    name, width = case.operation, case.shape[case.dim]

    def slabs(tensor: Tensor) -> Sequence[Tensor]:
        rows = tensor.movedim(case.dim, -1).reshape(-1, width) if tensor.dim() == x.dim() else tensor.reshape(-1)
        return torch.split(rows, max(1, SLAB_VALUES // width))

    inputs = slabs(x)
    pairs = zip(slabs(result), inputs, strict=True)
    errors = [max(accuracy.error(name, ours, accuracy.formula(name, rows)) for ours, rows in pairs)]
    if upstream is not None and grad is not None:
        triples = zip(slabs(grad), inputs, slabs(upstream), strict=True)
        errors.append(max(accuracy.gradient_error(ours, accuracy.gradient(name, v, dy)) for ours, v, dy in triples))
    return errors

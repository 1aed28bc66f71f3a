"""Check, then time: every contender on the same input, in the same run."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

import softfuse
from softfuse.lab import timing, verify
from softfuse.lab.cases import DTYPES, Case
from softfuse.lab.contenders import SOFTFUSE, Contender, NotOffered
from softfuse.lab.runs import Measurement, Result

WORKING_COPIES = 12
"""Room for a case: its input, gradients and results, and the temporaries of eager torch."""


def measure(
    case: Case, device: torch.device, peers: Sequence[Contender], excuse: Callable[[Contender], str | None]
) -> Result:
    """`excuse` is asked just before each contender's turn, and may give a reason to pass it over."""
    generator = torch.Generator(device).manual_seed(0)
    dtype = DTYPES[case.dtype]
    x = verify.logits(case.shape, generator).to(dtype)
    upstream = None
    if case.backward:
        shape = x.select(case.dim, 0).shape if case.operation == "logsumexp" else x.shape
        upstream = torch.randn(shape, generator=generator, device=device, dtype=dtype)

    measurements = {"copy": Measurement(timing.copy_time(x))}
    for contender in (SOFTFUSE, *peers):
        if reason := excuse(contender):
            measurements[contender.name] = Measurement(note=f"skipped: {reason}")
            continue
        try:
            measurements[contender.name] = _check_then_time(contender, case, x, upstream)
        except NotOffered:
            continue
        except Exception as error:  # A peer may fail in any way, and the table should say so.
            measurements[contender.name] = Measurement(note=verify.failed(error))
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
    results, extra_bytes = verify.watched(call, x)
    errors = verify.errors(case, x, upstream, *results)
    del results
    error = verify.finite(errors[-1])
    # Epsilons, for the result and the gradient. A peer may round between steps; gradients start from rounded results.
    allowed = (1, 8) if contender is SOFTFUSE else (4, 16)
    limits = (max(units * torch.finfo(x.dtype).eps, verify.FLOAT32_LIMIT) for units in allowed)
    if any(found > limit for found, limit in zip(errors, limits, strict=False)):
        return Measurement(error=error, note=verify.wrong(max(errors)))
    return Measurement(timing.device_time(call, x.device), error, extra_bytes)

"""Check, then time: every contender on the same input, in the same run."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

import softfuse
from softfuse.lab import fused, timing, verify
from softfuse.lab.cases import DTYPES, FUSED, LOSSES, Case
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
    inputs = (x, *fused.companions(case, generator))
    upstream = _upstream(case, x, generator) if case.backward else ()

    measurements = {"copy": Measurement(timing.copy_time(x))}
    for contender in (SOFTFUSE, *peers):
        if reason := excuse(contender):
            measurements[contender.name] = Measurement(note=f"skipped: {reason}")
            continue
        try:
            measurements[contender.name] = _check_then_time(contender, case, inputs, upstream)
        except NotOffered:
            continue
        except Exception as error:  # A peer may fail in any way, and the table should say so.
            measurements[contender.name] = Measurement(note=verify.failed(error))
    function, args, kwargs = (
        fused.arguments(case, *inputs) if case.operation in FUSED else (case.operation, (x,), {"dim": case.dim})
    )
    explanation = softfuse.explain(function, *args, **kwargs)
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


def _upstream(case: Case, x: Tensor, generator: torch.Generator) -> tuple[Tensor, ...]:
    """The gradient of each result. That of a loss is 1, as in `loss.backward()`."""
    if case.operation in LOSSES:
        return (x.new_ones((), dtype=torch.float32),)
    if case.operation == "token_logprobs":
        return torch.randn((2, *x.shape[:-1]), generator=generator, device=x.device).unbind()
    shape = x.select(case.dim, 0).shape if case.operation == "logsumexp" else x.shape
    return (torch.randn(shape, generator=generator, device=x.device, dtype=x.dtype),)


def _check_then_time(
    contender: Contender, case: Case, inputs: Sequence[Tensor], upstream: Sequence[Tensor]
) -> Measurement:
    function, (x, *companions) = contender.build(case), inputs
    own = x.clone() if case.operation in LOSSES else x  # A loss may write over its logits.

    def call() -> tuple[Tensor, ...]:
        leaf = own.detach().requires_grad_() if upstream else own
        returned = function(leaf, *companions)
        results = returned if isinstance(returned, tuple) else (returned,)
        if not upstream:
            return results
        return *(result.detach() for result in results), *torch.autograd.grad(results, leaf, upstream)

    call()
    own.copy_(x)
    found, extra_bytes, peak_bytes = verify.watched(call, x)
    if case.operation in FUSED:
        errors = fused.errors(case, inputs, upstream, found)
    else:
        errors = verify.errors(case, x, upstream[0] if upstream else None, *found)
    # For the result and the gradient. A peer may round between steps; gradients start from rounded results.
    epsilon, of_result = torch.finfo(x.dtype).eps, torch.finfo(found[0].dtype).eps
    allowed = (of_result, 8 * epsilon) if contender is SOFTFUSE else (4 * epsilon, 16 * epsilon)
    del found
    error = verify.finite(errors[-1])
    if any(seen > max(limit, verify.FLOAT32_LIMIT) for seen, limit in zip(errors, allowed, strict=False)):
        return Measurement(error=error, note=verify.wrong(max(errors)))
    captures = case.operation not in contender.uncaptured
    time = timing.device_time(call, x.device) if captures else timing.event_time(call, timing.REPLAYS)
    return Measurement(time, error, extra_bytes, peak_bytes=peak_bytes)

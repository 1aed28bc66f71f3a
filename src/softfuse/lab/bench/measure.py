"""Measures one case of the benchmark: checks each contender against float64, then times all on the same input."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import softfuse
from softfuse.lab import accuracy, timing, verify
from softfuse.lab.bench import attention, eager, fused, lm_head, sampling, serving
from softfuse.lab.bench.cases import (
    ATTENTION,
    AVERAGED,
    DTYPES,
    FUSED,
    HEAD,
    IGNORING,
    LOSSES,
    PENALISED,
    SAMPLING,
    SERVING,
    Case,
)
from softfuse.lab.bench.contenders import SOFTFUSE, Contender, Function, NotOffered
from softfuse.lab.bench.runs import ALTERNATIVES, OWN, Measurement, Result

WORKING_COPIES = 16
"""The memory that a case needs, in multiples of its input: gradients, results and eager torch's temporaries too."""
PEER_SAMPLING_LIMIT = 0.05
MAX_HELD_LOGITS = 2**32
"""With more logits than this, the peers that hold them all are skipped. Eager torch needs 12 bytes for each."""
UNTIMED = Measurement()
SkipReason = Callable[[Contender], str | None]


class _Timer:
    """Collects the contenders' calls, then times them in interleaved rounds, so that drift affects all equally."""

    def __init__(self, case: Case, device: torch.device, sustained: bool) -> None:
        self._device = device
        self._paces = [timing.BURSTS if case.is_prefill else timing.BRIEF]
        self._paced_times = timing.paced_times
        if case.operation in HEAD:  # Some of its peers cannot be captured, and all contenders are timed alike.
            self._paces, self._paced_times = [eager.BURSTS], eager.paced_times
        if sustained:
            self._paces.append(timing.SUSTAINED)
        self._waiting: dict[str, timing.Call] = {}

    def enter(self, name: str, call: timing.Call, untimed: Measurement = UNTIMED) -> Measurement:
        self._waiting[name] = call
        return untimed

    def complete(self, measurements: dict[str, Measurement]) -> dict[str, Measurement]:
        guard = partial(_noting_failure, measurements)
        usual, *others = self._paced_times(self._waiting, self._device, self._paces, guard)
        sustained = others[0] if others else {}
        return measurements | {
            name: replace(measurements[name], microseconds=time, sustained_microseconds=sustained.get(name))
            for name, time in usual.items()
        }


@contextlib.contextmanager
def _noting_failure(measurements: dict[str, Measurement], name: str) -> Iterator[None]:
    try:
        yield
    except NotOffered:
        pass
    except Exception as error:  # A peer may fail in any way, and the table should say so.
        measurements[name] = Measurement(note=verify.failed(error))


def measure(
    case: Case, device: torch.device, peers: Sequence[Contender], skip_reason: SkipReason, sustained: bool = False
) -> Result:
    """`skip_reason` is called just before each contender is checked. If it returns a reason, that one is skipped."""
    generator, timer = torch.Generator(device).manual_seed(0), _Timer(case, device, sustained)
    if case.operation in (*ATTENTION, *SERVING):
        return _measure_attention(case, generator, timer, peers, skip_reason)
    if case.operation in SAMPLING:
        return _measure_sampling(case, generator, timer, peers, skip_reason)
    if case.operation in HEAD:
        return _measure_head(case, generator, timer, peers, skip_reason)
    inputs, upstream = _row_inputs(case, generator)
    x = inputs[0]
    measurements = {"copy": timer.enter("copy", timing.copying(x))}
    measurements |= _check_each(peers, skip_reason, partial(_check_then_time, timer, case, inputs, upstream))
    function, args, kwargs = (
        fused.arguments(case, *inputs) if case.operation in FUSED else (case.operation, (x,), {"dim": case.dim})
    )
    return _result(case, softfuse.explain(function, *args, **kwargs), timer.complete(measurements))


def run_once(case: Case, device: torch.device, contender: Contender) -> None:
    """Runs a row operation, attention or an LM head once, untimed, to compile its kernels."""
    function, generator = contender.build(case), torch.Generator(device)
    if case.operation in (*ATTENTION, *SERVING):
        function(*_attention_inputs(case, generator))
    elif case.operation in HEAD:
        # Eager torch compiles nothing, and would take much of the memory.
        if not contender.holds_logits or (contender.compiles_slowly and _can_hold_logits(case)):
            given = lm_head.inputs(case, generator, draws_targets=False)
            timing.release_cached_memory(device)
            _head_call(case, given, contender.name, function)()
    else:
        _step(function, *_row_inputs(case, generator))


def _attention_inputs(
    case: Case, generator: torch.Generator
) -> tuple[attention.Inputs | serving.Inputs, Tensor | None]:
    """The inputs of attention, and the upstream gradient if the case has a backward pass."""
    given = serving.inputs(case, generator) if case.operation in SERVING else attention.inputs(case, generator)
    return given, torch.empty_like(given.tensors[0]).normal_(generator=generator) if case.backward else None


def _measure_attention(
    case: Case, generator: torch.Generator, timer: _Timer, peers: Sequence[Contender], skip_reason: SkipReason
) -> Result:
    given, upstream = _attention_inputs(case, generator)
    query = given.tensors[0]
    if isinstance(given, serving.Inputs):
        error_of = partial(serving.error, case, truth=serving.exact(given, upstream))
    else:
        error_of = partial(attention.error, truth=attention.exact(given, upstream))

    def check_then_time(contender: Contender) -> Measurement:
        function = contender.build(case)

        def call() -> tuple[Tensor, ...]:
            return tuple(function(given, upstream))

        call()
        found, extra_bytes, peak_bytes = verify.run_with_peak_memory(call, query)
        error, limit = (
            error_of(found),
            torch.finfo(query.dtype).eps * (1 if contender.name in (*OWN, *ALTERNATIVES) else 4),
        )
        del found
        if error > max(limit, verify.FLOAT32_LIMIT):
            return Measurement(error=verify.finite(error), note=verify.wrong(error))
        return timer.enter(contender.name, call, Measurement(None, error, extra_bytes, peak_bytes=peak_bytes))

    measurements = {} if (cache := given.cache) is None else {"copy": timer.enter("copy", timing.copying(cache))}
    measurements |= _check_each(peers, skip_reason, check_then_time)
    return _explained(
        case, partial(softfuse.explain, given.function, *given.tensors, **given.options), timer.complete(measurements)
    )


def _measure_sampling(
    case: Case, generator: torch.Generator, timer: _Timer, peers: Sequence[Contender], skip_reason: SkipReason
) -> Result:
    x, given = sampling.logits(case, generator), sampling.settings(case, generator)

    def check_then_time(contender: Contender) -> Measurement:
        call = partial(contender.build(case), x, given)
        call()
        found, extra_bytes, peak_bytes = verify.run_with_peak_memory(call, x)
        # Peers get a looser check: they use their own random numbers, sum in float32, and may split ties at a cutoff.
        error = sampling.error(case, x, given if contender is SOFTFUSE else sampling.without_seeds(given), found)
        if error > (verify.FLOAT32_LIMIT if contender is SOFTFUSE else PEER_SAMPLING_LIMIT):
            return Measurement(error=verify.finite(error), note=verify.wrong(error))
        return timer.enter(contender.name, call, Measurement(None, error, extra_bytes, peak_bytes=peak_bytes))

    measurements = _check_each(peers, skip_reason, check_then_time)
    for name, softmax in (("softfuse.softmax", softfuse.softmax), ("torch.softmax", torch.softmax)):
        measurements[name] = timer.enter(name, partial(softmax, x, -1))
    if case.operation == PENALISED:
        plain = {name: value for name, value in given.items() if name not in accuracy.ADJUSTMENTS}
        measurements["unpenalised"] = timer.enter("unpenalised", partial(softfuse.sample, x, **plain))
    return _result(case, softfuse.explain(case.sampler, x, **given), timer.complete(measurements))


def _can_hold_logits(case: Case) -> bool:
    return case.shape[0] * case.shape[2] <= MAX_HELD_LOGITS


def _head_call(case: Case, given: lm_head.Inputs, name: str, function: Function) -> Callable[[], tuple[Tensor, ...]]:
    """A contender's call. For softfuse's two, this raises unless they take the paths that their names stand for."""
    if name == "softfuse" and lm_head.should_be_fused(case, given.input.device):
        lm_head.check_schedule(lm_head.explain(case, given), "fused")
    if name == "chunked":
        given = lm_head.column_major(given)
        if (explanation := lm_head.explain(case, given)).backend == "reference":
            raise NotOffered
        lm_head.check_schedule(explanation, "chunked")
    return partial(lm_head.step, case, function, given)


def _measure_head(
    case: Case, generator: torch.Generator, timer: _Timer, peers: Sequence[Contender], skip_reason: SkipReason
) -> Result:
    given, calls = lm_head.inputs(case, generator), dict[str, Callable[[], tuple[Tensor, ...]]]()

    def warm_up(contender: Contender) -> Measurement:
        function = contender.build(case)
        if contender.holds_logits and not _can_hold_logits(case):
            return Measurement(note="skipped: it would hold all the logits")
        call = _head_call(case, given, contender.name, function)
        call()
        calls[contender.name] = call
        return UNTIMED

    def check_then_time(name: str, truth: dict[str, Tensor]) -> Measurement:
        found, extra_bytes, peak_bytes = verify.run_with_peak_memory(calls[name], given.weight)
        errors = lm_head.errors(found, truth)
        error = max([errors[each] for each in lm_head.GRADIENTS if each in errors] or errors.values())
        finite = {each: seen for each, seen in errors.items() if math.isfinite(seen)}
        measurement = Measurement(None, verify.finite(error), extra_bytes, peak_bytes=peak_bytes, errors=finite)
        for each, seen in errors.items():
            if seen > lm_head.limit(each, case, name in OWN):
                note = f"wrong: error {seen:.2g} in {each}" if each in finite else verify.wrong(seen)
                return replace(measurement, note=note)
        return timer.enter(name, calls[name], measurement)

    measurements = _check_each(peers, skip_reason, warm_up)
    truth = lm_head.exact(case, given)
    for name in calls:
        with _noting_failure(measurements, name):
            measurements[name] = check_then_time(name, truth)
    del truth
    measurements["products"] = timer.enter("products", lm_head.products(case, given))
    if case.operation == IGNORING and not measurements["softfuse"].note:
        whole = partial(lm_head.step, case, SOFTFUSE.build(case), given._replace(target=given.every_target))
        measurements["none_ignored"] = timer.enter("none_ignored", whole)
    return _explained(case, partial(lm_head.explain, case, given), timer.complete(measurements))


def _check_each(
    peers: Sequence[Contender], skip_reason: SkipReason, check_then_time: Callable[[Contender], Measurement]
) -> dict[str, Measurement]:
    measurements = {}
    for contender in (SOFTFUSE, *peers):
        if reason := skip_reason(contender):
            measurements[contender.name] = Measurement(note=f"skipped: {reason}")
            continue
        with _noting_failure(measurements, contender.name):
            measurements[contender.name] = check_then_time(contender)
    return measurements


def _explained(case: Case, explain: Callable[[], softfuse.Explanation], measurements: dict[str, Measurement]) -> Result:
    with _noting_failure(measurements, "softfuse"):  # `explain` raises whatever the call does.
        return _result(case, explain(), measurements)
    return Result(case, "none", None, measurements)


def _result(case: Case, explanation: softfuse.Explanation, measurements: dict[str, Measurement]) -> Result:
    schedule = explanation.plan.kernel.schedule if explanation.plan else explanation.tiling or explanation.threading
    described = schedule or explanation.head
    return Result(case, explanation.backend, str(described) if described else None, measurements)


def _row_inputs(case: Case, generator: torch.Generator) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """The arguments of a row operation, and its upstream gradients if the case has a backward pass."""
    x = verify.logits(case.shape, generator).to(DTYPES[case.dtype])
    return (x, *fused.extra_inputs(case, generator)), _upstream(case, x, generator) if case.backward else ()


def _step(function: Function, inputs: Sequence[Tensor], upstream: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Runs `function` and returns its results, followed by the input's gradient if there are upstream gradients."""
    leaf = inputs[0].detach().requires_grad_() if upstream else inputs[0]
    returned = function(leaf, *inputs[1:])
    results = returned if isinstance(returned, tuple) else (returned,)
    if not upstream:
        return results
    return *(result.detach() for result in results), *torch.autograd.grad(results, leaf, upstream)


def _upstream(case: Case, x: Tensor, generator: torch.Generator) -> tuple[Tensor, ...]:
    """The upstream gradient of each result. For a loss it is 1, as in `loss.backward()`."""
    if case.operation in AVERAGED:
        return (x.new_ones((), dtype=torch.float32),)
    if case.operation == "token_logprobs":
        return torch.randn((2, *x.shape[:-1]), generator=generator, device=x.device).unbind()
    shape = x.select(case.dim, 0).shape if case.operation == "logsumexp" else x.shape
    return (torch.randn(shape, generator=generator, device=x.device, dtype=x.dtype),)


def _check_then_time(
    timer: _Timer, case: Case, inputs: Sequence[Tensor], upstream: Sequence[Tensor], contender: Contender
) -> Measurement:
    function, (x, *extra_inputs) = contender.build(case), inputs
    own = x.clone() if case.operation in LOSSES else x  # A loss may overwrite its logits.
    call = partial(_step, function, (own, *extra_inputs), upstream)
    call()
    own.copy_(x)
    found, extra_bytes, peak_bytes = verify.run_with_peak_memory(call, x)
    errors = verify.errors(case, inputs, upstream, found)
    # The error limits of the result and of the gradient. A peer's are wider, because it may round between steps.
    # A gradient's are wider, because it is computed from a rounded result.
    epsilon, of_result = torch.finfo(x.dtype).eps, torch.finfo(found[0].dtype).eps
    allowed = (of_result, 8 * epsilon) if contender is SOFTFUSE else (4 * epsilon, 16 * epsilon)
    del found
    error = verify.finite(errors[-1])
    if any(seen > max(limit, verify.FLOAT32_LIMIT) for seen, limit in zip(errors, allowed, strict=False)):
        return Measurement(error=error, note=verify.wrong(max(errors)))
    measurement = Measurement(None, error, extra_bytes, peak_bytes=peak_bytes)
    if case.operation in contender.uncaptured:
        timing.release_cached_memory(x.device)
        return replace(measurement, microseconds=timing.event_time(call, timing.REPLAYS))
    return timer.enter(contender.name, call, measurement)

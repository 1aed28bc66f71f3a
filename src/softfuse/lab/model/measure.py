"""Checks each contender's step against stock transformers, then times the steps in shuffled rounds."""

import contextlib
import gc
import math
import random
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from softfuse.lab import timing, verify
from softfuse.lab.model import contenders
from softfuse.lab.model.contenders import Contender
from softfuse.lab.model.generation import CompiledGeneration, Generation
from softfuse.lab.model.runs import STOCK, UNAVAILABLE, Case, Measurement, Result
from softfuse.lab.model.steps import Step
from softfuse.lab.model.training import Training

STEPS = {"training": Training, "packed": Training, "generate": Generation, "compiled": CompiledGeneration}
ROUNDS = {"training": 5, "packed": 3, "generate": 5, "compiled": 7}
CPU_ROUNDS = 3
LOSS_LIMITS = {torch.bfloat16: 2**-7, torch.float32: verify.FLOAT32_LIMIT}
TENSOR_LIMITS = {torch.bfloat16: 2**-3, torch.float32: verify.FLOAT32_LIMIT}
"""The error limits of gradients and logits. In bfloat16 both sides round in every layer, and drift some percent."""


class _Wrong(Exception):
    """A contender's result is not stock's."""


def measure(model: Any, case: Case) -> Result:
    gc.collect()  # The last case's optimizer and caches may be in reference cycles, and must not count in this peak.
    timing.release_cached_memory(model.device)
    step = STEPS[case.step](model, case)
    found = {contender.name: Measurement() for contender in step.contenders}
    result, models = Result(case, step.sdpa(), found), dict[str, Any]()

    @contextlib.contextmanager
    def dropping_on_error(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            found[name] = replace(found[name], wall_microseconds=[], peak_bytes=None, note=_note(error))
            models.pop(name, None)

    for contender in step.contenders:
        if contender.name != STOCK and STOCK not in models:
            found[contender.name].note = "skipped: there is no stock result to check it against"
            continue
        with dropping_on_error(contender.name):
            models[contender.name] = _checked(step, contender, found[contender.name], found[STOCK])
    if models:
        step.prepare()
    for name in list(models):
        with dropping_on_error(name):
            step(models[name])  # A warm-up.
    rounds = ROUNDS[case.step] if step.device.type == "cuda" else CPU_ROUNDS
    for _, _, name in timing.shuffled_rounds(models, rounds, random.Random(0)):
        if name in models:
            with dropping_on_error(name):
                _time(step, models[name], found[name])
    return result


def _note(error: Exception) -> str:
    if isinstance(error, contenders.Unavailable):
        return f"{UNAVAILABLE}{error}"
    return str(error) if isinstance(error, _Wrong) else verify.failed(error)


def _checked(step: Step, contender: Contender, found: Measurement, stock: Measurement) -> Any:
    """Returns the contender's model, if it passes the checks."""
    model = contenders.sharing_weights(step.model)
    if (report := contender.change(model)) is not None:
        step.check_report(contender, report)
    error, loss, found.note = step.check(contender, model)
    found.error, found.loss = (None if value is None else verify.finite(value) for value in (error, loss))
    if error is not None and error > TENSOR_LIMITS[model.dtype]:
        raise _Wrong(verify.wrong(error))
    if loss is not None and not math.isclose(loss, stock.loss or 0, rel_tol=LOSS_LIMITS[model.dtype]):
        raise _Wrong("wrong: the loss is not stock's")
    return model


def _time(step: Step, model: Any, found: Measurement) -> None:
    has_peak, compilations = step.device.type == "cuda" and not step.case.new_tokens, step.compilations()
    if has_peak:
        torch.cuda.reset_peak_memory_stats(step.device)
    seconds = timing.timed(partial(step, model), step.device)[1]
    if step.compilations() != compilations:
        raise RuntimeError("a timed turn compiled, or recorded a CUDA graph")
    found.wall_microseconds.append(seconds * 1e6 / (step.case.new_tokens or 1))
    if has_peak:
        found.peak_bytes = max(found.peak_bytes or 0, torch.cuda.max_memory_allocated(step.device))

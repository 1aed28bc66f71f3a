"""Checks each contender's step against stock transformers, then times the steps in shuffled rounds."""

import contextlib
import math
import random
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from softfuse.lab import accuracy, timing, verify
from softfuse.lab.model.runs import STOCK, Measurement, Result
from softfuse.lab.model.steps import UNMASKED, Contender, Decode, Step

ROUNDS = {"training": 7, "decode": 11}
STEPS_PER_TURN = {"training": 1, "decode": 3}
CPU_ROUNDS = 3
LOSS_LIMITS = {torch.bfloat16: 2**-7, torch.float32: verify.FLOAT32_LIMIT}
TENSOR_LIMITS = {torch.bfloat16: 2**-3, torch.float32: verify.FLOAT32_LIMIT}
"""The error limits of gradients and logits. In bfloat16 both sides round in every layer, and drift some percent."""


@contextlib.contextmanager
def _noting(found: Measurement, prefix: str = "") -> Iterator[None]:
    """Records an exception in the measurement's note, so that the other contenders are still measured."""
    try:
        yield
    except Exception as error:
        found.note = prefix + verify.failed(error)


def eager(step: Step) -> Result:
    found, on_gpu = _checked(step), step.device.type == "cuda"
    rounds, steps = (ROUNDS[step.case.step], STEPS_PER_TURN[step.case.step]) if on_gpu else (CPU_ROUNDS, 1)

    def turn() -> None:
        for _ in range(steps):
            step()

    def not_failed() -> list[Contender]:
        return [contender for contender in step.contenders if not found[contender.name].note]

    for contender in not_failed():  # This warm-up also allocates the optimizer's state, so every peak includes it.
        with _noting(found[contender.name]):
            step.choose(contender)
            step()
    for _, _, contender in timing.shuffled_rounds(not_failed(), rounds, random.Random(0)):
        own = found[contender.name]
        with _noting(own):
            step.choose(contender)
            if on_gpu:
                torch.cuda.reset_peak_memory_stats(step.device)
            own.wall_microseconds.append(timing.timed(turn, step.device)[1] * 1e6 / steps)
            if on_gpu and step.case.step == "training":
                own.peak_bytes = max(own.peak_bytes or 0, torch.cuda.max_memory_allocated(step.device))
    return Result(step.case, step.sdpa(), found)


def _checked(step: Step) -> dict[str, Measurement]:
    found = {contender.name: Measurement() for contender in step.contenders}
    for contender in step.contenders:
        own = found[contender.name]
        if found[STOCK].note:
            own.note = "skipped: there is no stock result to check it against"
            continue
        with _noting(own):
            step.choose(contender)
            loss, tensors = step.probe()
            own.loss = None if loss is None else verify.finite(loss)
            if contender.name == STOCK:
                stock_loss, stock_tensors = loss, tensors
            error = max(accuracy.norm_error(x, y.float()) for x, y in zip(tensors, stock_tensors, strict=True))
            own.error = None if contender.name == STOCK else verify.finite(error)
            if error > TENSOR_LIMITS[step.model.dtype]:
                own.note = verify.wrong(error)
            elif not math.isclose(loss or 0, stock_loss or 0, rel_tol=LOSS_LIMITS[step.model.dtype]):
                own.note = "wrong: the loss is not stock's"
    return found


def add_gpu_times(step: Decode, result: Result) -> None:
    """Replays the eager step's kernels from CUDA graphs. A failed capture can break later work, so call this last."""
    found, graphs = result.measurements, {}
    noting = partial(_noting, prefix="no GPU time: ")
    with timing.side_stream(step.device):
        for contender in step.contenders:
            if not found[contender.name].note:
                with noting(found[contender.name]):
                    graphs[contender.name] = _graph(step, contender)
        for _, _, name in timing.shuffled_rounds(graphs, ROUNDS["decode"], random.Random(0)):
            with noting(found[name]):
                found[name].gpu_microseconds.append(timing.event_time(graphs[name].replay, STEPS_PER_TURN["decode"]))


def _graph(step: Decode, contender: Contender) -> torch.cuda.CUDAGraph:
    # During a capture, transformers builds a mask that it omits in the eager step. With that mask, stock attention
    # would repeat the keys and values for each head and lose its fastest kernels, so use the variant without one.
    step.choose(contender, UNMASKED)
    expected = step()[0].float()
    logits: list[Tensor] = []
    graph = timing.captured(lambda: logits.append(step()[0]))
    graph.replay()
    if accuracy.norm_error(logits[0], expected) > TENSOR_LIMITS[step.model.dtype]:
        raise RuntimeError("the graph does not give the eager logits")
    return graph

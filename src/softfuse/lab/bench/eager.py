"""Times calls in turns without CUDA graphs, which cannot capture a call that waits for the GPU."""

import contextlib
import random
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch

from softfuse.lab import timing

BURSTS = timing.Pace(7, 30_000, 0.02)
"""Like `timing.BURSTS`, for calls of up to tens of milliseconds."""
LONG_MICROSECONDS = 60_000
"""A call that takes this long meets the GPU's power limit by itself, and its launch is a negligible part of it."""
LONG_ROUNDS = 3
DISTURBED = 1.1
"""A median that is this many times the best turn suggests that another process used the GPU."""

Samples = dict[str, list[float]]
Turn = Callable[[str], float]


def paced_times(
    calls: dict[str, timing.Call],
    device: torch.device,
    paces: Sequence[timing.Pace],
    guard: timing.Guard = contextlib.nullcontext,
) -> list[dict[str, float]]:
    """`timing.paced_times` for calls that are launched from Python. They must take longer than their launches do.

    If all calls are long, a turn is a single call whatever the pace. `guard(name)` surrounds each turn. If it swallows
    an error, that call is left out.
    """
    if device.type != "cuda":
        return timing.paced_times(calls, device, paces, guard)
    rng = random.Random(0)

    def take(turn: Turn, rounds: int, samples: Samples) -> Samples:
        for _, _, name in timing.shuffled_rounds(samples, rounds, rng):
            if name in samples:
                times = samples.pop(name)
                with guard(name):
                    samples[name] = [*times, turn(name)]
        return samples

    def medians(turn: Turn, rounds: int, samples: Samples) -> dict[str, float]:
        if any(statistics.median(times) > DISTURBED * min(times) for times in samples.values()):
            take(turn, rounds + 1, samples)
        return {name: statistics.median(times) for name, times in samples.items()}

    def single(name: str) -> float:
        return timing.timed(calls[name], device)[1] * 1e6

    def burst(pace: timing.Pace, name: str) -> float:
        time.sleep(pace.rest_seconds)
        return timing.event_time(calls[name], max(round(pace.turn_microseconds / first[name][0]) - 1, 1))

    first = take(single, 1, {name: [] for name in calls})
    if all(times[0] > LONG_MICROSECONDS for times in first.values()):
        return [medians(single, LONG_ROUNDS, take(single, LONG_ROUNDS - 1, first))] * len(paces)
    found: list[dict[str, float]] = []
    for pace in paces:
        turn, names = partial(burst, pace), found[-1] if found else first
        found.append(medians(turn, pace.rounds, take(turn, pace.rounds, {name: [] for name in names})))
    return [{name: times[name] for name in found[-1]} for times in found]

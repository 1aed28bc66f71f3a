"""The study at one row count: a pilot that tunes each variant, a check, then warm-cache and cold-cache rounds."""

import contextlib
import math
import random
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from softfuse.lab import occupancy, timing, verify
from softfuse.lab.study.runs import Entry, Method, SetUp
from softfuse.lab.study.samples import DECIMALS, Sample
from softfuse.lab.study.tiled import BLOCK_SIZES, CHUNK, DoesNotFit, Ready, Tiling
from softfuse.lab.study.variants import VARIANTS, Variant

PILOT_ROUNDS, PILOT_CALLS = 5, 8
MIN_TILE, MAX_TILES = 1024, 128
WORKING_COPIES = 80
"""The memory that a row count needs, in multiples of its input.

The pilot holds an output for each candidate tiling (two for the cuDNN variant), and the float64 check needs
temporaries.
"""


@dataclass(frozen=True)
class _Runner:
    """A variant with one kind of launch: ordinary, or graph replay."""

    rows: int
    variant: str
    tiling: Tiling | None
    launch: str
    call: timing.Call

    def sample(self, phase: str, number: int, turn: int, *times: float) -> Sample:
        tile, threads = (self.tiling.tile, self.tiling.threads) if self.tiling else (None, None)
        rounded = (round(time, DECIMALS) for time in times)
        return Sample(phase, self.rows, self.variant, tile, threads, self.launch, number, turn, *rounded)


def candidates(width: int) -> list[Tiling]:
    """The tilings that the pilot tries. A tile is a power of two or the whole row, with a chunk or more per thread."""
    tiles = [2**power for power in range(width.bit_length()) if max(MIN_TILE, width / MAX_TILES) <= 2**power < width]
    return [
        Tiling(tile, threads)
        for tile in (*tiles, width)
        for threads in BLOCK_SIZES
        if threads == BLOCK_SIZES[0] or threads * CHUNK <= tile
    ]


def at_row_count(
    rows: int, method: Method, device: torch.device, rng: random.Random, evict: timing.Call
) -> tuple[list[Entry], list[Sample]]:
    generator = torch.Generator(device).manual_seed(0)
    x = verify.logits((rows, method.width), generator)
    entries: list[Entry] = []
    runners: list[_Runner] = []
    samples: list[Sample] = []
    for variant in VARIANTS:
        entry = Entry(rows, variant.name, variant.family)
        try:
            if variant.tiled:
                pilot = list(_pilot(variant, x, rng))
                samples += pilot
                entry = replace(entry, tiling=_best(pilot))
            entry, calls = _make_ready(entry, variant, x, generator)
            runners += [_Runner(rows, variant.name, entry.tiling, launch, call) for launch, call in calls.items()]
        except DoesNotFit as refusal:
            entry = replace(entry, note=f"refuses: {refusal}")
        except Exception as failure:  # A peer may fail in any way, and the report should say so.
            entry = replace(entry, note=verify.failed(failure))
        entries.append(entry)

    for number, turn, runner in timing.shuffled_rounds(runners, method.rounds, rng):
        event = timing.event_interval(runner.call, method.calls, before=runner.call)
        enqueue, batch = timing.host_interval(runner.call, method.calls)
        _, one_call = timing.host_interval(runner.call, 1)
        samples.append(runner.sample("warm", number, turn, event, one_call, enqueue, batch))
    for number, turn, runner in timing.shuffled_rounds(runners, method.eviction_rounds, rng):
        samples.append(runner.sample("evicted", number, turn, timing.event_interval(runner.call, 1, before=evict)))
    return entries, samples


def _pilot(variant: Variant, x: Tensor, rng: random.Random) -> Iterator[Sample]:
    runners = []
    for tiling in candidates(x.shape[1]):
        with contextlib.suppress(DoesNotFit):
            runners.append(_Runner(len(x), variant.name, tiling, "ordinary", variant.make(x, tiling).call))
            runners[-1].call()
    if not runners:
        raise DoesNotFit("the tiles of one row are more than this GPU's shared memory holds")
    for number, turn, runner in timing.shuffled_rounds(runners, PILOT_ROUNDS, rng):
        yield runner.sample("pilot", number, turn, timing.event_interval(runner.call, PILOT_CALLS, before=runner.call))


def _best(pilot: list[Sample]) -> Tiling:
    times: dict[Tiling, list[float]] = {}
    for sample in pilot:
        times.setdefault(Tiling(sample.tile or 0, sample.threads or 0), []).append(sample.event)
    return min(times, key=lambda tiling: statistics.median(times[tiling]))


def _make_ready(
    entry: Entry, variant: Variant, x: Tensor, generator: torch.Generator
) -> tuple[Entry, dict[str, timing.Call]]:
    """Sets a variant up and checks it. Returns the updated entry, and a call for each kind of launch unless wrong."""
    # With the cache empty, the timed allocation really goes to the driver, and the timed capture has nothing to free.
    torch.cuda.empty_cache()
    ready: Ready = variant.make(x, entry.tiling) if entry.tiling else variant.make(x)
    entry = replace(entry, bytes=ready.bytes_moved)
    if ready.bytes_moved == 0:  # It launches nothing, so there is no graph.
        return entry, {"ordinary": ready.call}

    ready.call()
    results: list[Tensor] = []
    graph, capture = timing.timed(lambda: timing.captured(lambda: results.append(ready.call())), x.device)
    set_up = SetUp(ready.allocate_seconds, ready.compile_seconds, capture, timing.timed(graph.replay, x.device)[1])
    entry = replace(entry, set_up=set_up, kernels=occupancy.kernels_in(graph))

    def replay() -> Tensor:
        graph.replay()
        return results[-1]

    if variant.family != "control":
        error = max(_error(call, x, generator) for call in (ready.call, replay))
        entry = replace(entry, error=verify.finite(error))
        if error > verify.FLOAT32_LIMIT:
            return replace(entry, note=verify.wrong(error)), {}
    return entry, {"ordinary": ready.call, "graph": replay}


def _error(call: Callable[[], Tensor], x: Tensor, generator: torch.Generator) -> float:
    """The error on new input, with the output first set to NaN, so that a stale result cannot pass."""
    call().fill_(math.nan)
    x.copy_(verify.logits(x.shape, generator))
    return verify.matrix_error("rms_softmax", x, call())

"""The clocks that the commands share. Times are microseconds per call, unless a name says seconds."""

import contextlib
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch

Call = Callable[[], object]
T = TypeVar("T")

REPLAYS = 9
GRAPH_MICROSECONDS = 2000
"""A graph holds this much work, so that the cost of replaying it does not count."""
MAX_CALLS_PER_GRAPH = 100
WIPED_BYTES_PER_SECOND = 1e11
"""A capture hands cached memory back to the driver. For a while after that, the GPU has less bandwidth to give."""
HOLD_CYCLES = tuple(2**power for power in range(20, 31, 2))
"""From half a millisecond to half a second."""
MIN_EVICTION_BYTES = 256 * 2**20
WALL_ROUNDS = 11
TURN_SECONDS = 0.015
HOST_ROUNDS, HOST_CALLS = 41, 200

_FIRST_CALL = """
import sys, time, torch, softfuse
x = torch.randn(64, 50257, device=sys.argv[1], dtype=torch.bfloat16)
wait = torch.get_device_module(x.device).synchronize
wait(x.device)
start = time.perf_counter()
with softfuse.use_backend(x.device.type):
    softfuse.softmax(x)
wait(x.device)
print(time.perf_counter() - start)
"""


def device_time(call: Call, device: torch.device) -> float:
    return device_times({"only": call}, device)["only"]


def device_times(
    calls: dict[str, Call],
    device: torch.device,
    guard: Callable[[str], AbstractContextManager[object]] = contextlib.nullcontext,
) -> dict[str, float]:
    """Medians of calls that take turns. A GPU replays CUDA graphs, which leave out every contender's host time alike.

    `guard(name)` surrounds each capture. If it swallows an error, that call is left out.
    """
    if device.type != "cuda":
        return wall_times(calls)
    graphs: dict[str, tuple[torch.cuda.CUDAGraph, int]] = {}
    with side_stream(device):
        pool, pause = None, 0.0
        for name, call in calls.items():
            with guard(name):
                # No result is kept, so the graphs can share their memory. A failed capture spoils it.
                shared, pool = pool, None
                call()
                pause += _empty_cache(device)
                once = captured(call, pool=shared)
                count = max(1, min(round(GRAPH_MICROSECONDS / event_time(once.replay, 3)), MAX_CALLS_PER_GRAPH))
                graphs[name] = captured(call, count, once.pool()), count
                pool = once.pool()
        time.sleep(pause)
        samples: dict[str, list[float]] = {name: [] for name in graphs}
        for _, _, name in shuffled_rounds(graphs, REPLAYS, random.Random(0)):
            graph, count = graphs[name]
            samples[name].append(event_time(graph.replay, 1) / count)
    return {name: statistics.median(times) for name, times in samples.items()}


def give_back_memory(device: torch.device) -> None:
    """Frees what torch has cached, and waits until that no longer costs bandwidth."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        time.sleep(_empty_cache(device))


def _empty_cache(device: torch.device) -> float:
    """Returns the seconds for which that costs bandwidth."""
    reserved = torch.cuda.memory_reserved(device)
    torch.cuda.empty_cache()
    return (reserved - torch.cuda.memory_reserved(device)) / WIPED_BYTES_PER_SECOND


def wall_times(calls: dict[str, Call]) -> dict[str, float]:
    """Medians, on a CPU. Its speed drifts with whatever else it runs, so the calls take many short turns."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _, _, name in shuffled_rounds(calls, WALL_ROUNDS, random.Random(0)):
        turn: list[float] = []
        end = time.perf_counter() + TURN_SECONDS
        while not turn or time.perf_counter() < end:
            start = time.perf_counter()
            calls[name]()
            turn.append(time.perf_counter() - start)
        samples[name].append(statistics.median(turn))
    return {name: statistics.median(times) * 1e6 for name, times in samples.items()}


def copying(x: torch.Tensor) -> Call:
    """One read and one write of x. `Tensor.copy_` is slower at some sizes, and would flatter a kernel."""
    return lambda: torch.neg(x)


def copy_time(x: torch.Tensor) -> float:
    return device_time(copying(x), x.device)


def event_time(call: Call, repeats: int) -> float:
    """A median, for calls that keep the GPU busier than the host. One more call goes first, to fill the queue."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for event in events:
        call()
        event.record()
    events[-1].synchronize()
    return 1000 * statistics.median(float(events[i].elapsed_time(events[i + 1])) for i in range(repeats))


def event_interval(call: Call, calls: int, before: Call) -> float:
    """One sample, between two events. The GPU spins until all is enqueued, so it never waits for the host."""
    held, start, end = (torch.cuda.Event(enable_timing=True) for _ in range(3))
    for cycles in HOLD_CYCLES:
        torch.cuda._sleep(cycles)
        held.record()
        before()
        start.record()
        for _ in range(calls):
            call()
        end.record()
        in_time = not held.query()
        end.synchronize()
        if in_time:
            return 1000 * float(start.elapsed_time(end)) / calls
    raise RuntimeError("launches do not run ahead of the GPU, so its time cannot be told from the host's")


def host_interval(call: Call, calls: int) -> tuple[float, float]:
    """One sample, from an idle GPU: until the calls have returned, and until their work is done."""
    wait = torch.cuda.current_stream().synchronize
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    returned = time.perf_counter()
    wait()
    done = time.perf_counter()
    return (returned - start) / calls * 1e6, (done - start) / calls * 1e6


def shuffled_rounds(items: Iterable[T], rounds: int, chance: random.Random) -> Iterator[tuple[int, int, T]]:
    """(round, turn, item). Each item has one turn in each round, so drift in clock speed meets all alike."""
    order = list(items)
    for number in range(rounds):
        chance.shuffle(order)
        for turn, item in enumerate(order):
            yield number, turn, item


def host_times(calls: dict[str, Call], calls_per_round: int = HOST_CALLS) -> dict[str, float]:
    """Medians of how long each call keeps Python waiting."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _, _, name in shuffled_rounds(calls, HOST_ROUNDS, random.Random(0)):
        samples[name].append(host_interval(calls[name], calls_per_round)[0])
    return {name: statistics.median(times) for name, times in samples.items()}


def timed(call: Callable[[], T], device: torch.device) -> tuple[T, float]:
    """For what happens once: its result, and the seconds until its work is done."""
    wait = torch.cuda.current_stream(device).synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    result = call()
    wait()
    return result, time.perf_counter() - start


def first_call_seconds(device: torch.device) -> tuple[float, float]:
    """In a new process: with softfuse's cache empty, and then with what that left in it. The driver's is turned off."""
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | {"SOFTFUSE_CACHE_DIR": empty, "CUDA_CACHE_DISABLE": "1"}
        command = [sys.executable, "-c", _FIRST_CALL, str(device)]
        cold, cached = (float(subprocess.check_output(command, env=environment, text=True)) for _ in range(2))
        return cold, cached


def evictor(device: torch.device, size: int) -> Call:
    """Pushes all else out of the L2 cache. It only reads: dirty lines would be written back at the next call's cost."""
    return torch.randn(size // 4, device=device).sum


@contextlib.contextmanager
def side_stream(device: torch.device) -> Iterator[None]:
    """The default stream cannot be captured."""
    stream = torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        yield


def captured(call: Call, times: int = 1, pool: Any = None) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph, pool, stream=torch.cuda.current_stream()):
        for _ in range(times):
            call()
    graph.instantiate()
    return graph

"""The timers that the commands share. Times are microseconds per call, unless a name says seconds."""

import contextlib
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

import torch

from softfuse.core import private

Call = Callable[[], object]
Guard = Callable[[str], AbstractContextManager[object]]
T = TypeVar("T")

REPLAYS = 9
GRAPH_MICROSECONDS = 2000
"""A CUDA graph repeats its call for about this long, so that the cost of launching the graph is negligible."""
MAX_CALLS_PER_GRAPH = 100
WIPED_BYTES_PER_SECOND = 1e11
"""Sets the pause after memory is freed: one second for this many bytes.

A graph capture returns torch's cached memory to the driver. For a while afterwards, kernels get less bandwidth.
"""
SPIN_CYCLES = tuple(2**power for power in range(20, 31, 2))
"""The spin times that `event_interval` tries, in GPU cycles: from half a millisecond to half a second."""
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
_FIRST_ATTENTION = """
import sys, time, torch, softfuse
device, backend, backward = sys.argv[1], sys.argv[2], sys.argv[3] == "True"
*inputs, upstream = (torch.randn(1, 4, 1024, 128, device=device, dtype=torch.bfloat16) for _ in range(4))
if backward:
    inputs = [x.requires_grad_() for x in inputs]
    torch.autograd.grad(2 * inputs[0], inputs[0], upstream)  # Autograd's own first call imports much of torch.
wait = torch.get_device_module(upstream.device).synchronize
wait(upstream.device)
start = time.perf_counter()
with softfuse.use_backend(backend):
    output = softfuse.attention(*inputs, is_causal=True)
    if backward:
        torch.autograd.grad(output, inputs, upstream)
wait(upstream.device)
print(time.perf_counter() - start)
"""


class Pace(NamedTuple):
    """How calls take turns on a GPU. A turn replays a call's graph at least twice, and the first replay is untimed."""

    rounds: int
    turn_microseconds: float = 0
    rest_seconds: float = 0
    """For how long the GPU idles before each turn."""


BRIEF = Pace(REPLAYS)
BURSTS = Pace(5, 15_000, 0.02)
"""For calls that draw so much power that a GPU would lower its clock without the rests."""
SUSTAINED = Pace(3, 120_000)
"""Back to back, for long enough that a GPU meets its power limit."""


class _Graph(NamedTuple):
    replay: Call
    calls: int
    microseconds: float
    """An estimate of the time of a replay."""


def device_time(call: Call, device: torch.device) -> float:
    return device_times({"only": call}, device)["only"]


def device_times(
    calls: dict[str, Call], device: torch.device, guard: Guard = contextlib.nullcontext
) -> dict[str, float]:
    """`paced_times` in brief turns."""
    return paced_times(calls, device, [BRIEF], guard)[0]


def paced_times(
    calls: dict[str, Call], device: torch.device, paces: Sequence[Pace], guard: Guard = contextlib.nullcontext
) -> list[dict[str, float]]:
    """For each pace, the median time of each call, measured in interleaved rounds. A CPU has a pace of its own.

    On a GPU the calls are replayed from CUDA graphs, which are captured once for all the paces, so no call's host time
    counts. The context manager `guard(name)` surrounds each capture. If it swallows an error, that call is left out.
    """
    if device.type != "cuda":
        return [wall_times(calls) for _ in paces]
    with side_stream(device):
        graphs = _capture_each(calls, device, guard)
        return [_in_turns(graphs, pace) for pace in paces]


def _capture_each(calls: dict[str, Call], device: torch.device, guard: Guard) -> dict[str, _Graph]:
    graphs: dict[str, _Graph] = {}
    pool, pause = None, 0.0
    for name, call in calls.items():
        with guard(name):
            # No result is kept, so the graphs can share a memory pool. A failed capture makes the pool unusable, so it
            # is passed on only after a success.
            shared, pool = pool, None
            call()
            pause += _empty_cache(device)
            once = captured(call, pool=shared)
            estimate = event_time(once.replay, 3)
            count = max(1, min(round(GRAPH_MICROSECONDS / estimate), MAX_CALLS_PER_GRAPH))
            graphs[name] = _Graph(captured(call, count, once.pool()).replay, count, count * estimate)
            pool = once.pool()
    time.sleep(pause)
    return graphs


def _in_turns(graphs: dict[str, _Graph], pace: Pace) -> dict[str, float]:
    """A turn's time is the median of its replays, so another process's short use of the GPU does not change it."""
    samples: dict[str, list[float]] = {name: [] for name in graphs}
    for _, _, name in shuffled_rounds(graphs, pace.rounds, random.Random(0)):
        graph = graphs[name]
        if pace.rest_seconds:
            time.sleep(pace.rest_seconds)
        timed_replays = max(round(pace.turn_microseconds / graph.microseconds) - 1, 1)
        samples[name].append(event_time(graph.replay, timed_replays) / graph.calls)
    return {name: statistics.median(times) for name, times in samples.items()}


def release_cached_memory(device: torch.device) -> None:
    """Empties torch's allocator cache, and waits until the GPU has its full bandwidth again."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        time.sleep(_empty_cache(device))


def _empty_cache(device: torch.device) -> float:
    """Empties torch's allocator cache, and returns for how many seconds the GPU will have less bandwidth."""
    reserved = torch.cuda.memory_reserved(device)
    torch.cuda.empty_cache()
    return (reserved - torch.cuda.memory_reserved(device)) / WIPED_BYTES_PER_SECOND


def wall_times(calls: dict[str, Call]) -> dict[str, float]:
    """The median wall time of each call. A CPU's speed drifts with its load, so the calls take many short turns."""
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
    """The copy baseline: one read and one write of x. It avoids `Tensor.copy_`, which is slower at some sizes."""
    return lambda: torch.neg(x)


def copy_time(x: torch.Tensor) -> float:
    return device_time(copying(x), x.device)


def event_time(call: Call, repeats: int) -> float:
    """The median time between CUDA events, for a call whose GPU time exceeds its host time.

    One extra call goes first, to fill the launch queue.
    """
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for event in events:
        call()
        event.record()
    events[-1].synchronize()
    return 1000 * statistics.median(float(events[i].elapsed_time(events[i + 1])) for i in range(repeats))


def event_interval(call: Call, calls: int, before: Call) -> float:
    """One sample of the GPU time per call, between two CUDA events. `before` runs first, and is not timed.

    The GPU spins until every launch is enqueued, so it never waits for the host.
    """
    held, start, end = (torch.cuda.Event(enable_timing=True) for _ in range(3))
    for cycles in SPIN_CYCLES:
        private.spin_gpu(cycles)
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
    """One sample of two host times per call, from an idle GPU: until the calls return, and until the GPU finishes."""
    wait = torch.cuda.current_stream().synchronize
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    returned = time.perf_counter()
    wait()
    done = time.perf_counter()
    return (returned - start) / calls * 1e6, (done - start) / calls * 1e6


def shuffled_rounds(items: Iterable[T], rounds: int, rng: random.Random) -> Iterator[tuple[int, int, T]]:
    """Yields (round, turn, item). Each item has one turn per round, so that clock drift affects all items equally."""
    order = list(items)
    for number in range(rounds):
        rng.shuffle(order)
        for turn, item in enumerate(order):
            yield number, turn, item


def host_times(calls: dict[str, Call], calls_per_round: int = HOST_CALLS) -> dict[str, float]:
    """The median host time of each call: how long it takes to return, without waiting for the GPU."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _, _, name in shuffled_rounds(calls, HOST_ROUNDS, random.Random(0)):
        samples[name].append(host_interval(calls[name], calls_per_round)[0])
    return {name: statistics.median(times) for name, times in samples.items()}


def timed(call: Callable[[], T], device: torch.device) -> tuple[T, float]:
    """Runs a call once, and returns its result and the seconds until its work on the device is done."""
    wait = torch.cuda.current_stream(device).synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    result = call()
    wait()
    return result, time.perf_counter() - start


def first_call_seconds(device: torch.device) -> tuple[float, float]:
    """The time of the first softmax in a new process: with softfuse's kernel cache empty, and then with it filled.

    The CUDA driver's own cache is turned off for both.
    """
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | {"SOFTFUSE_CACHE_DIR": empty, "CUDA_CACHE_DISABLE": "1"}
        command = [sys.executable, "-c", _FIRST_CALL, str(device)]
        cold, cached = (float(subprocess.check_output(command, env=environment, text=True)) for _ in range(2))
        return cold, cached


def first_attention_seconds(device: torch.device, backend: str, backward: bool, c_compiler: bool) -> float:
    """The time of the first attention in a new process, with softfuse's, Triton's and the driver's caches all cold.

    If the backend cannot serve the call, this raises `ChildProcessError` with the reason.
    """
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | {"SOFTFUSE_CACHE_DIR": empty, "TRITON_CACHE_DIR": empty, "CUDA_CACHE_DISABLE": "1"}
        if not c_compiler:
            environment |= dict.fromkeys(("CC", "CXX"), os.path.join(empty, "no-compiler"))
        command = [sys.executable, "-c", _FIRST_ATTENTION, str(device), backend, str(backward)]
        done = subprocess.run(command, env=environment, text=True, capture_output=True)
    if done.returncode:
        raise ChildProcessError(done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}")
    return float(done.stdout.split()[-1])


def evictor(device: torch.device, size: int) -> Call:
    """A call that evicts everything else from the L2 cache, by reading `size` bytes.

    It does not write, because dirty lines would be written back during the next call, and add to its time.
    """
    return torch.randn(size // 4, device=device).sum


@contextlib.contextmanager
def side_stream(device: torch.device) -> Iterator[None]:
    """Switches to a new stream, because a CUDA graph cannot capture the default one."""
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

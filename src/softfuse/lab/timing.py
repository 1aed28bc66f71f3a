"""Clocks. Every time is a median, in microseconds per call."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import torch

Call = Callable[[], object]

REPLAYS = 9
GRAPH_MICROSECONDS = 2000
"""A graph holds this much work, so that the cost of replaying it does not count."""
MAX_CALLS_PER_GRAPH = 100

_FIRST_CALL = """
import sys, time, torch, softfuse
x = torch.randn(64, 50257, device=sys.argv[1], dtype=torch.bfloat16)
torch.cuda.synchronize(x.device)
start = time.perf_counter()
with softfuse.use_backend("cuda"):
    softfuse.softmax(x)
torch.cuda.synchronize(x.device)
print(time.perf_counter() - start)
"""


def device_time(call: Call, device: torch.device) -> float:
    """On a GPU this replays a CUDA graph, which leaves out every contender's host time alike."""
    if device.type != "cuda":
        return _wall_time(call)
    stream = torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        call()
        estimate = event_time(_captured(call, 1).replay, 3)
        calls = max(1, min(round(GRAPH_MICROSECONDS / estimate), MAX_CALLS_PER_GRAPH))
        return event_time(_captured(call, calls).replay, REPLAYS) / calls


def event_time(call: Call, repeats: int) -> float:
    """For calls that keep the GPU busier than the host. One more call goes first, to fill the queue."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for event in events:
        call()
        event.record()
    events[-1].synchronize()
    return 1000 * statistics.median(float(events[i].elapsed_time(events[i + 1])) for i in range(repeats))


def host_times(calls: dict[str, Call], rounds: int = 41, per_round: int = 200) -> dict[str, float]:
    """How long each call keeps Python waiting. They take turns, so a change of clock speed meets all alike."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(per_round):
                call()
            samples[name].append((time.perf_counter() - start) / per_round * 1e6)
    return {name: statistics.median(times) for name, times in samples.items()}


def first_call_seconds(device: torch.device) -> float:
    """In a new process, with softfuse's cache empty and the driver's turned off."""
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | {"SOFTFUSE_CACHE_DIR": empty, "CUDA_CACHE_DISABLE": "1"}
        command = [sys.executable, "-c", _FIRST_CALL, str(device)]
        return float(subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout)


def _captured(call: Call, times: int) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for _ in range(times):
            call()
    return graph


def _wall_time(call: Call, seconds: float = 0.2) -> float:
    samples: list[float] = []
    while len(samples) < 3 or (sum(samples) < seconds and len(samples) < 1000):
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples) * 1e6

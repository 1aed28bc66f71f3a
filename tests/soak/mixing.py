"""A process in which four threads make the catalogue's calls in random order, beside a running matrix product."""

import argparse
import collections
import contextlib
import ctypes
import gc
import random
import resource
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from soak.catalogue import Call
from soak.children import progress, report
from soak.once import recording

THREADS = 4
BURST = 100
PAUSE_CYCLES = 40_000_000
CYCLE = ((0, True), (1, False), (0, False), (1, True), (0, False), (1, False))
"""Which input each call of a cycle takes, and whether a backward pass follows. Without one, it skips autograd."""
INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Solo:
    """A call's expected results for two values of its first argument, computed on an otherwise idle device."""

    def __init__(self, label, device):
        progress()
        self.call = Call(label, device)
        self.inputs = [next(iter(call.arguments.values())) for call in (self.call, Call(label, device, seed=1))]
        self.call.checked()
        self.bits = {
            (which, backward): [x.view(INTEGERS[x.itemsize]) for x in self.call(self.inputs[which], backward)]
            for which, backward in CYCLE
        }
        assert not all(map(torch.equal, self.bits[0, False], self.bits[1, False])), f"{label} hides a stale input"


class Repeat:
    """One thread's own input for a call, and how often each value of its results has been wrong."""

    def __init__(self, solo):
        self.solo, self.count = solo, 0
        self.input = torch.empty_like(solo.inputs[0])
        self.wrong = [torch.zeros_like(x, dtype=torch.int32) for x in solo.bits[0, True]]

    def __call__(self):
        """One kernel changes the input just before the call, and one reads the results just after. Nothing syncs."""
        which, backward = step = CYCLE[self.count % len(CYCLE)]
        self.count += 1
        torch.mul(self.solo.inputs[which], 1, out=self.input)
        results = self.solo.call(self.input, backward)
        for i, (result, expected) in enumerate(zip(results, self.solo.bits[step], strict=True)):
            self.wrong[i].add_(result.view(expected.dtype) != expected)


class Worker:
    def __init__(self, seed, solos, device):
        self.chance, self.repeats = random.Random(seed), [Repeat(solo) for solo in solos]
        # At the same priority as the matrix product, a large cluster might wait long for enough free SMs.
        self.stream = torch.cuda.Stream(priority=-1) if device.type == "cuda" else None

    def __call__(self, start, calls):
        start.wait()
        order = []
        with torch.cuda.stream(self.stream) if self.stream is not None else contextlib.nullcontext():
            for i in range(calls):
                if i % BURST == 0:
                    progress()
                    if self.stream is not None:
                        torch.cuda._sleep(PAUSE_CYCLES)  # Calls queue up behind this, and then run back to back.
                order = order or self.chance.sample(self.repeats, len(self.repeats))
                order.pop()()


class Product:
    """Background load. On a GPU it is a graph of many short matmuls, which leave gaps and cost no host time."""

    def __init__(self, device):
        size, dtype = (2048, torch.bfloat16) if device.type == "cuda" else (256, torch.float32)
        self.matrix = torch.randn(size, size).to(device, dtype)
        self.result, self.rounds, self.graph = self.matrix @ self.matrix, 0, None
        if device.type == "cuda":
            self.stream, self.graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                for _ in range(200):
                    self.multiply()

    def multiply(self):
        torch.mm(self.matrix, self.matrix, out=self.result)

    def __call__(self):
        self.rounds += 1
        if self.graph is None:
            return self.multiply()
        earlier = self.stream.record_event()
        with torch.cuda.stream(self.stream):
            self.graph.replay()
        earlier.synchronize()  # One round is always in the queue.


def synchronise(device):
    if device.type == "cuda":
        torch.cuda.synchronize()


def memory(device):
    gc.collect()
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
    on_gpu = device.type == "cuda"
    return {
        "allocated": torch.cuda.memory_allocated() if on_gpu else 0,
        "reserved": torch.cuda.memory_reserved() if on_gpu else 0,
        "resident": int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize(),
        "objects": sys.getallocatedblocks(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", type=torch.device)
    parser.add_argument("calls", type=int)
    parser.add_argument("labels", nargs="+")
    options = parser.parse_args()
    device, times = options.device, [time.monotonic()]
    torch.set_num_threads(2)
    with recording() as seen:
        solos = [Solo(label, device) for label in options.labels]
    workers, product = [Worker(seed, solos, device) for seed in range(THREADS)], Product(device)
    repeats = [repeat for worker in workers for repeat in worker.repeats]
    synchronise(device)

    def mix(pool, calls):
        times.append(time.monotonic())
        start = threading.Barrier(THREADS)
        running = [pool.submit(worker, start, calls // THREADS) for worker in workers]
        while not all(each.done() for each in running):
            product()
        for each in running:
            each.result()
        synchronise(device)
        return memory(device), sum(repeat.count for repeat in repeats), product.rounds

    with ThreadPoolExecutor(THREADS) as pool:
        before, warm_calls, warm_rounds = mix(pool, max(options.calls // 50, len(CYCLE) * len(repeats)))
        after, calls, rounds = mix(pool, options.calls)
    wrong = collections.Counter()
    for repeat in repeats:
        wrong[repeat.solo.call.label] += sum(int(each.sum()) for each in repeat.wrong)
    report(
        calls=calls - warm_calls,
        products=rounds - warm_rounds,
        wrong=+wrong,
        growth={name: after[name] - before[name] for name in before},
        seconds={"solo": round(times[1] - times[0], 1), "mixed": round(time.monotonic() - times[2], 1)},
        **seen,
    )


if __name__ == "__main__":
    main()

"""The worker processes of `bench --jobs`. They compile in parallel, and share a lock to use the GPU one at a time."""

import gc
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Generator, Hashable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from multiprocessing.connection import Connection
from multiprocessing.sharedctypes import Synchronized
from multiprocessing.synchronize import Lock

import torch

from softfuse.core import private
from softfuse.lab import timing
from softfuse.lab.bench import measure
from softfuse.lab.bench.cases import DECODE, HEAD, HEAD_LOSSES, PREFILL, SAMPLING, SERVING, Case
from softfuse.lab.bench.contenders import PEERS, SOFTFUSE, Contender, Function
from softfuse.lab.bench.runs import Result

HELD_COPIES = 4
"""The memory that a worker keeps while it compiles, in multiples of its case's input."""

REHEARSED_FIRST = (*HEAD, *DECODE, *SERVING)
"""The operations whose cases a worker all rehearses before it measures any. Meanwhile no worker times anything.

A rehearsal of an LM head takes much of the GPU, and the times of a paged cache are short and easily disturbed.
"""
POLL_SECONDS = 0.05

_gpu_lock: Lock
_rehearsing: "Synchronized[int]"
"""How many workers are rehearsing a case of `REHEARSED_FIRST`."""
_device: torch.device


def measure_cases(
    cases: Sequence[Case], device: torch.device, peers: Sequence[Contender], jobs: int, sustained: bool = False
) -> Generator[Result, None, None]:
    """Measures the cases in `jobs` processes, and yields the results in the order of the cases."""
    context, names = multiprocessing.get_context("spawn"), [peer.name for peer in peers]
    groups = [list(group) for _, group in itertools.groupby(cases, _kernels)]
    lifeline, held = context.Pipe(duplex=False)
    shared = (context.Lock(), context.Value("i"), device, lifeline)
    # Workers exit when this pipe closes. Leaving the block in any way closes it first, so that no worker keeps
    # running, or waits forever for the lock.
    with lifeline, ProcessPoolExecutor(jobs, context, _start, shared) as pool, held:
        futures = [pool.submit(_measure_group, group, names, sustained) for group in groups]
        try:
            for future in futures:
                yield from future.result()
        except BrokenProcessPool:
            raise ChildProcessError("a process of --jobs died, perhaps out of memory; try fewer") from None
        except torch.OutOfMemoryError:
            raise ChildProcessError("a process of --jobs ran out of GPU memory; try fewer") from None
        finally:
            if all(future.done() for future in futures):
                pool.shutdown()


def _kernels(case: Case) -> Hashable:
    """Cases with the same value need mostly the same kernels. If they are adjacent, one worker compiles for all."""
    if case.operation in (*PREFILL, *DECODE, *SERVING):
        return case.operation, case.shape[-1], case.dtype, case.backward
    if case.operation in HEAD:
        return case.operation in HEAD_LOSSES, case.shape[1:], case.dtype
    return _two_rows(case) or case


def _two_rows(case: Case) -> Case | None:
    """For a row operation on a matrix, a two-row case that needs mostly the same kernels."""
    return replace(case, shape=(2, case.shape[1])) if case.is_matrix and case.operation not in SAMPLING else None


def _start(lock: Lock, rehearsing: "Synchronized[int]", device: torch.device, lifeline: Connection) -> None:
    global _gpu_lock, _rehearsing, _device
    _gpu_lock, _rehearsing, _device = lock, rehearsing, device

    def end_with_the_parent() -> None:
        lifeline.poll(None)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_the_parent, daemon=True).start()
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    sys.stdout = sys.stderr
    torch.set_num_threads(1)
    if device.type == "cuda":
        torch.cuda.set_device(device)


def _measure_group(cases: Sequence[Case], names: Sequence[str], sustained: bool) -> list[Result]:
    """Cases other than attention, the LM head and those with a two-row case compile under the lock."""
    peers = [peer for peer in PEERS if peer.name in names]
    if small := _two_rows(cases[0]):
        peers = _all_precompiled(peers, small)
    early = {}
    if cases[0].operation in REHEARSED_FIRST:
        # An LM head's tensors are too large to hold while another worker has the GPU. So torch.compile is rehearsed
        # with the other peers, and does not release the lock in the middle of a case.
        early = _all_rehearsed(peers, cases)
    else:
        peers = [_compiling_unlocked(peer) if peer.name == "compile" else peer for peer in peers]
    results = []
    for case in cases:
        ready = _rehearsed(peers, case) if case.operation in PREFILL else early.pop(case, peers)
        _acquire_gpu()
        try:
            results.append(measure.measure(case, _device, ready, lambda _: None, sustained))
        finally:
            del ready  # A peer's kept error now has a traceback, which holds the case's tensors.
            _release_gpu(case)
    return results


def _all_rehearsed(peers: Sequence[Contender], cases: Sequence[Case]) -> dict[Case, list[Contender]]:
    """The peers for each case. Other workers may rehearse at the same time."""
    with _gpu_lock, _rehearsing.get_lock():
        _rehearsing.value += 1
    try:
        return {case: _rehearsed(peers, case) for case in cases}
    finally:
        with _rehearsing.get_lock():
            _rehearsing.value -= 1


def _rehearsed(peers: Sequence[Contender], case: Case) -> list[Contender]:
    """Precompiles on the whole case. No smaller one would do, as cuDNN and Liger build a plan for each shape."""
    ready = _all_precompiled(peers, case)
    _release_memory(case)
    return ready


def _acquire_gpu() -> None:
    """Waits without the lock while others rehearse, so that a worker that starts late can rehearse beside them."""
    _gpu_lock.acquire()
    while _rehearsing.value:
        _gpu_lock.release()
        time.sleep(POLL_SECONDS)
        _gpu_lock.acquire()


def _release_memory(case: Case | None) -> None:
    if case and case.operation in HEAD:  # Gigabytes may hang on a cycle of references, and collecting is slow.
        gc.collect()
    timing.release_cached_memory(_device)


def _release_gpu(case: Case | None = None) -> None:
    try:
        _release_memory(case)
    finally:
        _gpu_lock.release()


def _all_precompiled(peers: Sequence[Contender], case: Case) -> list[Contender]:
    """Precompiles softfuse and the peers, and returns the peers."""
    _precompiled(SOFTFUSE, case)
    return [
        peer if peer.name == "compile" and case.operation not in HEAD else _precompiled(peer, case) for peer in peers
    ]


def _precompiled(contender: Contender, trial: Case) -> Contender:
    """Compiles a contender's kernels by running the case `trial` once, without the lock.

    If that fails, the contender that is returned raises the same error for every case.
    """
    try:
        measure.run_once(trial, _device, contender)
    except torch.OutOfMemoryError:
        pass  # The other workers may be holding the memory.
    except Exception as error:
        failure = error.with_traceback(None)

        def fail(case: Case) -> Function:
            raise failure.with_traceback(None)

        return replace(contender, build=fail)
    return contender


def _compiling_unlocked(contender: Contender) -> Contender:
    """Wraps the torch.compile contender so that it releases the GPU lock while it compiles.

    It cannot be precompiled, as it needs the real shape. It autotunes its kernels on their first run, which holds the
    lock again.
    """

    def build(case: Case) -> Function:
        try:
            _release_gpu()
            function = contender.build(case)  # This resets Dynamo, which removes the callbacks of earlier cases.
        finally:
            _acquire_gpu()
        private.on_compilation(lambda _: _release_gpu(), lambda _: _acquire_gpu())
        return function

    return replace(contender, build=build)

"""A long benchmark in several processes. They compile side by side, and take turns to use the GPU."""

import itertools
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Generator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Lock

import torch

from softfuse.lab import timing
from softfuse.lab.bench import measure as bench
from softfuse.lab.bench.cases import SAMPLING, Case
from softfuse.lab.bench.contenders import PEERS, SOFTFUSE, Contender, Function
from softfuse.lab.bench.runs import Result

HELD_COPIES = 4
"""Of its input, which a process keeps while it compiles."""

_turn: Lock
_device: torch.device


def measure(
    cases: Sequence[Case], device: torch.device, peers: Sequence[Contender], jobs: int
) -> Generator[Result, None, None]:
    """In the order of the cases."""
    context, names = multiprocessing.get_context("spawn"), [peer.name for peer in peers]
    groups = [list(group) for _, group in itertools.groupby(cases, lambda case: _two_rows(case) or case)]
    lifeline, held = context.Pipe(duplex=False)
    # Leaving in any way closes the lifeline first, so that no worker goes on, or waits for a turn that never comes.
    with lifeline, ProcessPoolExecutor(jobs, context, _start, (context.Lock(), device, lifeline)) as pool, held:
        futures = [pool.submit(_measure_group, group, names) for group in groups]
        try:
            for future in futures:
                yield from future.result()
        except BrokenProcessPool:
            raise ChildProcessError("a process of --jobs died, perhaps for want of memory; try fewer") from None
        finally:
            if all(future.done() for future in futures):
                pool.shutdown()


def _two_rows(case: Case) -> Case | None:
    """A small case that needs mostly the same kernels, if there is one. Any other is compiled in turn."""
    return replace(case, shape=(2, case.shape[1])) if case.is_matrix and case.operation not in SAMPLING else None


def _start(turn: Lock, device: torch.device, lifeline: Connection) -> None:
    global _turn, _device
    _turn, _device = turn, device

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


def _measure_group(cases: Sequence[Case], names: Sequence[str]) -> list[Result]:
    peers = [peer for peer in PEERS if peer.name in names]
    if small := _two_rows(cases[0]):
        _rehearsed(SOFTFUSE, small)
        peers = [_rehearsed(peer, small) if peer.name != "compile" else peer for peer in peers]
    peers = [_compiling_out_of_turn(peer) if peer.name == "compile" else peer for peer in peers]
    results = []
    for case in cases:
        _turn.acquire()
        try:
            results.append(bench.measure(case, _device, peers, lambda _: None))
        finally:
            _end_turn()
    return results


def _end_turn() -> None:
    try:
        timing.give_back_memory(_device)
    finally:
        _turn.release()


def _rehearsed(contender: Contender, small: Case) -> Contender:
    """Compiles its kernels. If it fails on two rows, that failure stands for every row count."""
    try:
        bench.run_once(small, _device, contender)
    except torch.OutOfMemoryError:
        pass  # That may be the other processes' doing.
    except Exception as error:
        failure = error.with_traceback(None)

        def fail(case: Case) -> Function:
            raise failure.with_traceback(None)

        return replace(contender, build=fail)
    return contender


def _compiling_out_of_turn(contender: Contender) -> Contender:
    """torch.compile needs the real shape. It tunes its kernels on their first run, which is in turn again."""

    def build(case: Case) -> Function:
        try:
            _end_turn()
            function = contender.build(case)  # This drops earlier callbacks.
        finally:
            _turn.acquire()
        torch._dynamo.callback_handler.register_start_callback(lambda _: _end_turn())
        torch._dynamo.callback_handler.register_end_callback(lambda _: _turn.acquire())
        return function

    return replace(contender, build=build)

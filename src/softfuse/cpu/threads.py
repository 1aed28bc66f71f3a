"""Runs a routine on torch's intra-op thread pool.

`torch.set_num_threads` sizes that pool. Its threads often still spin after the last operation, so a second pool would
compete with them for the cores. Each Python thread has its own OpenMP team, so calls never wait for each other.
"""

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from softfuse.core.errors import Unavailable

_INTEGER, _ADDRESS = ctypes.c_int64, ctypes.c_void_p
_FORKED_WITHOUT_EXEC = 0x40
"""Linux's PF_FORKNOEXEC, a bit of the flags in /proc/self/stat."""
_LIBRARIES = ("libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll")


def _was_forked() -> bool:
    """Detects a fork that happened before this module was imported."""
    with contextlib.suppress(OSError, IndexError, ValueError):
        return bool(int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)
    return False


_forked = _was_forked()


def _after_fork() -> None:
    global _forked
    _forked = True
    _proxy_thread.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@functools.lru_cache(1)
def _proxy_thread(threads: int) -> ThreadPoolExecutor:
    """A new thread that launches on behalf of a forked child's main thread, and so gets a new OpenMP team.

    The main thread would wait forever for its own team, whose threads stayed in the parent. `threads` is only the cache
    key.
    """
    return ThreadPoolExecutor(1, "softfuse")


@functools.cache
def _parallel_for() -> Any:
    """`torch_parallel_for`, from torch's stable C ABI."""
    kind = ctypes.CFUNCTYPE(ctypes.c_int32, _INTEGER, _INTEGER, _INTEGER, _ADDRESS, _ADDRESS)
    for name in _LIBRARIES:
        for path in (Path(torch.__file__).parent / "lib" / name, name):
            with contextlib.suppress(OSError, AttributeError):
                return kind(("torch_parallel_for", ctypes.CDLL(str(path))))
    raise Unavailable("this build of torch does not export torch_parallel_for")


def launcher(routine: int) -> Callable[[int, int], None]:
    """Returns `launch(threads, address)`, which runs `routine` on each thread with `address`, and releases the GIL."""
    serial, parallel_for = ctypes.CFUNCTYPE(None, _INTEGER, _INTEGER, _ADDRESS)(routine), _parallel_for()

    def launch(threads: int, address: int) -> None:
        if threads == 1:
            return serial(0, 1, address)  # type: ignore[no-any-return]
        if _forked and threading.current_thread() is threading.main_thread():
            failed = _call_on_proxy_thread(parallel_for, threads, 1, routine, address)
        else:
            failed = parallel_for(0, threads, 1, routine, address)
        if failed:
            raise RuntimeError("softfuse could not start torch's threads")

    return launch


def _call_on_proxy_thread(function: Any, threads: int, *rest: int) -> Any:
    """Waits for the threads to finish even after a KeyboardInterrupt, because they use the caller's memory."""
    try:
        done = _proxy_thread(torch.get_num_threads()).submit(function, 0, threads, *rest)
    except RuntimeError:  # The interpreter is exiting, so the calling thread runs every task itself.
        return function(0, 1, *rest)
    try:
        return done.result()
    finally:
        done.exception()

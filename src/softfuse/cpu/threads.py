"""Runs a routine on torch's own threads.

`torch.set_num_threads` counts them, and they are often still spinning from the last operation, so that a second pool
would fight them for the cores. Each Python thread has its own team, and calls never wait for each other.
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
"""Among the flags that Linux shows for a process."""
_LIBRARIES = ("libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll")


def _was_forked() -> bool:
    with contextlib.suppress(OSError, IndexError, ValueError):
        return bool(int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)
    return False


_forked = _was_forked()


def _after_fork() -> None:
    global _forked
    _forked = True
    _stand_in.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@functools.lru_cache(1)
def _stand_in(threads: int) -> ThreadPoolExecutor:
    """The thread that forked would wait for ever for a team that stayed in the parent. A new one gets a new team."""
    return ThreadPoolExecutor(1, "softfuse")


@functools.cache
def _parallel_for() -> Any:
    """Of torch's stable C interface."""
    kind = ctypes.CFUNCTYPE(ctypes.c_int32, _INTEGER, _INTEGER, _INTEGER, _ADDRESS, _ADDRESS)
    for name in _LIBRARIES:
        for path in (Path(torch.__file__).parent / "lib" / name, name):
            with contextlib.suppress(OSError, AttributeError):
                return kind(("torch_parallel_for", ctypes.CDLL(str(path))))
    raise Unavailable("this build of torch does not export torch_parallel_for")


def launcher(routine: int) -> Callable[[int, int], None]:
    """A function of a number of threads and of the address that each is given. It releases the GIL."""
    alone, together = ctypes.CFUNCTYPE(None, _INTEGER, _INTEGER, _ADDRESS)(routine), _parallel_for()

    def launch(threads: int, address: int) -> None:
        if threads == 1:
            return alone(0, 1, address)  # type: ignore[no-any-return]
        if _forked and threading.current_thread() is threading.main_thread():
            failed = _by_stand_in(together, threads, 1, routine, address)
        else:
            failed = together(0, threads, 1, routine, address)
        if failed:
            raise RuntimeError("softfuse could not start torch's threads")

    return launch


def _by_stand_in(function: Any, threads: int, *rest: int) -> Any:
    """The threads use the caller's memory, so an interrupt has to wait for them."""
    try:
        done = _stand_in(torch.get_num_threads()).submit(function, 0, threads, *rest)
    except RuntimeError:  # The interpreter is exiting. One thread takes every task.
        return function(0, 1, *rest)
    try:
        return done.result()
    finally:
        done.exception()

"""Choices that hold within a `with` block. Like `torch.no_grad`, they belong to the thread that makes them."""

import contextlib
import threading
from collections.abc import Iterator

from softfuse.core.backend import Settings
from softfuse.cuda.rows.schedule import Schedule

BACKENDS = ("cuda", "triton", "cpu", "reference")


class _Thread(threading.local):
    def __init__(self) -> None:
        self.settings = Settings()


current = _Thread()


def use_backend(name: str) -> contextlib.AbstractContextManager[None]:
    """Forces a backend: "cuda", "triton", "cpu" or "reference". A call that it cannot serve raises RuntimeError."""
    if name not in BACKENDS:
        raise ValueError(f"name must be one of {', '.join(map(repr, BACKENDS))}, not {name!r}")
    return _changed(backend=name)


def batch_invariant() -> contextlib.AbstractContextManager[None]:
    """Makes a row's bits depend on that row alone: not on its address, its strides or the rows around it."""
    return _changed(invariant=True)


def use_schedule(schedule: Schedule | None) -> contextlib.AbstractContextManager[None]:
    """For tests and tuning: forces the CUDA backend, and in eager mode this schedule."""
    return _changed(backend="cuda", schedule=schedule)


@contextlib.contextmanager
def use_settings(settings: Settings) -> Iterator[None]:
    """Puts these settings in place of the thread's."""
    before, current.settings = current.settings, settings
    try:
        yield
    finally:
        current.settings = before


@contextlib.contextmanager
def _changed(backend: str | None = None, invariant: bool = False, schedule: Schedule | None = None) -> Iterator[None]:
    before = current.settings
    with use_settings(Settings(backend or before.backend, invariant or before.invariant, schedule or before.schedule)):
        yield

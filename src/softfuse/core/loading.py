"""Imports and compilations on first use, which Ctrl-C must not leave half done.

An interrupted import leaves some of a package's modules behind, and an interrupted Numba leaves some of its
declarations unregistered. Either then fails for the rest of the process, with an error that looks like a bad install.
"""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from softfuse.core.errors import Unavailable

_interrupted: set[str] = set()
"""The libraries whose loading was interrupted nevertheless, as by a second Ctrl-C."""


@contextlib.contextmanager
def loading(library: str, advice: str, failure: str = "cannot be loaded") -> Iterator[None]:
    """Defers one Ctrl-C until the block ends, and turns any error in the block into `Unavailable`.

    The message is "{library} {failure} ({cause}); {advice}", unless an earlier interruption is to blame.
    """
    with _deferring_ctrl_c(library):
        try:
            yield
        except Exception as error:  # The errors of loaders and compilers differ from version to version.
            cause = "{}: {}".format(type(error).__name__, str(error).strip().partition("\n")[0])
            if library in _interrupted:
                failure, advice = "was interrupted earlier in this process, and has not recovered", "restart Python"
            raise Unavailable(f"{library} {failure} ({cause}); {advice}") from error
        except BaseException:
            _interrupted.add(library)
            raise


@contextlib.contextmanager
def _deferring_ctrl_c(library: str) -> Iterator[None]:
    """Defers the first Ctrl-C. A second one takes effect at once, so that a hang can still be stopped."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield  # Ctrl-C raises only through a Python handler, and only in the main thread.
        return
    deferred: list[FrameType | None] = []

    def defer(number: int, frame: FrameType | None) -> None:
        if deferred:
            _interrupted.add(library)  # An extension module may report the interruption as an ImportError.
            handler(number, frame)
        else:
            deferred.append(frame)

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if deferred:
            handler(signal.SIGINT, deferred.pop())

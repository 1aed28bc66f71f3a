"""The CUDA context of a launch. Kernels are loaded in the primary context, but a caller may have made another current.

Each context has its own default stream, so a launch outside the caller's context would not wait for the caller's work.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from softfuse.core import private
from softfuse.core.errors import Unavailable


def checked(result: tuple[Any, ...], doing: str) -> Any:
    """The value that a driver call returned after its status. Raises if the status is an error."""
    if result[0]:
        raise Unavailable(f"the CUDA driver failed to {doing}: {result[0].name}")
    return result[-1]


class Contexts:
    def __init__(self, driver: Any, index: int) -> None:
        self.driver, self.index = driver, index
        self._device = checked(driver.cuDeviceGet(index), "find the device")
        self._primary = checked(driver.cuDevicePrimaryCtxRetain(self._device), "open the device")
        self._primary_address = int(self._primary)

    def primary(self) -> contextlib.AbstractContextManager[None]:
        return self._pushed(self._primary)

    def launch(self, name: str, send: Callable[[int], Any]) -> None:
        """Repeats a launch that the current context refused, in order with torch's current stream.

        `send` launches on a given stream, and returns the driver's status.
        """
        driver, stream = self.driver, private.current_stream(self.index)
        status, device = driver.cuCtxGetDevice()
        if status and private.current_device() == self.index:
            # A new thread has no context. It keeps this one, as it would after its first call to the CUDA runtime.
            checked(driver.cuCtxSetCurrent(self._primary), "select the device")
            status, device = driver.cuCtxGetDevice()
        # A tensor need not be on the current device.
        with self.primary() if status or int(device) != int(self._device) else contextlib.nullcontext():
            if status := send(stream):
                unknown, owner = driver.cuStreamGetCtx(stream)
                if not unknown and int(owner) != self._primary_address:
                    status = self._in_primary(owner, stream, send)
        if status:
            raise RuntimeError(f"softfuse could not launch {name}: {status.name}")

    def _in_primary(self, owner: Any, stream: int, send: Callable[[int], Any]) -> Any:
        """Launches in the primary context, if the caller's lacks our kernels or has too few SMs for a cluster."""
        self._order((owner, stream), (self._primary, 0))
        with self.primary():
            status = send(0)
        self._order((self._primary, 0), (owner, stream))
        return status

    def _order(self, first: tuple[Any, int], then: tuple[Any, int]) -> None:
        """Makes one stream wait for another, with no wait on the host. Each is given as (context, stream)."""
        driver = self.driver
        with self._pushed(first[0]):
            event = checked(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING), "make an event")
            try:
                checked(driver.cuEventRecord(event, first[1]), "record an event")
                with self._pushed(then[0]):
                    checked(driver.cuStreamWaitEvent(then[1], event, 0), "order two streams")
            finally:
                driver.cuEventDestroy(event)

    @contextlib.contextmanager
    def _pushed(self, context: Any) -> Iterator[None]:
        checked(self.driver.cuCtxPushCurrent(context), "select the device")
        try:
            yield
        finally:
            self.driver.cuCtxPopCurrent()

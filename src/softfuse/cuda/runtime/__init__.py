"""Compiles, loads and launches CUDA kernels. This package knows no particular kernel.

A client describes its work as a `Program`, and hands it to the `Runtime` of a device. The tests' emulator takes a GPU's
place through `RUNTIMES`.
"""

from collections.abc import Callable
from typing import Protocol

import torch

from softfuse.core.memo import Memo
from softfuse.cuda.runtime.device import Device
from softfuse.cuda.runtime.driver import Gpu
from softfuse.cuda.runtime.program import KernelLaunch, Launcher, Program
from softfuse.cuda.runtime.source import Source


class Runtime(Protocol):
    device: Device

    def compile(self, source: Source) -> object:
        """Compiles and loads a source, once. The other methods do this themselves when they need to."""

    def load(self, program: Program) -> Launcher:
        """Raises `ClusterTooLarge` if the device cannot place a cluster, after lowering `device.max_cluster`."""

    def resident_blocks(self, source: Source, launch: KernelLaunch) -> int:
        """How many blocks of the launch the whole device can run at once."""


RUNTIMES: dict[str, Callable[[int], Runtime]] = {"cuda": Gpu}
"""For each type of device, what opens the device with a given index."""

_open: Memo[Runtime] = Memo()


def runtime_of(device: torch.device) -> Runtime:
    """Raises `Unsupported` if the device cannot run CUDA kernels."""
    return _open.get(device, lambda: RUNTIMES[device.type](device.index))


def forget() -> None:
    """Drops every open device."""
    _open.clear()

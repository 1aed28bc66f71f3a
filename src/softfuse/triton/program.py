"""Compiles a plan's Triton kernels once, and launches them on any addresses."""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from softfuse.core import private
from softfuse.core.attention import FLOAT8, Scaling
from softfuse.core.backend import Launch
from softfuse.core.call import Tensors
from softfuse.core.errors import Unavailable
from softfuse.triton.arguments import Constants, View
from softfuse.triton.tuning import Tiles

_lock = threading.Lock()
"""A program's pointers hold the addresses of one run at a time. Triton's interpreter, too, has one state for all."""


class Pointer:
    """Stands for a tensor among a launch's arguments, where Triton asks only for its dtype and its address."""

    __slots__ = ("data_ptr", "dtype")

    def __init__(self, like: Tensor) -> None:
        self.dtype = torch.uint8 if like.dtype in (torch.bool, *FLOAT8) else like.dtype
        self.data_ptr = like.data_ptr().__index__


class Frame(NamedTuple):
    """What the arguments of a program's launches are made from, and may differ from one call to the next."""

    views: dict[str, View]
    length: int
    """The number of dense keys, or the width of the block table."""
    scaling: Scaling | None
    v_scale: float = 1.0


class KernelLaunch(NamedTuple):
    kernel: Any
    programs: int
    arguments: Callable[[Frame], tuple[Any, ...]]
    """Gives every argument but the constants."""
    constants: Constants | None = None
    tiles: Tiles | None = None
    is_dependent: bool = False
    """Whether it is a programmatic dependent launch. The kernel must then call `overlap.await_predecessor`."""

    @property
    def options(self) -> dict[str, Any]:
        tiles = self.tiles
        tuned = {"num_warps": tiles.warps, "num_stages": tiles.stages, "maxnreg": tiles.registers} if tiles else {}
        return {"enable_fp_fusion": False, "launch_pdl": self.is_dependent, **tuned}

    def all_arguments(self, frame: Frame) -> tuple[Any, ...]:
        return (*self.arguments(frame), self.constants) if self.constants else self.arguments(frame)


def strides_of(tensor: Tensor, first: int = 0) -> tuple[int, ...]:
    """A `View`'s strides, from dim `first` on."""
    return view_strides(tensor.shape[first:], tensor.stride()[first:], tensor.dim() - first)


def view_strides(shape: Sequence[int], strides: Sequence[int], rank: int) -> tuple[int, ...]:
    """A `View`'s strides for a layout that broadcasts to `rank` dims. Missing dims and dims of size 1 get 0."""
    own = [0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)]
    return (*(0,) * (rank - len(own)), *own, 0, 0, 0, 0)[:4]


class Program:
    """Raises `Unavailable` if Triton cannot compile one of the launches."""

    def __init__(
        self, operands: Tensors, launches: Sequence[KernelLaunch], length: int, scaling: Scaling | None
    ) -> None:
        self.roles, self._device = tuple(operands), next(iter(operands.values())).device
        self._views = {role: View(Pointer(tensor), *strides_of(tensor)) for role, tensor in operands.items()}
        self._pointers = [view.data for view in self._views.values()]
        frame = Frame(self._views, length, scaling)
        with _lock, torch.cuda.device(self._device) if self._device.type == "cuda" else contextlib.nullcontext():
            compiled = [_compiled(launch, frame) for launch in launches if launch.programs]
        self.launches, self._runners = [launch for launch, _ in compiled], [runner for _, runner in compiled]

    def bind(
        self, strides: Mapping[str, tuple[int, ...]], length: int, scaling: Scaling | None, v_scale: float = 1.0
    ) -> Launch:
        """`strides` replaces those of some operands."""
        views = self._views | {role: View(self._views[role].data, *each) for role, each in strides.items()}
        frame = Frame(views, length, scaling, v_scale)
        if self._device.type != "cuda" or not all(self._runners):
            return lambda *addresses: self._interpret(frame, addresses)
        steps = [(run, launch.all_arguments(frame)) for launch, run in zip(self.launches, self._runners, strict=True)]
        pointers, index = self._pointers, self._device.index

        def launch(*addresses: int) -> None:
            torch.cuda.is_current_stream_capturing()  # This gives a new thread the context that a descriptor needs.
            stream = private.current_stream(index)
            with _lock:
                for pointer, address in zip(pointers, addresses, strict=True):
                    pointer.data_ptr = address.__index__
                for run, arguments in steps:
                    run(*arguments, stream=stream)

        return launch

    def _interpret(self, frame: Frame, addresses: Sequence[int]) -> None:
        pairs = zip(frame.views.items(), addresses, strict=True)
        views = {role: view._replace(data=_tensor_at(address, view.data.dtype)) for (role, view), address in pairs}
        with _lock:
            for launch in self.launches:
                launch.kernel[launch.programs, 1, 1](
                    *launch.all_arguments(frame._replace(views=views)), **launch.options
                )


def _compiled(launch: KernelLaunch, frame: Frame) -> tuple[KernelLaunch, Any]:
    from triton import OutOfResources

    try:
        return launch, compile_launch(launch, launch.all_arguments(frame))
    except Exception as error:  # The compiler's passes, ptxas and the C compiler each raise their own kind.
        tiles, constants = launch.tiles, launch.constants
        if isinstance(error, OutOfResources) and tiles and constants and tiles.stages > 1:
            # Only the compiler knows how much shared memory a pipeline stage takes.
            tiles, constants = tiles._replace(stages=tiles.stages - 1), constants._replace(stages=constants.stages - 1)
            return _compiled(launch._replace(tiles=tiles, constants=constants), frame)
        cause = str(error).strip().rpartition("\n")[2]
        raise Unavailable(f"Triton failed on an attention kernel ({type(error).__name__}: {cause})") from error


def compile_launch(launch: KernelLaunch, arguments: tuple[Any, ...]) -> Any:
    """The function that launches the kernel for arguments like these, or None under Triton's interpreter."""
    grid = (launch.programs, 1, 1)
    kernel = launch.kernel.warmup(*arguments, grid=grid, **launch.options)
    return kernel[grid] if kernel else None


def _tensor_at(address: int, dtype: torch.dtype) -> Tensor:
    """The interpreter wants a real tensor for each pointer, although it too uses only the address."""
    if not address:
        return torch.empty(0, dtype=dtype)
    return torch.frombuffer((ctypes.c_char * dtype.itemsize).from_address(address), dtype=dtype)

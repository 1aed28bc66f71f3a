"""Compiles a plan's Triton kernels once, and launches them on any operands of the same layout."""

import contextlib
import operator
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from softfuse.core import private
from softfuse.core.attention import Scaling
from softfuse.core.call import Tensors
from softfuse.core.errors import Unavailable
from softfuse.triton.arguments import Constants, View
from softfuse.triton.tuning import Tiles

_triton_lock = threading.Lock()
"""Triton's compiler and its interpreter each have one state for all threads."""


class Frame(NamedTuple):
    """What differs from one call of a program to the next."""

    tensors: Tensors
    views: dict[str, View]
    scaling: Scaling | None


class KernelLaunch(NamedTuple):
    kernel: Any
    programs: int
    arguments: Callable[[Frame], tuple[Any, ...]]
    """Gives every argument but the constants."""
    constants: Constants | None = None
    tiles: Tiles | None = None

    @property
    def options(self) -> dict[str, Any]:
        tiles = self.tiles
        tuned = {"num_warps": tiles.warps, "num_stages": tiles.stages, "maxnreg": tiles.registers} if tiles else {}
        return {"enable_fp_fusion": False, **tuned}

    def all_arguments(self, frame: Frame) -> tuple[Any, ...]:
        return (*self.arguments(frame), self.constants) if self.constants else self.arguments(frame)


def strides_of(tensor: Tensor, first: int = 0) -> tuple[int, ...]:
    """A `View`'s strides, from dim `first` on. A dim of size 1 broadcasts, as do dims that are missing at the end."""
    strides = [0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return (*strides[first:], 0, 0, 0)[:4]


def stride_reader(tensor: Tensor) -> Callable[[Tensor], tuple[int, ...]]:
    """`strides_of` for a resized `tensor`. Dims count from the last, so it may lack leading dims that broadcast."""
    rank = tensor.dim()
    pick = operator.itemgetter(*[d - rank - 1 if stride else -1 for d, stride in enumerate(strides_of(tensor))])
    return lambda resized: pick((*resized.stride(), 0))


class Program:
    """Raises `Unavailable` if Triton cannot compile one of the launches."""

    def __init__(
        self, operands: Tensors, resizable: Mapping[str, int], launches: Sequence[KernelLaunch], scaling: Scaling | None
    ) -> None:
        self.roles, self._device = tuple(operands), next(iter(operands.values())).device
        self._strides = {role: strides_of(tensor) for role, tensor in operands.items()}
        self._readers = {role: stride_reader(operands[role]) for role in resizable}
        frame = self._frame(list(map(_as_bytes, operands.values())), scaling, _itself)
        with _triton_lock, torch.cuda.device(self._device) if self._device.type == "cuda" else contextlib.nullcontext():
            compiled = [_compiled(launch, frame) for launch in launches if launch.programs]
        self.launches, self._runners = [launch for launch, _ in compiled], [runner for _, runner in compiled]

    def run(self, scaling: Scaling | None, operands: Sequence[Tensor]) -> None:
        if not all(self._runners):
            return self._interpret(scaling, operands)
        torch.cuda.is_current_stream_capturing()  # This gives a new thread the context that a TMA descriptor needs.
        frame, stream = self._frame(operands, scaling, Tensor.data_ptr), private.current_stream(self._device.index)
        for launch, runner in zip(self.launches, self._runners, strict=True):
            runner(*launch.all_arguments(frame), stream=stream)

    def _interpret(self, scaling: Scaling | None, operands: Sequence[Tensor]) -> None:
        frame = self._frame(list(map(_as_bytes, operands)), scaling, _itself)
        with _triton_lock:
            for launch in self.launches:
                launch.kernel[launch.programs, 1, 1](*launch.all_arguments(frame), **launch.options)

    def _frame(self, operands: Sequence[Tensor], scaling: Scaling | None, pointer: Callable[[Tensor], Any]) -> Frame:
        tensors = dict(zip(self.roles, operands, strict=True))
        strides = self._strides | {role: read(tensors[role]) for role, read in self._readers.items()}
        return Frame(tensors, {role: View(pointer(x), *strides[role]) for role, x in tensors.items()}, scaling)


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


def _as_bytes(tensor: Tensor) -> Tensor:
    """The kernels read a boolean mask as uint8."""
    return tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor


def _itself(tensor: Tensor) -> Tensor:
    """The compiler and the interpreter need a tensor for each pointer. A compiled kernel takes an address faster."""
    return tensor

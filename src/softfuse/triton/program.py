"""Launches that are put together once, and run on any tensors of the same layout."""

import copy
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from softfuse.core.call import Tensors
from softfuse.core.errors import Unavailable
from softfuse.triton.arguments import UNBOUND, Operand
from softfuse.triton.tuning import Tiles

_running = threading.Lock()
"""Operands are bound for one run at a time. Triton's interpreter, too, has one state for all threads."""


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    tiles: Tiles | None = None

    @property
    def options(self) -> dict[str, Any]:
        tiles = self.tiles
        tuned = {"num_warps": tiles.warps, "num_stages": tiles.stages, "maxnreg": tiles.registers} if tiles else {}
        return {"enable_fp_fusion": False, **tuned}


class Program:
    def __init__(
        self, operands: dict[str, Operand], scratch: Sequence[Operand], launches: Sequence[Launch], device: torch.device
    ) -> None:
        self.operands, self.scratch, self.device = operands, scratch, device
        self.launches = [launch for launch in launches if launch.programs]
        self._compiled: list[Callable[..., None] | None] = [None] * len(self.launches)
        self._release()

    @property
    def is_compiled(self) -> bool:
        return all(self._compiled)

    def __call__(self, tensors: Tensors) -> None:
        """Only the address of each tensor counts. Raises `Unavailable` if Triton cannot compile a launch."""
        if self.device.type == "cuda":
            if torch._C._cuda_getDevice() != self.device.index:
                with torch.cuda.device(self.device):
                    return self(tensors)
            torch.cuda.is_current_stream_capturing()  # Gives a new thread the context that a descriptor needs.
        with _running:
            try:
                for role, operand in self.operands.items():
                    operand.tensor = tensors[role]
                for operand in self.scratch:
                    operand.tensor = torch.empty(operand.shape, dtype=operand.dtype, device=self.device)
                for i, (launch, compiled) in enumerate(zip(self.launches, self._compiled, strict=True)):
                    if compiled:
                        compiled(*launch.arguments)
                    else:
                        self._compiled[i] = _compile(launch._replace(arguments=_with_tensors(launch.arguments)))
            finally:
                self._release()

    def _release(self) -> None:
        for operand in (*self.operands.values(), *self.scratch):
            operand.tensor = UNBOUND


def _compile(launch: Launch) -> Callable[..., None] | None:
    try:
        return first_run(launch)
    except Exception as error:  # The compiler's passes, ptxas and the C compiler each raise their own kind.
        cause = str(error).strip().rpartition("\n")[2]
        raise Unavailable(f"Triton failed on an attention kernel ({type(error).__name__}: {cause})") from error


def first_run(launch: Launch) -> Callable[..., None] | None:
    """Triton finds or compiles the kernel for these arguments. Returns what launches it again, unless interpreted."""
    from triton import OutOfResources

    grid, tiles = (launch.programs, 1, 1), launch.tiles
    try:
        compiled = launch.kernel[grid](*launch.arguments, **launch.options)
    except OutOfResources:  # How much shared memory a stage takes is up to the compiler.
        if not tiles or tiles.stages == 1:
            raise
        *arguments, constants = launch.arguments
        constants = constants._replace(stages=constants.stages - 1)
        return first_run(
            launch._replace(arguments=(*arguments, constants), tiles=tiles._replace(stages=tiles.stages - 1))
        )
    return compiled[grid] if compiled else None


def _with_tensors(argument: Any) -> Any:
    if isinstance(argument, Operand):
        tensor: Tensor = argument.tensor
        return tensor if tensor.dtype == argument.dtype else tensor.view(argument.dtype)
    if isinstance(argument, tuple):
        return getattr(argument, "_make", tuple)(map(_with_tensors, argument))
    if hasattr(argument, "block_shape"):  # A tensor descriptor.
        argument = copy.copy(argument)
        argument.base = _with_tensors(argument.base)
    return argument

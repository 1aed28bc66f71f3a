"""The CPU backend's front door: from tensors to a program that is ready to run on them."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from softfuse.core.allocation import allocator
from softfuse.core.call import Call, Options, Request, Tensors, Unary
from softfuse.core.errors import Unsupported
from softfuse.core.layout import Layout, lay_out_call
from softfuse.core.memo import Memo
from softfuse.core.operations import OPERATIONS, Operation
from softfuse.cpu import memory, routines
from softfuse.cpu.plan import plan
from softfuse.cpu.program import NO_REQUEST, Program

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_prepared: Memo["Prepared"] = Memo()


class Prepared:
    """Good for any tensors of the same layout."""

    def __init__(self, program: Program, shape: Sequence[int]) -> None:
        self.program, self.plan, self.shape = program, program.plan, tuple(shape)
        self.dtype = self.plan.layout.operands[-1].dtype
        self._bytes = math.prod(shape) * self.dtype.itemsize
        self._new = self._allocator(shape)

    def __call__(self, tensors: Tensors, out: Tensor | None = None, request: Request = NO_REQUEST) -> Tensor:
        out = self._new() if out is None else out
        if self._bytes:
            self.program([*[tensors[role].data_ptr() for role in self.program.roles], out.data_ptr()], request)
        return out

    def unary(self, shape: Sequence[int]) -> Unary:
        """The same for one input and a new result of `shape`, in less time."""
        new = self._allocator(shape)

        def run(input: Tensor, address: int) -> Tensor:
            out = new()
            if self._bytes:
                self.program((address, out.data_ptr()))
            return out

        return run

    def _allocator(self, shape: Sequence[int]) -> Callable[[], Tensor]:
        new, size = allocator(shape, self.dtype, torch.device("cpu")), self._bytes

        def on_huge_pages() -> Tensor:
            out = new()
            memory.ask_for_huge_pages(out.data_ptr(), size)
            return out

        return on_huge_pages if size >= memory.HUGE_RESULT else new


def objection_to(name: str, tensors: Tensors) -> str | None:
    """Why no kernel serves, as far as that is known without a compiler."""
    input, mask = tensors["input"], tensors.get("mask")
    if input.device.type != "cpu":
        return f"there are no CPU kernels for {input.device.type} tensors"
    if input.dtype not in DTYPES or (input.dtype == torch.float64 and name == "sample"):
        return f"there are no kernels for {input.dtype}"
    if mask is not None and mask.dtype == torch.float64 != input.dtype:
        return f"there are no kernels for a mask of {mask.dtype} on {input.dtype}"
    return None


def prepare(call: Call, tensors: Tensors, out: Tensor | None = None, invariant: bool = False) -> Prepared:
    """Raises `Unsupported` if no kernel can serve."""
    operands = tensors if out is None else {**tensors, "output": out}
    key = (call, invariant, *[(role, t.dtype, t.shape, t.stride()) for role, t in operands.items()])

    def make() -> Prepared:
        shape = OPERATIONS[call.name].shapes(operands["input"].shape, call.dim)[-1]
        return Prepared(program_for(*lay_out_call(call, operands), call.options, invariant), shape)

    return _prepared.get(key, make)


def program_for(operation: Operation, layout: Layout, options: Options, invariant: bool) -> Program:
    """Raises `Unsupported` too."""
    dtypes = {operand.dtype for operand in layout.operands}
    if torch.float64 in dtypes and layout.operands[-1].dtype != torch.float64:
        raise Unsupported("there are no kernels that narrow float64")
    if torch.float16 in dtypes and not routines.converts_float16():
        raise Unsupported("this processor has no instructions for float16")
    return Program(plan(operation, layout, invariant), options)


def forget() -> None:
    _prepared.clear()

"""The engine's front door: from tensors to a kernel that is ready to run on them."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from softfuse.core.call import Call, Options, Tensors, Unary
from softfuse.core.errors import Unsupported
from softfuse.core.layout import VECTOR_BYTES, lay_out_call
from softfuse.core.memo import Memo
from softfuse.cuda.rows.plan import Plan, plan
from softfuse.cuda.rows.schedule import Device, Schedule
from softfuse.cuda.rows.source import C_TYPES
from softfuse.cuda.runtime.driver import Gpu
from softfuse.cuda.runtime.launch import Launcher


class Runtime(Protocol):
    """Something that runs kernels: a GPU, or the tests' emulator."""

    device: Device

    def load(self, plan: Plan, options: Options) -> Callable[..., None] | None:
        """A function of the operands' addresses and the scratch's.

        None if the plan asks too much of the hardware; `device` then holds the tighter limit.
        """


RUNTIMES: dict[str, Callable[[int], Runtime]] = {"cuda": Gpu}
"""By device type."""

_open: Memo[Runtime] = Memo()
_prepared: Memo["Prepared"] = Memo()


class Prepared:
    """A loaded kernel with its arguments, good for any tensors of the same layout."""

    def __init__(self, plan: Plan, launch: Callable[..., None], shape: Sequence[int], device: torch.device) -> None:
        self.plan = plan
        self.launch = launch
        self.roles = plan.kernel.operation.roles
        self.shape = tuple(shape)
        self.dtype = plan.layout.operands[-1].dtype
        self.device = device
        self.scratch_bytes = plan.scratch_bytes

    def __call__(self, tensors: Tensors, out: Tensor | None = None, request: Sequence[float] = ()) -> Tensor:
        if out is None:
            out = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        # Each call has its own scratch from torch's allocator, which knows about streams and graphs.
        scratch = torch.empty(self.scratch_bytes, dtype=torch.uint8, device=self.device) if self.scratch_bytes else None
        addresses = [tensors[role].data_ptr() for role in self.roles]
        self.launch(*request, *addresses, out.data_ptr(), 0 if scratch is None else scratch.data_ptr())
        return out

    def unary(self, shape: Sequence[int]) -> Unary:
        """The same for one input and a new result of `shape`, in less host time."""
        shape = tuple(shape)

        def general(input: Tensor, address: int) -> Tensor:
            return self({"input": input}, torch.empty(shape, dtype=self.dtype, device=self.device))

        return self.launch.unary(shape, self.dtype, general) if isinstance(self.launch, Launcher) else general


def objection(device: torch.device, *dtypes: torch.dtype) -> str | None:
    """Why no kernel serves such tensors, as far as that is known without opening the device."""
    if device.type not in RUNTIMES:
        return f"there are no CUDA kernels for {device.type} tensors"
    for dtype in dtypes:
        if dtype not in C_TYPES:
            return f"there are no kernels for {dtype}"
    return None


def objection_to(tensors: Tensors) -> str | None:
    input, mask = tensors["input"], tensors.get("mask")
    if mask is None or mask.dtype == torch.bool:
        return objection(input.device, input.dtype)
    return objection(input.device, input.dtype, mask.dtype)


def runtime(device: torch.device) -> Runtime:
    return _open.get(device, lambda: RUNTIMES[device.type](device.index))


def prepare(
    call: Call, tensors: Tensors, out: Tensor | None = None, invariant: bool = False, schedule: Schedule | None = None
) -> Prepared:
    """Raises `Unsupported` if no kernel can serve."""
    operands = tensors if out is None else {**tensors, "output": out}
    views = [(role, t.dtype, t.shape, t.stride(), t.data_ptr() % VECTOR_BYTES) for role, t in operands.items()]
    key = (call, tensors["input"].device, invariant, schedule, *views)
    return _prepared.get(key, lambda: _prepare(call, operands, invariant, schedule))


def forget() -> None:
    """Drops every open device and prepared call."""
    _open.clear()
    _prepared.clear()


def _prepare(call: Call, operands: Tensors, invariant: bool, schedule: Schedule | None) -> Prepared:
    device = operands["input"].device
    if reason := objection_to(operands) or objection(device, call.dtype):
        raise Unsupported(reason)
    if any(tensor.data_ptr() % tensor.itemsize for tensor in operands.values()):
        raise Unsupported("the tensor's address is not a multiple of its element size")
    operation, layout = lay_out_call(call, operands)
    result = operation.shapes(operands["input"].shape, call.dim)[-1]
    target = runtime(device)
    while True:
        chosen = plan(operation, layout, target.device, invariant, schedule)
        launch = _nothing if 0 in result else target.load(chosen, call.options)
        if launch:
            return Prepared(chosen, launch, result, device)


def _nothing(*addresses: int) -> None:
    """The launch for an empty result."""

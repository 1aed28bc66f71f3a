"""How a call meets the rest of torch. There are three routes, in rising order of host time:

- direct: a plain tensor in eager mode goes to a backend, inside an `autograd.Function` if it needs a gradient;
- operator: whatever traces or intercepts torch operations sees one `torch.library` operator (operators.py);
- formula: what has to look inside the operation (torch.func, forward AD, DTensor) gets the reference.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

from softfuse.cuda.launcher import Unary
from softfuse.ops import backends
from softfuse.ops.checks import Request
from softfuse.ops.settings import Settings

NAMES = ("softmax", "log_softmax", "logsumexp", "rms_softmax")
SAVES_OUTPUT = ("softmax", "log_softmax")
"""The others compute their gradient from the input."""

_PLAIN = (Tensor, torch.nn.Parameter)
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch


def wants_gradient(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def is_transformed(tensor: Tensor) -> bool:
    return torch._C._are_functorch_transforms_active() or (
        forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None
    )


def needs_formula(tensor: Tensor) -> str | None:
    """Why only torch's own operations will do."""
    if is_transformed(tensor):
        return "torch.func and forward-mode derivatives see only torch's own operations"
    if _wraps_its_data(type(tensor)):
        return f"{type(tensor).__name__} has its own implementation of torch's operations"
    if torch.compiler.is_compiling():
        return None
    if torch._C._is_tracing():
        return "torch.jit.trace records only torch's own operations"
    if not torch._C._has_storage(tensor):
        return "the tensor has no memory of its own"
    return None


def _wraps_its_data(kind: type[Tensor]) -> bool:
    known = kind in _PLAIN or kind in (FakeTensor, FunctionalTensor)
    return not known and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def needs_operator(tensor: Tensor) -> bool:
    return (
        torch.compiler.is_compiling()
        or type(tensor) not in _PLAIN
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
    )


def is_direct(tensor: Tensor) -> bool:
    """Whether the tensor's address may be used."""
    return not (needs_operator(tensor) or needs_formula(tensor) or tensor.is_meta)


def formula_reason(request: Request, settings: Settings) -> str | None:
    """Raises if there is one and a backend is forced."""
    reason = backends.objection(request.name, request.input, settings) or needs_formula(request.input)
    if reason:
        backends.allow_fallback(request.name, reason, settings)
    return reason


def forward(request: Request, settings: Settings) -> Tensor:
    name, input, dim, dtype, eps = request
    result: Tensor

    def compute(input: Tensor) -> Tensor:
        return backends.compute(name, [input], dim, dtype, eps, settings)

    if settings.invariant and _wraps_its_data(type(input)):
        kind = type(input).__name__
        raise RuntimeError(f"{name}: batch_invariant() cannot hold for input of type {kind}; pass a plain tensor")
    # The invariant reference loops over rows, which a compiler must not unroll and autograd must not regroup.
    opaque = settings.invariant and dtype.is_floating_point and not (needs_formula(input) or input.is_meta)
    if formula_reason(request, settings) and not opaque:
        result = backends.by_reference(name, [input], dim, dtype, eps, settings)
    elif needs_operator(input):
        result = getattr(torch.ops.softfuse, name)(input, dim, dtype, eps, settings.backend, settings.invariant)
    elif wants_gradient([input]):
        result = Fused.apply(input, (name, dim, eps, settings), compute)
    else:
        result = compute(input)
    return result


def repeatable(request: Request, shape: Sequence[int], settings: Settings) -> Unary | None:
    """If the request takes the direct route to a kernel: that route, for any tensor like its input."""
    name, input, dim, dtype, eps = request
    if backends.objection(name, input, settings) or not is_direct(input) or backends.is_lazy(input):
        return None
    kernel = backends.select(name, [input], dim, dtype, eps, settings)
    if isinstance(kernel, str):
        return None
    plain = kernel.unary(shape)
    if not input.requires_grad:
        return plain
    call, with_dim = (name, dim, eps, settings), kernel.unary(kernel.shape)

    def differentiable(input: Tensor, address: int) -> Tensor:
        if not torch.is_grad_enabled():
            return plain(input, address)
        result: Tensor = Fused.apply(input, call, lambda input: with_dim(input, address))
        return result.view(shape) if name == "logsumexp" else result

    return differentiable


class Fused(torch.autograd.Function):
    """`run` computes the forward pass of `call`: (name, dim, eps, settings)."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, call: tuple[str, int, float, Settings], run: Callable[..., Tensor]) -> Tensor:
        name, dim, eps, settings = call
        output = run(input)
        ctx.save_for_backward(output if name in SAVES_OUTPUT else input)
        ctx.call = (f"{name}_backward", dim, input.dtype, eps, settings)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        name, dim, dtype, eps, settings = ctx.call
        inputs = [*ctx.saved_tensors, grad]
        if wants_gradient(inputs) or any(needs_formula(tensor) for tensor in inputs):
            result = backends.by_reference(name, inputs, dim, dtype, eps, settings)
        elif any(needs_operator(tensor) for tensor in inputs):
            result = getattr(torch.ops.softfuse, name)(*inputs, dim, dtype, eps, settings.backend, settings.invariant)
        else:
            result = backends.compute(name, inputs, dim, dtype, eps, settings)
        return result, None, None

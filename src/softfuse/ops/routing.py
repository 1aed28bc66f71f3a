"""How a call meets the rest of torch. There are three routes, in rising order of host time:

- direct: a plain tensor in eager mode goes to a backend, inside an `autograd.Function` if it needs a gradient;
- operator: whatever traces or intercepts torch operations sees one `torch.library` operator;
- formula: what has to look inside the operation (torch.func, forward AD, DTensor) gets the reference.
"""

from collections.abc import Sequence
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


def needs_formula(tensor: Tensor) -> str | None:
    """Why only torch's own operations will do."""
    if torch._C._are_functorch_transforms_active():
        return "torch.func transforms see only torch's own operations"
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        return "forward-mode derivatives have no kernel"
    kind = type(tensor)
    if kind not in _PLAIN and kind not in (FakeTensor, FunctionalTensor) and _wraps_its_data(kind):
        return f"{kind.__name__} has its own implementation of torch's operations"
    if torch.compiler.is_compiling():
        return None
    if torch._C._is_tracing():
        return "torch.jit.trace records only torch's own operations"
    if not torch._C._has_storage(tensor):
        return "the tensor has no memory of its own"
    return None


def _wraps_its_data(kind: type[Tensor]) -> bool:
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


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

    def compute(input: Tensor, address: int = 0) -> Tensor:
        return backends.compute(name, [input], dim, dtype, eps, settings)

    # The invariant reference loops over rows, which a compiler must not unroll and autograd must not regroup.
    opaque = settings.invariant and dtype.is_floating_point and not (needs_formula(input) or input.is_meta)
    if formula_reason(request, settings) and not opaque:
        result = backends.by_reference(name, [input], dim, dtype, eps, settings)
    elif needs_operator(input):
        result = getattr(torch.ops.softfuse, name)(input, dim, dtype, eps, settings.backend, settings.invariant)
    elif input.requires_grad and torch.is_grad_enabled():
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
        result: Tensor = Fused.apply(input, call, with_dim)
        return result.view(shape) if name == "logsumexp" else result

    return differentiable


def backward(ctx: Any, grad: Tensor) -> Tensor:
    name, dim, dtype, eps, settings = ctx.call
    inputs = [*ctx.saved_tensors, grad]
    differentiated = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    if differentiated or any(needs_formula(tensor) for tensor in inputs):
        return backends.by_reference(name, inputs, dim, dtype, eps, settings)
    if any(needs_operator(tensor) for tensor in inputs):
        operator = getattr(torch.ops.softfuse, name)
        result: Tensor = operator(*inputs, dim, dtype, eps, settings.backend, settings.invariant)
        return result
    return backends.compute(name, inputs, dim, dtype, eps, settings)


def _save(ctx: Any, name: str, input: Tensor, output: Tensor, dim: int, eps: float, settings: Settings) -> None:
    ctx.save_for_backward(output if name in SAVES_OUTPUT else input)
    ctx.call = (f"{name}_backward", dim, input.dtype, eps, settings)


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, call: tuple[str, int, float, Settings], run: Unary) -> Tensor:
        name, dim, eps, settings = call
        output = run(input, input.data_ptr())
        _save(ctx, name, input, output, dim, eps, settings)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return backward(ctx, grad), None, None


def _define_operator(name: str, tensors: str) -> Any:
    def run(*arguments: Any) -> Tensor:
        *inputs, dim, dtype, eps, backend, invariant = arguments
        return backends.compute(name, inputs, dim, dtype, eps, Settings(backend, invariant))

    def describe(first: Tensor, *arguments: Any) -> Tensor:
        dim, dtype = arguments[-5:-3]
        shape = [1 if name == "logsumexp" and d == dim else size for d, size in enumerate(first.shape)]
        return first.new_empty(shape, dtype=dtype)

    schema = f"({tensors}, int dim, ScalarType dtype, float eps, str? backend, bool invariant) -> Tensor"
    operator = torch.library.custom_op(f"softfuse::{name}", run, mutates_args=(), schema=schema)
    operator.register_fake(describe)
    return operator


def _define_operators(name: str) -> None:
    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        input, dim, _, eps, backend, invariant = inputs
        _save(ctx, name, input, output, dim, eps, Settings(backend, invariant))

    _define_operator(f"{name}_backward", "Tensor saved, Tensor grad")
    _define_operator(name, "Tensor input").register_autograd(
        lambda ctx, grad: (backward(ctx, grad), None, None, None, None, None), setup_context=save
    )


for _name in NAMES:
    _define_operators(_name)

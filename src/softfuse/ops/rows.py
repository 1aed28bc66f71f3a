"""softmax, log_softmax, logsumexp and rms_softmax."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from softfuse.ops import backends, checks, routing
from softfuse.ops.checks import Request
from softfuse.ops.out import check_out
from softfuse.ops.settings import current
from softfuse.ops.shortcut import remember, repeat


def softmax(input: Tensor, dim: int = -1, dtype: torch.dtype | None = None, *, out: Tensor | None = None) -> Tensor:
    """`exp(input) / sum(exp(input))` along `dim`: a drop-in for `torch.softmax`.

    `dtype=torch.float32` widens a 16-bit input inside the kernel. `out=input` works in place.
    """
    result = repeat("softmax", input, dim, dtype) if out is None else None
    return _normalise("softmax", input, dim, dtype, 0.0, out) if result is None else result


def log_softmax(input: Tensor, dim: int = -1, dtype: torch.dtype | None = None, *, out: Tensor | None = None) -> Tensor:
    """The logarithm of `softmax`, exact where that underflows: a drop-in for `torch.log_softmax`."""
    result = repeat("log_softmax", input, dim, dtype) if out is None else None
    return _normalise("log_softmax", input, dim, dtype, 0.0, out) if result is None else result


def rms_softmax(
    input: Tensor, dim: int = -1, dtype: torch.dtype | None = None, *, eps: float = 1e-5, out: Tensor | None = None
) -> Tensor:
    """`softmax(input / sqrt(mean(input * input) + eps))` along `dim`. A non-finite entry makes its row NaN."""
    eps = checks.check_eps("rms_softmax", eps)
    result = repeat("rms_softmax", input, dim, (dtype, eps)) if out is None else None
    return _normalise("rms_softmax", input, dim, dtype, eps, out) if result is None else result


def logsumexp(input: Tensor, dim: int | Sequence[int] = -1, keepdim: bool = False) -> Tensor:
    """`log(sum(exp(input)))` over one dim or several: a drop-in for `torch.logsumexp`."""
    result = repeat("logsumexp", input, dim, keepdim) if type(keepdim) is bool else None
    return _reduce("logsumexp", input, dim, keepdim) if result is None else result


@torch.fx.wrap
def _reduce(name: str, input: Tensor, dim: int | Sequence[int], keepdim: bool) -> Tensor:
    request, shape = checks.reduction(name, input, dim, keepdim)
    result = _remembered(request, shape, input, dim, keepdim)
    return routing.forward(request, current.settings).view(shape) if result is None else result


@torch.fx.wrap
def _normalise(name: str, input: Tensor, dim: int, dtype: torch.dtype | None, eps: float, out: Tensor | None) -> Tensor:
    request = checks.normalisation(name, input, dim, dtype, out, eps)
    if out is not None:
        return _write(request, input, out)
    result = _remembered(request, input.shape, input, dim, (dtype, eps) if name == "rms_softmax" else dtype)
    return routing.forward(request, current.settings) if result is None else result


def _remembered(request: Request, shape: Sequence[int], input: Tensor, dim: object, option: Hashable) -> Tensor | None:
    """Runs the request and keeps it for `repeat`, if it takes the direct route to a kernel."""
    run = routing.repeatable(request, shape, current.settings) if request.input is input else None
    if run is None:
        return None
    remember(request.name, input, dim, option, run)
    return run(input, input.data_ptr())


def _write(request: Request, input: Tensor, out: Tensor) -> Tensor:
    if check_out(request, input, out):
        inputs = [backends.materialised(request.input)]
        kernel = backends.select(request.name, inputs, request.dim, request.dtype, request.eps, current.settings, out)
        if not isinstance(kernel, str) and not out.is_neg():
            torch.autograd.graph.increment_version(out)
            return kernel(inputs, out)
    return out.copy_(routing.forward(request, current.settings))

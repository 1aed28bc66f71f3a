"""softmax, log_softmax, logsumexp and rms_softmax."""

from collections.abc import Sequence

import torch
from torch import Tensor

from softfuse.ops import backends, checks, routing, shortcut
from softfuse.ops.checks import Request
from softfuse.ops.out import check_memory, check_out
from softfuse.ops.settings import current


def softmax(input: Tensor, dim: int = -1, dtype: torch.dtype | None = None, *, out: Tensor | None = None) -> Tensor:
    """`exp(input) / sum(exp(input))` along `dim`: a drop-in for `torch.softmax`.

    `dtype=torch.float32` widens a 16-bit input inside the kernel. `out=input` works in place.
    """
    return _normalise("softmax", input, dim, dtype, 0.0, out)


def log_softmax(input: Tensor, dim: int = -1, dtype: torch.dtype | None = None, *, out: Tensor | None = None) -> Tensor:
    """The logarithm of `softmax`, exact where that underflows: a drop-in for `torch.log_softmax`."""
    return _normalise("log_softmax", input, dim, dtype, 0.0, out)


def rms_softmax(
    input: Tensor, dim: int = -1, dtype: torch.dtype | None = None, *, eps: float = 1e-5, out: Tensor | None = None
) -> Tensor:
    """`softmax(input / sqrt(mean(input * input) + eps))` along `dim`. A non-finite entry makes its row NaN."""
    return _normalise("rms_softmax", input, dim, dtype, checks.check_eps("rms_softmax", eps), out)


def logsumexp(input: Tensor, dim: int | Sequence[int] = -1, keepdim: bool = False) -> Tensor:
    """`log(sum(exp(input)))` over one dim or several: a drop-in for `torch.logsumexp`."""
    return _reduce("logsumexp", input, dim, keepdim)


@torch.fx.wrap
def _reduce(name: str, input: Tensor, dim: int | Sequence[int], keepdim: bool) -> Tensor:
    call = (name, keepdim, type(keepdim))
    if repeat := shortcut.recall(call, input, dim):
        return repeat(input)
    request, shape = checks.reduction(name, input, dim, keepdim)
    return _first(call, input, dim, request, shape)


@torch.fx.wrap
def _normalise(name: str, input: Tensor, dim: int, dtype: torch.dtype | None, eps: float, out: Tensor | None) -> Tensor:
    call = (name, dtype, eps)
    if out is None and (repeat := shortcut.recall(call, input, dim)):
        return repeat(input)
    request = checks.normalisation(name, input, dim, dtype, out, eps)
    return _first(call, input, dim, request, input.shape) if out is None else _write(request, input, out)


def _first(call: tuple[object, ...], input: Tensor, dim: object, request: Request, shape: Sequence[int]) -> Tensor:
    if request.input is input and (repeat := routing.repeatable(request, shape, current.settings)):
        shortcut.remember(call, input, dim, repeat)
        return repeat(input)
    result = routing.forward(request, current.settings)
    return result.view(shape) if request.name == "logsumexp" else result


def _write(request: Request, input: Tensor, out: Tensor) -> Tensor:
    check_out(request, input, out)
    if routing.is_direct(input) and routing.is_direct(out):
        check_memory(request.name, input, out)
        inputs = [backends.materialised(request.input)]
        kernel = backends.select(request.name, inputs, request.dim, request.dtype, request.eps, current.settings, out)
        if not isinstance(kernel, str) and not out.is_neg():
            torch.autograd.graph.increment_version(out)
            return kernel(inputs, out)
    return out.copy_(routing.forward(request, current.settings))

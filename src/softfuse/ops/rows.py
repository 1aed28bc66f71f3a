"""softmax, log_softmax, logsumexp and rms_softmax."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from softfuse.call import Call, Options, Tensors
from softfuse.ops import backends, checks, routing, transforms
from softfuse.ops.out import check_out
from softfuse.ops.settings import current
from softfuse.ops.shortcut import remember, repeat


def softmax(
    input: Tensor,
    dim: int = -1,
    dtype: torch.dtype | None = None,
    *,
    scale: float = 1.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    mask: Tensor | None = None,
    is_causal: bool = False,
    align: str = "top_left",
    lengths: Tensor | int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The softmax along `dim` of `cap(scale * input) / temperature + mask`: a drop-in for `torch.softmax`.

    `cap(v)` is `softcap * tanh(v / softcap)`. `temperature` is a positive number, or a tensor with one for each row.
    A boolean `mask` keeps where it is True, and a floating one is added. `is_causal` works on the last two dims,
    aligned "top_left" or "bottom_right". `lengths` keeps the first entries of each row. A row with nothing kept gives
    zeros.

    `dtype=torch.float32` widens a 16-bit input inside the kernel. `out=input` works in place.
    """
    if (
        out is None
        and mask is None
        and lengths is None
        and softcap is None
        and type(scale) is type(temperature) is float
    ):
        result = repeat("softmax", input, dim, (dtype, scale, temperature, align, is_causal, type(is_causal)))
        if result is not None:
            return result
    return _softmax("softmax", input, dim, dtype, scale, softcap, temperature, mask, is_causal, align, lengths, out)


def log_softmax(
    input: Tensor,
    dim: int = -1,
    dtype: torch.dtype | None = None,
    *,
    scale: float = 1.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    mask: Tensor | None = None,
    is_causal: bool = False,
    align: str = "top_left",
    lengths: Tensor | int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The logarithm of `softmax`, exact where that underflows: a drop-in for `torch.log_softmax`."""
    if (
        out is None
        and mask is None
        and lengths is None
        and softcap is None
        and type(scale) is type(temperature) is float
    ):
        result = repeat("log_softmax", input, dim, (dtype, scale, temperature, align, is_causal, type(is_causal)))
        if result is not None:
            return result
    return _softmax("log_softmax", input, dim, dtype, scale, softcap, temperature, mask, is_causal, align, lengths, out)


def rms_softmax(
    input: Tensor, dim: int = -1, dtype: torch.dtype | None = None, *, eps: float = 1e-5, out: Tensor | None = None
) -> Tensor:
    """`softmax(input / sqrt(mean(input * input) + eps))` along `dim`. A non-finite entry makes its row NaN."""
    eps = checks.check_eps("rms_softmax", eps)
    result = repeat("rms_softmax", input, dim, (dtype, eps)) if out is None else None
    return _rms_softmax(input, dim, dtype, eps, out) if result is None else result


def logsumexp(input: Tensor, dim: int | Sequence[int] = -1, keepdim: bool = False) -> Tensor:
    """`log(sum(exp(input)))` over one dim or several: a drop-in for `torch.logsumexp`."""
    result = repeat("logsumexp", input, dim, keepdim) if type(keepdim) is bool else None
    return _logsumexp(input, dim, keepdim) if result is None else result


def check_softmax(
    name: str,
    input: Tensor,
    dim: int,
    dtype: torch.dtype | None,
    scale: float,
    softcap: float | None,
    temperature: float | Tensor,
    mask: Tensor | None,
    is_causal: bool,
    align: str,
    lengths: Tensor | int | None,
    out: Tensor | None,
) -> tuple[Call, Tensors]:
    call, held = checks.normalisation(name, input, dim, dtype, out)
    call, tensors = transforms.scaled(call, held, scale, softcap, temperature)
    return transforms.masked(call, tensors, mask, is_causal, align, lengths)


def check_rms_softmax(
    input: Tensor, dim: int, dtype: torch.dtype | None, eps: float, out: Tensor | None
) -> tuple[Call, Tensors]:
    call, held = checks.normalisation("rms_softmax", input, dim, dtype, out)
    return call._replace(options=Options(eps=checks.check_eps("rms_softmax", eps))), {"input": held}


@torch.fx.wrap
def _softmax(name: str, input: Tensor, dim: int, *rest: Any) -> Tensor:
    call, tensors = check_softmax(name, input, dim, *rest)
    dtype, scale, softcap, temperature, _, is_causal, align, _, out = rest
    if out is not None:
        return _write(call, tensors, input, out)
    if len(tensors) > 1 or softcap is not None or isinstance(temperature, Tensor):
        return routing.forward(call, tensors, current.settings)
    option = (dtype, scale, temperature, align, is_causal, type(is_causal))
    return _first_time(call, tensors["input"], input.shape, input, dim, option)


@torch.fx.wrap
def _rms_softmax(input: Tensor, dim: int, dtype: torch.dtype | None, eps: float, out: Tensor | None) -> Tensor:
    call, tensors = check_rms_softmax(input, dim, dtype, eps, out)
    if out is not None:
        return _write(call, tensors, input, out)
    return _first_time(call, tensors["input"], input.shape, input, dim, (dtype, eps))


@torch.fx.wrap
def _logsumexp(input: Tensor, dim: int | Sequence[int], keepdim: bool) -> Tensor:
    call, held, shape = checks.reduction("logsumexp", input, dim, keepdim)
    return _first_time(call, held, shape, input, dim, keepdim)


def _first_time(call: Call, held: Tensor, shape: Sequence[int], input: Tensor, dim: object, option: object) -> Tensor:
    """Runs a call of one tensor, and keeps it for `repeat` if it takes the direct route to a kernel."""
    run = routing.repeatable(call, input, shape, current.settings) if held is input else None
    if run is None:
        result = routing.forward(call, {"input": held}, current.settings)
        return result.view(shape) if call.name == "logsumexp" else result
    remember(call.name, input, dim, option, run)
    return run(input, input.data_ptr())


def _write(call: Call, tensors: Tensors, input: Tensor, out: Tensor) -> Tensor:
    if check_out(call, tensors, input, out):
        result = backends.compute(call, tensors, current.settings, out)
    else:
        result = routing.forward(call, tensors, current.settings)
    return out if result is out else out.copy_(result)

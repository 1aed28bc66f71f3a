"""softmax, log_softmax, logsumexp and rms_softmax."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from softfuse.core.call import Call, Options, Tensors
from softfuse.dispatch import backends
from softfuse.dispatch.replay import remember, repeat
from softfuse.dispatch.settings import current
from softfuse.ops import checks
from softfuse.ops.checks import transforms
from softfuse.ops.checks.out import check_out, check_reduced_out, copied
from softfuse.ops.checks.spellings import with_torch_spellings
from softfuse.ops.rows import repeats
from softfuse.ops.rows.family import ROWS, unary
from softfuse.reference import stock

_ONE, _TOP_LEFT = 1.0, "top_left"
"""Defaults that are told by identity, which costs the plain call least."""


@with_torch_spellings
def softmax(
    input: Tensor,
    dim: int | None = -1,
    dtype: torch.dtype | None = None,
    *,
    scale: float = _ONE,
    softcap: float | None = None,
    temperature: float | Tensor = _ONE,
    mask: Tensor | None = None,
    is_causal: bool = False,
    align: str = _TOP_LEFT,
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
    return _softmax("softmax", input, dim, dtype, scale, softcap, temperature, mask, is_causal, align, lengths, out)


@with_torch_spellings
def log_softmax(
    input: Tensor,
    dim: int | None = -1,
    dtype: torch.dtype | None = None,
    *,
    scale: float = _ONE,
    softcap: float | None = None,
    temperature: float | Tensor = _ONE,
    mask: Tensor | None = None,
    is_causal: bool = False,
    align: str = _TOP_LEFT,
    lengths: Tensor | int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The logarithm of `softmax`, exact where that underflows: a drop-in for `torch.log_softmax`."""
    return _softmax("log_softmax", input, dim, dtype, scale, softcap, temperature, mask, is_causal, align, lengths, out)


def rms_softmax(
    input: Tensor, dim: int = -1, dtype: torch.dtype | None = None, *, eps: float = 1e-5, out: Tensor | None = None
) -> Tensor:
    """`softmax(input / sqrt(mean(input * input) + eps))` along `dim`. A non-finite entry makes its row NaN."""
    eps = checks.check_eps("rms_softmax", eps)
    result = repeat("rms_softmax", input, dim, (dtype, eps)) if out is None else None
    return _rms_softmax(input, dim, dtype, eps, out) if result is None else result


@with_torch_spellings
def logsumexp(
    input: Tensor, dim: int | Sequence[int] | None = -1, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """`log(sum(exp(input)))` over one dim, several, or all for None: a drop-in for `torch.logsumexp`."""
    result = repeat("logsumexp", input, dim, keepdim or None) if type(keepdim) is bool and out is None else None
    return _logsumexp(input, dim, keepdim, out) if result is None else result


def check_softmax(
    name: str,
    input: Tensor,
    dim: int | None,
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
    if mask is lengths is None and _are_defaults(scale, softcap, temperature, is_causal, align):
        return call, {"input": held}
    call, tensors = transforms.scaled(call, held, scale, softcap, temperature)
    return transforms.masked(call, tensors, mask, is_causal, align, lengths)


def check_rms_softmax(
    input: Tensor, dim: int, dtype: torch.dtype | None, eps: float, out: Tensor | None
) -> tuple[Call, Tensors]:
    call, held = checks.normalisation("rms_softmax", input, dim, dtype, out)
    return call._replace(options=Options(eps=checks.check_eps("rms_softmax", eps))), {"input": held}


def check_logsumexp(
    input: Tensor, dim: int | Sequence[int] | None, keepdim: bool, out: Tensor | None
) -> tuple[Call, Tensor, list[int]]:
    call, held, shape = checks.reduction("logsumexp", input, dim, keepdim, out)
    if out is not None:
        check_reduced_out(call, input, shape, out)
    return call, held, shape


@torch.fx.wrap
def _softmax(name: str, input: Tensor, dim: int | None, *rest: Any) -> Tensor:
    dtype, scale, softcap, temperature, mask, is_causal, align, lengths, out = rest
    alone = out is mask is lengths is None and not isinstance(temperature, Tensor)
    plain = alone and _are_defaults(scale, softcap, temperature, is_causal, align)
    # With the types, a bad argument cannot pass for a good one.
    option = (rest, tuple(map(type, rest))) if alone and not plain else dtype
    if alone and (result := repeat(name, input, dim, option)) is not None:
        return result
    if plain and checks.has_torch_only_layout(input):
        backends.allow_fallback(name, "the kernels need a dense tensor", current.settings)
        return getattr(stock, name)(input, checks.check_dim(name, dim, input.dim()), dtype)  # type: ignore[no-any-return]
    if not alone and out is None:
        return _with_tensors(name, input, dim, *rest)
    call, tensors = check_softmax(name, input, dim, *rest)
    if out is not None:
        return _write(call, tensors, input, out)
    if len(tensors) > 1:
        return ROWS.forward(call, tensors, current.settings)
    return _first_time(call, tensors["input"], input.shape, input, dim, option)


def _with_tensors(name: str, input: Tensor, dim: int | None, *rest: Any) -> Tensor:
    dtype, scale, softcap, temperature, mask, is_causal, align, lengths, _ = rest
    given = {"input": input}
    if mask is not None:
        given["mask"] = mask
    if lengths is not None:
        given["lengths"] = lengths
    if isinstance(temperature, Tensor):
        given["temperatures"], temperature = temperature, None
    options = (dim, dtype, scale, softcap, temperature, is_causal, align)
    return repeats.forward(name, options, given, lambda: check_softmax(name, input, dim, *rest))[1]


def _are_defaults(scale: object, softcap: object, temperature: object, is_causal: object, align: object) -> bool:
    return scale is temperature is _ONE and softcap is None and is_causal is False and align is _TOP_LEFT


@torch.fx.wrap
def _rms_softmax(input: Tensor, dim: int, dtype: torch.dtype | None, eps: float, out: Tensor | None) -> Tensor:
    call, tensors = check_rms_softmax(input, dim, dtype, eps, out)
    if out is not None:
        return _write(call, tensors, input, out)
    return _first_time(call, tensors["input"], input.shape, input, dim, (dtype, eps))


@torch.fx.wrap
def _logsumexp(input: Tensor, dim: int | Sequence[int] | None, keepdim: bool, out: Tensor | None) -> Tensor:
    call, held, shape = check_logsumexp(input, dim, keepdim, out)
    if out is not None:
        return copied(ROWS.forward(call, {"input": held}, current.settings).view(shape), out)
    return _first_time(call, held, shape, input, dim, keepdim or None)


def _first_time(call: Call, held: Tensor, shape: Sequence[int], input: Tensor, dim: object, option: object) -> Tensor:
    """Runs a call of one tensor, and keeps it for `repeat` if it takes the direct route to a kernel."""
    run = unary(call, input, shape, current.settings) if held is input else None
    if run is None:
        result = ROWS.forward(call, {"input": held}, current.settings)
        return result.view(shape) if call.name == "logsumexp" else result
    remember(call.name, input, dim, option, run)
    return run(input, input.data_ptr())


def _write(call: Call, tensors: Tensors, input: Tensor, out: Tensor) -> Tensor:
    if check_out(call, tensors, input, out):
        result = ROWS.compute(call, tensors, current.settings, out)
    else:
        result = ROWS.forward(call, tensors, current.settings)
    return out if result is out else copied(result, out)

"""softmax, log_softmax, logsumexp and rms_softmax."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from softfuse.core.call import Call, Options, Results, Tensors
from softfuse.dispatch import backends, routes
from softfuse.dispatch.family import first_output
from softfuse.dispatch.replay import Key, key_of, replay
from softfuse.dispatch.settings import current
from softfuse.dispatch.sites import Site
from softfuse.ops import checks
from softfuse.ops.checks import transforms
from softfuse.ops.checks.out import check_out, check_reduced_out, copied
from softfuse.ops.checks.spellings import with_torch_spellings
from softfuse.ops.rows.family import ROWS
from softfuse.reference import stock

_ONE, _TOP_LEFT = 1.0, "top_left"
"""The default arguments. They are recognised by identity, which is the fastest test."""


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
    return _rms_softmax(input, dim, dtype, eps, out)


@with_torch_spellings
def logsumexp(
    input: Tensor, dim: int | Sequence[int] | None = -1, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """`log(sum(exp(input)))` over one dim, several, or all for None: a drop-in for `torch.logsumexp`."""
    return _logsumexp(input, dim, keepdim, out)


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
    call, checked = checks.normalisation(name, input, dim, dtype, out)
    if mask is lengths is None and _are_defaults(scale, softcap, temperature, is_causal, align):
        return call, {"input": checked}
    call, tensors = transforms.scaled(call, checked, scale, softcap, temperature)
    return transforms.masked(call, tensors, mask, is_causal, align, lengths)


def check_rms_softmax(
    input: Tensor, dim: int, dtype: torch.dtype | None, eps: float, out: Tensor | None
) -> tuple[Call, Tensors]:
    call, checked = checks.normalisation("rms_softmax", input, dim, dtype, out)
    return _with_eps(call, eps), {"input": checked}


def check_logsumexp(
    input: Tensor, dim: int | Sequence[int] | None, keepdim: bool, out: Tensor | None
) -> tuple[Call, Tensor, list[int]]:
    call, checked, shape = checks.reduction("logsumexp", input, dim, keepdim, out)
    if out is not None:
        check_reduced_out(call, input, shape, out)
    return call, checked, shape


@torch.fx.wrap
def _softmax(name: str, input: Tensor, dim: int | None, *rest: Any) -> Tensor:
    dtype, scale, softcap, temperature, mask, is_causal, align, lengths, out = rest
    given: tuple[Any, ...] = (input,)
    roles: tuple[str, ...] = ("input",)
    numbers: tuple[Any, ...] = (scale, softcap, temperature)
    if mask is not None:
        given, roles = (*given, mask), (*roles, "mask")
    if lengths is not None:
        given, roles = (*given, lengths), (*roles, "lengths")
    if temperature is not _ONE and isinstance(temperature, Tensor):
        given, roles, numbers = (*given, temperature), (*roles, "temperatures"), (scale, softcap, None)
    if out is not None:
        given, roles = (*given, out), (*roles, "output")
    has_defaults = _are_defaults(scale, softcap, temperature, is_causal, align)
    key: Key | None = None
    if has_defaults and dtype is None and type(dim) is int:  # Such arguments need no key of types.
        key, numbers = (name if len(roles) == 1 else (name, roles), dim, ()), ()
    elif dim is not None:  # A dim of None warns on every call.
        key = key_of((name, roles), (dim, dtype, is_causal, align), numbers)
    if (result := replay(key, given, numbers)) is not None:
        return result  # type: ignore[no-any-return]

    if has_defaults and len(roles) == 1 and checks.has_torch_only_layout(input):
        backends.fall_back(name, "the kernels need a dense tensor", current.settings)
        return getattr(stock, name)(input, checks.check_dim(name, dim, input.dim()), dtype)  # type: ignore[no-any-return]
    call, tensors = check_softmax(name, input, dim, *rest)
    site = Site(key, roles, given, numbers, transforms.with_scaling, transforms.value_checks(roles, tensors))
    return _normalize(call, tensors, out, site)


def _are_defaults(scale: object, softcap: object, temperature: object, is_causal: object, align: object) -> bool:
    return scale is temperature is _ONE and softcap is None and is_causal is False and align is _TOP_LEFT


@torch.fx.wrap
def _rms_softmax(input: Tensor, dim: int, dtype: torch.dtype | None, eps: float, out: Tensor | None) -> Tensor:
    given, roles = ((input,), ("input",)) if out is None else ((input, out), ("input", "output"))
    key = key_of(("rms_softmax", roles), (dim, dtype), (eps,))
    if (result := replay(key, given, (eps,))) is not None:
        return result  # type: ignore[no-any-return]
    call, tensors = check_rms_softmax(input, dim, dtype, eps, out)
    return _normalize(call, tensors, out, Site(key, roles, given, (eps,), _with_eps))


def _with_eps(call: Call, eps: float) -> Call:
    return Call(call.name, call.dim, call.dtype, Options(eps=checks.check_eps(call.name, eps)))


@torch.fx.wrap
def _logsumexp(input: Tensor, dim: int | Sequence[int] | None, keepdim: bool, out: Tensor | None = None) -> Tensor:
    is_plain = keepdim is False and type(dim) is int
    key = ("logsumexp", dim, ()) if is_plain else key_of("logsumexp", (dim, keepdim))
    if out is None and (known := replay(key, (input,))) is not None:
        return known  # type: ignore[no-any-return]
    call, checked, shape = check_logsumexp(input, dim, keepdim, out)
    site = Site(key, ("input",), (input,), shapes={"output": shape}) if out is None else None
    result: Tensor = routes.forward(ROWS, call, {"input": checked}, current.settings, partial(_viewed, shape), site)
    return result if out is None else copied(result, out)


def _viewed(shape: Sequence[int], results: Results) -> Tensor:
    """A replay has allocated the result in that shape already."""
    return results[0] if list(results[0].shape) == shape else results[0].view(shape)


def _normalize(call: Call, tensors: Tensors, out: Tensor | None, site: Site) -> Tensor:
    """Runs an operation whose result has the shape of its input."""
    if out is not None and check_out(call, tensors, site.given[0], out):
        tensors = {**tensors, "output": out}
    result: Tensor = routes.forward(ROWS, call, tensors, current.settings, first_output, site)
    return result if out is None or result is out else copied(result, out)

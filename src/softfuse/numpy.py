"""The row operations on NumPy arrays, with the arguments of `scipy.special`.

`axis` is an int, a tuple of ints, or None for the whole array. Floats keep their dtype, and integers give float64.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch.compiler import is_dynamo_compiling

from softfuse.core import private
from softfuse.core.call import PLAIN, Call, Options
from softfuse.core.errors import Unavailable, Unsupported
from softfuse.cpu import arrays
from softfuse.dispatch import backends
from softfuse.dispatch.settings import current
from softfuse.ops import checks
from softfuse.ops.rows.family import ROWS
from softfuse.reference import arrays as formulas

__all__ = ["log_softmax", "logsumexp", "rms_softmax", "softmax"]

Axis = int | Sequence[int] | None
Array = NDArray[Any]
_FLOAT64 = np.dtype(np.float64)


def softmax(x: ArrayLike, axis: Axis = None) -> Array:
    """`exp(x) / sum(exp(x))` over `axis`."""
    return _normalise("softmax", x, axis, PLAIN)


def log_softmax(x: ArrayLike, axis: Axis = None) -> Array:
    """The logarithm of `softmax`, which stays accurate where `softmax` underflows."""
    return _normalise("log_softmax", x, axis, PLAIN)


def rms_softmax(x: ArrayLike, axis: Axis = None, *, eps: float = 1e-5) -> Array:
    """`softmax(x / sqrt(mean(x * x) + eps))` over `axis`. A non-finite entry makes its row NaN."""
    return _normalise("rms_softmax", x, axis, Options(eps=checks.check_eps("rms_softmax", eps)))


def logsumexp(
    a: ArrayLike, axis: Axis = None, b: ArrayLike | None = None, keepdims: bool = False, return_sign: bool = False
) -> Any:
    """`log(sum(b * exp(a)))` over `axis`: an array, or a NumPy scalar if no axis is left.

    A negative sum gives NaN. With `return_sign`, the result is the pair (log(abs(sum)), sign(sum)).
    """
    if is_dynamo_compiling():
        return _untraced(logsumexp, a, axis, b, keepdims, return_sign)
    name = "logsumexp"
    for argument, flag in (("keepdims", keepdims), ("return_sign", return_sign)):
        if flag is not None and not isinstance(flag, int | np.bool_ | np.integer):
            raise TypeError(f"{name}: {argument} must be a bool, not {type(flag).__name__}")
    array, dtype = _check_array(name, "a", a)
    if b is not None or dtype.itemsize > _FLOAT64.itemsize:
        array, weights, dtype = _check_weights(a, array, 1 if b is None else b)
        axes = _check_axes(name, axis, array.ndim)
        backends.fall_back(name, "no kernel takes b or long doubles", current.settings)
        size, sign = formulas.signed_logsumexp(array, weights, axes)
        results = [size, sign] if return_sign else [np.where(sign < 0, np.nan, size)]
    else:
        array = array if array.ndim else array.reshape(1)
        axes = _check_axes(name, axis, array.ndim)
        results = [size := _reduce(array if arrays.can_read(array) else array.astype(dtype), axes, dtype)]
        if return_sign:
            results.append(np.where(np.isnan(size), size, size > -np.inf))
    results = [(each if keepdims else each.squeeze(axes)).astype(dtype, copy=False)[()] for each in results]
    return tuple(results) if return_sign else results[0]


@private.disable_dynamo  # type: ignore[untyped-decorator]
def _untraced(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Hides a call from torch.compile, which traces NumPy code too and cannot follow ours."""
    return function(*args, **kwargs)


def _normalise(name: str, given: ArrayLike, axis: Axis, options: Options) -> Array:
    if is_dynamo_compiling():
        return _untraced(_normalise, name, given, axis, options)  # type: ignore[no-any-return]
    x, dtype = _check_array(name, "x", given)
    axes, out = _check_axes(name, axis, x.ndim), np.empty_like(x, dtype)
    if dtype.itemsize > _FLOAT64.itemsize:
        backends.fall_back(name, "no kernel takes long doubles", current.settings)
        out[...] = formulas.normalise(name, x, axes, options.eps)
    elif not (arrays.can_read(x) and _run(name, x, out, axes, options)):
        # Copy the values into a result whose layout lets the axes be flattened into one, and normalise them in place.
        del out
        order = [*(d for d in range(x.ndim) if d not in axes), *axes]
        out = np.empty([x.shape[d] for d in order], dtype).transpose(np.argsort(order))
        out[...] = x
        _run(name, out, out, axes, options)
    return out[()]  # type: ignore[no-any-return]


def _reduce(a: Array, axes: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """The logsumexp over `axes`, which stay with size 1.

    If the axes cannot be flattened into one, the longest is reduced first.
    """
    out = np.empty([1 if d in axes else size for d, size in enumerate(a.shape)], dtype)
    if _run("logsumexp", a, out, axes, PLAIN):
        return out
    partial = _reduce(a, (max(axes, key=a.shape.__getitem__),), _FLOAT64)
    return _reduce(partial, axes, _FLOAT64).astype(dtype)


def _run(name: str, x: Array, out: Array, axes: tuple[int, ...], options: Options) -> bool:
    """Writes the result to `out`. Returns False, having done nothing, if the axes cannot be flattened into one."""
    settings = current.settings
    reason, is_broken = options.float64_reason, False
    if settings.backend not in (None, "cpu"):
        reason = f"that backend has no {name} of arrays"
    if reason is None:
        try:
            return arrays.run(name, x, out, axes, options, settings.invariant)
        except Unsupported as error:
            reason, is_broken = str(error), isinstance(error, Unavailable)
    backends.fall_back(name, reason, settings, is_broken)
    last = range(x.ndim - len(axes), x.ndim)
    rows, results = np.moveaxis(x, axes, last), np.moveaxis(out, axes, last)
    shape = (math.prod(rows.shape[: last.start]), math.prod(rows.shape[last.start :]))
    input = torch.from_numpy(rows.astype(out.dtype, order="C").reshape(shape))
    (result,) = ROWS.reference(Call(name, 1, input.dtype, options), {"input": input}, settings)
    results[...] = result.numpy().reshape(results.shape)
    return True


def _check_array(name: str, argument: str, given: ArrayLike) -> tuple[Array, np.dtype[Any]]:
    """Returns the argument as an array, and the dtype of the result."""
    if type(given) is np.ndarray:
        array = given
    elif isinstance(given, np.ma.MaskedArray):
        raise TypeError(f"{name}: {argument} is a masked array, whose mask would be lost; use .filled(-np.inf)")
    else:
        try:
            array = np.asarray(given)
        except (ValueError, TypeError, RuntimeError) as error:
            kind = ValueError if isinstance(error, ValueError) else TypeError
            raise kind(f"{name}: {argument} cannot be made an array: {error}") from error
    if array.dtype.kind in "biu":
        return array, _FLOAT64
    if array.dtype.kind != "f":
        raise TypeError(f"{name}: {argument} must hold integers or real floats, not {array.dtype}")
    return array, array.dtype if array.dtype.isnative else array.dtype.newbyteorder()


def _check_weights(a: ArrayLike, array: Array, b: ArrayLike) -> tuple[Array, Array, np.dtype[Any]]:
    """Returns `a` and `b` broadcast together, and the result's dtype. `array` is `a`, already converted.

    As in NumPy, a Python number is weakly typed: it does not widen the result.
    """
    weights = _check_array("logsumexp", "b", b)[0]
    pairs = ((a, array), (b, weights))
    dtype = np.result_type(*(given if isinstance(given, int | float) else converted for given, converted in pairs))
    try:
        array, weights = np.broadcast_arrays(np.atleast_1d(array), weights)
    except ValueError as error:
        raise ValueError(f"logsumexp: b of shape {weights.shape} does not broadcast with a of {array.shape}") from error
    return array, weights, dtype if dtype.kind == "f" else _FLOAT64


def _check_axes(name: str, axis: Axis, rank: int) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(rank))
    axes = []
    for each in axis if isinstance(axis, tuple | list) else (axis,):
        try:
            number = operator.index(each)  # type: ignore[arg-type]
        except TypeError:
            number = None
        if number is None or isinstance(each, bool):
            raise TypeError(f"{name}: axis must be an int, a tuple of them or None, not {axis!r}")
        if not rank and number in (0, -1):  # As in NumPy's reductions.
            continue
        if not -rank <= number < rank:
            raise np.exceptions.AxisError(number, rank, name)
        axes.append(number % rank)
    if len(set(axes)) < len(axes):
        raise ValueError(f"{name}: axis names an axis more than once: {axis}")
    return tuple(sorted(axes))

"""NumPy formulas for the calls of `softfuse.numpy` that torch cannot serve: long doubles, and weighted logsumexp."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def normalise(name: str, x: Array, axes: tuple[int, ...], eps: float) -> Array:
    with np.errstate(all="ignore"):
        if name == "rms_softmax" and x.size:
            x = x / np.sqrt(np.mean(x * x, axes, keepdims=True) + eps)
        shifted = x - np.max(x, axes, keepdims=True, initial=-np.inf)
        logs: Array = shifted - signed_logsumexp(shifted, np.ones((), x.dtype), axes)[0]
        return logs if name == "log_softmax" else np.exp(logs)


def signed_logsumexp(a: Array, b: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """The log of the absolute value of `sum(b * exp(a))`, and the sum's sign, both with `axes` kept.

    A zero in `b` masks out its term.
    """
    with np.errstate(all="ignore"):
        a = np.where(b != 0, a, -np.inf).astype(np.result_type(a, b, np.float64))
        top = np.max(a, axes, keepdims=True, initial=-np.inf)
        shift = np.where(np.isfinite(top), top, 0)
        terms, is_top = b * np.exp(a - shift), a == top
        # The largest terms are summed separately, so that the rest counts even if it is below their rounding error.
        largest, rest = (np.sum(terms, axes, keepdims=True, where=which) for which in (is_top, ~is_top))
        log_abs = np.where(
            abs(rest) < abs(largest), np.log(abs(largest)) + np.log1p(rest / largest), np.log(abs(largest + rest))
        )
        return log_abs + shift, np.sign(largest + rest)

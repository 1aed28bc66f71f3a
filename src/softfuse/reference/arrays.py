"""NumPy formulas for the calls of `softfuse.numpy` that torch cannot hold or has no form of: long doubles, weights."""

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
    """The logarithm of the size of `sum(b * exp(a))`, and its sign. Both keep the axes. A zero in `b` drops a term."""
    with np.errstate(all="ignore"):
        a = np.where(b != 0, a, -np.inf).astype(np.result_type(a, b, np.float64))
        top = np.max(a, axes, keepdims=True, initial=-np.inf)
        shift = np.where(np.isfinite(top), top, 0)
        terms, is_top = b * np.exp(a - shift), a == top
        # The largest terms are counted apart, so that a rest below their rounding error still shows.
        lead, rest = (np.sum(terms, axes, keepdims=True, where=which) for which in (is_top, ~is_top))
        size = np.where(abs(rest) < abs(lead), np.log(abs(lead)) + np.log1p(rest / lead), np.log(abs(lead + rest)))
        return size + shift, np.sign(lead + rest)

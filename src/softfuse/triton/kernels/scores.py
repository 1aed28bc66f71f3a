"""From the products of queries and keys to scores: the scale, the softcap and the mask."""

import triton
import triton.language as tl

from softfuse.triton.kernels.state import INF, LOG2_E


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """The hardware's own is good to 11 bits, which a softcap would multiply."""
    near_zero = tl.fma(x * x * x, -1 / 3, x)
    return tl.where(tl.abs(x) < 0.04, near_zero, 1.0 - 2.0 / (1.0 + tl.exp2(x * (2 * LOG2_E))))


@triton.jit
def scored(products: tl.tensor, scaling: tl.tuple) -> tl.tuple:
    """The scores before any mask, and the derivative of the softcap."""
    slope = 1.0
    if scaling.inner is not None:
        products *= scaling.inner
    if scaling.softcap is not None:
        squashed = _tanh(products)
        products, slope = squashed * scaling.softcap, 1.0 - squashed * squashed
    return products, slope


@triton.jit
def masked(scores: tl.tensor, keep: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Adds a floating mask, and narrows `keep`."""
    if mask.dtype.is_floating():
        scores, keep = scores + mask.to(tl.float32), keep & (mask.to(tl.float32) != -INF)
    else:
        keep &= mask != 0
    return scores, keep

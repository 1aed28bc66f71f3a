"""Turns query-key dot products into scores by applying the scale, the softcap and the mask."""

import triton
import triton.language as tl

from softfuse.triton.kernels.state import INF, LOG2_E


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Computes tanh from exp2. The hardware's tanh is accurate to only 11 bits, and a softcap multiplies that error."""
    near_zero = tl.fma(x * x * x, -1 / 3, x)
    return tl.where(tl.abs(x) < 0.04, near_zero, 1.0 - 2.0 / (1.0 + tl.exp2(x * (2 * LOG2_E))))


@triton.jit
def scale_and_cap(products: tl.tensor, scaling: tl.tuple) -> tl.tuple:
    """Returns the scores before masking, and the derivative of the softcap."""
    slope = 1.0
    if scaling.inner is not None:
        products *= scaling.inner
    if scaling.softcap is not None:
        tanh = _tanh(products)
        products, slope = tanh * scaling.softcap, 1.0 - tanh * tanh
    return products, slope


@triton.jit
def apply_mask(scores: tl.tensor, keep: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Adds a floating-point mask to the scores, and clears `keep` wherever a mask of either kind masks an entry out."""
    if mask.dtype.is_floating():
        scores, keep = scores + mask.to(tl.float32), keep & (mask.to(tl.float32) != -INF)
    else:
        keep &= mask != 0
    return scores, keep

"""From stored values x to logits z = cap(scale * x) / temperature + mask.

As cuda/kernels/rows/transform.cuh explains, z is kept as a positive factor times u, and the factor is applied only
after the maximum of u has been subtracted, so that nothing overflows.
"""

import math

import torch
from torch import Tensor

from softfuse.core.call import MAX_FACTOR, Call, Tensors
from softfuse.reference import factories
from softfuse.reference.state import origin, times


def has_empty_rows(x: Tensor, dim: int) -> bool:
    """Whether the width is 0. It does not look at the number of rows, which torch.compile may not know."""
    return x.dim() > 0 and x.shape[dim] == 0


def positions(x: Tensor, dim: int) -> Tensor:
    shape = [size if d == dim else 1 for d, size in enumerate(x.shape)]
    return factories.arange(x, x.shape[dim] if x.dim() else 1).view(shape)


def causal_lengths(call: Call, x: Tensor) -> Tensor:
    return positions(x, x.dim() - 2) + call.options.diagonal(x.shape[-2], x.shape[-1])


def kept(call: Call, tensors: Tensors) -> Tensor | None:
    """True where an entry is not masked out, or None if the call has no mask, lengths or causality."""
    x, mask = tensors["input"], tensors.get("mask")
    keep = mask != -math.inf if mask is not None and mask.is_floating_point() else mask
    for lengths in (tensors.get("lengths"), causal_lengths(call, x) if call.options.causal else None):
        if lengths is not None:
            within = positions(x, call.dim) < lengths
            keep = within if keep is None else keep & within
    return keep


def factor(call: Call, tensors: Tensors, like: Tensor) -> Tensor:
    """The factor in z = factor * u, with any per-row temperatures. It is NaN where a temperature is not positive."""
    if "temperatures" not in tensors:
        return like.new_ones(()) * call.options.factor
    temperatures = tensors["temperatures"].to(like.dtype)
    bounded = (call.options.factor / temperatures).clamp(1 / MAX_FACTOR, MAX_FACTOR)
    return bounded.masked_fill(~(temperatures > 0), math.nan)


def capped(call: Call, x: Tensor) -> Tensor:
    """x after the softcap, or with the sign of the scale: u before any mask."""
    options = call.options
    if options.softcap is not None:
        return options.softcap * torch.tanh(x * options.inner)
    return x if options.scale > 0 else x * options.inner


def shifted_logits(call: Call, tensors: Tensors, keep: Tensor | None) -> Tensor:
    """z minus its maximum, with -inf where an entry is masked out."""
    x, mask = tensors["input"], tensors.get("mask")
    u, scale = capped(call, x if keep is None else x.where(keep, 0.0)), factor(call, tensors, x)
    if keep is not None:
        if mask is not None and mask.is_floating_point():
            value_scale = 0.5 * scale.detach().clamp(max=1.0).log2().floor().exp2()
            scale = scale / value_scale
            u = u * value_scale + mask.where(keep, 0.0) * scale.reciprocal()
        u = u.where(keep, -math.inf)
    return times(u - origin(u, call.dim), scale)


def backward(call: Call, tensors: Tensors, x: Tensor, dz: Tensor, keep: Tensor | None) -> Tensor:
    """Converts the gradient of z into the gradient of x. The values of `x` are used only with a softcap."""
    options = call.options
    slope = factor(call, tensors, dz) * options.inner
    if options.softcap is not None:
        tanh = torch.tanh((x if keep is None else x.where(keep, 0.0)) * options.inner)
        slope = slope * options.softcap * (1 - tanh.square())
    return dz * slope if keep is None else (dz * slope).where(keep, 0.0)

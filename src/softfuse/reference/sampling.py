"""Sampling by a sort and a cumulative sum, in float64."""

import math

import torch
from torch import Tensor

from softfuse.core.call import MAX_FACTOR, Request, Tensors
from softfuse.reference import philox


def sample(request: Request, tensors: Tensors) -> tuple[Tensor, Tensor]:
    """Tokens and their log-probabilities, both with a last dim of size 1. The log-probabilities are differentiable."""
    logits = tensors["input"]
    result_dtype = torch.promote_types(logits.dtype, torch.float32)

    def setting(role: str, dtype: torch.dtype) -> Tensor:
        given = tensors[role] if role in tensors else logits.new_full((), getattr(request, role), dtype=dtype)
        return given.to(dtype).expand(*logits.shape[:-1], 1)

    temperature, top_p, min_p = (setting(role, torch.float64) for role in ("temperature", "top_p", "min_p"))
    x = logits.double() if logits.shape[-1] else logits.new_full(temperature.shape, -math.inf, dtype=torch.float64)
    valid = x.detach().amax(-1, keepdim=True).isfinite() & (temperature >= 0) & temperature.isfinite()
    valid = valid & (top_p >= 0) & (top_p <= 1) & (min_p >= 0) & (min_p <= 1)
    x, is_greedy = x.where(valid, 0.0), temperature == 0
    gaps = x - x.detach().amax(-1, keepdim=True)
    scale = temperature.where(valid & ~is_greedy, 1.0).reciprocal().clamp(1 / MAX_FACTOR, MAX_FACTOR)
    z = (gaps.nan_to_num(neginf=0.0) * scale).masked_fill(gaps.isneginf(), -math.inf)

    keep = (z >= min_p.log()) & ~(is_greedy & (gaps < 0))
    if request.filters(tensors):
        keep = keep & (x >= _threshold(x.detach(), z.detach(), setting("top_k", torch.int64), top_p))
    weights = z.exp().where(keep | ~valid, 0.0)
    sums = _fixed_point_cumsum(weights.detach())
    uniform = philox.uniform(setting("seed", torch.int64), setting("position", torch.int64)).masked_fill(is_greedy, 0.0)
    target = (uniform * sums[..., -1:]).long().minimum(sums[..., -1:] - 1)
    tokens = (sums <= target).sum(-1, keepdim=True)
    logprobs = (z.gather(-1, tokens) - weights.sum(-1, keepdim=True).log()).masked_fill(is_greedy, 0.0)
    return tokens.where(valid, -1), logprobs.where(valid, math.nan).to(result_dtype)


def _threshold(x: Tensor, z: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """The smallest logit that top-k and then top-p keep."""
    width = x.shape[-1]
    ordered, order = x.sort(-1, descending=True)
    kth_largest = ordered.gather(-1, top_k.where(top_k > 0, width).clamp(max=width) - 1)
    sums = _fixed_point_cumsum(z.gather(-1, order).exp().where(ordered >= kth_largest, 0.0))
    below_top_p = (sums.double() < top_p * sums[..., -1:]).sum(-1, keepdim=True)
    return ordered.gather(-1, below_top_p.clamp(max=width - 1)).where(top_p < 1, kth_largest)


def _fixed_point_cumsum(weights: Tensor) -> Tensor:
    """Sums in fixed point, as the CUDA kernel does, because torch adds floats in an order that depends on the batch."""
    width_bits = (weights.new_zeros(()) + weights.shape[-1] + 0.5).log2().ceil()
    # The dim must not be -1: given a negative dim, a DTensor's cumsum starts afresh in each shard.
    return (weights * (62 - width_bits).exp2()).long().cumsum(weights.dim() - 1)

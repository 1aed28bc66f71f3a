"""Sampling by a sort and a cumulative sum, in float64. The log-probabilities are differentiable."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from softfuse.core.call import MAX_FACTOR, PENALTIES, Call, Request, Results, Tensors
from softfuse.reference import factories, philox


class _Distribution(NamedTuple):
    z: Tensor
    """The logits after the temperature, less their maximum."""
    weights: Tensor
    """exp(z) for the tokens that the filters keep, and 0 for the others."""
    is_valid: Tensor
    is_greedy: Tensor


def sample(call: Call, tensors: Tensors) -> Results:
    request = call.request
    z, weights, is_valid, is_greedy = _distribution(request, tensors)
    sums = _fixed_point_cumsum(weights.detach())
    counter = (_setting(request, tensors, role, torch.int64) for role in ("seed", "position", "draw"))
    uniform = philox.uniform(*counter).masked_fill(is_greedy, 0.0)
    target = (uniform * sums[..., -1:]).long().minimum(sums[..., -1:] - 1)
    tokens = (sums <= target).sum(-1, keepdim=True)
    logprobs = (z.gather(-1, tokens) - weights.sum(-1, keepdim=True).log()).masked_fill(is_greedy, 0.0)
    return tokens.where(is_valid, -1).squeeze(-1), logprobs.where(is_valid, math.nan).to(call.dtype).squeeze(-1)


def sampling_probs(call: Call, tensors: Tensors) -> Results:
    _, weights, is_valid, is_greedy = _distribution(call.request, tensors)
    is_first = (weights > 0) & ((weights > 0).cumsum(weights.dim() - 1) == 1)
    probabilities = (weights / weights.sum(-1, keepdim=True)).where(~is_greedy, is_first.double())
    return (probabilities.where(is_valid, math.nan)[..., : tensors["input"].shape[-1]].to(call.dtype),)


def top_logprobs(call: Call, tensors: Tensors) -> Results:
    request, width = call.request, tensors["input"].shape[-1]
    temperature, softcap = _setting(request, tensors, "temperature"), _setting(request, tensors, "softcap")
    x = _not_empty(tensors["input"]).double()
    is_valid = x.detach().amax(-1, keepdim=True).isfinite() & (temperature > 0) & temperature.isfinite() & (softcap > 0)
    x = x.where(is_valid, 0.0)
    z = _tempered(_capped(x, softcap) if _is_capped(request, tensors) else x, temperature.where(is_valid, 1.0))
    logprobs = (z - z.exp().sum(-1, keepdim=True).log()).where(is_valid, math.nan).to(call.dtype)
    ids = _largest(x.detach(), request.top_k)

    token = tensors["token"].long() if "token" in tensors else torch.full_like(temperature, -1, dtype=torch.int64)
    has_token = is_valid & (token >= 0) & (token < width)
    token = token.where(has_token, 0)
    of_token = logprobs.gather(-1, token).where(has_token, math.nan if "token" in tensors else 0.0)
    rank = ((x > x.gather(-1, token)).sum(-1, keepdim=True) + 1).where(has_token, -1)
    return ids.where(is_valid, -1), of_token.squeeze(-1), rank.squeeze(-1), logprobs.gather(-1, ids)


def _largest(x: Tensor, n: int) -> Tensor:
    """The positions of the n largest values, descending. `topk` alone would break ties in any order."""
    last = x.topk(torch.sym_max(n, 1)).values[..., -1:]
    earliness = (x.shape[-1] - factories.arange(x, x.shape[-1])).where(x >= last, 0)
    winners = (earliness + (x > last) * x.shape[-1]).topk(n).indices
    # Tied winners are in token order now. Adding zero makes -0 tie with +0.
    return winners.gather(-1, (x.gather(-1, winners) + 0.0).argsort(dim=-1, descending=True, stable=True))


def _setting(request: Request, tensors: Tensors, role: str, dtype: torch.dtype = torch.float64) -> Tensor:
    """A value for each row. A softcap that is off is infinite."""
    logits, number = tensors["input"], getattr(request, role)
    given = (
        tensors[role] if role in tensors else logits.new_full((), math.inf if number is None else number, dtype=dtype)
    )
    return given.to(dtype).expand(*logits.shape[:-1], 1)


def _not_empty(x: Tensor) -> Tensor:
    """A row of no tokens becomes a row with no finite logit."""
    return x if x.shape[-1] else x.new_full((*x.shape[:-1], 1), -math.inf)


def _is_capped(request: Request, tensors: Tensors) -> bool:
    return request.softcap is not None or "softcap" in tensors


def _capped(x: Tensor, softcap: Tensor) -> Tensor:
    is_on = softcap.isfinite() & (softcap > 0)
    softcap = softcap.where(is_on, 1.0)
    return (softcap * torch.tanh(x / softcap)).where(is_on, x)


def _tempered(x: Tensor, temperature: Tensor) -> Tensor:
    gaps = x - x.detach().amax(-1, keepdim=True)
    scale = temperature.reciprocal().clamp(1 / MAX_FACTOR, MAX_FACTOR)
    return (gaps.nan_to_num(neginf=0.0) * scale).masked_fill(gaps.isneginf(), -math.inf)


def _flags(mask: Tensor, logits: Tensor) -> Tensor:
    if mask.dtype == torch.bool:
        return mask
    bits = mask[..., None].long().bitwise_right_shift(factories.arange(mask, 32)) & 1
    return bits.flatten(-2)[..., : logits.shape[-1]].bool()


def _adjusted(request: Request, tensors: Tensors) -> Tensor:
    """The logits after the softcap, the bias, the penalties and `allowed`. A setting out of range makes them NaN.

    The arithmetic is float32 for all but float64 logits, so that every backend finds the same ties.
    """
    x = tensors["input"].to(torch.promote_types(tensors["input"].dtype, torch.float32))
    softcap, repetition, frequency, presence = (_setting(request, tensors, r, x.dtype) for r in ("softcap", *PENALTIES))
    if _is_capped(request, tensors):
        x = _capped(x, softcap)
    if "bias" in tensors:
        x = x + tensors["bias"].to(x.dtype)
    is_in_range = (softcap > 0) & (repetition > 0) & repetition.isfinite() & frequency.isfinite() & presence.isfinite()
    if request.penalises(tensors):
        counts = tensors["counts"].to(x.dtype) if "counts" in tensors else torch.zeros_like(repetition)
        is_repeated = (counts > 0) | _flags(tensors["in_prompt"], x) if "in_prompt" in tensors else counts > 0
        x = (x / repetition).where(x > 0, x * repetition).where(is_repeated, x)
        x = x - (frequency * counts + presence).where(counts > 0, 0.0)
        is_off = (repetition == 1) & (frequency == 0) & (presence == 0)
        is_in_range = is_in_range & (is_off | (counts >= 0).all(-1, keepdim=True))
    if "allowed" in tensors:
        x = x.where(_flags(tensors["allowed"], x), -math.inf)
    return x.where(is_in_range, math.nan)


def _distribution(request: Request, tensors: Tensors) -> _Distribution:
    temperature, top_p, min_p = (_setting(request, tensors, role) for role in ("temperature", "top_p", "min_p"))
    x = _not_empty(_adjusted(request, tensors) if request.adjusts(tensors) else tensors["input"]).double()
    is_valid = x.detach().amax(-1, keepdim=True).isfinite() & (temperature >= 0) & temperature.isfinite()
    is_valid = is_valid & (top_p >= 0) & (top_p <= 1) & (min_p >= 0) & (min_p <= 1)
    x, is_greedy = x.where(is_valid, 0.0), temperature == 0
    z = _tempered(x, temperature.where(is_valid & ~is_greedy, 1.0))

    keep = (z >= min_p.log()) & ~(is_greedy & (z < 0))
    if request.filters(tensors):
        keep = keep & (x >= _threshold(x.detach(), z.detach(), _setting(request, tensors, "top_k", torch.int64), top_p))
    return _Distribution(z, z.exp().where(keep | ~is_valid, 0.0), is_valid, is_greedy)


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

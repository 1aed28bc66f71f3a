"""Attention through a block table, and the merge of finished results."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from softfuse.core.attention import Attention, Merge, stacks_of
from softfuse.core.call import Tensors
from softfuse.core.tensors import is_recording
from softfuse.reference import attention, factories
from softfuse.reference.state import weigh

SLAB_TOKENS = 512
SLAB_VALUES = 2**24
"""The most of a cache that is gathered and widened at a time."""


def paged(call: Attention, tensors: Tensors, wide: torch.dtype) -> list[Tensor]:
    """The slabs are all of one size and are summed in order, so that a wider table changes no bit."""
    query, table, lengths = tensors["query"].contiguous().to(wide), tensors["table"], tensors["lengths"].long()[:, None]
    (batch, width), (pages, key_heads, page, dim) = table.shape, tensors["key"].shape
    span = width * page if call.window is None or is_recording() else min(width * page, call.window)
    if is_recording():
        step, count = span + 1, 1
    else:
        step = max(min(SLAB_TOKENS, SLAB_VALUES // max(batch * key_heads * dim, 1)), 1)
        count = max(-(-span // step), 1)
    firsts = torch.zeros_like(lengths) if call.window is None else lengths.clamp(min=call.window) - call.window
    positions = firsts.clamp(max=width * page) + factories.arange(table, count * step)
    numbers = torch.nn.functional.pad(table.long(), (0, 1), value=-1).gather(1, (positions // page).clamp(max=width))
    keep = positions < lengths
    known = (numbers >= 0) & (numbers < pages)
    invalid = (lengths > width * page) | (keep & ~known).any(1, keepdim=True)
    numbers, keep = numbers.where(known, 0), keep & known

    spans = [slice(i * step, (i + 1) * step) for i in range(count)]

    def slabs(cache: Tensor) -> Iterator[Tensor]:
        cache = cache if pages else cache.new_zeros((1, *cache.shape[1:]))
        for at in spans:
            gathered = cache[numbers[:, at], :, positions[:, at] % page].where(keep[:, at, None, None], 0.0)
            yield gathered.transpose(1, 2).contiguous().to(wide)  # The order of a product depends on the strides.

    logits = torch.cat([attention.grouped(query, keys.mT) for keys in slabs(tensors["key"])], -1)
    logits = attention.capped(call, logits * attention.scale_of(call, query))[0].where(keep[:, None, None], -math.inf)
    top, every_weight = weigh(attention.with_sinks(logits, tensors.get("sinks")), -1)[:2]
    total, weighted = every_weight[..., -1:], query.new_zeros(())
    for at, values in zip(spans, slabs(tensors["value"]), strict=True):
        weights = every_weight[..., at].contiguous()
        total, weighted = total + weights.sum(-1, keepdim=True), weighted + attention.grouped(weights, values)
    total, lse = attention.denominator(top, total.masked_fill(invalid[..., None, None], math.nan))
    return [weighted / total, lse[..., 0]]


def _weighed(tensors: Tensors) -> tuple[list[Tensor], tuple[Tensor, ...], Tensor]:
    """Each stack's outputs, with zeros for an empty part, then each part's softmax weight, then the joint lse."""
    stacks = stacks_of(tensors)
    shares, lse = attention.softmax(torch.cat([lses for _, lses in stacks]).movedim(0, -1))[:2]
    outputs = [outputs.masked_fill(lses.isneginf()[..., None], 0.0) for outputs, lses in stacks]
    return outputs, shares.movedim(-1, 0)[..., None].split([each.shape[0] for each in outputs]), lse[..., 0]


def merge(tensors: Tensors) -> list[Tensor]:
    outputs, shares, lse = _weighed(tensors)
    return [_mixed(outputs, shares), lse]


def merge_backward(call: Merge, tensors: Tensors) -> list[Tensor]:
    (outputs, shares, _), grad = _weighed(tensors), tensors["grad"]
    found: Tensors = {}
    merged = _mixed(outputs, shares)
    for i, (output, share) in enumerate(zip(outputs, shares, strict=True)):
        pull = (grad * (output - merged)).sum(-1) + tensors.get("grad_lse", 0.0)
        found |= {f"output{i}": share * grad, f"lse{i}": (share[..., 0] * pull).masked_fill(share[..., 0] == 0, 0.0)}
    return [found[role] for role in call.wanted]


def _mixed(outputs: list[Tensor], shares: tuple[Tensor, ...]) -> Tensor:
    first, *rest = ((share * output).sum(0) for output, share in zip(outputs, shares, strict=True))
    return sum(rest, first)

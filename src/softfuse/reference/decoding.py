"""Attention through a block table, and the merge of finished results."""

import math

import torch
from torch import Tensor

from softfuse.attending import Attending, parts_of
from softfuse.call import Tensors
from softfuse.reference import attention

SLAB_VALUES = 2**24
"""Of the cache, gathered at a time."""


def paged(call: Attending, tensors: Tensors, wide: torch.dtype) -> list[Tensor]:
    """It gathers and widens a few pages at a time, never the whole cache."""
    query, key, value, table = (tensors[role] for role in ("query", "key", "value", "table"))
    (batch, width), (pages, key_heads, page, dim) = table.shape, key.shape
    if pages == 0:
        key, value = key.new_zeros((1, *key.shape[1:])), value.new_zeros((1, *value.shape[1:]))
    lengths = tensors["lengths"].long().clamp(min=0)[:, None]
    spoilt = lengths > width * page
    step, parts = max(SLAB_VALUES // max(batch * key_heads * page * dim, 1), 1), {}
    for part, first in enumerate(range(0, max(width, 1), step)):
        numbers = table[:, first : first + step].long()
        positions = first * page + torch.arange(numbers.shape[1] * page, device=table.device)
        keep = positions < lengths
        if call.window is not None:
            keep = keep & (positions >= lengths - call.window)
        known = (numbers >= 0) & (numbers < pages)
        spoilt = spoilt | (keep & ~known.repeat_interleave(page, 1)).any(1, keepdim=True)
        slab = {"query": query.to(wide), "mask": keep[:, None, None]}
        for role, cache in (("key", key), ("value", value)):
            slab[role] = cache[numbers.where(known, 0)].transpose(1, 2).flatten(2, 3).to(wide)
        if part == 0 and "sinks" in tensors:
            slab["sinks"] = tensors["sinks"].to(wide)
        output, lse = attention.forward(Attending("attention", call.scale, call.softcap), slab)
        parts |= {f"output{part}": output[None], f"lse{part}": lse[None]}
    output, lse = merge(call, parts)
    return [output.masked_fill(spoilt[..., None, None], math.nan), lse.masked_fill(spoilt[..., None], math.nan)]


def _weighed(tensors: Tensors) -> tuple[list[Tensor], tuple[Tensor, ...], Tensor]:
    """Each stack's outputs, with zeros for an empty part; the parts' shares; and the joint lse."""
    stacks = parts_of(tensors)
    shares, lse, _ = attention.softmax(torch.cat([lses for _, lses in stacks]).movedim(0, -1))
    outputs = [outputs.masked_fill(lses.isneginf()[..., None], 0.0) for outputs, lses in stacks]
    return outputs, shares.movedim(-1, 0)[..., None].split([len(each) for each in outputs]), lse[..., 0]


def merge(call: Attending, tensors: Tensors) -> list[Tensor]:
    outputs, shares, lse = _weighed(tensors)
    return [_mixed(outputs, shares), lse]


def merge_backward(call: Attending, tensors: Tensors) -> list[Tensor]:
    (outputs, shares, _), grad, found = _weighed(tensors), tensors["grad"], {}
    merged = _mixed(outputs, shares)
    for i, (output, share) in enumerate(zip(outputs, shares, strict=True)):
        pull = (grad * (output - merged)).sum(-1) + tensors.get("grad_lse", 0.0)
        found |= {f"output{i}": share * grad, f"lse{i}": (share[..., 0] * pull).masked_fill(share[..., 0] == 0, 0.0)}
    return [found[role] for role in call.wanted.split()]


def _mixed(outputs: list[Tensor], shares: tuple[Tensor, ...]) -> Tensor:
    first, *rest = ((share * output).sum(0) for output, share in zip(outputs, shares, strict=True))
    return sum(rest, first)

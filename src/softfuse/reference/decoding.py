"""The reference for paged attention, and for merging the results of attention."""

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
"""The most values of a KV cache that are gathered and upcast at a time."""


def paged(call: Attention, tensors: Tensors, wide: torch.dtype) -> list[Tensor]:
    """Paged attention. Slabs have one size and are summed in order, so that a wider block table changes no bit."""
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
    page_ids = torch.nn.functional.pad(table.long(), (0, 1), value=-1).gather(1, (positions // page).clamp(max=width))
    keep = positions < lengths
    is_valid_page = (page_ids >= 0) & (page_ids < pages)
    invalid = (lengths > width * page) | (keep & ~is_valid_page).any(1, keepdim=True)
    page_ids, keep = page_ids.where(is_valid_page, 0), keep & is_valid_page

    spans = [slice(i * step, (i + 1) * step) for i in range(count)]

    def slabs(role: str) -> Iterator[Tensor]:
        for at in spans:
            yield gather(tensors, role, page_ids[:, at], positions[:, at] % page, keep[:, at], 0.0, wide)

    logits = torch.cat([attention.grouped(query, keys.mT) for keys in slabs("key")], -1)
    logits = attention.capped(call, logits * attention.scale_of(call, query))[0].where(keep[:, None, None], -math.inf)
    top, all_weights = weigh(attention.with_sinks(logits, tensors.get("sinks")), -1)[:2]
    total, weighted = all_weights[..., -1:], query.new_zeros(())
    for at, values in zip(spans, slabs("value"), strict=True):
        weights = all_weights[..., at].contiguous()
        total, weighted = total + weights.sum(-1, keepdim=True), weighted + attention.grouped(weights, values)
    total, lse = attention.denominator(top, total.masked_fill(invalid[..., None, None], math.nan))
    return [weighted / total * call.v_scale, lse[..., 0]]


def gather(
    tensors: Tensors, role: str, page_ids: Tensor, slots: Tensor, keep: Tensor, fill: float, wide: torch.dtype
) -> Tensor:
    """Reads (batch, tokens) slots of the cache "key" or "value" as (batch, kv_heads, tokens, dim), and scales them.

    The tokens that are not kept get the value `fill`.
    """
    cache, scale = tensors[role], tensors.get("k_scale" if role == "key" else "v_scale")
    cache = cache if cache.shape[0] else cache.new_zeros((1, *cache.shape[1:]))
    stored = cache[page_ids, :, slots].to(tensors["query"].dtype)  # The query's dtype holds every 8-bit value exactly.
    stored = stored.where(keep[..., None, None], fill)
    gathered = stored.transpose(1, 2).contiguous().to(wide)  # A matmul's summation order depends on strides.
    return gathered if scale is None else gathered * scale.reshape(-1, 1, 1)


def _outputs_and_weights(tensors: Tensors) -> tuple[list[Tensor], tuple[Tensor, ...], Tensor]:
    """Returns each stack's outputs (zeros for an empty part), each part's softmax weight, and the joint lse."""
    stacks = stacks_of(tensors)
    weights, lse = attention.softmax(torch.cat([lses for _, lses in stacks]).movedim(0, -1))[:2]
    outputs = [outputs.masked_fill(lses.isneginf()[..., None], 0.0) for outputs, lses in stacks]
    return outputs, weights.movedim(-1, 0)[..., None].split([each.shape[0] for each in outputs]), lse[..., 0]


def merge(tensors: Tensors) -> list[Tensor]:
    outputs, weights, lse = _outputs_and_weights(tensors)
    return [_weighted_sum(outputs, weights), lse]


def merge_backward(call: Merge, tensors: Tensors) -> list[Tensor]:
    (outputs, weights, _), grad = _outputs_and_weights(tensors), tensors["grad"]
    grads: Tensors = {}
    merged = _weighted_sum(outputs, weights)
    for i, (output, weight) in enumerate(zip(outputs, weights, strict=True)):
        unweighted = (grad * (output - merged)).sum(-1) + tensors.get("grad_lse", 0.0)
        grads[f"output{i}"] = weight * grad
        grads[f"lse{i}"] = (weight[..., 0] * unweighted).masked_fill(weight[..., 0] == 0, 0.0)
    return [grads[role] for role in call.wanted]


def _weighted_sum(outputs: list[Tensor], weights: tuple[Tensor, ...]) -> Tensor:
    first, *rest = ((weight * output).sum(0) for output, weight in zip(outputs, weights, strict=True))
    return sum(rest, first)

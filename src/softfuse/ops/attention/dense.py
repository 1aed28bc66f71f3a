"""`attention`: from the arguments of torch's scaled_dot_product_attention to a call on four dims."""

import math
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor

from softfuse.core.attention import Attention, Keys
from softfuse.core.call import Results, Tensors
from softfuse.dispatch import backends, modes, routes
from softfuse.dispatch.family import first_output
from softfuse.dispatch.replay import key_of, replay
from softfuse.dispatch.settings import current
from softfuse.dispatch.sites import Site
from softfuse.ops import checks
from softfuse.ops.attention import checks as shared
from softfuse.ops.attention.family import ATTENTION
from softfuse.ops.checks.spellings import as_float
from softfuse.ops.checks.transforms import ALIGNMENTS, broadcasts
from softfuse.reference import factories, stock

NAME = "attention"


class Attended(NamedTuple):
    output: Tensor
    lse: Tensor
    """The natural logarithm of each row's denominator."""


@overload
def attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = ..., dropout_p: float = ...,
    is_causal: bool = ..., *, scale: float | None = ..., enable_gqa: bool = ..., align: str = ...,
    window: int | None = ..., softcap: float | None = ..., sinks: Tensor | None = ..., return_lse: Literal[False] = ...,
) -> Tensor: ...  # fmt: skip
@overload
def attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = ..., dropout_p: float = ...,
    is_causal: bool = ..., *, scale: float | None = ..., enable_gqa: bool = ..., align: str = ...,
    window: int | None = ..., softcap: float | None = ..., sinks: Tensor | None = ..., return_lse: Literal[True],
) -> Attended: ...  # fmt: skip
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    align: str = "top_left",
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | Attended:
    """`torch.nn.functional.scaled_dot_product_attention`, with scores that never reach memory.

    `align="bottom_right"` puts the last query at the last key. `window=w` keeps the w most recent keys, the query's own
    included, so it is causal. `softcap` bounds the scaled scores before the mask is added. `sinks` holds a logit for
    each query head that joins the denominator only. A query that keeps no key gives zeros.
    """
    options = (scale, enable_gqa, align, window, softcap, sinks, return_lse)
    return _attend(query, key, value, attn_mask, dropout_p, is_causal, *options)


@torch.fx.wrap
def _attend(*arguments: Any) -> Tensor | Attended:
    query, key, value, mask, dropout_p, is_causal, *keywords = arguments
    scale, enable_gqa, align, window, softcap, sinks, return_lse = keywords
    given: tuple[Any, ...] = (query, key, value)
    roles: tuple[str, ...] = ("query", "key", "value")
    if mask is not None:
        given, roles = (*given, mask), (*roles, "mask")
    if sinks is not None:
        given, roles = (*given, sinks), (*roles, "sinks")
    numbers = (scale, softcap)
    known = key_of((NAME, roles), (dropout_p, is_causal, enable_gqa, align, window, return_lse), numbers)
    if (result := replay(known, given, numbers)) is not None:
        return result  # type: ignore[no-any-return]

    settings = current.settings
    if checks.has_torch_only_layout(query) and arguments[8:] == ("top_left", None, None, None, False):
        backends.fall_back(NAME, "the kernels need dense tensors", settings)
        options = dict(zip(("attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa"), arguments[3:8], strict=True))
        return stock.scaled_dot_product_attention(query, key, value, **options)
    call, tensors, rows = check_attention(*arguments)
    if call.dropout and not return_lse and _torch_has(call, tensors) and settings.backend in (None, "reference"):
        return _by_torch(call, tensors).reshape(*rows, value.shape[-1])
    if call.dropout:
        (batch, heads, queries, _), keys = tensors["query"].shape, key.shape[-2]
        for role, shape in (("query_noise", (queries, 1)), ("key_noise", (1, keys))):
            tensors[role] = factories.randint(query, 2**32, (batch, heads, *shape))
    site = Site(known, roles, given, numbers, shared.with_scaling)
    finish = first_output if len(rows) == 3 and not return_lse else partial(_returned, rows, return_lse)
    return routes.forward(ATTENTION, call, tensors, settings, finish, site)  # type: ignore[no-any-return]


def _returned(rows: Sequence[int], return_lse: bool, results: Results) -> Tensor | Attended:
    """`rows` is the shape that the caller expects of the lse."""
    output, lse = results[:2]
    if len(rows) != 3:
        output, lse = output.reshape(*rows, output.shape[-1]), lse.reshape(rows)
    return Attended(output, lse) if return_lse else output


def check_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    align: str,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    return_lse: bool,
) -> tuple[Attention, Tensors, list[int]]:
    """The call, its tensors, and the result's shape without its last dim."""
    for argument, flag in (("is_causal", is_causal), ("enable_gqa", enable_gqa), ("return_lse", return_lse)):
        checks.check_flag(NAME, argument, flag)
    checks.check_choice(NAME, "align", align, ALIGNMENTS)
    dropout_p = checks.check_number(NAME, "dropout_p", as_float(dropout_p), "zero or positive")
    if dropout_p > 1:
        raise ValueError(f"{NAME}: dropout_p must be at most 1, not {dropout_p}")
    bias: Any = attn_mask if type(attn_mask) is not Tensor and _is_causal_bias(attn_mask) else None
    if bias is not None:
        if is_causal:
            raise ValueError(f"{NAME}: attn_mask is a causal bias, so is_causal must be False")
        if bias.variant.name == "UPPER_LEFT" or bias.seq_len_q == bias.seq_len_kv:
            bias = None  # Torch takes these as is_causal=True, whatever lengths they were made for.
        attn_mask, is_causal, align = None, True, "top_left" if bias is None else "bottom_right"
    causal = align if is_causal or window is not None else None
    call = shared.check_options(Keys.DENSE, scale, softcap, window, causal, dropout_p)

    tensors = {"query": query, "key": key, "value": value}
    for role, tensor in tensors.items():
        checks.check_tensor(NAME, role, tensor)
        if tensor.dim() < 2:
            raise RuntimeError(f"{NAME}: {role} must have shape (..., tokens, dim), not {tuple(tensor.shape)}")
    if (lower := modes.autocast_dtype(query)) is not None:
        tensors = {role: shared.autocast(tensor, lower) for role, tensor in tensors.items()}
        attn_mask = shared.autocast(attn_mask, lower) if dropout_p and isinstance(attn_mask, Tensor) else attn_mask
    shared.check_alike(NAME, tensors)
    if key.shape[-1] != query.shape[-1]:
        raise RuntimeError(f"{NAME}: query has head dim {query.shape[-1]}, but key has {key.shape[-1]}")
    if key.shape[-2] != value.shape[-2]:
        raise RuntimeError(f"{NAME}: key has {key.shape[-2]} tokens, but value has {value.shape[-2]}")
    if bias is not None and (made := (bias.seq_len_q, bias.seq_len_kv)) != (query.shape[-2], key.shape[-2]):
        raise RuntimeError(f"{NAME}: attn_mask is for {made} tokens, not {(query.shape[-2], key.shape[-2])}")

    batch, heads, key_heads = _batch(tensors), *_heads(tensors, enable_gqa)
    rank = max(query.dim(), key.dim(), value.dim())
    rows = [*batch, heads, query.shape[-2]][-(rank - 1) :]
    tensors = {role: _on_four_dims(x, batch, heads if role == "query" else key_heads) for role, x in tensors.items()}
    if attn_mask is not None:
        tensors["mask"] = _mask(attn_mask, query, [*rows, key.shape[-2]], batch)
    if sinks is not None:
        tensors["sinks"] = shared.check_sinks(NAME, sinks, query, heads)
    return call, tensors, rows


def _is_causal_bias(mask: object) -> bool:
    """Torch's `causal_lower_right` and `causal_upper_left` are tensors in name only. Their module is slow to import."""
    bias = sys.modules.get("torch.nn.attention.bias")
    return bias is not None and isinstance(mask, bias.CausalBias)


def _batch(tensors: Tensors) -> list[int]:
    """The dims before the heads, which broadcast."""
    batch = list(tensors["query"].shape[:-3])
    for role in ("key", "value"):
        own = list(tensors[role].shape[:-3])
        own, batch = [1] * (len(batch) - len(own)) + own, [1] * (len(own) - len(batch)) + batch
        batch = [theirs if ours == 1 else ours for ours, theirs in zip(batch, own, strict=True)]
        if not broadcasts(own, batch):
            shapes = ", ".join(f"{role} {tuple(tensor.shape)}" for role, tensor in tensors.items())
            raise RuntimeError(f"{NAME}: the batch dims of {role} do not broadcast against the others': {shapes}")
    return batch


def _heads(tensors: Tensors, enable_gqa: bool) -> tuple[int, int]:
    """The heads of the result, and the KV heads once keys and values have been given the same number."""
    counts = {role: tensor.shape[-3] if tensor.dim() > 2 else 1 for role, tensor in tensors.items()}
    heads, keys, values = counts.values()
    if heads == 1 and not enable_gqa:
        heads = values if keys == 1 else keys
    for role in ("key", "value"):
        count = counts[role]
        if count != heads and count != 1 and not (enable_gqa and count and heads % count == 0):
            need = "which must divide them" if enable_gqa else "and sharing them needs enable_gqa=True"
            raise RuntimeError(f"{NAME}: query has {heads} heads, but {role} has {count}, {need}")
    return heads, 1 if heads == 0 else keys if keys == values else math.lcm(keys, values)


def _on_four_dims(tensor: Tensor, batch: Sequence[int], heads: int) -> Tensor:
    if tensor.dim() == 4 and len(batch) == 1 and tensor.shape[0] == batch[0] and tensor.shape[1] == heads:
        return tensor
    own = tensor.shape[-3] if tensor.dim() > 2 else 1
    if own == 0 and heads:  # There are no query heads either, but the kernels need at least one KV head.
        tensor = tensor.sum(-3, keepdim=True)
    elif own != 1 and own != heads:
        tensor = tensor.repeat_interleave(heads // own, -3)
    shape = (heads, *tensor.shape[-2:])
    return tensor.expand(*batch, *shape).reshape(math.prod(batch), *shape)


def _mask(mask: Tensor, query: Tensor, scores: Sequence[int], batch: Sequence[int]) -> Tensor:
    checks.check_beside(NAME, "attn_mask", mask, "query", query)
    if mask.dtype != torch.bool and mask.dtype not in checks.FLOATS:
        raise RuntimeError(f"{NAME}: attn_mask must be boolean (True keeps) or floating (added), not {mask.dtype}")
    if not broadcasts(mask.shape, scores):
        raise RuntimeError(f"{NAME}: attn_mask of shape {tuple(mask.shape)} does not broadcast to {tuple(scores)}")
    if mask.dim() < 4:
        return mask[(None,) * (4 - mask.dim())]
    return mask if len(batch) == 1 else _on_four_dims(mask, batch, mask.shape[-3])


def _torch_has(call: Attention, tensors: Tensors) -> bool:
    """Whether torch's own attention takes the call as it is. Its kernels have dropout."""
    square = tensors["query"].shape[2] == tensors["key"].shape[2]
    plainly_causal = "mask" not in tensors and (call.causal == "top_left" or square)
    extras = call.softcap is not None or call.window is not None or "sinks" in tensors
    if "mask" in tensors and tensors["mask"].dtype not in (torch.bool, tensors["query"].dtype):
        return False
    return call.dropout < 1 and not extras and (call.causal is None or plainly_causal)


def _by_torch(call: Attention, tensors: Tensors) -> Tensor:
    query, key, value, mask = tensors["query"], tensors["key"], tensors["value"], tensors.get("mask")
    options = (call.dropout, call.causal is not None)
    grouped = bool(query.shape[1] != key.shape[1])
    return stock.scaled_dot_product_attention(query, key, value, mask, *options, scale=call.scale, enable_gqa=grouped)

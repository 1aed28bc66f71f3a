"""Attention functions with transformers' calling convention."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from softfuse.hf import boundaries
from softfuse.hf.masks import LazyMask, Pattern
from softfuse.hf.sequences import Sequences, with_row_ends
from softfuse.ops.attention.dense import attention
from softfuse.ops.attention.packed import varlen_attention

NAME = 'attn_implementation="softfuse"'
HARMLESS = {
    # These are passed for FlashAttention, which takes no mask. Eager attention relies on the mask instead.
    *("position_ids", "max_length_q", "max_length_k", "deterministic"),
    # A model forwards its keyword arguments to every layer. These are meant for other parts of the model.
    *("use_cache", "cache_position", "logits_to_keep", "seq_idx", "token_type_ids", "mm_token_type_ids"),
    *("input_ids", "grid_thw", "return_dict", "output_hidden_states", "output_router_logits"),
    *("labels", "shift_labels", "num_items_in_batch", "ignore_index"),
    *("label_smoothing", "z_loss", "inplace_backward"),
}
"""Keyword arguments that have no effect on eager attention, and are ignored. `register` can add more.

An argument that is in neither this set nor `OPTIONS` raises an error unless it is None.
"""
OPTIONS = frozenset(("softcap", "s_aux", "position_bias", "output_attentions", "cu_seq_lens_q", "cu_seq_lens_k"))
OPTIONS |= {"dropout", "scaling", "is_causal", "sliding_window"}
"""The keyword arguments that softfuse acts on."""


def like_eager(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """The attention function that `register` installs. As in eager attention, the mask decides what is masked.

    The one addition is that `cu_seq_lens_q` keeps packed sequences apart, in the layers that it certainly describes.
    """
    _refuse_unknown(module, kwargs)
    queries, keys = query.shape[-2], key.shape[-2]
    would_hide_keys = queries > 1 or (sliding_window is not None and sliding_window < keys)
    if attention_mask is None and would_hide_keys and declares_causal(module, is_causal):
        raise NotImplementedError(
            f"{NAME}: {type(module).__name__} says that it is causal, but passes no mask. Eager attention would not be"
            " causal here and other implementations would. Make the mask with create_causal_mask, or have the layer"
            " call softfuse.hf.attention_forward, which obeys is_causal and sliding_window"
        )
    pattern, bias = _split_mask(attention_mask, query.shape[0], queries, keys)
    if (cu_seq_q := kwargs.get("cu_seq_lens_q")) is not None and cu_seq_q.numel() > 2 and queries > 1:
        causal = pattern.diagonal == 0 or (pattern.diagonal is None and declares_causal(module, is_causal))
        if causal and queries == keys and query.dim() == 4:
            pattern = boundaries.separated(pattern, attention_mask, query, cu_seq_q, kwargs.get("cu_seq_lens_k"))
        elif pattern.packed is None and cu_seq_q.numel() > query.shape[0] + 1 and not _is_other_modality(module):
            reason = f"{type(module).__name__} is not causal self-attention, or has cached keys"
            boundaries.warn_of_ignored_boundaries(reason)
    return _attend(module, query, key, value, pattern, bias, dropout if module.training else 0.0, scaling, **kwargs)


def replacing_eager(eager: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    """Calls `like_eager` for a layer whose eager function is known, but refuses options that `eager` would ignore."""
    for option in ("softcap", "position_bias"):
        if kwargs.get(option) is not None and not uses_argument(eager, option):
            raise NotImplementedError(f"{NAME} was given {option}, which this model's eager attention does not take")
    return like_eager(*args, **kwargs)


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Attention that takes causality, the sliding window and packed sequences as arguments, as FlashAttention does.

    If there is a mask, it must already include causality and the window. Without one, self-attention is causal unless
    `is_causal` or the module's attribute of that name says otherwise.
    """
    _refuse_unknown(module, kwargs)
    queries, keys = query.shape[-2], key.shape[-2]
    pattern, bias = _split_mask(attention_mask, query.shape[0], queries, keys)
    declared = declares_causal(module, is_causal)
    if attention_mask is None and declared is None and queries not in (1, keys):
        raise NotImplementedError(f"{NAME} needs is_causal or an attention_mask for {queries} queries and {keys} keys")
    if attention_mask is None and (declared is None or declared):
        # A single query is a decode step, and attends to the whole cache. With several queries, any extra keys are the
        # unwritten end of a static cache, so the alignment is top left.
        pattern = Pattern(None, keys - 1 if queries == 1 else 0, sliding_window)
    elif attention_mask is None and sliding_window is not None and max(queries, keys) > sliding_window:
        raise NotImplementedError(f"{NAME} needs an attention_mask for a sliding_window that is not causal")
    if kwargs.get("cu_seq_lens_q") is not None:
        packed = _given_sequences(query, key, kwargs["cu_seq_lens_q"], kwargs.get("cu_seq_lens_k"))
        if attention_mask is not None:
            pattern = Pattern(pattern.dense(queries, keys, query.device))
        pattern = pattern._replace(packed=packed)
    return _attend(module, query, key, value, pattern, bias, dropout, scaling, softcap, s_aux, position_bias, **kwargs)


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern,
    bias: Tensor | None,
    dropout: float,
    scaling: float | None,
    /,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    output_attentions: bool | None = None,
    **harmless: Any,
) -> tuple[Tensor, None]:
    if wants_weights(module, output_attentions):
        raise NotImplementedError(
            f'{NAME} does not support output_attentions, as it never materialises the attention weights; use "eager"'
        )
    if not query.dim() == key.dim() == value.dim() == 4:
        raise NotImplementedError(f"{NAME} needs (batch, heads, tokens, dim), not a query of {tuple(query.shape)}")

    queries, keys = query.shape[2], key.shape[2]
    if position_bias is not None:
        bias = position_bias if bias is None else bias + position_bias
    mask, diagonal, window, packed, unpadded = pattern
    sequences = packed if mask is None else unpadded
    if sequences is not None and bias is None and not dropout and _can_flatten(query, key, value):
        if unpadded is not None and diagonal is not None and queries + diagonal < keys:
            key, value = key[:, :, : queries + diagonal], value[:, :, : queries + diagonal]
        output = varlen_attention(
            query.transpose(1, 2).flatten(0, 1),
            key.transpose(1, 2).flatten(0, 1),
            value.transpose(1, 2).flatten(0, 1),
            sequences.cu_seq_q,
            sequences.cu_seq_k,
            is_causal=diagonal is not None,
            scale=scaling,
            align=sequences.align,
            window=window,
            softcap=softcap,
            sinks=s_aux,
        )
        return output.contiguous().view(query.shape[0], queries, *output.shape[1:]), None
    if packed is not None or (diagonal is not None and diagonal != 0 and not 0 < queries + diagonal <= keys):
        # Only a mask can give `attention` packed sequences, or a diagonal that is neither top left nor bottom right.
        mask, diagonal, window = pattern.dense(queries, keys, query.device), None, None
    if bias is not None:
        mask = bias if mask is None else bias.where(mask, -math.inf)
    if diagonal is not None and diagonal != 0 and queries + diagonal < keys:
        # No query attends to the keys beyond the last query's diagonal. Slicing them off gives bottom-right alignment.
        seen = queries + diagonal
        key, value, mask = key[:, :, :seen], value[:, :, :seen], None if mask is None else mask[..., :seen]
    output = attention(
        query,
        key,
        value,
        mask,
        dropout,
        diagonal is not None,
        scale=scaling,
        enable_gqa=True,
        align="top_left" if diagonal == 0 else "bottom_right",
        window=window,
        softcap=softcap,
        sinks=s_aux,
    )
    return output.transpose(1, 2).contiguous(), None


def _can_flatten(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether the tensors need none of the broadcasting that `attention` has and `varlen_attention` lacks."""
    return query.shape[0] == key.shape[0] and key.shape[:2] == value.shape[:2]


def wants_weights(module: torch.nn.Module, output_attentions: bool | None) -> bool:
    if output_attentions is None:
        return bool(getattr(getattr(module, "config", None), "output_attentions", False))
    return output_attentions


def unknown_argument(arguments: dict[str, Any]) -> str | None:
    for name, given in arguments.items():
        if given is not None and name not in HARMLESS and name not in OPTIONS:
            return name
    return None


def _refuse_unknown(module: torch.nn.Module, arguments: dict[str, Any]) -> None:
    if name := unknown_argument(arguments):
        raise NotImplementedError(
            f"{NAME} does not know the argument {name}, which {type(module).__name__} passes and which may"
            f" change the result. If it has no effect on attention, say so with register(harmless=[{name!r}]);"
            " otherwise use another implementation for this model"
        )


def _split_mask(mask: Tensor | None, rows: int, queries: int, keys: int) -> tuple[Pattern, Tensor | None]:
    """Splits a model's mask into a `Pattern` of the keys that it keeps, and a bias to add to the scores (or None)."""
    if isinstance(mask, LazyMask):
        if mask.is_described() and mask.shape[2] == queries and mask.shape[3] == keys:
            if mask.shape[0] != rows and (mask.pattern.packed or mask.pattern.unpadded) is not None:
                # The mask broadcasts over the batch, which its boundaries cannot do.
                return Pattern(mask.pattern.dense(queries, keys, mask.device)), None
            return mask.pattern, None
        mask = mask.materialized()
    if mask is None:
        return Pattern(), None
    if not isinstance(mask, Tensor) or mask.dim() != 4 or not (mask.is_floating_point() or mask.dtype == torch.bool):
        found = f"{mask.dtype} of shape {tuple(mask.shape)}" if isinstance(mask, Tensor) else type(mask).__name__
        raise NotImplementedError(f"{NAME} needs a floating or boolean attention_mask of 4 dims, not {found}")
    return (Pattern(), mask) if mask.is_floating_point() else (Pattern(mask), None)


def uses_argument(function: Callable[..., Any], name: str) -> bool:
    """Whether `function` has a parameter, or a local variable, called `name`.

    Every layer calls this in every step, so the code object is checked first. The slow `inspect.signature` is needed
    only to see through a wrapped function.
    """
    names = getattr(getattr(function, "__code__", None), "co_varnames", ())
    return name in names or name in inspect.signature(function).parameters


def declares_causal(module: torch.nn.Module, is_causal: bool | None) -> bool | None:
    return getattr(module, "is_causal", None) if is_causal is None else is_causal


def _is_other_modality(module: torch.nn.Module) -> bool:
    """Whether the layer's config has no vocabulary, as in a vision tower. This only spares a needless warning."""
    config = getattr(module, "config", None)
    return config is not None and not hasattr(config, "vocab_size")


def _given_sequences(query: Tensor, key: Tensor, cu_seq_q: Tensor, cu_seq_k: Tensor | None) -> Sequences:
    """The sequences of boundaries that are token offsets into the flattened batch."""
    if cu_seq_k is None:
        raise NotImplementedError(f"{NAME} supports cu_seq_lens_q only with cu_seq_lens_k")
    rows = query.shape[0]
    cu_seq_q = with_row_ends(cu_seq_q.to(query.device), rows, query.shape[-2])
    return Sequences(cu_seq_q, with_row_ends(cu_seq_k.to(query.device), rows, key.shape[-2]), rows)

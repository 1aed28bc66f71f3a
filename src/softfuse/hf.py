"""For Hugging Face transformers 5. Only `register` imports it."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from softfuse.ops.attention import attention
from softfuse.ops.checks import check_tensor
from softfuse.ops.logits import cross_entropy

__all__ = ["attention_forward", "causal_lm_loss", "register"]

_UNSUPPORTED = ("head_mask", "indices", "block_indices", "cache", "block_table", "score_mod", "alibi_slopes")
"""Arguments of some models' attention that change its result. Models also pass on many that do not."""
_ALWAYS_MASKED = (".modeling_doge", ".modeling_umt5")
"""These say that they can do without a mask, and then lose their causality."""


def register() -> None:
    """Enables `attn_implementation="softfuse"`."""
    from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

    torch.compiler.assume_constant_result(_abilities)
    AttentionInterface.register("softfuse", attention_forward)
    AttentionMaskInterface.register("softfuse", _mask)  # Without it, a padded batch would get no mask at all.
    choose = getattr(PreTrainedModel, "get_correct_attn_implementation", None)
    if choose and not hasattr(choose, "refuses_for_softfuse"):
        PreTrainedModel.get_correct_attn_implementation = _with_refusals(choose)


def _with_refusals(choose: Callable[..., str]) -> Callable[..., str]:
    """Models such as Falcon look their attention up in a table of their own, where our name would be a KeyError.

    Transformers has no hook before that, so the method that checks the name also enters a refusal in such tables.
    """

    @functools.wraps(choose)
    def checked(model: Any, *args: Any, **kwargs: Any) -> str:
        chosen = choose(model, *args, **kwargs)
        if chosen == "softfuse":
            for name, table in _names(_file_of(model.config)).items():
                if name.endswith("_ATTENTION_CLASSES") and isinstance(table, dict):
                    table.setdefault("softfuse", _refuse)
        return chosen

    checked.refuses_for_softfuse = True  # type: ignore[attr-defined]
    return checked


def _refuse(config: object, *args: Any, **kwargs: Any) -> NoReturn:
    kind = type(config).__name__
    raise NotImplementedError(f'attn_implementation="softfuse": the models of {kind} have their own attention')


def _file_of(config: object) -> str:
    """The module that holds its models."""
    return type(config).__module__.replace(".configuration_", ".modeling_")


def _names(file: str) -> dict[str, Any]:
    return vars(sys.modules[file]) if file in sys.modules else {}


def _abilities(file: str) -> tuple[bool, bool]:
    """Of the models in a file: whether they call a registered attention, and whether they can do without a mask."""
    names = _names(file)
    models: list[Any] = [
        x for x in names.values() if isinstance(x, type) and x.__module__ == file and hasattr(x, "_supports_sdpa")
    ]
    infers = not file.endswith(_ALWAYS_MASKED) and any(
        model._supports_sdpa or (model._supports_flash_attn and model._supports_attention_backend) for model in models
    )
    return ("ALL_ATTENTION_FUNCTIONS" in names, infers) if models else (True, True)


def _mask(*args: Any, **kwargs: Any) -> Any:
    """Boolean, or None for a plainly causal one. Models that were written for eager attention alone get its mask."""
    from transformers.masking_utils import eager_mask, sdpa_mask

    calls, infers = _abilities(_file_of(kwargs.get("config")))
    if not calls:
        _refuse(kwargs.get("config"))
    return (sdpa_mask if infers else eager_mask)(*args, **kwargs)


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
    """The function that `register` installs. A mask, where there is one, already holds causality and the window."""
    name, queries, keys = 'attn_implementation="softfuse"', query.shape[2], key.shape[2]
    for argument in _UNSUPPORTED:
        if kwargs.get(argument) is not None:
            raise NotImplementedError(f"{name} does not support {argument}; use another implementation for this model")
    if kwargs.get("output_attentions", getattr(getattr(module, "config", None), "output_attentions", False)):
        raise NotImplementedError(f'{name} never holds the weights that output_attentions asks for; "eager" does')
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True) and _abilities(type(module).__module__)[1]
    causal = attention_mask is None and bool(is_causal)
    if attention_mask is None and not causal and sliding_window is not None and max(queries, keys) > sliding_window:
        raise NotImplementedError(f"{name} needs an attention_mask for a sliding_window that is not causal")

    mask = attention_mask
    if mask is not None and mask.dim() != 4:
        raise ValueError(f"{name} needs an attention_mask of 4 dims, as transformers makes it, not {tuple(mask.shape)}")
    if kwargs.get("cu_seq_lens_q") is not None:
        mask = _joined(mask, _packed(name, query, key, kwargs["cu_seq_lens_q"], kwargs.get("cu_seq_lens_k")))
    output = attention(
        query,
        key,
        value,
        _joined(mask, position_bias),
        dropout,
        causal,
        scale=scaling,
        enable_gqa=True,
        # One query sees the whole cache. With more, extra keys are the unwritten end of a static cache.
        align="bottom_right" if queries == 1 else "top_left",
        window=sliding_window if causal else None,
        softcap=softcap,
        sinks=s_aux,
    )
    return output.transpose(1, 2).contiguous(), None


def _packed(name: str, query: Tensor, key: Tensor, query_ends: Tensor, key_ends: Tensor | None) -> Tensor:
    """The mask that keeps apart sequences which lie end to end in one row."""
    if query.shape[0] != 1 or key_ends is None:
        raise NotImplementedError(f"{name} supports cu_seq_lens_q only with cu_seq_lens_k, on a batch of one row")
    of_query, of_key = (
        torch.bucketize(torch.arange(x.shape[2], device=x.device), ends.to(x.device), right=True)
        for x, ends in ((query, query_ends), (key, key_ends))
    )
    return of_query[:, None] == of_key


def _joined(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    if a is None or b is None:
        return b if a is None else a
    if a.dtype == torch.bool:
        return a & b if b.dtype == torch.bool else b.where(a, -math.inf)
    return a.where(b, -math.inf) if b.dtype == torch.bool else a + b


def causal_lm_loss(
    logits: Tensor,
    labels: Tensor | None,
    vocab_size: int | None = None,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """The stock next-token loss, with no float32 copy of the logits: `model.loss_function = causal_lm_loss`.

    The labels are shifted, unless `shift_labels` holds them so already. The loss is the mean over the labels that are
    not ignored, or their sum over `num_items_in_batch`. Models pass their own keyword arguments on, which are ignored.
    """
    name = "causal_lm_loss"
    check_tensor(name, "logits", logits)
    argument, targets = ("labels", labels) if shift_labels is None else ("shift_labels", shift_labels)
    check_tensor(name, argument, targets)
    assert targets is not None
    if logits.dim() < 2 or vocab_size not in (None, logits.shape[-1]):
        raise ValueError(
            f"{name}: logits must have shape (..., tokens, {vocab_size or 'V'}), not {tuple(logits.shape)}"
        )
    if targets.dim() == 0 or targets.numel() != math.prod(logits.shape[:-1]):
        shapes = f"{tuple(targets.shape)}, but logits has {tuple(logits.shape)}"
        raise ValueError(f"{name}: {argument} needs one entry for each token, and has shape {shapes}")
    if shift_labels is None:
        targets = torch.nn.functional.pad(targets, (0, 1), value=ignore_index)[..., 1:]
    targets = targets.to(logits.device).reshape(logits.shape[:-1])

    reduction = "mean" if num_items_in_batch is None else "sum"
    loss = cross_entropy(logits.movedim(-1, 1), targets, ignore_index=ignore_index, reduction=reduction)
    if num_items_in_batch is None:
        return loss
    return loss / (num_items_in_batch.to(loss.device) if isinstance(num_items_in_batch, Tensor) else num_items_in_batch)

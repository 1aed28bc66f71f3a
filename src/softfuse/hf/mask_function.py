"""The mask function that `register` installs. Importing this module imports transformers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils as stock
from transformers.utils.import_utils import is_tracing

from softfuse.hf import sequences
from softfuse.hf.formulas import Rule, rule_of
from softfuse.hf.lazy import can_stand_in
from softfuse.hf.masks import LazyMask, Pattern

MIN_QUERIES_TO_UNPAD = 512
"""`varlen_attention` needs a copy of a cache in another layout. With fewer queries, that costs more than a mask."""
_AND_MASK = stock.and_masks().__code__


def create_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    *,
    mask_function: Callable[..., Any] = stock.causal_mask_function,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **options: Any,
) -> Tensor | None:
    """Transformers' `eager_mask`, as a `LazyMask`. Returns None exactly when `eager_mask` does: nothing is masked."""
    options |= {"batch_size": batch_size, "q_length": q_length, "kv_length": kv_length, "mask_function": mask_function}
    options |= {"dtype": dtype, "device": device}
    if not can_stand_in():
        return stock.eager_mask(**options)  # type: ignore[no-any-return]
    if (pattern := described_pattern(options)) is None:
        # A bidirectional mask is the same for every query, so one row of it is enough.
        rows = 1 if mask_function is stock.bidirectional_mask_function else q_length
        keep = stock.sdpa_mask(**options | {"q_length": rows, "allow_is_causal_skip": False})
        if keep is None:
            return None
        pattern = Pattern(keep)
    return LazyMask.of(pattern, (batch_size, 1, q_length, kv_length), dtype, torch.device(device))


def described_pattern(options: dict[str, Any]) -> Pattern | None:
    """The pattern of a causal or packed mask, from the arguments of a mask function. None for any other mask."""
    rule = _rule(options)
    if rule is not None and rule.sequence_ids is not None:
        return _packed_pattern(rule, rule.sequence_ids, options)
    return _causal_pattern(rule.window, options) if rule is not None and rule.is_causal else None


def _rule(options: dict[str, Any]) -> Rule | None:
    function = options["mask_function"]
    if function is stock.causal_mask_function or _fits_one_window(options):
        return Rule(is_causal=True)
    # Transformers sets `use_vmap` if the model has added a function of its own. Even one that looks like packing may
    # then compare arbitrary ids, which need not come in runs.
    if options.get("use_vmap") or getattr(function, "__code__", None) is not _AND_MASK:
        return None
    return rule_of(function, options.get("local_size"))


def _packed_pattern(rule: Rule, ids: Tensor, options: dict[str, Any]) -> Pattern | None:
    """The pattern of the mask that transformers derives from `position_ids`, which it does only without a cache."""
    offsets, tokens = (options.get("q_offset", 0), options.get("kv_offset", 0)), options["q_length"]
    if options.get("attention_mask") is not None or any(isinstance(x, Tensor) or x != 0 for x in offsets):
        return None
    if ids.shape != (options["batch_size"], tokens) or options["kv_length"] != tokens:
        return None
    packed = sequences.from_sequence_ids(ids.to(options["device"]))
    return Pattern(None, 0 if rule.is_causal else None, rule.window, packed)


def _causal_pattern(window: int | None, options: dict[str, Any]) -> Pattern | None:
    """The pattern of a causal mask, with or without padding. None if its offsets cannot be read cheaply."""
    first_query, first_key = options.get("q_offset", 0), options.get("kv_offset", 0)
    if isinstance(first_query, Tensor) or isinstance(first_key, Tensor):
        # A static cache keeps its token count on the device, and reading it synchronises. For a single query, it is
        # cheaper to build the one row of the mask.
        if options["q_length"] == 1 or is_tracing() or not all(_is_scalar(x) for x in (first_query, first_key)):
            return None
        first_query, first_key = int(first_query), int(first_key)
    diagonal, keys, padding = first_query - first_key, options["kv_length"], options.get("attention_mask")
    if padding is None:
        return Pattern(None, diagonal, window)
    keep = stock.prepare_padding_mask(padding, keys, first_key)[:, None, None, first_key : first_key + keys].bool()
    queries, unpadded = options["q_length"], None
    if not is_tracing(keep):
        is_real = keep[:, 0, 0, : diagonal + queries]
        if is_real.all():
            return Pattern(None, diagonal, window)
        is_prefill = queries > 1 and (0 <= diagonal <= queries or min(diagonal, queries) >= MIN_QUERIES_TO_UNPAD)
        if is_prefill and is_real.shape == (options["batch_size"], diagonal + queries):
            unpadded = sequences.from_padding(is_real, queries)
    return Pattern(keep.clone(), diagonal, window, unpadded=unpadded)


def _fits_one_window(options: dict[str, Any]) -> bool:
    """Whether all keys lie within the first `local_size` tokens, so that a local mask is an ordinary causal one.

    Transformers sets `allow_is_causal_skip` only for a mask that is causal within `local_size` tokens.
    """
    size, first_key = options.get("local_size"), options.get("kv_offset", 0)
    if not options.get("allow_is_causal_skip") or size is None or isinstance(first_key, Tensor):
        return False
    return bool(first_key + options["kv_length"] <= size)


def _is_scalar(offset: Tensor | int) -> bool:
    return not isinstance(offset, Tensor) or offset.numel() == 1

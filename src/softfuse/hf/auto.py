"""The attention of `apply(attention="auto")`: softfuse's where it is faster, and otherwise the model's own.

The mask function makes the first choice, for a whole forward pass. It gives a `LazyMask` only to a long causal batch
in 16 bits on Hopper, and the stock mask to any other. The attention function takes only such masks, and the None that
stands for a plainly causal mask under sdpa.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from softfuse.core import private
from softfuse.cuda import hopper
from softfuse.cuda.attention import limits, tuning
from softfuse.hf import attention as hook
from softfuse.hf.lazy import can_stand_in
from softfuse.hf.masks import LazyMask, Pattern
from softfuse.hf.sequences import can_wait_for

NAMES = {"sdpa": "softfuse_or_sdpa", "eager": "softfuse_or_eager"}
"""For each stock implementation, the name of the one that falls back to it."""
MIN_TOKENS = 4096
"""With fewer tokens a model of 1B parameters waits for the host, where softfuse's attention takes more time."""
MIN_QUERIES = tuning.FEW_QUERIES + 1
"""The Hopper kernels leave shorter rows to the decode kernels."""
_BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k")


def is_long(rows: int, queries: int) -> bool:
    """Whether a batch is large enough for softfuse. An export is ruled out first, so that it records no size test."""
    return not private.is_exporting() and queries >= MIN_QUERIES and rows * queries >= MIN_TOKENS and can_stand_in()


def is_16_bit(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether attention will run in 16 bits, in a model of this dtype."""
    return dtype in hopper.C_TYPES or (dtype == torch.float32 and torch.is_autocast_enabled(device.type))


def create_mask(stock: Callable[..., Tensor | None], is_boolean: bool, /, **options: Any) -> Tensor | None:
    """The mask function: a `LazyMask` for a batch that softfuse may take, and otherwise the `stock` function's mask.

    A model may combine its mask with others, so the `LazyMask` is boolean or additive as the stock one is.
    """
    pattern = _served_pattern(options)
    if pattern is None or (not is_boolean and _may_pad_on_the_left(pattern)):
        return stock(**options)
    if is_boolean and _is_plain(pattern) and stock(**options) is None:
        return None  # A model may have a branch of its own for a mask of None.
    shape = (options["batch_size"], 1, options["q_length"], options["kv_length"])
    mask = LazyMask.of(pattern, shape, torch.bool if is_boolean else options["dtype"], options["device"])
    mask.stock = partial(stock, **options)
    return mask


def _served_pattern(options: dict[str, Any]) -> Pattern | None:
    """The mask's pattern, if the batch is long, causal or packed, in 16 bits and on Hopper."""
    from softfuse.hf.mask_function import described_pattern

    device = options.get("device")
    is_complete = "mask_function" in options and "dtype" in options
    if not (is_long(options["batch_size"], options.get("q_length", 0)) and is_complete):
        return None
    is_served = isinstance(device, torch.device) and is_16_bit(options["dtype"], device) and hopper.is_hopper(device)
    return described_pattern(options) if is_served else None


def _is_plain(pattern: Pattern) -> bool:
    return pattern.keep is None and pattern.packed is None and pattern.window is None and pattern.diagonal == 0


def _may_pad_on_the_left(pattern: Pattern) -> bool:
    """Whether a row may start with padding, on which softfuse and eager attention differ.

    Such a query has no keys. Softfuse gives it zeros and eager attention the mean of all the values. That changes the
    loss, because the last padding token predicts the first real one.
    """
    return pattern.keep is not None and not (can_wait_for(pattern.keep) and pattern.keep[..., 0].all())


def or_sdpa(
    sdpa: Callable[..., Any],
    /,
    module: Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    *rest: Any,
    **kwargs: Any,
) -> Any:
    """The attention function of a model that had sdpa. Every call that softfuse does not take goes to `sdpa`."""
    is_square = query.dim() == key.dim() == 4 and query.shape[2] == key.shape[2]
    is_unmasked = attention_mask is None and is_square and is_long(query.shape[0], query.shape[2])
    if not (is_unmasked or isinstance(attention_mask, LazyMask)):
        return sdpa(module, query, key, value, attention_mask, *rest, **kwargs)
    # sdpa applies no softcap or sinks. Its plainly causal mask is None, and then a layer's `is_causal` decides.
    has_options = bool(rest) or kwargs.get("softcap") is not None or kwargs.get("s_aux") is not None
    is_alike = not has_options and hook.declares_causal(module, kwargs.get("is_causal")) in (None, True)
    if is_alike and _is_faster(module, query, key, value, attention_mask, kwargs):
        options: dict[str, Any] = _without_boundaries(kwargs) | {"is_causal": True, "sliding_window": None}
        return hook.attention_forward(module, query, key, value, attention_mask, **options)
    return sdpa(module, query, key, value, None if is_unmasked else _stock_mask(attention_mask), *rest, **kwargs)


def _stock_mask(mask: LazyMask) -> Tensor | None:
    """The mask that sdpa would have been given. It is built once for all the layers."""
    if not mask.is_described():
        return mask.materialized()
    if mask.stock is None:
        return mask.kept()
    found = mask.stock()
    if not torch.compiler.is_compiling():
        mask.stock = lambda: found
    return found


def or_eager(
    eager: Callable[..., Any],
    /,
    module: Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    *rest: Any,
    **kwargs: Any,
) -> Any:
    """The attention function of a model that had eager attention, with the layer's own function as `eager`."""
    is_alike = not rest and (kwargs.get("softcap") is None or hook.uses_argument(eager, "softcap"))
    if (
        is_alike
        and isinstance(attention_mask, LazyMask)
        and _is_faster(module, query, key, value, attention_mask, kwargs)
    ):
        return hook.like_eager(module, query, key, value, attention_mask, **_without_boundaries(kwargs))
    return eager(module, query, key, value, attention_mask, *rest, **kwargs)


def _is_faster(
    module: Module, query: Tensor, key: Tensor, value: Tensor, mask: LazyMask | None, kwargs: dict[str, Any]
) -> bool:
    """Whether the Hopper kernels take the layer's call, and softfuse knows all its arguments."""
    if kwargs.get("dropout") or kwargs.get("position_bias") is not None or hook.unknown_argument(kwargs):
        return False
    if hook.wants_weights(module, kwargs.get("output_attentions")) or not query.dim() == key.dim() == value.dim() == 4:
        return False
    if any(dim > tuning.MAX_DIM or dim % limits.DIM_MULTIPLE for dim in (query.shape[3], value.shape[3])):
        return False
    fits = mask is None or (mask.shape[2] == query.shape[2] and mask.shape[3] == key.shape[2] and mask.is_described())
    return fits and is_16_bit(query.dtype, query.device) and hopper.is_hopper(query.device)


def _without_boundaries(kwargs: dict[str, Any]) -> dict[str, Any]:
    """sdpa and eager attention ignore `cu_seq_lens_q`, and the result must not depend on who serves the call."""
    return {name: given for name, given in kwargs.items() if name not in _BOUNDARIES}

"""The mask function that `register` installs. Importing this module imports transformers."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils as stock
from transformers.utils.import_utils import is_tracing

from softfuse.core import private
from softfuse.hf.masks import LazyMask, Pattern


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
    if not _allows_subclasses():
        return stock.eager_mask(**options)  # type: ignore[no-any-return]
    pattern = _causal_pattern(options)
    if pattern is None:
        # A bidirectional mask is the same for every query, so one row of it is enough.
        rows = 1 if mask_function is stock.bidirectional_mask_function else q_length
        keep = stock.sdpa_mask(**options | {"q_length": rows, "allow_is_causal_skip": False})
        if keep is None:
            return None
        pattern = Pattern(keep)
    return LazyMask.of(pattern, (batch_size, 1, q_length, kv_length), dtype, torch.device(device))


def _causal_pattern(options: dict[str, Any]) -> Pattern | None:
    """The pattern of a causal mask, with or without a sliding window and padding. None for any other mask."""
    function, window = options["mask_function"], options.get("local_size")
    if function is stock.causal_mask_function or _fits_one_window(options):
        window = None
    elif window is None or not _is_sliding_window(function, window):
        return None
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
    if not is_tracing(keep) and keep[..., : diagonal + options["q_length"]].all():
        return Pattern(None, diagonal, window)
    return Pattern(keep.clone(), diagonal, window)


def _fits_one_window(options: dict[str, Any]) -> bool:
    """Whether all keys lie within the first `local_size` tokens, so that a local mask is an ordinary causal one.

    Transformers sets `allow_is_causal_skip` only for a mask that is causal within `local_size` tokens.
    """
    size, first_key = options.get("local_size"), options.get("kv_offset", 0)
    if not options.get("allow_is_causal_skip") or size is None or isinstance(first_key, Tensor):
        return False
    return bool(first_key + options["kv_length"] <= size)


def _is_sliding_window(function: Callable[..., Any], size: int) -> bool:
    """Whether `function` is transformers' causal sliding-window mask function for this window size.

    `local_size` alone does not tell, because chunked attention sets it too. torch.compile cannot inspect a closure, so
    under it the answer is False, and the model gets a dense mask.
    """
    sliding = stock.sliding_window_causal_mask_function(size)
    return not torch.compiler.is_dynamo_compiling() and _are_equal(function, sliding)


def _is_scalar(offset: Tensor | int) -> bool:
    return not isinstance(offset, Tensor) or offset.numel() == 1


def _are_equal(a: Any, b: Any) -> bool:
    """Whether two mask functions have the same code and close over the same integers, and so give the same mask."""
    if isinstance(a, FunctionType) and isinstance(b, FunctionType):
        return a.__code__ is b.__code__ and _are_equal(_captured(a), _captured(b))
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(_are_equal(x, y) for x, y in zip(a, b, strict=True))
    return isinstance(a, int) and isinstance(b, int) and a == b


def _captured(function: FunctionType) -> tuple[Any, ...]:
    return tuple(cell.cell_contents for cell in function.__closure__ or ())


def _allows_subclasses() -> bool:
    """Whether a `LazyMask` can be used. Export, tracing and torch.func substitute tensor types of their own."""
    if torch.compiler.is_dynamo_compiling():
        return not private.is_exporting()
    return not (private.is_jit_tracing() or private.functorch_is_active()) and type(torch.empty(0)) is Tensor

"""What the registered attention function does with `cu_seq_lens_q` and `cu_seq_lens_k`.

A model forwards them to all its layers, including a vision tower and cross-attention, whose tokens they do not count.
So they are honoured only in causal self-attention without cached keys, and only if they cover exactly its tokens.
"""

import warnings

import torch
from torch import Tensor

from softfuse.core import private
from softfuse.hf.masks import LazyMask, Pattern
from softfuse.hf.sequences import Sequences, can_wait_for, with_row_ends


def separated(
    pattern: Pattern, mask: Tensor | None, query: Tensor, cu_seq_q: Tensor, cu_seq_k: Tensor | None
) -> Pattern:
    """The pattern of a causal self-attention layer's `mask`, with the given sequences kept apart as well.

    The layers of a forward pass share their mask, so the result is stored on it for the next layer.
    """
    cu_seq_k = cu_seq_q if cu_seq_k is None else cu_seq_k
    if not isinstance(mask, LazyMask) or pattern is not mask.pattern or not can_wait_for(query):
        return _separated(pattern, query, cu_seq_q, cu_seq_k)
    given = [(id(x), 0 if x.is_inference() else private.version_of(x)) for x in (cu_seq_q, cu_seq_k)]
    if mask.separated is None or mask.separated[0] != given:
        # Holding the tensors keeps their ids from being reused.
        mask.separated = (given, (cu_seq_q, cu_seq_k), _separated(pattern, query, cu_seq_q, cu_seq_k))
    return mask.separated[2]


def _separated(pattern: Pattern, query: Tensor, cu_seq_q: Tensor, cu_seq_k: Tensor) -> Pattern:
    rows, tokens, can_wait = query.shape[0], query.shape[2], can_wait_for(query)
    cuts = cu_seq_q.flatten().to(query.device)
    fits = (cuts[0] == 0) & (cuts[-1] == rows * tokens) & (cuts[1:] >= cuts[:-1]).all()
    if cu_seq_k is not cu_seq_q:
        fits = fits & (cu_seq_k.shape == cu_seq_q.shape and (cu_seq_k.flatten().to(query.device) == cuts).all())
    if not can_wait:
        cuts = cuts.where(fits, 0)
    elif not fits:
        if pattern.packed is None:
            warn_of_ignored_boundaries(f"it must rise from 0 to {rows * tokens}, and equal cu_seq_lens_k")
        return pattern
    elif not (cuts % tokens).any():
        return pattern

    # The mask's own sequences stay apart too. Padding at the ends of a row becomes sequences of its own.
    own = pattern.packed or pattern.unpadded
    boundaries = with_row_ends(cuts if own is None else torch.cat([cuts, own.cu_seq_k]), rows, tokens)
    boundaries = boundaries.unique_consecutive() if can_wait else boundaries
    keep = pattern.keep if pattern.unpadded is None else None
    result = Pattern(keep, pattern.diagonal, pattern.window, Sequences(boundaries, boundaries, rows))
    return result if keep is None else Pattern(result.dense(tokens, tokens, query.device))


@private.constant_to_dynamo  # So torch.compile warns while it traces, without a graph break.
def warn_of_ignored_boundaries(reason: str) -> None:
    warnings.warn(
        f'attn_implementation="softfuse": cu_seq_lens_q does not keep packed sequences apart here, because {reason}.'
        " As in eager attention, only the mask applies.",
        stacklevel=2,
    )

"""Records the calls that `softfuse.hf` makes to `softfuse.attention`, and measures errors against eager attention."""

import contextlib
import inspect
import math
from unittest import mock

import torch

import softfuse

SIGNATURE = inspect.signature(softfuse.attention)


@contextlib.contextmanager
def attention_calls(corrupt=lambda output: output):
    """Yields a list that collects the arguments, by name, of each call from `softfuse.hf` to `softfuse.attention`.

    Each result passes through `corrupt` on its way back, so that a test can make it wrong.
    """
    calls = []

    def spy(*args, **kwargs):
        arguments = SIGNATURE.bind(*args, **kwargs)
        arguments.apply_defaults()
        calls.append(arguments.arguments)
        return corrupt(softfuse.attention(*args, **kwargs))

    with mock.patch("softfuse.hf.attention.attention", spy):
        yield calls


def is_dense(call):
    return call["attn_mask"] is not None and call["attn_mask"].shape[-2] > 1


def is_needlessly_dense(call):
    """Whether the call's mask has a row for each query, although it encodes only causality and padding."""
    if not is_dense(call):
        return False
    mask = call["attn_mask"]
    keep = mask if mask.dtype == torch.bool else mask == 0
    if mask.is_floating_point() and not (keep | (mask <= torch.finfo(mask.dtype).min)).all():
        return False
    queries, keys = keep.shape[-2:]
    padding = keep[..., -1:, :].expand_as(keep)
    return bool(keep.any()) and any(torch.equal(keep, padding.tril(diagonal)) for diagonal in (0, keys - queries))


def relative_error(found, expected):
    """The largest relative error among the tensors. Logits below -1e30 are masked out, and only need to stay so."""
    if [x.shape for x in found] != [x.shape for x in expected]:
        return math.inf
    errors = [0.0]
    for ours, theirs in zip(found, expected, strict=True):
        ours, theirs = (x.double().masked_fill(x < -1e30, 0) for x in (ours, theirs))
        errors.append(((ours - theirs).norm() / theirs.norm().clamp_min(1e-30)).nan_to_num(math.inf, math.inf).item())
    return max(errors)

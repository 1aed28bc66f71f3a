"""Records the calls that `softfuse.hf` makes to softfuse's attention, and measures errors against eager attention."""

import contextlib
import inspect
import math
import pkgutil
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import softfuse


@contextlib.contextmanager
def attention_calls(corrupt=lambda output: output):
    """Yields a list of the arguments, by name, of `softfuse.hf`'s calls to `attention` and `varlen_attention`.

    Each result passes through `corrupt` on its way back, so that a test can make it wrong.
    """
    calls = []

    def spying(function):
        signature = inspect.signature(function)

        def spy(*args, **kwargs):
            arguments = signature.bind(*args, **kwargs)
            arguments.apply_defaults()
            calls.append(arguments.arguments)
            return corrupt(function(*args, **kwargs))

        return mock.patch(f"softfuse.hf.attention.{function.__name__}", spy)

    with spying(softfuse.attention), spying(softfuse.varlen_attention):
        yield calls


@contextlib.contextmanager
def calls_to(path):
    """Yields the list of calls to the function at a dotted path, which still runs."""
    with mock.patch(path, wraps=pkgutil.resolve_name(path)) as spy:
        yield spy.call_args_list


def fused_heads():
    """Yields the list of calls that fuse a head with its loss."""
    return calls_to("softfuse.hf.loss.linear_cross_entropy")


def step(model, ids, **arguments):
    """The output of a training step, and its loss with all the gradients in one tensor."""
    output = model(ids, **{"labels": ids} | arguments)
    found = torch.autograd.grad(output[0], [x for x in model.parameters() if x.requires_grad], allow_unused=True)
    return output, [output[0], torch.cat([x.flatten() for x in found if x is not None])]


class Squares(TorchDispatchMode):
    """`found` lists the operations whose result has `tokens` × `tokens` values in memory of its own."""

    def __init__(self, tokens):
        super().__init__()
        self.tokens, self.found = tokens, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.found += [func for x in tree_leaves(result) if is_square(x, self.tokens)]
        return result


def is_square(x, tokens):
    return (
        torch.is_tensor(x) and sum(n == tokens and step != 0 for n, step in zip(x.shape, x.stride(), strict=True)) > 1
    )


def is_varlen(call):
    return "cu_seq_q" in call


def is_dense(call):
    return call.get("attn_mask") is not None and call["attn_mask"].shape[-2] > 1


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

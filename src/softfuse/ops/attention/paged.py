"""`paged_attention` and `merge_attention`."""

import math
from collections.abc import Sequence
from typing import Literal, overload

import torch
from torch import Tensor

from softfuse.core.attention import Attending
from softfuse.core.call import Tensors
from softfuse.dispatch import replay as shortcut
from softfuse.dispatch.settings import current
from softfuse.ops import checks
from softfuse.ops.attention import checks as shared
from softfuse.ops.attention.dense import Attended
from softfuse.ops.attention.family import ATTENTION, remember
from softfuse.ops.checks import overlap
from softfuse.ops.checks.out import check_destination

MAX_UNSTACKED = 8
"""A longer sequence of parts is stacked first: each length has a kernel of its own."""


@overload
def paged_attention(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, block_table: Tensor, lengths: Tensor, *,
    scale: float | None = ..., window: int | None = ..., softcap: float | None = ..., sinks: Tensor | None = ...,
    return_lse: Literal[False] = ..., out: Tensor | None = ...,
) -> Tensor: ...  # fmt: skip
@overload
def paged_attention(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, block_table: Tensor, lengths: Tensor, *,
    scale: float | None = ..., window: int | None = ..., softcap: float | None = ..., sinks: Tensor | None = ...,
    return_lse: Literal[True], out: Tensor | None = ...,
) -> Attended: ...  # fmt: skip
def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Tensor | Attended:
    """One decoding step: `query`, of shape (batch, heads, dim), over the first `lengths[b]` tokens of each sequence.

    The caches are views of shape (pages, page_size, kv_heads, dim). Token t of sequence b is in slot `t % page_size` of
    page `block_table[b, t // page_size]`. What lies past a length, or before a window, is never read. A page number
    outside the cache, or a length past the table, makes that sequence's results NaN.
    """
    options = (scale, window, softcap, sinks, return_lse, out)
    given = shared.present(query=query, key=key_cache, value=value_cache, table=block_table, lengths=lengths)
    given |= shared.present(sinks=sinks, output=out)
    known = shortcut.key_of("paged_attention", (scale, window, softcap, return_lse), given)
    # Memory that `out` shares with an input needs the whole check.
    if (run := shortcut.find(known, given)) and (out is None or _is_apart(out, given)):
        output, lse = run(given)
        if out is not None:
            torch.autograd.graph.increment_version(out)
        return Attended(output, lse) if return_lse else output

    call, tensors, direct = check_paged(query, key_cache, value_cache, block_table, lengths, *options)
    target = out[:, :, None] if out is not None and direct else None
    results = ATTENTION.forward(call, tensors, current.settings, target)
    output, lse = results[0][:, :, 0], results[1][:, :, 0]
    if out is not None:
        output = out if results[0] is target else out.copy_(output)
    remember(known, given, call, tensors, results, output, lse)
    return Attended(output, lse) if return_lse else output


def _is_apart(out: Tensor, given: Tensors) -> bool:
    return not any(overlap.share_storage(tensor, out) for role, tensor in given.items() if role != "output")


def check_paged(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    return_lse: bool,
    out: Tensor | None,
) -> tuple[Attending, Tensors, bool]:
    """The call, its tensors, and whether a kernel may write to `out`."""
    name = "paged_attention"
    call = shared.check_options(name, scale, softcap, window)
    checks.check_flag(name, "return_lse", return_lse)
    cache = "pages, page_size, kv_heads, dim"
    floating = {"query": query, "key_cache": key_cache, "value_cache": value_cache}
    indices = {"block_table": block_table, "lengths": lengths}
    arguments = {**floating, **indices}
    for argument, dims in zip(arguments, ("batch, heads, dim", cache, cache, "batch, max_pages", "batch"), strict=True):
        tensor = arguments[argument]
        checks.check_beside(name, argument, tensor, "query", query)
        if tensor.dim() != dims.count(",") + 1:
            raise RuntimeError(f"{name}: {argument} must have shape ({dims}), not {tuple(tensor.shape)}")
    shared.check_alike(name, floating)
    (batch, heads, dim), (_, page, key_heads, key_dim) = query.shape, key_cache.shape
    if value_cache.shape[:3] != key_cache.shape[:3]:
        shapes = f"{tuple(value_cache.shape)}, but key_cache has {tuple(key_cache.shape)}"
        raise RuntimeError(f"{name}: value_cache has shape {shapes}; only the last dim may differ")
    if key_dim != dim:
        raise RuntimeError(f"{name}: query has head dim {dim}, but key_cache has {key_dim}")
    if page == 0:
        raise RuntimeError(f"{name}: key_cache has shape {tuple(key_cache.shape)}, and a page needs at least one slot")
    if key_heads == 0 or heads % key_heads:
        raise RuntimeError(f"{name}: query has {heads} heads, but key_cache has {key_heads}, which must divide them")
    for argument, tensor in indices.items():
        if tensor.dtype not in checks.INTEGERS:
            raise TypeError(f"{name}: {argument} must hold integers, not {tensor.dtype}")
        if tensor.shape[0] != batch:
            raise RuntimeError(f"{name}: {argument} is for {tensor.shape[0]} sequences, but query has {batch}")

    tensors = {"query": query[:, :, None], "key": key_cache.transpose(1, 2), "value": value_cache.transpose(1, 2)}
    tensors |= {"table": checks.as_indices(block_table), "lengths": checks.as_indices(lengths)}
    if sinks is not None:
        tensors["sinks"] = arguments["sinks"] = shared.check_sinks(name, sinks, query, heads)
    if out is None:
        return call, tensors, False
    shared.check_alike(name, {"query": query, "out": out})
    if out.shape != (shape := (batch, heads, value_cache.shape[3])):
        raise RuntimeError(f"{name}: out has shape {tuple(out.shape)}, but the result has {shape}")
    return call, tensors, check_destination(name, arguments, out, may_be=("query",))


def merge_attention(outputs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor) -> Attended:
    """Attention over the union of disjoint sets of keys, from the output and lse of attention over each.

    Both are sequences, or tensors stacked on dim 0. A part whose lse is -inf is empty, whatever its output holds.
    """
    call, tensors, shape = check_merge(outputs, lses)
    output, lse = ATTENTION.forward(call, tensors, current.settings)
    return Attended(output.reshape(shape), lse.reshape(shape[:-1]))


def check_merge(
    outputs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor
) -> tuple[Attending, Tensors, torch.Size]:
    """The call, its tensors, and the output's shape."""
    name = "merge_attention"
    stacks = [_stacks(name, "outputs", outputs), _stacks(name, "lses", lses)]
    counts = [sum(stack.shape[0] for stack in each) for each in stacks]
    if counts[0] != counts[1]:
        raise ValueError(f"{name}: outputs has {counts[0]} parts, but lses has {counts[1]}")
    output, lse = stacks[0][0], stacks[1][0]
    checks.check_beside(name, "lses", lse, "outputs", output)
    shape = output.shape[1:]
    if not shape or lse.shape[1:] != shape[:-1]:
        shapes = f"{tuple(lse.shape[1:])}, but one of outputs has {tuple(shape)}"
        raise RuntimeError(f"{name}: a part of lses has shape {shapes}; it must be the same without the last dim")
    if len(stacks[0]) != len(stacks[1]) or len(stacks[0]) > MAX_UNSTACKED:
        stacks = [each if len(each) == 1 else [torch.cat(each)] for each in stacks]
    inner = [1, 1, *shape[:-1]][-2:]
    rows, tensors = (math.prod(shape[:-3]), *inner), {}
    for i, (output, lse) in enumerate(zip(*stacks, strict=True)):
        tensors[f"output{i}"] = output.reshape(output.shape[0], *rows, shape[-1])
        tensors[f"lse{i}"] = lse.reshape(lse.shape[0], *rows)
    return Attending(name), tensors, shape


def _stacks(name: str, argument: str, parts: Sequence[Tensor] | Tensor) -> list[Tensor]:
    if not isinstance(parts, Tensor | Sequence):
        raise TypeError(f"{name}: {argument} must be a sequence of tensors, or a tensor, not {type(parts).__name__}")
    if isinstance(parts, Tensor):
        shared.check_alike(name, {argument: parts})
        if parts.dim() and parts.shape[0]:
            return [parts]
    elif parts:
        shared.check_alike(name, {f"{argument}[{i}]": part for i, part in enumerate(parts)})
        for i, part in enumerate(parts):
            if part.shape != parts[0].shape:
                shapes = f"{tuple(part.shape)}, but {argument}[0] has {tuple(parts[0].shape)}"
                raise RuntimeError(f"{name}: {argument}[{i}] has shape {shapes}")
        return [part[None] for part in parts]
    raise ValueError(f"{name}: {argument} must hold at least one part")

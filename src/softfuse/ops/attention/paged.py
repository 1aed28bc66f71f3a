"""`paged_attention`."""

from functools import partial
from typing import Any, Literal, overload

from torch import Tensor

from softfuse.core.attention import Attention, Keys
from softfuse.core.call import Results, Tensors
from softfuse.dispatch import routes
from softfuse.dispatch.replay import key_of, replay
from softfuse.dispatch.settings import current
from softfuse.dispatch.sites import Site
from softfuse.ops import checks
from softfuse.ops.attention import checks as shared
from softfuse.ops.attention.dense import Attended
from softfuse.ops.attention.family import ATTENTION
from softfuse.ops.attention.merge import merge_attention as merge_attention  # Released pickles look it up here.
from softfuse.ops.checks.out import check_destination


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
    given: tuple[Any, ...] = (query, key_cache, value_cache, block_table, lengths)
    roles: tuple[str, ...] = ("query", "key", "value", "table", "lengths")
    if sinks is not None:
        given, roles = (*given, sinks), (*roles, "sinks")
    if out is not None:
        given, roles = (*given, out), (*roles, "output")
    numbers = (scale, softcap)
    known = key_of(("paged_attention", roles), (window, return_lse), numbers)
    if (replayed := replay(known, given, numbers)) is not None:
        return replayed  # type: ignore[no-any-return]

    options = (scale, window, softcap, sinks, return_lse, out)
    call, tensors = check_paged(query, key_cache, value_cache, block_table, lengths, *options)
    batch, heads, _ = query.shape
    shapes = {"output": (batch, heads, value_cache.shape[3]), "lse": (batch, heads)}
    site = Site(known, roles, given, numbers, shared.with_scaling, shapes=shapes)
    result = routes.forward(ATTENTION, call, tensors, current.settings, partial(_returned, return_lse), site)
    if out is None:
        return result  # type: ignore[no-any-return]
    output = result.output if return_lse else result
    if "output" not in tensors or output.data_ptr() != out.data_ptr():
        out.copy_(output)
    return Attended(out, result.lse) if return_lse else out


def _returned(return_lse: bool, results: Results) -> Tensor | Attended:
    """Drops the dim of the one query, unless a replay has allocated the outputs without it."""
    output, lse = results if results[0].dim() == 3 else (results[0].select(2, 0), results[1].select(2, 0))
    return Attended(output, lse) if return_lse else output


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
) -> tuple[Attention, Tensors]:
    """The call and its tensors. `out` is among them, as "output", if a kernel may write straight to it."""
    name = "paged_attention"
    call = shared.check_options(Keys.PAGED, scale, softcap, window)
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
        return call, tensors
    shared.check_alike(name, {"query": query, "out": out})
    if out.shape != (shape := (batch, heads, value_cache.shape[3])):
        raise RuntimeError(f"{name}: out has shape {tuple(out.shape)}, but the result has {shape}")
    if check_destination(name, arguments, out, may_be=("query",)):
        tensors["output"] = out[:, :, None]
    return call, tensors

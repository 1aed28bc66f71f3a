"""`paged_attention`."""

from functools import partial
from typing import Any, Literal, overload

import torch
from torch import Tensor

from softfuse.core.attention import FLOAT8, Attention, Keys
from softfuse.core.call import Results, Tensors
from softfuse.dispatch import routes
from softfuse.dispatch.replay import key_of, replay
from softfuse.dispatch.settings import current
from softfuse.dispatch.sites import Site
from softfuse.ops import checks
from softfuse.ops.attention import checks as shared
from softfuse.ops.attention import contents
from softfuse.ops.attention.dense import Attended
from softfuse.ops.attention.family import ATTENTION
from softfuse.ops.attention.merge import merge_attention as merge_attention  # Released pickles look it up here.
from softfuse.ops.checks.out import check_destination

NAME = "paged_attention"


@overload
def paged_attention(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, block_table: Tensor, lengths: Tensor, *,
    scale: float | None = ..., window: int | None = ..., softcap: float | None = ..., sinks: Tensor | None = ...,
    return_lse: Literal[False] = ..., out: Tensor | None = ..., cu_seq_q: Tensor | None = ...,
    k_scale: float | Tensor | None = ..., v_scale: float | Tensor | None = ...,
) -> Tensor: ...  # fmt: skip
@overload
def paged_attention(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, block_table: Tensor, lengths: Tensor, *,
    scale: float | None = ..., window: int | None = ..., softcap: float | None = ..., sinks: Tensor | None = ...,
    return_lse: Literal[True], out: Tensor | None = ..., cu_seq_q: Tensor | None = ...,
    k_scale: float | Tensor | None = ..., v_scale: float | Tensor | None = ...,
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
    cu_seq_q: Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
) -> Tensor | Attended:
    """Attention over the first `lengths[b]` tokens of each sequence in a paged KV cache.

    `query` is (batch, heads, dim), for one decoding step. With `cu_seq_q` it is (tokens, heads, dim), and the rows
    `cu_seq_q[b]:cu_seq_q[b + 1]` are the last tokens of sequence b, which attend causally.

    The caches are views of shape (pages, page_size, kv_heads, dim). Token t of sequence b is in slot `t % page_size` of
    page `block_table[b, t // page_size]`. What lies past a length, or before a window, is never read. A page number
    outside the cache, or a length past the table, makes that sequence's results NaN. With `cu_seq_q` on a CPU, it
    raises instead.

    The caches may be float8. A key is its stored value times `k_scale`, and a value likewise. A scale is a number, or a
    tensor with one value or one for each KV head.
    """
    given: tuple[Any, ...] = (query, key_cache, value_cache, block_table, lengths)
    roles: tuple[str, ...] = ("query", "key", "value", "table", "lengths")
    numbers: tuple[Any, ...] = (scale, softcap)
    if cu_seq_q is not None:
        given, roles = (*given, cu_seq_q), (*roles, "cu_seq_q")
    if k_scale is not None or v_scale is not None:
        for role, factor in (("k_scale", k_scale), ("v_scale", v_scale)):
            if isinstance(factor, Tensor):
                given, roles, numbers = (*given, factor), (*roles, role), (*numbers, None)
            else:
                numbers = (*numbers, factor)
    if sinks is not None:
        given, roles = (*given, sinks), (*roles, "sinks")
    if out is not None:
        given, roles = (*given, out), (*roles, "output")
    known = key_of((NAME, roles), (window, return_lse), numbers)
    if (replayed := replay(known, given, numbers)) is not None:
        return replayed  # type: ignore[no-any-return]

    options = (scale, window, softcap, sinks, return_lse, out, cu_seq_q, k_scale, v_scale)
    call, tensors = check_paged(query, key_cache, value_cache, block_table, lengths, *options)
    tokens, heads, dim = query.shape
    shapes = {"output": (tokens, heads, value_cache.shape[3]), "lse": (tokens, heads)}
    value_checks = contents.for_replay(roles, tensors)
    site = Site(known, roles, given, numbers, partial(_with_numbers, dim), value_checks, shapes=shapes)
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
    cu_seq_q: Tensor | None,
    k_scale: float | Tensor | None,
    v_scale: float | Tensor | None,
) -> tuple[Attention, Tensors]:
    """The call and its tensors. `out` is among them, as "output", if a kernel may write straight to it."""
    call = shared.check_options(Keys.PAGED, scale, softcap, window)
    checks.check_flag(NAME, "return_lse", return_lse)
    rows, cache = "batch" if cu_seq_q is None else "tokens", "pages, page_size, kv_heads, dim"
    indices = {"block_table": block_table, "lengths": lengths}
    arguments = {"query": query, "key_cache": key_cache, "value_cache": value_cache, **indices}
    forms = (f"{rows}, heads, dim", cache, cache, "batch, max_pages", "batch")
    for (argument, tensor), dims in zip(arguments.items(), forms, strict=True):
        checks.check_beside(NAME, argument, tensor, "query", query)
        if tensor.dim() != dims.count(",") + 1:
            raise RuntimeError(f"{NAME}: {argument} must have shape ({dims}), not {tuple(tensor.shape)}")
    _check_dtypes(query, key_cache, value_cache)
    shared.check_heads(NAME, query, ("key_cache", key_cache), ("value_cache", value_cache))
    (tokens, heads, dim), (_, page, key_heads, _) = query.shape, key_cache.shape
    if page == 0:
        raise RuntimeError(f"{NAME}: key_cache has shape {tuple(key_cache.shape)}, and a page needs at least one slot")

    tensors = {"query": query[:, :, None], "key": key_cache.transpose(1, 2), "value": value_cache.transpose(1, 2)}
    extras: Tensors = {}
    if cu_seq_q is not None:
        extras["cu_seq_q"] = shared.check_boundaries(NAME, "cu_seq_q", cu_seq_q, query)
    counter, batch = ("query", tokens) if cu_seq_q is None else ("cu_seq_q", cu_seq_q.shape[0] - 1)
    for role, (argument, tensor) in zip(("table", "lengths"), indices.items(), strict=True):
        checks.check_integers(NAME, argument, tensor)
        if tensor.shape[0] != batch:
            counts = f"is for {tensor.shape[0]} sequences, but {counter} has {batch}"
            hint = "; several queries in a sequence need cu_seq_q" * (counter == "query" and batch > tensor.shape[0])
            raise RuntimeError(f"{NAME}: {argument} {counts}{hint}")
        tensors[role] = checks.as_indices(tensor)

    numbers = []
    for role, factor in (("k_scale", k_scale), ("v_scale", v_scale)):
        factor = factor if query.is_cpu else checks.unwrapped(factor)
        if isinstance(factor, Tensor):
            extras[role], factor = _check_scale(role, factor, query, key_heads), None
        numbers.append(factor)
    call = _with_cache_scales(dim, call, *numbers)
    if sinks is not None:
        extras["sinks"] = shared.check_sinks(NAME, sinks, query, heads)
    tensors |= extras
    contents.check(call, tensors)
    if out is None:
        return call, tensors
    shared.check_alike(NAME, {"query": query, "out": out})
    if out.shape != (shape := (tokens, heads, value_cache.shape[3])):
        raise RuntimeError(f"{NAME}: out has shape {tuple(out.shape)}, but the result has {shape}")
    if check_destination(NAME, arguments | extras, out, may_be=("query",)):
        tensors["output"] = out[:, :, None]
    return call, tensors


def _check_dtypes(query: Tensor, key_cache: Tensor, value_cache: Tensor) -> None:
    caches = {"key_cache": key_cache, "value_cache": value_cache}
    shared.check_alike(NAME, {"query": query})
    for argument, cache in caches.items():
        if cache.dtype not in checks.FLOATS and cache.dtype not in FLOAT8:
            cause = f"{argument} must be float8_e4m3fn, float8_e5m2 or of the query's dtype, not {cache.dtype}"
            hint = "; if its bytes are float8, pass cache.view(torch.float8_e4m3fn) or cache.view(torch.float8_e5m2)"
            raise NotImplementedError(f"{NAME}: {cause}{hint if cache.dtype == torch.uint8 else ''}")
    if key_cache.dtype not in FLOAT8 and value_cache.dtype not in FLOAT8:
        shared.check_alike(NAME, {"query": query, **caches})
    elif value_cache.dtype != key_cache.dtype:
        raise RuntimeError(f"{NAME}: value_cache has dtype {value_cache.dtype}, but key_cache has {key_cache.dtype}")


def _check_scale(argument: str, factor: Tensor, query: Tensor, key_heads: int) -> Tensor:
    if factor.dim() == 0 and factor.is_cpu:  # It stands for a number, but a compiler's trace cannot read it.
        factor = factor.to(query.device)
    checks.check_beside(NAME, argument, factor, "query", query)
    if factor.dtype not in checks.FLOATS:
        raise TypeError(f"{NAME}: {argument} must hold floating-point values, not {factor.dtype}")
    if factor.dim() > 1 or (factor.numel() != 1 and factor.numel() != key_heads):
        wanted = f"one value, or shape ({key_heads},) with one for each KV head"
        raise RuntimeError(f"{NAME}: {argument} must have {wanted}, not {tuple(factor.shape)}")
    return factor.float()


def _with_numbers(dim: int, call: Attention, scale: float | None, softcap: float | None, *factors: Any) -> Attention:
    return _with_cache_scales(dim, shared.with_scaling(call, scale, softcap), *factors)


def _with_cache_scales(
    dim: int, call: Attention, k_scale: float | None = None, v_scale: float | None = None
) -> Attention:
    """Puts the scales that are numbers into a call whose `scale` is still the caller's."""
    if k_scale is not None:
        product = call.scale_for(dim) * checks.check_number(NAME, "k_scale", k_scale)
        call = call._replace(scale=checks.check_number(NAME, "scale times k_scale", product))
    return call if v_scale is None else call._replace(v_scale=checks.check_number(NAME, "v_scale", v_scale))

"""`varlen_attention`, over sequences that are packed end to end."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from softfuse.core.attention import Attention, Keys
from softfuse.core.call import Results, Tensors
from softfuse.dispatch import modes, routes
from softfuse.dispatch.family import first_output
from softfuse.dispatch.replay import key_of, replay
from softfuse.dispatch.settings import current
from softfuse.dispatch.sites import Site
from softfuse.ops import checks
from softfuse.ops.attention import checks as shared
from softfuse.ops.attention import contents
from softfuse.ops.attention.dense import Attended
from softfuse.ops.attention.family import ATTENTION
from softfuse.ops.checks.transforms import ALIGNMENTS

NAME = "varlen_attention"


@overload
def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, cu_seq_q: Tensor, cu_seq_k: Tensor | None = ...,
    max_q: int | Tensor | None = ..., max_k: int | Tensor | None = ..., *, is_causal: bool = ...,
    scale: float | None = ..., align: str = ..., window: int | None = ..., softcap: float | None = ...,
    sinks: Tensor | None = ..., return_lse: Literal[False] = ...,
) -> Tensor: ...  # fmt: skip
@overload
def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, cu_seq_q: Tensor, cu_seq_k: Tensor | None = ...,
    max_q: int | Tensor | None = ..., max_k: int | Tensor | None = ..., *, is_causal: bool = ...,
    scale: float | None = ..., align: str = ..., window: int | None = ..., softcap: float | None = ...,
    sinks: Tensor | None = ..., return_lse: Literal[True],
) -> Attended: ...  # fmt: skip
def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None = None,
    max_q: int | Tensor | None = None,
    max_k: int | Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    align: str = "bottom_right",
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | Attended:
    """Attention within each of several sequences that lie end to end.

    `query` is (tokens, heads, dim), and `key` and `value` are (keys, kv_heads, dim). Sequence i has the queries
    `cu_seq_q[i]:cu_seq_q[i + 1]`, and its keys likewise in `cu_seq_k`, which defaults to `cu_seq_q`. `align` applies
    to causality and windows within each sequence. A row outside every sequence gives zeros, and an lse of -inf. `max_q`
    and `max_k`, the longest lengths, are accepted as other libraries take them, and have no effect.
    """
    # torch.compile would specialise its graph on an int that a check had looked at.
    maxima = (None, None) if torch.compiler.is_compiling() else (max_q, max_k)
    options = (is_causal, scale, align, window, softcap, sinks, return_lse)
    return _attend(query, key, value, cu_seq_q, cu_seq_k, *maxima, *options)


@torch.fx.wrap
def _attend(*arguments: Any) -> Tensor | Attended:
    query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *keywords = arguments
    is_causal, scale, align, window, softcap, sinks, return_lse = keywords
    given: tuple[Any, ...] = (query, key, value, cu_seq_q)
    roles: tuple[str, ...] = ("query", "key", "value", "cu_seq_q")
    if cu_seq_k is not None:
        given, roles = (*given, cu_seq_k), (*roles, "cu_seq_k")
    if sinks is not None:
        given, roles = (*given, sinks), (*roles, "sinks")
    numbers = (scale, softcap)
    known = key_of((NAME, roles), (is_causal, align, window, return_lse), numbers)
    _check_maxima(max_q, max_k)
    if (result := replay(known, given, numbers)) is not None:
        return result  # type: ignore[no-any-return]

    call, tensors = check_packed(*arguments)
    site = Site(known, roles, given, numbers, shared.with_scaling, contents.for_replay(roles, tensors))
    finish = _with_lse if return_lse else first_output
    return routes.forward(ATTENTION, call, tensors, current.settings, finish, site)  # type: ignore[no-any-return]


def _with_lse(results: Results) -> Attended:
    return Attended(results[0], results[1])


def check_packed(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int | Tensor | None,
    max_k: int | Tensor | None,
    is_causal: bool,
    scale: float | None,
    align: str,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    return_lse: bool,
) -> tuple[Attention, Tensors]:
    """The call and its tensors."""
    checks.check_flag(NAME, "is_causal", is_causal)
    checks.check_flag(NAME, "return_lse", return_lse)
    _check_maxima(max_q, max_k)
    checks.check_choice(NAME, "align", align, ALIGNMENTS)
    causal = align if is_causal or window is not None else None
    call = shared.check_options(Keys.PACKED, scale, softcap, window, causal)

    tensors = {"query": query, "key": key, "value": value}
    for role, tensor in tensors.items():
        checks.check_tensor(NAME, role, tensor)
        if tensor.dim() != 3:
            raise RuntimeError(f"{NAME}: {role} must have shape (tokens, heads, dim), not {tuple(tensor.shape)}")
    if (lower := modes.autocast_dtype(query)) is not None:
        tensors = {role: shared.autocast(tensor, lower) for role, tensor in tensors.items()}
    shared.check_alike(NAME, tensors)
    shared.check_heads(NAME, query, ("key", key), ("value", value))

    tensors["cu_seq_q"] = shared.check_boundaries(NAME, "cu_seq_q", cu_seq_q, query)
    if cu_seq_k is not None:
        tensors["cu_seq_k"] = shared.check_boundaries(NAME, "cu_seq_k", cu_seq_k, query)
        if cu_seq_k.shape[0] != cu_seq_q.shape[0]:
            counts = f"{cu_seq_k.shape[0]} boundaries, but cu_seq_q has {cu_seq_q.shape[0]}"
            raise RuntimeError(f"{NAME}: cu_seq_k has {counts}")
    if sinks is not None:
        tensors["sinks"] = shared.check_sinks(NAME, sinks, query, query.shape[1])
    contents.check(call, tensors)
    return call, tensors


def _check_maxima(max_q: object, max_k: object) -> None:
    """Checks only the types, so that a tensor is not read."""
    for argument, value in (("max_q", max_q), ("max_k", max_k)):
        if value is None or type(value) is int:
            continue
        if not (isinstance(value, Tensor) and value.dim() == 0 and value.dtype in checks.INTEGERS):
            checks.check_varying_integer(NAME, argument, value)  # type: ignore[arg-type]

"""The checks of what boundaries, lengths, block tables and scales hold. They run where the host can read them."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from torch import Tensor

from softfuse.core.attention import Attention, Keys
from softfuse.core.call import Tensors
from softfuse.dispatch import modes
from softfuse.dispatch.sites import ValueCheck
from softfuse.ops import checks

_SCALES = ("k_scale", "v_scale")
_READ = ("cu_seq_q", "cu_seq_k", "table", "lengths", *_SCALES)


def check(call: Attention, tensors: Tensors) -> None:
    """Checks a packed or paged call's checked tensors, unless that would wait for a device."""
    if _is_readable(tensors):
        _check(call, tensors, 2)


def for_replay(roles: Sequence[str], tensors: Tensors) -> tuple[ValueCheck, ...]:
    """What a replay has to check again. `roles` names the caller's arguments, in order."""
    return (partial(_check_given, roles),) if _is_readable(tensors) else ()


def _check_given(roles: Sequence[str], call: Attention, given: Sequence[Any]) -> None:
    _check(call, dict(zip(roles, given, strict=True)), 1)


def _is_readable(tensors: Tensors) -> bool:
    return all(modes.can_read_values(tensors[role]) for role in _READ if role in tensors)


def _check(call: Attention, tensors: Tensors, slot_dim: int) -> None:
    """`slot_dim` is the dim of a cache that counts the slots of a page."""
    for role in _SCALES:
        if role in tensors and not all(map(math.isfinite, values := tensors[role].reshape(-1).tolist())):
            raise ValueError(f"{call.name}: {role} must be finite in float32, but it holds {values}")
    if "cu_seq_q" not in tensors:
        return
    boundaries = _rising(call.name, "cu_seq_q", tensors["cu_seq_q"], "query", tensors["query"].shape[0])
    if call.keys is Keys.PAGED:
        _check_pages(call, tensors, boundaries, tensors["key"].shape[slot_dim])
    else:
        role = "cu_seq_k" if "cu_seq_k" in tensors else "cu_seq_q"
        _rising(call.name, role, tensors[role], "key", tensors["key"].shape[0])


def _rising(name: str, argument: str, tensor: Tensor, of: str, tokens: int) -> list[int]:
    """Checks the boundaries of the argument named `of`, and returns them."""
    boundaries: list[int] = tensor.tolist()
    if boundaries[0] < 0:
        raise ValueError(f"{name}: {argument} must not be negative, but it starts at {boundaries[0]}")
    for i, (start, stop) in enumerate(pairwise(boundaries)):
        if stop < start:
            raise ValueError(f"{name}: {argument} must not fall, but it goes from {start} to {stop} at index {i + 1}")
    if boundaries[-1] > tokens:
        raise ValueError(f"{name}: {argument} ends at {boundaries[-1]}, but {of} has {tokens} tokens")
    return boundaries


def _check_pages(call: Attention, tensors: Tensors, boundaries: Sequence[int], page: int) -> None:
    """Checks the length and the pages of each sequence that has queries and keys."""
    name, table, pages = call.name, tensors["table"], tensors["key"].shape[0]
    for i, length in enumerate(tensors["lengths"].tolist()):
        queries = boundaries[i + 1] - boundaries[i]
        if queries == 0 or length <= 0:
            continue
        if length < queries:
            cause = f"it must count that sequence's {queries} queries in cu_seq_q"
            raise ValueError(f"{name}: lengths[{i}] is {length}, but {cause}")
        if length > table.shape[1] * page:
            cause = f"block_table has room for {table.shape[1]} pages of {page} tokens"
            raise ValueError(f"{name}: lengths[{i}] is {length}, but {cause}")
        first = 0 if call.window is None else max(length - queries + 1 - call.window, 0) // page
        needed = table[i, first : -(-length // page)]
        least, most = checks.extremes(needed)
        if least < 0 or most >= pages:
            wrong = least if least < 0 else most
            column = first + needed.tolist().index(wrong)
            raise IndexError(f"{name}: block_table[{i}, {column}] is {wrong}, out of bounds for {pages} pages")

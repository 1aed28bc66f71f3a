"""Attention's FLOPs for `FlopCounterMode`. As for torch's attention, masked scores count too."""

from typing import Any

from torch import Tensor

from softfuse.core.attention import on_four_dims
from softfuse.core.call import Tensors
from softfuse.core.tensors import PLAIN_TYPES


def count(inputs: list[Tensor], roles: str, *options: Any, **results: Any) -> int:
    """Paged sequences are taken to fill their block table. A backward pass includes recomputing the scores."""
    tensors = on_four_dims(dict(zip(roles.split(), inputs, strict=True)))
    (batch, heads, queries, dim), (_, _, keys, value_dim) = tensors["query"].shape, tensors["value"].shape
    if "table" in tensors:
        keys *= tensors["table"].shape[1]
    is_packed = "cu_seq_q" in tensors and "table" not in tensors
    scores = batch * heads * (_packed_scores(tensors) if is_packed else queries * keys)
    return 2 * scores * (3 * dim + 2 * value_dim if "grad" in tensors else dim + value_dim)


def _packed_scores(tensors: Tensors) -> int:
    """The scores of one head. Boundaries that have no values, as in a trace, count as one sequence of all tokens."""
    queries, keys = tensors["cu_seq_q"], tensors.get("cu_seq_k", tensors["cu_seq_q"])
    if any(type(boundaries) not in PLAIN_TYPES or boundaries.is_meta for boundaries in (queries, keys)):
        return tensors["query"].shape[2] * tensors["key"].shape[2]
    return int((queries.long().diff() * keys.long().diff()).sum())

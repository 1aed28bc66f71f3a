"""The reference for packed sequences, in two forms: one reads the boundaries on the host, and the other never does.

Both clamp the boundaries to the tensors, so that bad ones give meaningless results but no stray access.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from softfuse.core.attention import Attention, Keys, on_four_dims
from softfuse.core.call import Tensors
from softfuse.reference import attention, factories

_BY_QUERY = ("query", "grad", "grad_lse")
_BY_KEY = ("key", "value")


def by_sequence(call: Attention, tensors: Tensors) -> list[Tensor]:
    """Runs dense attention on each sequence alone, in new memory, so that its bits do not depend on the others."""
    tensors = on_four_dims(tensors)
    q_first, *q_lengths, q_rest = split_sizes(tensors["cu_seq_q"], tensors["query"].shape[2])
    k_first, *k_lengths, k_rest = split_sizes(tensors.get("cu_seq_k", tensors["cu_seq_q"]), tensors["key"].shape[2])
    # The tokens outside the boundaries make four more pieces, each of queries without keys or of keys without queries.
    queries, keys = [q_first, 0, *q_lengths, q_rest, 0], [0, k_first, *k_lengths, 0, k_rest]
    pieces = {role: tensors[role].split(queries, 2) for role in _BY_QUERY if role in tensors}
    pieces |= {role: tensors[role].split(keys, 2) for role in _BY_KEY}

    names = call.wanted or ("output", "lse", "state")
    results: dict[str, list[Tensor]] = {name: [] for name in names}
    for i in range(len(queries)):
        if i and not queries[i] and not keys[i]:
            continue
        alone = {role: each[i].clone(memory_format=torch.contiguous_format) for role, each in pieces.items()}
        if "sinks" in tensors and 2 <= i < len(queries) - 2:
            alone["sinks"] = tensors["sinks"]
        own = tuple(name for name in names if name != "sinks" or name in alone)
        dense = call._replace(keys=Keys.DENSE, wanted=own if call.wanted else ())
        found = attention.backward(dense, alone) if call.wanted else attention.forward(dense, alone)
        for name, result in zip(own, found, strict=True):
            results[name].append(result)
    return [
        sum(each, torch.zeros_like(tensors["sinks"])) if name == "sinks" else _by_token(torch.cat(each, 2))
        for name, each in results.items()
    ]


def by_key_ranges(call: Attention, tensors: Tensors) -> list[Tensor]:
    """Runs dense attention on all the tokens, with a range of keys for each query."""
    tensors, shares_boundaries = dict(on_four_dims(tensors)), "cu_seq_k" not in tensors
    place, later = locate(tensors["cu_seq_q"], tensors["query"].shape[2])
    boundaries = tensors.get("cu_seq_k", tensors["cu_seq_q"]).long().clamp(0, tensors["key"].shape[2])
    first, stop = of_tokens(boundaries[:-1], place), of_tokens(boundaries[1:], place)
    diagonal = stop - later  # The key after the one that each query is aligned with.
    if call.causal == "top_left":
        earlier = factories.arange(place, place.shape[0]) - of_tokens(tensors["cu_seq_q"].long()[:-1], place)
        diagonal = first + earlier + 1
    if call.causal is not None:
        stop = stop.minimum(diagonal)
    if call.window is not None:
        first = first.maximum(diagonal.clamp(min=call.window) - call.window)
    tensors |= {"first_key": first[:, None], "stop_key": stop[:, None]}
    outside = is_outside(tensors["cu_seq_q"], place)

    # With shared boundaries, the ranges lie within dense attention's causal band, so a slab can skip the other keys.
    dense = call._replace(keys=Keys.DENSE, causal="top_left" if call.causal and shares_boundaries else None)
    if call.wanted:
        tensors["grad"] = tensors["grad"].masked_fill(outside[:, None], 0.0)
        if "grad_lse" in tensors:
            tensors["grad_lse"] = tensors["grad_lse"].masked_fill(outside, 0.0)
        grads = attention.backward(dense, tensors)
        return [grad if role == "sinks" else _by_token(grad) for role, grad in zip(call.wanted, grads, strict=True)]
    output, lse, state = attention.forward(dense, tensors)
    state = torch.cat([state[..., :1].masked_fill(outside[:, None], -math.inf), state[..., 1:]], -1)
    return [_by_token(x) for x in (output, lse.masked_fill(outside, -math.inf), state)]


def split_sizes(boundaries: Tensor, tokens: int) -> Sequence[int]:
    """The number of tokens before the first boundary, in each sequence, and past the last boundary."""
    rising = accumulate((0, *(min(boundary, tokens) for boundary in boundaries.tolist()), tokens), max)
    return [stop - start for start, stop in pairwise(rising)]


def locate(boundaries: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Each token's place, and the number of later tokens in its sequence.

    The place counts the boundaries up to the token, so it is i + 1 in sequence i.
    """
    boundaries, positions = boundaries.long().clamp(0, tokens), factories.arange(boundaries, tokens)
    marks = boundaries.new_zeros((tokens + 1,)).scatter_add(0, boundaries, torch.ones_like(boundaries))
    place = marks.cumsum(0)[:-1]
    return place, (of_tokens(boundaries[1:], place) - positions - 1).clamp(min=0)


def of_tokens(of_sequences: Tensor, place: Tensor) -> Tensor:
    """Gives each token the entry of its sequence along dim 0, or zeros if it is in none."""
    return pad(of_sequences, (0, 0) * (of_sequences.dim() - 1) + (1, 1))[place]


def is_outside(boundaries: Tensor, place: Tensor) -> Tensor:
    return (place == 0) | (place == boundaries.shape[0])


def _by_token(x: Tensor) -> Tensor:
    """The inverse of `on_four_dims`, in the contiguous layout that a kernel's results have."""
    return x.squeeze(0).transpose(0, 1).contiguous()

"""The sequences of a packed or padded batch, as the boundaries that `varlen_attention` takes."""

from typing import NamedTuple

import torch
from torch import Tensor

from softfuse.dispatch import modes


class Sequences(NamedTuple):
    """Boundaries that count the tokens of a batch with `rows` rows, flattened. No sequence spans two rows."""

    cu_seq_q: Tensor
    cu_seq_k: Tensor
    rows: int
    align: str = "bottom_right"

    def to(self, device: torch.device) -> "Sequences":
        return self._replace(cu_seq_q=self.cu_seq_q.to(device), cu_seq_k=self.cu_seq_k.to(device))

    def dense(self, queries: int, keys: int, is_causal: bool, window: int | None) -> Tensor:
        """The boolean (rows, 1, queries, keys) mask that `varlen_attention` applies, aligned bottom right."""
        of_query, query_from_end = _locate(self.cu_seq_q, (self.rows, 1, queries, 1))
        of_key, key_from_end = _locate(self.cu_seq_k, (self.rows, 1, 1, keys))
        keep = of_query == of_key
        if is_causal:
            keep = keep & (key_from_end <= query_from_end)
        return keep if window is None else keep & (key_from_end > query_from_end - window)


def _locate(boundaries: Tensor, shape: tuple[int, int, int, int]) -> tuple[Tensor, Tensor]:
    """The index of the boundary that ends each token's sequence, and the token's negative offset from that boundary."""
    tokens = torch.arange(shape[0] * shape[2] * shape[3], device=boundaries.device).view(shape)
    end = torch.bucketize(tokens, boundaries, right=True)
    return end, tokens - boundaries[end]


def can_wait_for(tensor: Tensor) -> bool:
    """Whether the host may read the tensor's values. It may not while a graph is being traced or captured."""
    return modes.is_direct(tensor) and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def with_row_ends(boundaries: Tensor, rows: int, tokens: int) -> Tensor:
    """The sorted boundaries, with the start and the end of every row added. A repeat is an empty sequence."""
    ends = torch.arange(rows + 1, dtype=torch.int32, device=boundaries.device) * tokens
    return torch.cat([boundaries.int(), ends]).sort().values


def from_sequence_ids(ids: Tensor) -> Sequences:
    """The sequences of a packed batch, in which `ids` numbers each row's sequences 0, 1, 2 and so on.

    Transformers has just waited for the device to learn whether the batch is packed, so counting the sequences costs
    little. A graph cannot count them. It gets one boundary for each token, and the spare ones are empty sequences.
    """
    counts = ids[:, -1:] + 1
    flat = (ids + (counts.cumsum(0) - counts)).flatten()
    count = int(flat[-1]) + 1 if can_wait_for(flat) else flat.shape[0]
    boundaries = torch.searchsorted(flat, torch.arange(count + 1, device=ids.device)).int()
    return Sequences(boundaries, boundaries, ids.shape[0])


def from_padding(is_real: Tensor, queries: int) -> Sequences | None:
    """Sequences that give each query of a causal batch the keys that its padding mask does, or None if none can.

    `is_real` is boolean with shape (rows, keys), and the queries are each row's last tokens. A row has three parts:

    1. The queries in the left padding, with no keys.
    2. The other queries, with the real keys.
    3. The padding keys up to the next row's real keys, with no queries.

    A query in the right padding attends to the real keys, as in eager attention. That needs top-left alignment, so
    right padding after a cache has no such sequences. Nor has a row with a gap among its tokens.
    """
    rows, keys = is_real.shape
    start = is_real.int().argmax(1, keepdim=True)
    stop = start + is_real.sum(1, keepdim=True)
    columns = torch.arange(keys, device=is_real.device)
    end = stop if keys == queries else stop.where(stop == start, keys)
    if not torch.equal(is_real, (start <= columns) & (columns < end)):
        return None
    row, zero = torch.arange(rows, device=is_real.device)[:, None], torch.zeros_like(start)
    cu_seq_q = row * queries + torch.cat([zero, (start - (keys - queries)).clamp_min(0), zero + queries], 1)
    cu_seq_k = row * keys + torch.cat([start, start, stop], 1)
    align = "top_left" if keys == queries else "bottom_right"
    return Sequences(cu_seq_q.flatten().int(), cu_seq_k.flatten().int(), rows, align)

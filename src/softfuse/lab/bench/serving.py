"""The benchmark's packed and paged batches: their inputs, softfuse's calls, and the check against float64."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

import softfuse
from softfuse.lab import accuracy
from softfuse.lab.bench import attention
from softfuse.lab.bench.cases import DTYPES, FP8, FP8_DECODE, PACKED, Case

FP8_DTYPE = torch.float8_e4m3fn
FP8_SCALES = (2.0**-5, 2.0**-4, 2.0**-3)
"""The KV heads take these scales in turn. They are powers of two, so that a 16-bit cache holds the very same values."""
TMA_PAGE = 128
"""The key tile of FlashAttention-4 on Hopper, up to a head dim of 128. It loads only pages of this size by TMA."""


class Paged(NamedTuple):
    """The arguments of `paged_attention` that follow the query."""

    key_cache: Tensor
    value_cache: Tensor
    block_table: Tensor
    lengths: Tensor


@dataclass
class Inputs:
    """A batch of sequences. Each other layout of it is built on first use, which is in a call that is not timed."""

    case: Case
    query: Tensor
    """(tokens, heads, dim), with the sequences end to end."""
    key: Tensor
    value: Tensor
    """(keys, KV heads, dim), likewise. For an fp8 cache, the keys and values are its stored values times its scales."""
    scales: Tensor | None
    """For an fp8 cache, the scales of the keys and of the values: (2, KV heads)."""

    @cached_property
    def cu_seq_q(self) -> Tensor:
        return self._indices([0, *accumulate(self.case.query_lengths)])

    @cached_property
    def longest_query(self) -> int:
        return max(self.case.query_lengths)

    @cached_property
    def longest_key(self) -> int:
        return max(self.case.lengths)

    @cached_property
    def paged(self) -> Paged:
        """The case's pages, in the dtype of the query."""
        return self._in_pages(self.case.page)

    @cached_property
    def in_tma_pages(self) -> Paged:
        return self._in_pages(TMA_PAGE)

    @cached_property
    def stored(self) -> Paged:
        """The cache that softfuse reads."""
        if self.scales is None:
            return self.paged
        caches = zip(self.paged[:2], self.scales.to(self.query.dtype), strict=True)
        key_cache, value_cache = ((cache / scale[:, None]).to(FP8_DTYPE) for cache, scale in caches)
        return self.paged._replace(key_cache=key_cache, value_cache=value_cache)

    @cached_property
    def dense(self) -> list[Tensor]:
        """Contiguous copies of sequences that are all alike, as (batch, heads, tokens, dim)."""
        tensors = (self.query, self.key, self.value)
        return [x.unflatten(0, (self.case.shape[0], -1)).transpose(1, 2).contiguous() for x in tensors]

    @cached_property
    def chunk_and_decodes(self) -> tuple[Paged, Paged]:
        """A mixed batch's first sequence, and its others. Each part's table is only as wide as that part needs."""

        def part(rows: slice) -> Paged:
            width = math.ceil(max(self.case.lengths[rows]) / self.case.page)
            table, lengths = self.paged.block_table[rows, :width], self.paged.lengths[rows]
            return self.paged._replace(block_table=table.contiguous(), lengths=lengths.clone())

        return part(slice(1)), part(slice(1, None))

    @property
    def function(self) -> Callable[..., Any]:
        return softfuse.varlen_attention if self.case.operation == PACKED else softfuse.paged_attention

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.query, *((self.key, self.value) if self.case.operation == PACKED else self.stored))

    @cached_property
    def options(self) -> dict[str, Any]:
        if self.case.operation == PACKED:
            longest = {"max_q": self.longest_query, "max_k": self.longest_key}
            return {"cu_seq_q": self.cu_seq_q, "is_causal": True, **longest}
        scales = {} if self.scales is None else {"k_scale": self.scales[0].clone(), "v_scale": self.scales[1].clone()}
        return scales if self.case.operation == FP8_DECODE else scales | {"cu_seq_q": self.cu_seq_q}

    @property
    def cache(self) -> Tensor | None:
        """What the copy baseline moves, if bandwidth limits the case: a new tensor with as many bytes as the cache."""
        if not self.case.is_bound_by_cache:
            return None
        halves = [cache.flatten().view(torch.uint8) for cache in self.stored[:2]]
        return torch.cat(halves).view(torch.bfloat16)

    def _indices(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.query.device)

    def _in_pages(self, page: int) -> Paged:
        """The pages are shuffled. Unused slots and table entries are zero, as FlashAttention-4 may read them."""
        lengths, device = self.case.lengths, self.query.device
        counts = [math.ceil(length / page) for length in lengths]
        pages = torch.randperm(sum(counts), generator=torch.Generator().manual_seed(0)).split(counts)
        table = torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True).to(device)
        every_slot = (table[:, :, None] * page + torch.arange(page, device=device)).flatten(1)
        slots = torch.cat([row[:length] for row, length in zip(every_slot, lengths, strict=True)])
        key_cache, value_cache = (
            x.new_zeros(sum(counts) * page, *x.shape[1:]).index_copy_(0, slots, x).unflatten(0, (-1, page))
            for x in (self.key, self.value)
        )
        return Paged(key_cache, value_cache, table.int(), self._indices(lengths))


def inputs(case: Case, generator: torch.Generator) -> Inputs:
    def normal(tokens: int, heads: int) -> Tensor:
        shape = (tokens, heads, case.shape[-1])
        return torch.randn(shape, generator=generator, device=generator.device, dtype=DTYPES[case.dtype])

    query = normal(sum(case.query_lengths), case.shape[1])
    key, value = (normal(sum(case.lengths), case.key_heads) for _ in range(2))
    if case.operation not in FP8:
        return Inputs(case, query, key, value, None)
    turns = [[FP8_SCALES[(first + head) % len(FP8_SCALES)] for head in range(case.key_heads)] for first in (0, 1)]
    scales = torch.tensor(turns, dtype=torch.float32, device=generator.device)
    for x, scale in zip((key, value), scales.to(key.dtype)[:, :, None], strict=True):
        x.copy_((x / scale).to(FP8_DTYPE)).mul_(scale)
    return Inputs(case, query, key, value, scales)


def by_dense(given: Inputs, upstream: None) -> list[Tensor]:
    """softfuse's dense attention on a contiguous copy. Each sequence's output is a view of its own."""
    query, key, value = given.dense
    output = softfuse.attention(query, key, value, is_causal=True, enable_gqa=True, align="bottom_right")
    return list(output.transpose(1, 2))


def by_two_calls(given: Inputs, upstream: None) -> list[Tensor]:
    """A mixed batch as one call for its chunk, and one for its decodes."""
    (chunk, decodes), tokens = given.chunk_and_decodes, given.longest_query
    return [
        softfuse.paged_attention(given.query[:tokens], *chunk, cu_seq_q=given.cu_seq_q[:2]),
        softfuse.paged_attention(given.query[tokens:], *decodes),
    ]


def by_unquantized(given: Inputs, upstream: None) -> list[Tensor]:
    """softfuse on the values of an fp8 cache, held in the dtype of the query."""
    return [softfuse.paged_attention(given.query, *given.paged, cu_seq_q=given.options.get("cu_seq_q"))]


def _heads_first(x: Tensor, lengths: Sequence[int]) -> Iterator[Tensor]:
    """Each sequence of a packed tensor, as (1, heads, tokens, dim)."""
    return (part.transpose(0, 1)[None] for part in x.split(list(lengths)))


def exact(given: Inputs, upstream: Tensor | None) -> list[Tensor]:
    """The output, and any gradients, in float64. They come from each sequence's own keys, and not from the pages."""
    queries, keys = given.case.query_lengths, given.case.lengths
    sequences = zip(
        _heads_first(given.query, queries),
        _heads_first(given.key, keys),
        _heads_first(given.value, keys),
        [None] * len(queries) if upstream is None else _heads_first(upstream, queries),
        strict=True,
    )
    results = [attention.exact_call(attention.Dense(q, k, v, is_causal=True), own) for q, k, v, own in sequences]
    return [torch.cat([x[0].transpose(0, 1) for x in parts]) for parts in zip(*results, strict=True)]


def error(case: Case, found: Sequence[Tensor], truth: Sequence[Tensor]) -> float:
    """The worst error of any head, in the output of any sequence or in any whole gradient.

    Without a backward pass, `found` may be the output in consecutive parts, so that no contender pays to join them.
    """
    output, *gradients = found if case.backward else [torch.cat(list(found))]
    if output.shape != truth[0].shape:
        return math.inf
    outputs = zip(*(_heads_first(x, case.query_lengths) for x in (output, truth[0])), strict=True)
    wholes = ([x.transpose(0, 1)[None] for x in pair] for pair in zip(gradients, truth[1:], strict=True))
    return max(accuracy.norm_error(ours, theirs, batch_dims=2) for ours, theirs in (*outputs, *wholes))

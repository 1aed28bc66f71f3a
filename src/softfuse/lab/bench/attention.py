"""The benchmark's attention cases: their inputs, each contender's call, and the check against float64."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import softfuse
from softfuse.lab import accuracy
from softfuse.lab.bench.cases import DECODE, DTYPES, PAGE, WINDOW, Case

SLAB_SCORES = {"cuda": 2**26, "cpu": 2**22}
"""The float64 scores that are computed at a time, by type of device. A slab bounds the memory, and fills a GPU."""
SLAB_QUERIES = 1024
"""The most queries of a head in a slab. A slab skips the keys that causality or a window hides from all its queries."""


class Dense(NamedTuple):
    """Arguments of torch's attention."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None = None
    is_causal: bool = False
    window: int | None = None
    """If given, `mask` is a causal sliding window of this many keys. Torch has no argument for one."""


class Arguments(Protocol):
    """softfuse's call in a case."""

    @property
    def function(self) -> Callable[..., Any]: ...
    @property
    def tensors(self) -> tuple[Tensor, ...]: ...
    @property
    def options(self) -> dict[str, Any]: ...


class Inputs(NamedTuple):
    function: Callable[..., Any]
    tensors: tuple[Tensor, ...]
    options: dict[str, Any]
    dense: list[Dense]
    """The equivalent calls for a peer, on unpaged keys: one per distinct length. Results join along the batch dim."""
    cache: Tensor | None = None


def inputs(case: Case, generator: torch.Generator) -> Inputs:
    batch, heads, tokens, dim = case.shape
    device = generator.device

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=DTYPES[case.dtype])

    if case.operation not in DECODE:
        query, (key, value) = normal(*case.shape), normal(2, batch, case.key_heads, tokens, dim)
        if case.operation == "windowed_attention":
            band = query.new_ones((1, 1, tokens, tokens), dtype=torch.bool).tril_().triu_(1 - WINDOW)
            masked = Dense(query, key, value, band, window=WINDOW)
            return Inputs(softfuse.attention, (query, key, value), {"window": WINDOW}, [masked])
        causal, mask = case.operation in ("causal_attention", "grouped_attention"), None
        if case.operation == "padded_attention":
            positions, padding = torch.arange(tokens, device=device), torch.tensor(case.padding, device=device)
            # A padding token attends to itself, because some peers cannot handle a fully masked row.
            mask = (positions <= positions[:, None]) & (positions >= padding[:, None, None, None])
            mask |= positions == positions[:, None]
        options = {"attn_mask": mask, "is_causal": causal, "enable_gqa": True}
        return Inputs(softfuse.attention, (query, key, value), options, [Dense(query, key, value, mask, causal)])

    counts = [-(-length // PAGE) for length in case.lengths]
    query, cache = normal(batch, heads, dim), normal(sum(counts), PAGE, case.key_heads, 2 * dim)
    pages = torch.randperm(len(cache), generator=generator, device=device, dtype=torch.int32).split(counts)
    table = torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True, padding_value=-1)
    dense = []
    for length in dict.fromkeys(case.lengths):
        rows = [row for row, own in enumerate(case.lengths) if own == length]
        both = cache[table[rows, : counts[rows[0]]]].flatten(1, 2)[:, :length].transpose(1, 2)
        dense.append(Dense(query[rows, :, None], both[..., :dim].contiguous(), both[..., dim:].contiguous()))
    lengths = torch.tensor(case.lengths, dtype=torch.int32, device=device)
    return Inputs(softfuse.paged_attention, (query, *cache.split(dim, -1), table, lengths), {}, dense, cache)


def by_softfuse(given: Arguments, upstream: Tensor | None) -> list[Tensor]:
    return passes(lambda *xs: given.function(*xs, **given.options), given.tensors, upstream)


def by_triton(given: Arguments, upstream: Tensor | None) -> list[Tensor]:
    with softfuse.use_backend("triton"):
        return by_softfuse(given, upstream)


def by_torch(backend: SDPBackend | None, given: Inputs, upstream: Tensor | None) -> list[Tensor]:
    def attend(dense: Dense) -> Tensor:
        query, key, value, mask, is_causal, _ = dense
        grouped = query.shape[1] != key.shape[1]
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, mask, is_causal=is_causal, enable_gqa=grouped
        )

    with sdpa_kernel(backend) if backend else contextlib.nullcontext():
        if given.cache is None:
            return passes(lambda q, k, v: attend(Dense(q, k, v, *given.dense[0][3:])), given.tensors, upstream)
        outputs = [attend(dense)[:, :, 0] for dense in given.dense]
        return outputs if len(outputs) == 1 else [torch.cat(outputs)]


def by_fa4(flash_attn_func: Callable[..., tuple[Tensor, Any]], given: Inputs, upstream: Tensor | None) -> list[Tensor]:
    """FlashAttention-4 takes (batch, tokens, heads, dim) with any aligned strides, so the transposes copy nothing."""
    (dense,) = given.dense
    causal = dense.is_causal or dense.window is not None
    # Its window counts the keys to the left and to the right of the query's own.
    window_size = (dense.window - 1, 0) if dense.window else (None, None)

    def attend(*tensors: Tensor) -> Tensor:
        output, _ = flash_attn_func(*(x.transpose(1, 2) for x in tensors), causal=causal, window_size=window_size)
        return output.transpose(1, 2)

    return passes(attend, given.tensors, upstream)


def passes(function: Callable[..., Tensor], tensors: Sequence[Tensor], upstream: Tensor | None) -> list[Tensor]:
    """The output of `function` and, given its upstream gradient, the gradient of each tensor."""
    if upstream is None:
        return [function(*tensors)]
    leaves = [x.detach().requires_grad_() for x in tensors]
    output = function(*leaves)
    return [output.detach(), *torch.autograd.grad(output, leaves, upstream)]


def exact(given: Inputs, upstream: Tensor | None) -> list[Tensor]:
    """The output, and any gradients, in float64."""
    results = [exact_call(dense, upstream) for dense in given.dense]
    return results[0] if given.cache is None else [torch.cat([result[0][:, :, 0] for result in results])]


def exact_call(dense: Dense, upstream: Tensor | None) -> list[Tensor]:
    """The float64 results of one call, by slabs. Every query must see a key, and causality aligns bottom right.

    `accuracy.attention` gives the same results, but makes several times as many passes over the scores.
    """
    (batch, heads, queries, dim), (_, key_heads, keys, _) = dense.query.shape, dense.key.shape
    device, units, group = dense.query.device, batch * key_heads, heads // key_heads

    def by_unit(x: Tensor) -> Tensor:
        """A unit is a KV head of a sequence, with its query heads: (units, group or 1, tokens, dim)."""
        return x.reshape(units, -1, *x.shape[2:])

    given = [by_unit(x) for x in (*dense[:3], upstream) if x is not None]
    shapes = [dense.query, *(dense[:3] if upstream is not None else ())]
    results = [x.new_zeros(x.shape, dtype=torch.float64) for x in shapes]
    positions, sequences = torch.arange(keys, device=device), torch.arange(units, device=device) // key_heads
    step = max(min(SLAB_SCORES[device.type] // (group * keys), SLAB_QUERIES, queries), 1)
    for first in range(0, queries, step):
        rows = slice(first, min(first + step, queries))
        seen = slice(
            max(first + 1 - dense.window, 0) if dense.window else 0,
            rows.stop + keys - queries if dense.is_causal or dense.window else keys,
        )
        # With few queries, as in decoding, the keys take more memory than the scores.
        count = max(SLAB_SCORES[device.type] // (max(group * step, dim) * (seen.stop - seen.start)), 1)
        hidden = positions[seen] > positions[keys - queries :][rows, None] if dense.is_causal else None
        for unit in range(0, units, count):
            some = slice(unit, unit + count)
            if dense.mask is not None:
                hidden = ~dense.mask.expand(batch, -1, -1, -1)[:, :, rows, seen][sequences[some]]
            parts = [x[some, :, at].double() for x, at in zip(given, (rows, seen, seen, rows), strict=False)]
            for total, at, part in zip(results, (rows, rows, seen, seen), _exact_slab(hidden, *parts), strict=False):
                by_unit(total)[some, :, at].add_(part)
    return results


def _exact_slab(
    hidden: Tensor | None, query: Tensor, key: Tensor, value: Tensor, upstream: Tensor | None = None
) -> list[Tensor]:
    """The output of some queries and, given `upstream`, their gradient and their share of the other two gradients."""
    shape, scale = query.shape, query.shape[-1] ** -0.5
    query, key, value = (x.flatten(1, 2) for x in (query * scale, key, value))
    scores = query @ key.mT
    if hidden is not None:
        scores.view(*shape[:3], -1).masked_fill_(hidden, -math.inf)
    weights = scores.softmax(-1)
    del scores
    output = weights @ value
    if upstream is None:
        return [output.view(shape)]
    upstream = upstream.flatten(1, 2)
    scores_grad = (upstream @ value.mT).sub_((upstream * output).sum(-1, keepdim=True)).mul_(weights)
    query_grad, key_grad, value_grad = scores_grad @ key * scale, scores_grad.mT @ query, weights.mT @ upstream
    return [output.view(shape), query_grad.view(shape), key_grad[:, None], value_grad[:, None]]


def error(found: Sequence[Tensor], truth: Sequence[Tensor]) -> float:
    """The worst error of any head, in the output or in any gradient."""
    return max(accuracy.norm_error(*pair, batch_dims=2) for pair in zip(found, truth, strict=True))

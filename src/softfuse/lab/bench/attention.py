"""The benchmark's attention cases: their inputs, each contender's call, and the check against float64."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import softfuse
from softfuse.lab import accuracy
from softfuse.lab.bench.cases import DECODE, DTYPES, PAGE, Case
from softfuse.lab.verify import SLAB_VALUES


class Dense(NamedTuple):
    """Arguments of torch's attention."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None = None
    is_causal: bool = False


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


def by_softfuse(given: Inputs, upstream: Tensor | None) -> list[Tensor]:
    return _passes(lambda *xs: given.function(*xs, **given.options), given.tensors, upstream)


def by_torch(backend: SDPBackend | None, given: Inputs, upstream: Tensor | None) -> list[Tensor]:
    def attend(dense: Dense) -> Tensor:
        query, key, value, mask, is_causal = dense
        grouped = query.shape[1] != key.shape[1]
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, mask, is_causal=is_causal, enable_gqa=grouped
        )

    with sdpa_kernel(backend) if backend else contextlib.nullcontext():
        if given.cache is None:
            return _passes(lambda q, k, v: attend(Dense(q, k, v, *given.dense[0][3:])), given.tensors, upstream)
        outputs = [attend(dense)[:, :, 0] for dense in given.dense]
        return outputs if len(outputs) == 1 else [torch.cat(outputs)]


def _passes(function: Callable[..., Tensor], tensors: Sequence[Tensor], upstream: Tensor | None) -> list[Tensor]:
    if upstream is None:
        return [function(*tensors)]
    leaves = [x.detach().requires_grad_() for x in tensors]
    output = function(*leaves)
    return [output.detach(), *torch.autograd.grad(output, leaves, upstream)]


def exact(given: Inputs, upstream: Tensor | None) -> list[Tensor]:
    """The output, and any gradients, in float64."""
    results = [_exact(dense, upstream) for dense in given.dense]
    return results[0] if given.cache is None else [torch.cat([result[0][:, :, 0] for result in results])]


def _exact(dense: Dense, upstream: Tensor | None) -> list[Tensor]:
    """The float64 results of one call, computed for one KV head and one slab of its queries at a time."""
    (batch, heads, queries, _), (_, key_heads, keys, _) = dense.query.shape, dense.key.shape
    shapes = [dense.query, *(dense[:3] if upstream is not None else ())]
    output, *grads = (torch.zeros_like(x, dtype=torch.float64) for x in shapes)
    group, positions = heads // key_heads, torch.arange(keys, device=output.device)
    step = max(SLAB_VALUES // (group * keys), 1)
    for b, h, first in ((b, h, i) for b in range(batch) for h in range(key_heads) for i in range(0, queries, step)):
        rows, shared = (b, slice(h * group, (h + 1) * group), slice(first, first + step)), (b, slice(h, h + 1))
        places = (rows, shared, shared)
        leaves = [x[at].double().requires_grad_(bool(grads)) for x, at in zip(dense[:3], places, strict=True)]
        keep = positions <= (positions[rows[2], None] if dense.is_causal else keys)
        keep = keep if dense.mask is None else dense.mask[b, :, rows[2]]
        part = accuracy.attention(leaves[0], leaves[1], leaves[2], keep)[0]
        output[rows] = part.detach()
        if upstream is not None:
            for total, at, grad in zip(grads, places, torch.autograd.grad(part, leaves, upstream[rows]), strict=True):
                total[at] += grad
    return [output, *grads]


def error(found: Sequence[Tensor], truth: Sequence[Tensor]) -> float:
    """The worst error of any head, in the output or in any gradient."""
    return max(accuracy.norm_error(*pair, batch_dims=2) for pair in zip(found, truth, strict=True))

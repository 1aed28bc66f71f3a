"""A checked attention call, in the terms that every backend shares.

The tensors go by role. "query", "key", "value" and "mask" are (batch, heads, rows, columns), and the mask broadcasts.
"sinks" has a logit for each query head. `Keys` describes the roles and shapes that depend on how the keys are stored.

A backward pass also has the forward pass's outputs, `SAVED`, and the upstream gradients "grad" and "grad_lse".
"""

import enum
import math
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from softfuse.core.call import MAX_FACTOR, Tensors

SAVED = ("output", "lse", "state")
"""What a forward pass leaves. It means the same on every backend, so any backward pass can follow it. Paged keys have
no backward pass, and no "state".

"state" keeps apart the two numbers that "lse" rounds into one. For each query it holds a score m, and log2(d), where d
is the softmax's denominator once m has been subtracted. With `Scaling`'s scores and unit, a probability is
`exp((score - m) * unit) / d`. m is near the largest score, but may lie up to 70 / unit below it, so log2(d) has to be
subtracted before exponentiating. If a sink is the largest logit, m may be that, divided by the unit.
"""
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
"""The dtypes that a paged cache may have, besides the query's."""


class Keys(enum.Enum):
    """How the keys and values are stored."""

    DENSE = enum.auto()
    PAGED = enum.auto()
    """The first dim of "key" and "value" counts pages, and "table" and "lengths" locate each sequence's keys. "query"
    has one row, and its first dim counts tokens: one for each sequence, unless "cu_seq_q" holds their boundaries. A
    sequence's queries are its last tokens and attend causally, although `causal` is None. "k_scale" and "v_scale", if
    present, are float32 factors of the stored values, with one value or one for each KV head."""
    PACKED = enum.auto()
    """Sequences lie end to end, between the boundaries "cu_seq_q" and "cu_seq_k". Without "cu_seq_k", the keys have the
    queries' boundaries. The tensors keep the caller's shapes, (tokens, heads, ...), so that autograd records no views.
    `on_four_dims` gives a backend their usual form. A token outside every sequence has no keys and no sink."""


class Scaling(NamedTuple):
    """A score is `softcap * tanh(inner * q·k)`, without each step that is None. A logit is `unit` times a score."""

    scale: float
    unit: float
    inner: float | None = None
    softcap: float | None = None


class Attention(NamedTuple):
    keys: Keys
    scale: float | None = None
    softcap: float | None = None
    causal: str | None = None
    """The alignment, or None if the call is not causal."""
    window: int | None = None
    dropout: float = 0.0
    """The probability. A call with dropout has the random tensors "query_noise" and "key_noise" too."""
    wanted: tuple[str, ...] = ()
    """For a backward pass, the roles whose gradients it gives."""
    v_scale: float = 1.0
    """A factor of a paged cache's values. Such a number for the keys is part of `scale`."""

    @property
    def name(self) -> str:
        return {Keys.DENSE: "attention", Keys.PAGED: "paged_attention", Keys.PACKED: "varlen_attention"}[self.keys]

    @property
    def variant(self) -> Hashable:
        scaling = (self.softcap is None, self.defers_scale(False))
        return self.keys, scaling, self.causal, self.window, self.dropout == 0, self.wanted

    def scale_for(self, dim: int) -> float:
        return 1 / math.sqrt(max(dim, 1)) if self.scale is None else self.scale

    def defers_scale(self, adds_mask: bool) -> bool:
        """Whether the scale is applied only after the maximum has been subtracted, so that it cannot overflow."""
        in_range = self.scale is None or 1 / MAX_FACTOR < self.scale < MAX_FACTOR
        return in_range and self.softcap is None and not adds_mask

    def scaling(self, dim: int, adds_mask: bool) -> Scaling:
        scale = self.scale_for(dim)
        if self.softcap is not None:
            return Scaling(scale, 1.0, min(max(scale / self.softcap, -MAX_FACTOR), MAX_FACTOR), self.softcap)
        return Scaling(scale, scale) if self.defers_scale(adds_mask) else Scaling(scale, 1.0, scale)

    def band(self, queries: int, keys: int) -> tuple[int, int]:
        """(low, high): query i keeps the keys from i + low to i + high, both included."""
        if self.causal is None:
            return -queries, keys
        high = keys - queries if self.causal == "bottom_right" else 0
        return -queries if self.window is None else max(high - self.window + 1, -queries), high


class Merge(NamedTuple):
    """`merge_attention`. Its roles are "output0" and "lse0", "output1" and "lse1", and so on.

    Each pair is a stack of partial results, along one more dim in front.
    """

    wanted: tuple[str, ...] = ()
    """For a backward pass, the roles whose gradients it gives."""

    @property
    def name(self) -> str:
        return "merge_attention"

    @property
    def variant(self) -> Hashable:
        return self.wanted


def has_additive_mask(tensors: Tensors) -> bool:
    return "mask" in tensors and tensors["mask"].is_floating_point()


def on_four_dims(tensors: Tensors) -> Tensors:
    """Views of a packed call's tensors as a batch of one, (1, heads, tokens, ...). Any other call's are unchanged."""
    if tensors["query"].dim() == 4:
        return tensors
    return {role: x.transpose(0, 1)[None] if role in _BY_TOKEN else x for role, x in tensors.items()}


_BY_TOKEN = ("query", "key", "value", *SAVED, "grad", "grad_lse", "query_grad", "key_grad", "value_grad")


def write_sinks_gradient(line: int, tensors: Tensors) -> None:
    """An epilogue. A backward kernel has left each query's mean gradient in this line of the scratch "terms"."""
    lse = on_four_dims(tensors)["lse"]
    parts = torch.exp(tensors["sinks"][:, None] - lse) * tensors["terms"][:, :, line, : lse.shape[2]]
    tensors["sinks_grad"].copy_(-parts.masked_fill(lse.isneginf(), 0.0).sum((0, 2)))


def stacks_of(tensors: Tensors) -> list[tuple[Tensor, Tensor]]:
    """The outputs and lses of each stack of a merge."""
    return [(tensors[f"output{i}"], tensors[f"lse{i}"]) for i in range(len(tensors)) if f"lse{i}" in tensors]


def empty_outputs(call: Attention | Merge, tensors: Tensors) -> Tensors:
    """Uninitialised outputs. Those of a backward pass are called "query_grad" and so on."""
    if call.wanted:
        return {f"{role}_grad": laid_out_as(tensors[role], tensors[role].shape[-1]) for role in call.wanted}
    if isinstance(call, Merge):
        output = laid_out_as(tensors["output0"][0], tensors["output0"].shape[-1])
    else:
        output = laid_out_as(tensors["query"], tensors["value"].shape[-1])
    rows, wide = output.shape[:-1], torch.promote_types(output.dtype, torch.float32)
    outputs = {"output": output, "lse": output.new_empty(rows, dtype=wide)}
    if isinstance(call, Attention) and call.keys is not Keys.PAGED:
        outputs["state"] = output.new_empty((*rows, 2), dtype=wide)
    return outputs


def laid_out_as(tensor: Tensor, columns: int) -> Tensor:
    """A new tensor. Heads that were split from one projection stay adjacent, so joining them again copies nothing."""
    if tensor.dim() == 4 and 0 < tensor.stride(1) < tensor.stride(2):
        batch, heads, rows, _ = tensor.shape
        return tensor.new_empty_strided(
            (batch, heads, rows, columns), (rows * heads * columns, columns, heads * columns, 1)
        )
    return tensor.new_empty((*tensor.shape[:-1], columns))

"""A checked attention call, in the terms that every backend shares.

Its tensors go by role. For `attention`, "query", "key", "value" and "mask" are (batch, heads, rows, columns), and the
mask broadcasts. "sinks" has a logit for each query head. `paged_attention` adds "table" and "lengths"; its "query" has
one row, and its "key" and "value" have a page where the others have a sequence. `merge_attention` takes pairs of
"output0" and "lse0", "output1" and "lse1" and so on, each a stack of parts along one more dim in front.

A backward pass also has the results, "output", "lse" and "state", and the gradients "grad" and "grad_lse".
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from softfuse.core.call import Tensors

RESULTS = ("output", "lse", "state")
"""The last is a kernel's own record of each row's maximum and sum, which `lse` has rounded into one number."""


class Attending(NamedTuple):
    name: str
    scale: float | None = None
    softcap: float | None = None
    causal: str | None = None
    """The alignment."""
    window: int | None = None
    dropout: float = 0.0
    """It comes with the seeds "query_noise" and "key_noise"."""
    wanted: str = ""
    """The roles whose gradients a backward pass gives, with spaces between them."""

    def scale_for(self, dim: int) -> float:
        return 1 / math.sqrt(max(dim, 1)) if self.scale is None else self.scale

    def band(self, queries: int, keys: int) -> tuple[int, int]:
        """Query i keeps the keys from i + low to i + high, both included."""
        if self.causal is None:
            return -queries, keys
        high = keys - queries if self.causal == "bottom_right" else 0
        return -queries if self.window is None else max(high - self.window + 1, -queries), high


def parts_of(tensors: Tensors) -> list[tuple[Tensor, Tensor]]:
    """The stacks of a merge."""
    return [(tensors[f"output{i}"], tensors[f"lse{i}"]) for i in range(len(tensors)) if f"lse{i}" in tensors]


def empty_results(call: Attending, tensors: Tensors) -> list[Tensor]:
    if call.wanted:
        return [_laid_out_as(tensors[role], tensors[role].shape[-1]) for role in call.wanted.split()]
    if call.name == "merge_attention":
        output = _laid_out_as(tensors["output0"][0], tensors["output0"].shape[-1])
    else:
        output = _laid_out_as(tensors["query"], tensors["value"].shape[-1])
    rows, wide = output.shape[:-1], torch.promote_types(output.dtype, torch.float32)
    results = [output, output.new_empty(rows, dtype=wide)]
    return [*results, output.new_empty((*rows, 2), dtype=wide)] if call.name == "attention" else results


def _laid_out_as(tensor: Tensor, columns: int) -> Tensor:
    """Heads that were split from one projection stay side by side, so that joining them again copies nothing."""
    if tensor.dim() == 4 and 0 < tensor.stride(1) < tensor.stride(2):
        batch, heads, rows, _ = tensor.shape
        return tensor.new_empty_strided(
            (batch, heads, rows, columns), (rows * heads * columns, columns, heads * columns, 1)
        )
    return tensor.new_empty((*tensor.shape[:-1], columns))

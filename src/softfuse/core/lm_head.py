"""A checked call of the LM head: a matrix product with the softmax of its logits, as every backend sees it.

The tensors, by role, for N rows of H features, V classes and K tokens in each row:

- "input" is (sequences, tokens, H), so that a slice such as `hidden[:, :-1]` needs no copy. Its first two dims are N.
- "linear_weight" is (V, H), and "linear_bias" is (V,).
- "token" is (N, K). It and "temperatures", "weight" and "token_weight" are as in a `Call` on logits of shape (N, V).
- A backward pass adds the forward pass's `Head.saved` outputs, "grad" for "value", and perhaps "grad_entropy".
"""

from collections.abc import Hashable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from softfuse.core.call import Call, Tensors

SLOPES_ALIGNMENT = 64
"""Each row of "slopes" is padded to a multiple of this many values, so that it starts on a cache line."""


class Head(NamedTuple):
    on_logits: Call
    """The same operation on the logits `logit_scale * (input @ linear_weight.T + linear_bias)`. Its scale is 1."""
    logit_scale: float = 1.0
    max_memory: int | None = None
    wanted: tuple[str, ...] = ()
    """The inputs whose gradients the backward pass gives. A forward pass checks that it will have the memory."""
    keeps_slopes: bool = False
    """Whether the forward pass saves the derivative of each row's value with respect to each of its products, so that
    the backward pass need not multiply again. Row p of "slopes", times the "units" of the p-th row that is not
    ignored, is that derivative. Rows of zeros follow, up to a multiple of 256."""
    is_backward: bool = False

    @property
    def name(self) -> str:
        return self.on_logits.name

    @property
    def variant(self) -> Hashable:
        return self.on_logits.variant, self.on_logits.options.group, self[2:]

    @property
    def gradient_products(self) -> int:
        """The matrix products that the wanted gradients take. The bias's is too small to count."""
        return sum(role != "linear_bias" for role in self.wanted)

    def state_fields(self, tokens: int) -> int:
        """The size of a row's state, as in reference/logits.py, given the tokens in a row."""
        if self.on_logits.is_loss:
            return 5 if self.on_logits.options.label_smoothing else 3
        return tokens + 3

    @property
    def saved(self) -> tuple[str, ...]:
        """The outputs that the backward pass needs. They come last. "start" is the first class of this rank's slice."""
        start = ("start",) if self.on_logits.options.group else ()
        return ("record", "token_logits", *start, *(("slopes", "units") if self.keeps_slopes else ()))


class Sizes(NamedTuple):
    rows: int
    features: int
    classes: int
    tokens: int
    """In each row."""

    @classmethod
    def of(cls, tensors: Tensors) -> "Sizes":
        (rows, tokens), (classes, features) = tensors["token"].shape, tensors["linear_weight"].shape
        return cls(rows, features, classes, tokens)

    @property
    def slopes_stride(self) -> int:
        return self.classes + -self.classes % SLOPES_ALIGNMENT

    @property
    def slopes_bytes(self) -> int:
        """Only 16-bit calls save slopes."""
        return self.rows * self.slopes_stride * 2


class Pass(Protocol):
    """One run of a call on this rank's slice of the head.

    Its tensors include the outputs. If the head is sharded, "start" is filled in, and "weight" is the slice's own.
    """

    def states(self) -> Tensor:
        """Each row's state in this slice, as in reference/logits.py. That of an ignored row is unspecified."""

    def write_results(self) -> None:
        """Computes the states of a head that is not sharded, and from them the outputs up to "token_logits"."""

    def write_slopes(self) -> None:
        """Completes "slopes" and "units", once the other outputs are written."""

    def write_gradients(self) -> None:
        """Fills in the outputs of a backward pass."""


def empty_outputs(call: Head, tensors: Tensors) -> Tensors:
    """The outputs of a forward pass start with "value", which is the loss or the log-probabilities.

    A loss then has "counts", each row's share of a mean's denominator. Log-probabilities have "entropy" and "is_top1".
    """
    if call.is_backward:
        return {f"{role}_grad": tensors[role].new_empty(tensors[role].shape) for role in call.wanted}
    input, sizes, wide = tensors["input"], Sizes.of(tensors), call.on_logits.dtype
    rows, tokens = sizes.rows, sizes.tokens
    layouts = {
        "value": ((rows, tokens), wide),
        "counts": ((rows,), wide),
        "entropy": ((rows,), wide),
        "is_top1": ((rows, tokens), torch.bool),
        "record": ((rows, 6 if call.on_logits.is_loss else tokens + 3), wide),
        "token_logits": ((rows, tokens), wide),
        "start": ((), torch.int64),
        "slopes": ((rows, sizes.slopes_stride), input.dtype),
        "units": ((rows,), wide),
    }
    roles = ("value", *(("counts",) if call.on_logits.is_loss else ("entropy", "is_top1")), *call.saved)
    return {role: input.new_empty(layouts[role][0], dtype=layouts[role][1]) for role in roles}

"""From a row's record and upstream gradients to the few numbers that its logits' gradient is made of."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from softfuse.core.call import IGNORED, TINY, Tensors
from softfuse.core.lm_head import Head, nan_if_invalid
from softfuse.cuda.lm_head.arguments import ROW_TERMS

LOG2_E = math.log2(math.e)
MAX_POWER = 32.0
"""A bound on p * |log2(p)|, and on what the entropy's part of `pull` may cancel."""


class Terms(NamedTuple):
    rows: Tensor
    """A `RowTerms` of kernels/lm_head/arguments.cuh for each row. Those of an ignored row are unspecified."""
    tokens: Tensor
    """What each token adds to the gradient of its own product."""

    def largest(self, is_counted: Tensor) -> Tensor:
        """A bound on the finite gradients of the counted rows' products."""
        bounds = self.rows[:, 3].abs() + self.rows[:, 4].abs() * MAX_POWER + self.tokens.abs().sum(1)
        return largest(bounds.where(is_counted, 0.0))

    def scale(self, factor: Tensor) -> None:
        self.rows[:, 3:6].mul_(factor)
        self.tokens.mul_(factor)


def largest(values: Tensor) -> Tensor:
    """The greatest finite magnitude, raised if it is too small to divide by."""
    return values.nan_to_num(0.0, 0.0, 0.0).abs_().amax().clamp_(min=TINY * 2**24)


def terms_of(call: Head, tensors: Tensors, grad: Tensor, grad_entropy: Tensor | None) -> Terms:
    record, options, factor = tensors["record"], call.on_logits.options, tensors["factors"][:, 0]
    slope, is_counted = factor * call.logit_scale, tensors["token"] != IGNORED
    tokens = grad.where(is_counted, 0.0) * slope[:, None]
    zeros = torch.zeros_like(slope)
    if call.on_logits.is_loss:
        _, weight, top, log_sum, pull, spread = record.unbind(1)
        pull, per_power, spread = pull * tokens[:, 0], zeros, spread * tokens[:, 0]
        tokens = tokens * (weight * (options.label_smoothing - 1))[:, None]
    else:
        entropy, top, log_sum = record[:, -3:].unbind(1)
        pull, per_power, spread = nan_if_invalid(record, is_counted) - tokens.sum(1), zeros, zeros
        if grad_entropy is not None:
            pull, per_power = pull - grad_entropy * slope * entropy, grad_entropy * slope / -LOG2_E
    if options.softcap is not None:
        tokens = tokens * (1 - (tensors["token_logits"] / options.softcap).square())
    fields = [top, log_sum * LOG2_E, factor * LOG2_E, pull, per_power, spread]
    return Terms(torch.stack(fields + [zeros] * (ROW_TERMS - len(fields)), 1), tokens.contiguous())

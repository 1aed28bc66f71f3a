"""From a row's record and upstream gradients to the few numbers that its logits' gradient is made of."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from softfuse.core.call import IGNORED, TINY, Tensors
from softfuse.core.lm_head import Head, nan_if_invalid
from softfuse.cuda.lm_head.arguments import ROW_TERMS

LOG2_E = math.log2(math.e)
ROUNDING = 2.0**-20
"""A bound on the absolute error of a probability."""
MAX_POWER = 32.0
"""For probabilities up to a `share` of at least ROUNDING, p * |log2(p)| is below this many times that share."""


class Terms(NamedTuple):
    rows: Tensor
    """A `RowTerms` of kernels/lm_head/arguments.cuh for each row. Those of an ignored row are unspecified."""
    tokens: Tensor
    """What each token adds to the gradient of its own product."""

    def bounds(self, call: Head, tensors: Tensors) -> Tensor:
        """For each row, a bound on its products' gradients. At the best logit it lets the terms cancel, as they do in a
        row that is sure of its token. Such a row would otherwise set a scale at which the other rows underflow."""
        top, log2_sum, _, pull, per_power = self.rows[:, :5].unbind(1)
        best, options = torch.exp2(-log2_sum), call.on_logits.options
        is_best = (tensors["token_logits"] == top[:, None]) & (best > 0.5)[:, None]
        slope = 1.0 if options.softcap is None else 1 - (top / options.softcap).square()
        at_best = (pull * best * slope + (self.tokens * is_best).sum(1)).abs()
        share = 1.0 if options.label_smoothing else 1 - best + ROUNDING
        return at_best + (pull.abs() + per_power.abs() * MAX_POWER) * share + (self.tokens * ~is_best).abs().sum(1)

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

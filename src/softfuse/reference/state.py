"""The merge of states (maximum, sum), in torch. A single logit is the state (logit, 1)."""

from typing import NamedTuple

import torch
from torch import Tensor

from softfuse.core import private


class Weighed(NamedTuple):
    top: Tensor
    """The joint maximum, detached. The merged dim stays, with size 1."""
    weights: Tensor
    """The factors that rescale each state's sums to the joint maximum, before they are added up."""
    powers: Tensor
    """The logarithms of the weights."""


def weigh(maxima: Tensor, dim: int, factor: Tensor | None = None) -> Weighed:
    """Computes the weights that merge the states along `dim`. With a `factor`, the logits are `factor * maxima`."""
    top = maxima.detach().amax(dim, keepdim=True)
    gaps = maxima - _finite(top)
    powers = gaps if factor is None else times(gaps, factor)
    return Weighed(top, powers.exp(), powers)


def origin(x: Tensor, dim: int) -> Tensor:
    """The maximum along `dim`, detached and made finite, for subtracting before an exponential."""
    return _finite(x.detach().amax(dim, keepdim=True))


def times(gap: Tensor, scale: Tensor) -> Tensor:
    """`gap * scale`, in which an infinite `gap` adds nothing to the derivative with respect to `scale`."""
    if not scale.requires_grad and not private.functorch_is_active() and not private.forward_ad_is_active():
        return gap * scale
    infinite = gap.isinf()
    return torch.where(infinite, gap * scale.detach(), gap.masked_fill(infinite, 0.0) * scale)


def _finite(top: Tensor) -> Tensor:
    """Replaces a non-finite maximum with 0. Otherwise the empty state would give -inf - -inf, which is NaN."""
    return top.nan_to_num(0.0, 0.0, 0.0)

"""The merge of states (maximum, sum), in torch. A single logit is the state (logit, 1)."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad


class Weighed(NamedTuple):
    top: Tensor
    """The joint maximum, as a constant. It keeps the dim."""
    weights: Tensor
    """What multiplies each state's sums, before they are added up."""
    powers: Tensor
    """Their logarithms."""


def weigh(maxima: Tensor, dim: int, factor: Tensor | None = None) -> Weighed:
    """The merge of the states along `dim`, whose logits are `factor` times these."""
    top = maxima.detach().amax(dim, keepdim=True)
    gaps = maxima - _finite(top)
    powers = gaps if factor is None else times(gaps, factor)
    return Weighed(top, powers.exp(), powers)


def origin(x: Tensor, dim: int) -> Tensor:
    """The maximum, as a constant to subtract."""
    return _finite(x.detach().amax(dim, keepdim=True))


def times(gap: Tensor, scale: Tensor) -> Tensor:
    """The product, where an infinite `gap` adds nothing to the derivative by `scale`."""
    if not scale.requires_grad and not torch._C._are_functorch_transforms_active() and forward_ad._current_level < 0:
        return gap * scale
    infinite = gap.isinf()
    return torch.where(infinite, gap * scale.detach(), gap.masked_fill(infinite, 0.0) * scale)


def _finite(top: Tensor) -> Tensor:
    """Subtracting a maximum of -inf from itself would make NaN out of the empty state."""
    return top.nan_to_num(0.0, 0.0, 0.0)

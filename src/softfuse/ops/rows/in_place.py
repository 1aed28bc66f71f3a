"""Decides when `inplace_backward` may write the gradient over the logits."""

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from softfuse.core import private
from softfuse.dispatch import modes
from softfuse.ops.checks import overlap


def may_overwrite(logits: Tensor) -> bool:
    """Whether the gradient may overwrite `logits`. Call this in the backward pass, on the unpacked saved tensor."""
    if not modes.is_direct(logits) or overlap.overlaps_itself(logits):
        return False
    viewed = private.base_of(logits)
    base = logits if viewed is None else viewed
    # Views share one version counter, so overwriting one part would make autograd reject the other, intact parts.
    is_part = logits.numel() < base.numel()
    # Logits computed in place may live in a buffer that the caller reuses, which could then become some leaf's `.grad`.
    was_modified = not base.is_leaf and private.version_of(base) > 0
    own_users = 1 if viewed is None else 2  # The logits, and their base.
    if (is_part or was_modified) and private.storage_users(logits) > own_users:
        return False
    return not _accumulates(logits if logits.is_leaf else base)


def _accumulates(owner: Tensor) -> bool:
    """Whether autograd will accumulate the gradient into `owner.grad`, which would then alias `owner`."""
    # An owner that requires no gradient is the base of a view that is itself a leaf, and that we cannot inspect.
    if not owner.is_leaf or not owner.requires_grad:
        return owner.is_leaf
    node = get_gradient_edge(owner).node
    try:
        return private.engine_will_execute(node)
    except RuntimeError:  # Torch raises if `torch.autograd.grad` returns this leaf's gradient.
        return False

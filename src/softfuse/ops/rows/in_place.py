"""When `inplace_backward` may write the gradient over the logits."""

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from softfuse.dispatch import modes
from softfuse.ops.checks import overlap


def may_overwrite(logits: Tensor) -> bool:
    """For the logits that a backward pass has unpacked."""
    if not modes.is_direct(logits) or overlap.overlaps_itself(logits):
        return False
    base = logits if logits._base is None else logits._base
    # Views share one version counter, so overwriting one part would make autograd reject the other, intact parts.
    is_part = logits.numel() < base.numel()
    # Logits computed in place may live in a buffer of the caller's, which could then become some leaf's `.grad`.
    is_refilled = not base.is_leaf and base._version > 0
    if (is_part or is_refilled) and _shares_its_storage(logits):
        return False
    return not _accumulates(logits if logits.is_leaf else base)


def _shares_its_storage(logits: Tensor) -> bool:
    storage = logits.untyped_storage()
    own_references = 2 if logits._base is None else 3  # The logits, their base, and `storage` itself.
    return torch._C._storage_Use_Count(storage._cdata) > own_references


def _accumulates(owner: Tensor) -> bool:
    """Whether the gradient is on its way to `owner.grad`, which would then be the owner's own memory."""
    if not owner.is_leaf or not owner.requires_grad:  # Without a gradient, it is the base of a leaf that we cannot see.
        return owner.is_leaf
    node = get_gradient_edge(owner).node
    try:
        return bool(torch._C._will_engine_execute_node(node))  # type: ignore[attr-defined]
    except RuntimeError:  # Torch raises where `torch.autograd.grad` returns this leaf's gradient.
        return False

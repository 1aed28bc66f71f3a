"""When `inplace_backward` may write the gradient over the logits."""

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from softfuse.ops import contexts, overlap

OWN_REFERENCES = 3
"""The storage of a view is held by the view, by its base, and by the Python object through which we ask."""


def may_overwrite(logits: Tensor) -> bool:
    """For the logits that a backward pass has unpacked."""
    if not contexts.is_direct(logits) or overlap.overlaps_itself(logits):
        return False
    base = logits if logits._base is None else logits._base
    return not _has_siblings(logits, base) and not _accumulates(logits if logits.is_leaf else base)


def _has_siblings(logits: Tensor, base: Tensor) -> bool:
    """Views share one version counter, so autograd would refuse another view although its values are intact."""
    if logits.numel() >= base.numel():
        return False
    storage = logits.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > OWN_REFERENCES


def _accumulates(owner: Tensor) -> bool:
    """Whether the gradient is on its way to `owner.grad`, which would then be the owner's own memory."""
    if not owner.is_leaf or not owner.requires_grad:  # Without a gradient, it is the base of a leaf that we cannot see.
        return owner.is_leaf
    node = get_gradient_edge(owner).node
    try:
        return bool(torch._C._will_engine_execute_node(node))  # type: ignore[attr-defined]
    except RuntimeError:  # Torch raises where `torch.autograd.grad` returns this leaf's gradient.
        return False

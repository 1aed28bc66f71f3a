"""Torch's own functions, bound at import, so that a user can put the drop-ins in their place without recursion."""

from torch import log_softmax, logsumexp, softmax
from torch.nn.functional import scaled_dot_product_attention

__all__ = ["log_softmax", "logsumexp", "scaled_dot_product_attention", "softmax"]

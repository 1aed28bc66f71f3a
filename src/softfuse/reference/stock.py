"""torch's own functions, bound at import, so that patching torch with softfuse's drop-ins causes no recursion."""

from torch import log_softmax, logsumexp, softmax
from torch.nn.functional import scaled_dot_product_attention

__all__ = ["log_softmax", "logsumexp", "scaled_dot_product_attention", "softmax"]

"""The row operations and the losses."""

# Released pickles look these names up here. Those of `torch.fx` graphs include the private ones.
from softfuse.ops.rows.functions import _logsumexp, _rms_softmax, _softmax, log_softmax, logsumexp, rms_softmax, softmax

__all__ = ["_logsumexp", "_rms_softmax", "_softmax", "log_softmax", "logsumexp", "rms_softmax", "softmax"]

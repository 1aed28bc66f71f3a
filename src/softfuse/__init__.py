"""Softmax for PyTorch at the speed of a copy."""

from softfuse import nn
from softfuse.ops.explain import Explanation, explain
from softfuse.ops.rows import log_softmax, logsumexp, rms_softmax, softmax
from softfuse.ops.settings import batch_invariant, use_backend

__version__ = "0.1.0"

__all__ = [
    "Explanation",
    "batch_invariant",
    "explain",
    "log_softmax",
    "logsumexp",
    "nn",
    "rms_softmax",
    "softmax",
    "use_backend",
]

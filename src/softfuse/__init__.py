"""Softmax for PyTorch at the speed of a copy."""

from softfuse import hf, nn
from softfuse import moved as moved
from softfuse import numpy as numpy  # Not in __all__, where it would hide NumPy itself.
from softfuse.dispatch.settings import batch_invariant, use_backend
from softfuse.ops.attention.dense import Attended, attention
from softfuse.ops.attention.merge import merge_attention
from softfuse.ops.attention.packed import varlen_attention
from softfuse.ops.attention.paged import paged_attention
from softfuse.ops.divergence.function import divergence
from softfuse.ops.explain import Explanation, explain
from softfuse.ops.lm_head.functions import LinearTokenLogprobs, linear_cross_entropy, linear_token_logprobs
from softfuse.ops.patch.mode import patch
from softfuse.ops.patch.report import PatchReport
from softfuse.ops.rows.functions import log_softmax, logsumexp, rms_softmax, softmax
from softfuse.ops.rows.losses import TokenLogprobs, cross_entropy, token_logprobs
from softfuse.ops.sampling.function import Sampled, TopLogprobs, sample, sampling_probs, top_logprobs

__version__ = "0.2.0"

__all__ = [
    "Attended",
    "Explanation",
    "LinearTokenLogprobs",
    "PatchReport",
    "Sampled",
    "TokenLogprobs",
    "TopLogprobs",
    "attention",
    "batch_invariant",
    "cross_entropy",
    "divergence",
    "explain",
    "hf",
    "linear_cross_entropy",
    "linear_token_logprobs",
    "log_softmax",
    "logsumexp",
    "merge_attention",
    "nn",
    "paged_attention",
    "patch",
    "rms_softmax",
    "sample",
    "sampling_probs",
    "softmax",
    "token_logprobs",
    "top_logprobs",
    "use_backend",
    "varlen_attention",
]

"""softfuse in Hugging Face transformers 5. Transformers is not imported until one of these functions needs it."""

from softfuse.hf.applying import apply, remove
from softfuse.hf.attention import attention_forward
from softfuse.hf.loss import causal_lm_loss
from softfuse.hf.registration import register
from softfuse.hf.report import Report

__all__ = ["Report", "apply", "attention_forward", "causal_lm_loss", "register", "remove"]

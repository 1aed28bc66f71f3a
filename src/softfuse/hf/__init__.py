"""Attention and loss for Hugging Face transformers 5. Transformers is not imported until `register` is called."""

from softfuse.hf.attention import attention_forward
from softfuse.hf.loss import causal_lm_loss
from softfuse.hf.registration import register

__all__ = ["attention_forward", "causal_lm_loss", "register"]

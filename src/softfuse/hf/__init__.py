"""For Hugging Face transformers 5, which is imported only once `register` is called."""

from softfuse.hf.attention import attention_forward
from softfuse.hf.loss import causal_lm_loss
from softfuse.hf.registration import register

__all__ = ["attention_forward", "causal_lm_loss", "register"]

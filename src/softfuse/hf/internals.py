"""Every private name of transformers and accelerate that softfuse uses, apart from reading `config._attn_implementation`."""

from typing import Any

LOSS_FUNCTION = "_loss_function"
"""The attribute in which a model keeps a `loss_function` that has been set."""
GET_PROCESSORS = "_get_logits_processor"
"""The method through which `generate` builds its list of logits processors."""
ACCELERATE_FORWARD = "_original_forward"
"""The attribute that accelerate adds to a model whose `forward` it has wrapped in autocast."""


def can_switch_attention(model: Any) -> bool:
    """Whether the model's layers look their attention function up on every call."""
    return bool(model._can_set_attn_implementation())


def set_attention(config: Any, name: str | None) -> None:
    """Sets the implementation of this config alone. The public setter would reach its sub-configs too."""
    config._attn_implementation_internal = name

"""What softfuse reads of a model beyond its public interface. Only `config._attn_implementation` is read elsewhere."""

import inspect
from collections.abc import Iterator
from types import CodeType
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


def own_code(kind: type) -> Iterator[CodeType]:
    """The code of a model's or a layer's methods, without those that every model inherits."""
    from transformers import GenerationMixin, PreTrainedModel

    bases = (base for base in kind.__mro__ if base not in (*PreTrainedModel.__mro__, GenerationMixin))
    methods = (inspect.unwrap(x) for base in bases for x in vars(base).values() if inspect.isfunction(x))
    return (method.__code__ for method in methods if inspect.isfunction(method))


def set_attention(config: Any, name: str | None) -> None:
    """Sets the implementation of this config alone. The public setter would reach its sub-configs too."""
    config._attn_implementation_internal = name

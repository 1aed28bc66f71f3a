"""What `apply` has done to a model. The record is an attribute of the model, so a copy or a pickle carries it along."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.nn import Module

from softfuse.hf.registration import register

ATTRIBUTE = "_softfuse"


class Switch(NamedTuple):
    config: Any
    before: str | None
    after: str


@dataclass
class Applied:
    loss: bool
    sampler: bool
    loss_options: dict[str, Any]
    switches: list[Switch] = field(default_factory=list)
    why_no_attention: str | None = None
    why_no_loss: str | None = None
    """Why the model's forward pass can never be fused, as far as `apply` could tell."""
    last_step: tuple[str | None] | None = None
    """None before the first training step. After it, a tuple of why the latest step was not fused, or `(None,)`.

    A reason that `head.linears_of` gives is not kept here, because the report checks the head afresh.
    """
    warned: str | None = None
    """The latest reason that the user has been given, by the report or by a warning."""

    def __setstate__(self, values: dict[str, Any]) -> None:
        """A process that loads a pickled model may not have registered the attention functions that it names."""
        vars(self).update(values)
        if self.switches:
            register()


def of(model: Module) -> Applied | None:
    return getattr(model, ATTRIBUTE, None)

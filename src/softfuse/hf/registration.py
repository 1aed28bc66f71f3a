"""Enters softfuse in transformers' tables of attention and mask functions."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from softfuse.hf.attention import NAME, like_eager


def register() -> None:
    """Enables `attn_implementation="softfuse"`."""
    from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

    from softfuse.hf.mask_function import create_mask

    AttentionInterface.register("softfuse", like_eager)
    AttentionMaskInterface.register("softfuse", create_mask)
    choose = getattr(PreTrainedModel, "get_correct_attn_implementation", None)
    if choose and not hasattr(choose, "refuses_for_softfuse"):
        PreTrainedModel.get_correct_attn_implementation = _with_refusals(choose)


def _with_refusals(choose: Callable[..., str]) -> Callable[..., str]:
    """Turns the `KeyError: 'softfuse'` of a model with its own table of attention classes, such as GIT, into a refusal.

    Transformers has no hook before that lookup, so the method that validates the name adds the refusal to the tables.
    This changes only the error: a model that never looks our name up is not affected.
    """

    @functools.wraps(choose)
    def checked(model: Any, *args: Any, **kwargs: Any) -> str:
        chosen = choose(model, *args, **kwargs)
        if chosen == "softfuse":
            for base in type(model).__mro__:
                names = getattr(sys.modules.get(base.__module__), "__dict__", {})
                for table in filter(_is_table_of_layers, names.values()):
                    table.setdefault("softfuse", _refuse)
        return chosen

    checked.refuses_for_softfuse = True  # type: ignore[attr-defined]
    return checked


def _is_table_of_layers(value: Any) -> bool:
    eager = value.get("eager") if type(value) is dict else None
    return isinstance(eager, type) and issubclass(eager, torch.nn.Module)


def _refuse(config: object, *args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(f"{NAME}: the models of {type(config).__name__} have their own attention")

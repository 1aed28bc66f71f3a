"""Registers softfuse in transformers' tables of attention and mask functions."""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch

from softfuse.hf import auto
from softfuse.hf.attention import HARMLESS, NAME, like_eager, replacing_eager


def register(*, harmless: Iterable[str] = ()) -> None:
    """Enables `attn_implementation="softfuse"`.

    `harmless` names further keyword arguments that reach the attention layers but have no effect on attention. They are
    ignored from now on, in every model. Any other unknown argument raises `NotImplementedError`.
    """
    from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

    from softfuse.hf.mask_function import create_mask

    names = list(harmless) if isinstance(harmless, Iterable) and not isinstance(harmless, str) else None
    if names is None or not all(isinstance(name, str) for name in names):
        raise TypeError(f"register: harmless must be a list of argument names, not {harmless!r}")
    HARMLESS.update(names)
    AttentionInterface.register("softfuse", like_eager)
    AttentionMaskInterface.register("softfuse", create_mask)
    for stock, name in auto.NAMES.items():
        stock_mask = AttentionMaskInterface()[stock]
        AttentionMaskInterface.register(name, functools.partial(auto.create_mask, stock_mask, stock == "sdpa"))
    AttentionInterface.register(auto.NAMES["sdpa"], functools.partial(auto.or_sdpa, AttentionInterface()["sdpa"]))
    AttentionInterface.register(auto.NAMES["eager"], like_eager)
    _wrap(AttentionInterface, "get_interface", _with_eager_function)
    _wrap(PreTrainedModel, "get_correct_attn_implementation", _with_refusals)


def _wrap(owner: type, name: str, wrapper: Callable[[Any], Any]) -> None:
    """Wraps a method once, if this release of transformers has it."""
    method = getattr(owner, name, None)
    if method and not hasattr(method, "wrapped_by_softfuse"):
        wrapped = functools.wraps(method)(wrapper(method))
        wrapped.wrapped_by_softfuse = True  # type: ignore[attr-defined]
        setattr(owner, name, wrapped)


def _with_eager_function(look_up: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `get_interface` to capture a layer's eager function, which is visible only as that lookup's default."""

    def found(table: Any, attn_implementation: str, default: Callable[..., Any] | None) -> Any:
        function = look_up(table, attn_implementation, default)
        if function is not like_eager or not default:
            return function
        return functools.partial(
            auto.or_eager if attn_implementation == auto.NAMES["eager"] else replacing_eager, default
        )

    return found


def _with_refusals(choose: Callable[..., str]) -> Callable[..., str]:
    """Wraps `get_correct_attn_implementation`, to give a clear error for a model with its own attention classes.

    Such a model, GIT for example, looks the name up in its own table and would raise `KeyError: 'softfuse'`.
    Transformers has no hook before that lookup, so this wrapper adds an entry that raises `NotImplementedError` to each
    table. Only the error changes: a model that never looks up "softfuse" is not affected.
    """

    def checked(model: Any, *args: Any, **kwargs: Any) -> str:
        chosen = choose(model, *args, **kwargs)
        if chosen == "softfuse":
            for base in type(model).__mro__:
                names = getattr(sys.modules.get(base.__module__), "__dict__", {})
                for table in filter(_is_table_of_layers, names.values()):
                    table.setdefault("softfuse", _refuse)
        return chosen

    return checked


def _is_table_of_layers(value: Any) -> bool:
    eager = value.get("eager") if type(value) is dict else None
    return isinstance(eager, type) and issubclass(eager, torch.nn.Module)


def _refuse(config: object, *args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(f"{NAME}: the models of {type(config).__name__} have their own attention")

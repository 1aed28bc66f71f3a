"""Replaces a method of one module, in a way that survives copying, pickling and other libraries' wrappers."""

import inspect
import weakref
from collections.abc import Callable
from functools import partial
from types import CodeType
from typing import Any

from torch.nn import Module

from softfuse.core import private

Replacement = Callable[..., Any]
"""A replacement is called with the module, the method that it replaces, and that method's arguments."""


class Override:
    """An attribute of a module that takes the place of a method.

    A hook would not do, because PEFT calls a model's `forward` directly. Nor would a bound method, which pickle
    silently exchanges for the class's own.
    """

    def __init__(self, module: Module, name: str, replacement: Replacement, previous: Any) -> None:
        method = getattr(type(module), name)
        self.__name__, self.__qualname__, self.__doc__ = name, method.__qualname__, method.__doc__
        self.replacement = replacement
        self.previous = previous
        """The attribute that the module already had in place of the method, if any."""
        self.module = weakref.ref(module)
        """A strong reference would make a cycle, and `del model` would then free no memory."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Override, (self.__self__, self.__name__, self.replacement, self.previous)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.__self__
        return self.replacement(module, self.replaced(module), *args, **kwargs)

    @property
    def __self__(self) -> Module:
        if (module := self.module()) is None:
            raise ReferenceError(f"after softfuse.hf.apply, {self.__qualname__} does not keep its model alive")
        return module

    def replaced(self, module: Module) -> Callable[..., Any]:
        return partial(getattr(type(module), self.__name__), module) if self.previous is None else self.previous

    @property
    def __signature__(self) -> inspect.Signature:
        """`Trainer` and `generate` read a model's arguments from the signature of its `forward`."""
        return inspect.signature(self.replaced(self.__self__))

    @property
    def __code__(self) -> CodeType:
        """`torch.export` reads the method's file and line from this."""
        return getattr(type(self.__self__), self.__name__).__code__  # type: ignore[no-any-return]

    @property
    def __func__(self) -> Callable[..., Any]:
        """The unbound method. Accelerate wraps this in autocast, and binds it again."""

        def unbound(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            return self.replacement(module, self.replaced(module), *args, **kwargs)

        bound = self.__signature__
        first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        signature = bound.replace(parameters=[first, *bound.parameters.values()])
        vars(unbound).update(__signature__=signature, override=self)
        unbound.__name__ = self.__name__
        return unbound


def install(module: Module, name: str, replacement: Replacement) -> None:
    for each, function in ((name, replacement), (private.REPLICATE, _replicate)):
        if not isinstance(previous := vars(module).get(each), Override):
            setattr(module, each, Override(module, each, function, previous))


def is_installed(module: Module, name: str) -> bool:
    """Whether the attribute is an override, or says through `__wrapped__` that it wraps one."""
    found = vars(module).get(name)
    while found is not None and not isinstance(getattr(found, "override", found), Override):
        found = getattr(found, "__wrapped__", None)
    return found is not None


def is_foreign(module: Module, name: str) -> bool:
    """Whether someone else has replaced the method, before or after an override."""
    found = vars(module).get(name)
    return (found.previous if isinstance(found, Override) else found) is not None


def uninstall(module: Module) -> None:
    """Restores the module's methods. An override that another library has wrapped since has to stay in its wrapper."""
    for name, found in list(vars(module).items()):
        if isinstance(found, Override) and found.previous is None:
            delattr(module, name)
        elif isinstance(found, Override):
            setattr(module, name, found.previous)


def _replicate(module: Module, replicate: Callable[[], Module]) -> Module:
    """`DataParallel` copies a module's attributes to each replica, whose overrides must not call the original."""
    replica = replicate()
    for name, found in list(vars(replica).items()):
        if isinstance(found, Override):
            setattr(replica, name, Override(replica, name, found.replacement, found.previous))
    return replica

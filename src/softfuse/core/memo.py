"""Prepared calls, by a key that holds all that their preparation depended on."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from softfuse.core.errors import Unsupported

MAX_REMEMBERED = 4096
T = TypeVar("T")


class Memo(Generic[T]):
    """Refusals are remembered too: a failed compilation is slow."""

    def __init__(self) -> None:
        self._known: dict[Hashable, T | Unsupported] = {}

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        found = self._known.get(key)
        if found is None:
            try:
                found = make()
            except Unsupported as error:
                found = type(error)(*error.args)  # Without the traceback, which would keep the tensors alive.
            if len(self._known) >= MAX_REMEMBERED:
                self._known.clear()
            self._known[key] = found
        if isinstance(found, Unsupported):
            raise type(found)(*found.args)
        return found

    def clear(self) -> None:
        self._known.clear()

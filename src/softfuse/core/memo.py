"""Bounded caches. A full one gives up its oldest entry, and is never emptied."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from softfuse.core.errors import Unsupported

MAX_ENTRIES = 4096
T = TypeVar("T")


def store(cache: OrderedDict[Hashable, T], key: Hashable, value: T) -> None:
    cache[key] = value
    if len(cache) > MAX_ENTRIES:
        cache.popitem(last=False)


class Memo(Generic[T]):
    """Caches a result or an `Unsupported` error, because a compilation that fails is as slow as one that succeeds."""

    def __init__(self) -> None:
        self._known: OrderedDict[Hashable, T | Unsupported] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        found = self._known.get(key)
        if found is None:
            try:
                found = make()
            except Unsupported as error:
                found = type(error)(*error.args)  # Without the traceback, which would keep the tensors alive.
            store(self._known, key, found)
        if isinstance(found, Unsupported):
            raise type(found)(*found.args)
        return found

    def clear(self) -> None:
        self._known.clear()

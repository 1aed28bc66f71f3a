"""Writes small Python functions, as `dataclasses` does, for the code that runs on every call.

On a GPU's host, the loops and extra frames of general code are a large part of a small call's time. A generated
function is straight-line code for one number of tensors. `inspect.getsource` and tracebacks show its text.
"""

import functools
import linecache
from collections.abc import Callable, Iterable
from typing import Any


class Script:
    def __init__(self, name: str, parameters: Iterable[str]) -> None:
        self.name, self.parameters = name, ", ".join(parameters)
        self._lines: list[str] = []
        self._constants: dict[str, Any] = {}

    def add(self, *lines: str, **constants: Any) -> None:
        """Appends lines to the function's body. They may refer to the constants by name."""
        self._lines += lines
        self._constants |= constants

    def factory(self, *more: str) -> Callable[..., Callable[..., Any]]:
        """A function that takes `more` constants, in order, and returns the written function."""
        head = f"def make({', '.join((*self._constants, *more))}):\n    def {self.name}({self.parameters}):\n"
        text = head + "".join(f"        {line}\n" for line in self._lines) + f"    return {self.name}\n"
        return functools.partial(_compiled(text), *self._constants.values())

    def function(self) -> Callable[..., Any]:
        return self.factory()()


@functools.cache
def _compiled(text: str) -> Any:
    """Values are constants, and never part of the text, so there are few texts."""
    file, namespace = f"<softfuse script {hash(text):x}>", dict[str, Any]()
    linecache.cache[file] = (len(text), None, text.splitlines(True), file)
    exec(compile(text, file, "exec"), namespace)
    return namespace["make"]

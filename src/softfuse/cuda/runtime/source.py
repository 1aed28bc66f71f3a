"""A translation unit, and the headers that it includes."""

import functools
import re
from collections.abc import Mapping
from importlib import resources
from typing import NamedTuple

_INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)


class Source(NamedTuple):
    """Every `#include` gives a header's folder and name, as in "base/state.cuh"."""

    text: str
    options: tuple[str, ...] = ()
    """NVRTC options, besides those that every source gets."""
    target: str | None = None
    """The architecture, if the source needs a particular one, as `wgmma` needs sm_90a. By default, the device's."""
    folders: tuple[tuple[str, str], ...] = ()
    """Header folders outside softfuse/cuda/kernels, each with the package whose `kernels` directory it stands for."""
    is_cached: bool = True
    """Whether its machine code may come from the kernel cache on disk."""

    def headers(self) -> dict[str, str]:
        """The text of each header that it includes, directly or not."""
        found: dict[str, str] = {}
        pending = _INCLUDE.findall(self.text)
        while pending:
            if (name := pending.pop()) not in found:
                found[name] = read_header(name, self.folders)
                pending += _INCLUDE.findall(found[name])
        return found


def declarations(constants: Mapping[str, int], prefix: str = "[[maybe_unused]] ") -> list[str]:
    """Python's ints and bools as C++ constants."""
    return [f"{prefix}constexpr {type(x).__name__} {name} = {str(x).lower()};" for name, x in constants.items()]


@functools.cache
def read_header(name: str, folders: tuple[tuple[str, str], ...] = ()) -> str:
    folder, file = name.split("/")
    package = dict(folders).get(folder)
    root = resources.files(package) / "kernels" if package else resources.files("softfuse.cuda") / "kernels" / folder
    return (root / file).read_text(encoding="utf-8")

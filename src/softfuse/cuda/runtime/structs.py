"""A kernel's argument struct, declared once for the host and checked against the device's."""

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

_CODES = {"int": "i", "u32": "I", "i64": "q", "u64": "Q", "float": "f"}


class Field(NamedTuple):
    name: str
    """As C++ reaches it from the struct. A member of a nested struct is "outer.inner"."""
    type: str
    """A pointer type, or one of int, u32, i64, u64 and float."""
    shape: tuple[int, ...] = ()
    """The extents of an array."""

    @property
    def is_pointer(self) -> bool:
        return self.type.endswith("*")


class Struct:
    """The fields lie in order, each at its natural alignment. Pointers must be adjacent: a launch fills them in."""

    def __init__(self, name: str, fields: Sequence[Field]) -> None:
        self.name, self.fields = name, tuple(fields)
        self.offsets: dict[str, int] = {}
        codes = ""
        for field in fields:
            code = "Q" if field.is_pointer else _CODES[field.type]
            self.offsets[field.name] = struct.calcsize(f"{codes}0{code}")
            codes += f"{math.prod(field.shape)}{code}"
        self._layout = struct.Struct(f"{codes}0q")
        self.size = self._layout.size
        pointers = [i for i, field in enumerate(fields) if field.is_pointer]
        if not pointers or pointers[-1] - pointers[0] >= len(pointers):
            raise ValueError(f"{name} needs pointer fields, with no other field between them")
        self.pointers_offset = self.offsets[fields[pointers[0]].name]

    def checks(self) -> str:
        """C++ that compiles only if the device's struct has exactly these names, types and offsets."""
        lines = ['#include "base/arguments.cuh"', f"CHECK_SIZE({self.name}, {self.size});"]
        for name, element, shape in self.fields:
            extents = "".join(f"[{extent}]" for extent in shape)
            lines.append(f"CHECK_FIELD({self.name}, {name}, {element}{extents}, {self.offsets[name]});")
        return "\n".join(lines) + "\n"

    def packer(self, fixed: Mapping[str, Any]) -> Callable[[Mapping[str, float]], bytes]:
        """Packs the struct from the `fixed` values, where an array is a flat sequence, and from the remaining scalars.

        The pointers are left null.
        """
        values: list[Any] = []
        places: list[tuple[int, str]] = []
        for field in self.fields:
            if field.is_pointer:
                values += [0] * math.prod(field.shape)
            elif field.shape:
                values += fixed[field.name]
            else:
                places += [] if field.name in fixed else [(len(values), field.name)]
                values.append(fixed.get(field.name))
        pack = self._layout.pack

        def packed(scalars: Mapping[str, float]) -> bytes:
            filled = values.copy()
            for place, name in places:
                filled[place] = scalars[name]
            return pack(*filled)

        return packed

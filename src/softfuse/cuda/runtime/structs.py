"""A kernel's argument struct, declared once for the host and checked against the device's."""

import itertools
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from softfuse.cuda.runtime.tensor_maps import MAP_BYTES

_MAP_ALIGNMENT = 64
_CODES = {"int": "i", "u32": "I", "i64": "q", "u64": "Q", "float": "f"}


class Field(NamedTuple):
    name: str
    """As C++ reaches it from the struct. A member of a nested struct is "outer.inner"."""
    type: str
    """A pointer type, or one of int, u32, i64, u64, float and TensorMap."""
    shape: tuple[int, ...] = ()
    """The extents of an array."""
    is_spaced: bool = False
    """Whether it is declared `alignas(8)`."""

    @property
    def is_pointer(self) -> bool:
        return self.type.endswith("*")


class Struct:
    """The fields lie in order, each at its natural alignment.

    A launch fills in the tensor maps, which must come first, and the pointers, which must be adjacent.
    """

    def __init__(self, name: str, fields: Sequence[Field]) -> None:
        self.name, self.fields = name, tuple(fields)
        maps = list(itertools.takewhile(lambda field: field.type == "TensorMap", fields))
        self.offsets = {field.name: n * MAP_BYTES for n, field in enumerate(maps)}
        self._packed = self.fields[len(maps) :]
        codes = f"{len(maps) * MAP_BYTES}x"
        self._codes_through: dict[str, str] = {}
        for field in self._packed:
            code = "Q" if field.is_pointer else _CODES[field.type]
            codes += "0Q" * field.is_spaced
            self.offsets[field.name] = struct.calcsize(f"{codes}0{code}")
            codes += f"{math.prod(field.shape)}{code}"
            self._codes_through[field.name] = codes
        padding = -struct.calcsize(codes) % (_MAP_ALIGNMENT if maps else 8)
        self._layout = struct.Struct(f"{codes}{padding}x")
        self.size = self._layout.size
        pointers = [i for i, field in enumerate(fields) if field.is_pointer]
        if not pointers or pointers[-1] - pointers[0] >= len(pointers):
            raise ValueError(f"{name} needs pointer fields, with no other field between them")
        self.pointers_offset = self.offsets[fields[pointers[0]].name]

    def checks(self) -> str:
        """C++ that compiles only if the device's struct has exactly these names, types and offsets."""
        lines = ['#include "base/arguments.cuh"', f"CHECK_SIZE({self.name}, {self.size});"]
        for name, element, shape, _ in self.fields:
            extents = "".join(f"[{extent}]" for extent in shape)
            lines.append(f"CHECK_FIELD({self.name}, {name}, {element}{extents}, {self.offsets[name]});")
        return "\n".join(lines) + "\n"

    def leading(self, last: str) -> struct.Struct:
        """The layout of the fields up to and including `last`."""
        return struct.Struct(self._codes_through[last])

    def packer(self, fixed: Mapping[str, Any]) -> Callable[[Mapping[str, float]], bytes]:
        """Packs the struct from the `fixed` values, where an array is a flat sequence, and from the remaining scalars.

        The tensor maps and the pointers are left as zeros.
        """
        values: list[Any] = []
        places: list[tuple[int, str]] = []
        for field in self._packed:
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

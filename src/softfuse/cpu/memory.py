"""Scratch memory for the threads, and huge pages for new results."""

import contextlib
import ctypes
import mmap
import os

import numpy as np

ALIGNMENT = 128
"""Two cache lines, so that two threads share neither a line nor a pair of adjacent lines."""
MAX_SPARE_BYTES = 2**28
"""Scratch larger than this is freed after its call instead of returning to the pool."""
HUGE_PAGE = 2**21
HUGE_RESULT = 2 * HUGE_PAGE
"""A new result of at least this many bytes asks for huge pages."""


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Scratch:
    """Aligned memory that calls borrow from a pool, so that its pages are already mapped and often cached."""

    def __init__(self, size: int) -> None:
        memory = np.zeros(size + ALIGNMENT, np.uint8)
        self.size, self.address = size, aligned(memory.ctypes.data)
        self.view = memory[self.address - memory.ctypes.data :].data


_spare: list[Scratch] = []


def borrow(size: int) -> Scratch:
    try:
        scratch = _spare.pop()
    except IndexError:
        return Scratch(size)
    return scratch if scratch.size >= size else Scratch(size)


def give_back(scratch: Scratch) -> None:
    if scratch.size <= MAX_SPARE_BYTES:
        _spare.append(scratch)


def ask_for_huge_pages(address: int, size: int) -> None:
    """Calls madvise as NumPy does. Faulting in a new result 4 KiB at a time takes longer than computing it."""
    if _advise:
        start = -(-address // HUGE_PAGE) * HUGE_PAGE
        _advise(start, (address + size - start) // HUGE_PAGE * HUGE_PAGE, mmap.MADV_HUGEPAGE)


_advise = None
if hasattr(mmap, "MADV_HUGEPAGE") and os.environ.get("NUMPY_MADVISE_HUGEPAGE") != "0":
    with contextlib.suppress(OSError, AttributeError):
        _advise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
            ("madvise", ctypes.CDLL(None))
        )

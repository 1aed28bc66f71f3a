"""Scratch for the threads, and new results."""

import contextlib
import ctypes
import mmap
import os

import numpy as np

ALIGNMENT = 128
"""Keeps two threads off one cache line, and off one pair of them."""
MAX_SPARE_BYTES = 2**28
HUGE_PAGE = 2**21
HUGE_RESULT = 2 * HUGE_PAGE


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Scratch:
    """A call borrows one, so that it meets pages that are mapped already, and often in the cache."""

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
    """As NumPy does. Faulting in a new result 4 KiB at a time takes longer than computing it."""
    if _advise:
        start = -(-address // HUGE_PAGE) * HUGE_PAGE
        _advise(start, (address + size - start) // HUGE_PAGE * HUGE_PAGE, mmap.MADV_HUGEPAGE)


_advise = None
if hasattr(mmap, "MADV_HUGEPAGE") and os.environ.get("NUMPY_MADVISE_HUGEPAGE") != "0":
    with contextlib.suppress(OSError, AttributeError):
        _advise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
            ("madvise", ctypes.CDLL(None))
        )

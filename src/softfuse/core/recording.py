"""Whether torch is recording a graph that will run without our Python, perhaps on tensors of other sizes."""

import torch

_HAS_FLAG = hasattr(torch.compiler, "_is_exporting_flag")


def is_exporting() -> bool:
    """In torch 2.11, `torch.compiler.is_exporting()` is also True under torch.compile, but its flag is not."""
    return torch.compiler._is_exporting_flag if _HAS_FLAG else torch.compiler.is_exporting()  # type: ignore[attr-defined,no-any-return,unused-ignore]


def is_recording() -> bool:
    """A recorded graph repeats a Python loop as often as it ran then, so a formula must not loop over a size."""
    return is_exporting() or (not torch.compiler.is_compiling() and torch._C._is_tracing())

"""Whether torch is recording a graph that will run without our Python, perhaps on tensors of other sizes."""

import torch


def is_exporting() -> bool:
    """In torch 2.11, `torch.compiler.is_exporting()` is also True under torch.compile."""
    return torch.compiler._is_exporting_flag


def is_recording() -> bool:
    """A recorded graph repeats a Python loop as often as it ran then, so a formula must not loop over a size."""
    return is_exporting() or (not torch.compiler.is_compiling() and torch._C._is_tracing())

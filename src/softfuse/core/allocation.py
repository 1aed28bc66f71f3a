"""New results for a repeated call, to which torch's parsing of arguments would add a good part of its time."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from softfuse.core.layout import contiguous_strides

# The allocation that torch.compile's generated code uses, which skips the dispatcher.
_on_cpu = getattr(torch._C._dynamo.guards, "_empty_strided_cpu", None)


def allocator(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
    """Of contiguous tensors."""
    if _on_cpu and device.type == "cpu":
        return partial(_on_cpu, tuple(shape), contiguous_strides(shape), dtype)
    return partial(torch.empty, tuple(shape), dtype=dtype, device=device)

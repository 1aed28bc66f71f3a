"""New int64 tensors of the same subclass as a given tensor, because torch cannot mix DTensors and plain tensors."""

import torch
from torch import Tensor

from softfuse.core.tensors import wraps_its_data


def arange(like: Tensor, size: int) -> Tensor:
    if wraps_its_data(type(like)):
        return like.new_ones((size,), dtype=torch.int64).cumsum(0) - 1
    return torch.arange(size, device=like.device)


def randint(like: Tensor, high: int, shape: tuple[int, ...], generator: torch.Generator | None = None) -> Tensor:
    options = {} if generator is None else {"generator": generator}  # torch.compile cannot trace generator=None.
    if wraps_its_data(type(like)):
        return torch.randint_like(like.new_empty(shape, dtype=torch.int64), high, **options)  # type: ignore[no-any-return,call-overload]
    return torch.randint(high, shape, device=like.device, **options)  # type: ignore[no-any-return,call-overload]

"""The input check of the lab's kernels. To stay short, they accept only contiguous float32 matrices."""

from collections.abc import Container

import torch
from torch import Tensor

from softfuse.ops.checks import check_tensor


def check_matrix(name: str, x: Tensor, device_types: Container[str]) -> None:
    check_tensor(name, "x", x)
    if x.dtype != torch.float32:
        raise TypeError(f"{name}: x must be float32, not {x.dtype}")
    if x.dim() != 2 or not x.numel():
        raise ValueError(f"{name}: x must be a matrix with at least one value, not of shape {tuple(x.shape)}")
    if not x.is_contiguous():
        raise ValueError(f"{name}: x must be contiguous, and its strides are {x.stride()}")
    if x.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name}: x requires a gradient, and the lab's kernels have none; pass x.detach()")
    if x.device.type not in device_types:
        raise ValueError(f"{name}: x must be on an NVIDIA GPU, not on {x.device}")

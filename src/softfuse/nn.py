"""The operations as modules."""

import torch
from torch import Tensor

from softfuse.ops import rows
from softfuse.ops.checks import check_eps

__all__ = ["LogSoftmax", "RMSSoftmax", "Softmax"]


class _AlongDim(torch.nn.Module):
    def __init__(self, dim: int = -1, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.dim = dim
        self.dtype = dtype

    def extra_repr(self) -> str:
        return f"dim={self.dim}" + (f", dtype={self.dtype}" if self.dtype else "")


class Softmax(_AlongDim):
    """`softfuse.softmax`, in place of `torch.nn.Softmax`."""

    def forward(self, input: Tensor) -> Tensor:
        return rows.softmax(input, self.dim, self.dtype)


class LogSoftmax(_AlongDim):
    """`softfuse.log_softmax`, in place of `torch.nn.LogSoftmax`."""

    def forward(self, input: Tensor) -> Tensor:
        return rows.log_softmax(input, self.dim, self.dtype)


class RMSSoftmax(_AlongDim):
    """`softfuse.rms_softmax`. It has no parameters."""

    def __init__(self, dim: int = -1, dtype: torch.dtype | None = None, *, eps: float = 1e-5) -> None:
        super().__init__(dim, dtype)
        self.eps = check_eps("RMSSoftmax", eps)

    def forward(self, input: Tensor) -> Tensor:
        return rows.rms_softmax(input, self.dim, self.dtype, eps=self.eps)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, eps={self.eps}"

"""From a caller's arguments to a request that any backend can take. Exception types follow torch's."""

import math
import numbers
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
MAX_EPS = torch.finfo(torch.float32).max


class Request(NamedTuple):
    name: str
    input: Tensor
    """Of `dtype`, or of a 16-bit type that widens to it exactly."""
    dim: int
    """Not negative."""
    dtype: torch.dtype
    eps: float = 0.0


def normalisation(
    name: str, input: Tensor, dim: int, dtype: torch.dtype | None, out: Tensor | None, eps: float = 0.0
) -> Request:
    """For the operations whose result has the input's shape."""
    check_tensor(name, "input", input)
    dim = _check_dim(name, dim, input.dim())
    if dtype is None:
        dtype = _autocast_dtype(input) if out is None else input.dtype
        if dtype not in FLOATS:
            raise NotImplementedError(f"{name}: input has dtype {dtype}; pass floating-point values, or a dtype")
    elif not isinstance(dtype, torch.dtype):
        raise TypeError(f"{name}: dtype must be a torch.dtype, not {type(dtype).__name__}")
    elif dtype not in FLOATS:
        raise NotImplementedError(f"{name}: dtype must be float16, bfloat16, float32 or float64, not {dtype}")
    return Request(name, _castable(input, dtype), dim, dtype, eps)


def reduction(name: str, input: Tensor, dim: int | Sequence[int], keepdim: bool) -> tuple[Request, list[int]]:
    """A request over one dim, and the shape to give its result."""
    check_tensor(name, "input", input)
    if not isinstance(keepdim, bool):
        raise TypeError(f"{name}: keepdim must be a bool, not {type(keepdim).__name__}")
    rank = input.dim()
    dims = sorted(_check_dim(name, d, rank) for d in (dim if isinstance(dim, tuple | list) else (dim,)))
    if not dims:
        raise RuntimeError(f"{name}: dim must name at least one dimension")
    if len(set(dims)) < len(dims):
        raise RuntimeError(f"{name}: dim names a dimension more than once: {dim}")
    shape = [1 if d in dims else size for d, size in enumerate(input.shape) if keepdim or d not in dims]

    dtype = _autocast_dtype(input) if input.is_floating_point() or input.is_complex() else torch.get_default_dtype()
    if dtype not in FLOATS and not dtype.is_complex:
        raise NotImplementedError(f"{name}: input has dtype {dtype}, which has no arithmetic")
    input = _castable(input, dtype)
    if len(dims) == 1:
        return Request(name, input, dims[0], dtype), shape
    kept = [d for d in range(rank) if d not in dims]
    return Request(name, input.permute(*kept, *dims).flatten(len(kept)), len(kept), dtype), shape


def check_eps(name: str, eps: float) -> float:
    if type(eps) is not float:
        if isinstance(eps, bool) or not isinstance(eps, numbers.Real):
            raise TypeError(f"{name}: eps must be a number, not {type(eps).__name__}")
        eps = float(eps) if abs(eps) <= MAX_EPS else math.inf
    if not 0.0 <= eps <= MAX_EPS:
        raise ValueError(f"{name}: eps must be zero or positive, and finite in float32, not {eps}")
    return eps


def check_tensor(name: str, argument: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name}: {argument} must be a Tensor, not {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        kind = "a nested tensor" if value.is_nested else f"a tensor with layout {value.layout}"
        raise NotImplementedError(f"{name}: {argument} must be a dense tensor, not {kind}")


def _check_dim(name: str, dim: int, rank: int) -> int:
    if type(dim) is not int and (isinstance(dim, bool) or not hasattr(dim, "__index__")):
        raise TypeError(f"{name}: dim must be an int, not {type(dim).__name__}")
    dim = operator.index(dim)  # Under torch.compile this also turns a symbolic dim into a constant.
    limit = max(rank, 1)
    if not -limit <= dim < limit:
        raise IndexError(f"{name}: dim {dim} is out of range for a {rank}-d input (from {-limit} to {limit - 1})")
    return dim % limit


def _autocast_dtype(input: Tensor) -> torch.dtype:
    """Autocast runs these operations in float32, except on a CPU."""
    if input.dtype in (torch.float16, torch.bfloat16) and torch._C._is_any_autocast_enabled():
        device = input.device.type
        if device not in ("cpu", "meta") and torch.is_autocast_enabled(device):
            return torch.float32
    return input.dtype


def _castable(input: Tensor, dtype: torch.dtype) -> Tensor:
    """Torch casts before it computes. Backends widen for themselves; any other cast changes the values."""
    if input.dtype == dtype or (dtype == torch.float32 and input.dtype in (torch.float16, torch.bfloat16)):
        return input
    return input.to(dtype)

"""Checks a caller's arguments, and turns them into a call that any backend can take. Exception types follow torch's."""

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.masked import MaskedTensor

from softfuse.core.call import Call, Tensors
from softfuse.dispatch.modes import autocast_dtype, can_read_values, check_allocated
from softfuse.ops.checks.spellings import implicit_dim

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
MAX_NUMBER = torch.finfo(torch.float32).max


def normalisation(
    name: str, input: Tensor, dim: int | None, dtype: torch.dtype | None, out: Tensor | None
) -> tuple[Call, Tensor]:
    """Checks a call whose result has the input's shape.

    Returns the call, and the input either in the result's dtype or in one that upcasts to it without loss.
    """
    check_tensor(name, "input", input)
    dim = check_dim(name, dim, input.dim())
    if dtype is None:
        dtype = _autocast_dtype(input) if out is None else input.dtype
        if dtype not in FLOATS:
            raise NotImplementedError(f"{name}: input has dtype {dtype}; pass floating-point values, or a dtype")
    elif dtype is float:  # type: ignore[comparison-overlap]
        dtype = torch.float64
    elif not isinstance(dtype, torch.dtype):
        raise TypeError(f"{name}: dtype must be a torch.dtype, not {type(dtype).__name__}")
    elif dtype not in FLOATS:
        raise NotImplementedError(f"{name}: dtype must be float16, bfloat16, float32 or float64, not {dtype}")
    return Call(name, dim, dtype), _cast_if_needed(input, dtype)


def reduction(
    name: str, input: Tensor, dim: int | Sequence[int] | None, keepdim: bool, out: Tensor | None = None
) -> tuple[Call, Tensor, list[int]]:
    """Checks a reduction. Returns an equivalent call over one dim, that call's input, and the result's final shape."""
    check_tensor(name, "input", input)
    check_flag(name, "keepdim", keepdim)
    rank = input.dim()
    named = () if dim is None else dim if isinstance(dim, tuple | list) else (dim,)
    if not named and dim is not None and rank and not keepdim:  # In the other cases, torch takes () to mean every dim.
        raise RuntimeError(f"{name}: dim must name at least one dimension")
    dims = sorted(_check_index(name, d, rank) for d in named) or list(range(max(rank, 1)))
    if len(set(dims)) < len(dims):
        raise RuntimeError(f"{name}: dim names a dimension more than once: {dim}")
    shape = [1 if d in dims else size for d, size in enumerate(input.shape) if keepdim or d not in dims]

    dtype = _autocast_dtype(input) if input.is_floating_point() or input.is_complex() else torch.get_default_dtype()
    if dtype not in FLOATS and not dtype.is_complex:
        raise NotImplementedError(f"{name}: input has dtype {dtype}, which has no arithmetic")
    if out is not None:
        check_beside(name, "out", out, "input", input)
        if not (out.dtype.is_complex or (out.dtype in FLOATS and not dtype.is_complex)):
            raise RuntimeError(f"{name}: out has dtype {out.dtype}, which cannot hold a result of {dtype}")
        dtype = torch.promote_types(input.dtype, out.dtype)
        dtype = dtype if input.is_floating_point() else torch.promote_types(dtype, torch.float32)
    input = _cast_if_needed(input, dtype)
    if len(dims) == 1:
        return Call(name, dims[0], dtype), input, shape
    kept = [d for d in range(rank) if d not in dims]
    return Call(name, len(kept), dtype), input.permute(*kept, *dims).flatten(len(kept)), shape


def check_eps(name: str, eps: float) -> float:
    return check_number(name, "eps", eps, "zero or positive")


def check_number(
    name: str, argument: str, value: float, sign: Literal["positive", "zero or positive", "a number"] = "a number"
) -> float:
    if type(value) is not float:
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"{name}: {argument} must be a number, not {type(value).__name__}")
        value = float(value) if abs(value) <= MAX_NUMBER else math.inf
    in_range = value > 0.0 if sign == "positive" else value >= (-MAX_NUMBER if sign == "a number" else 0.0)
    if not (in_range and value <= MAX_NUMBER):
        raise ValueError(f"{name}: {argument} must be {sign}, and finite in float32, not {value}")
    return value


def check_integer(name: str, argument: str, value: int) -> int:
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, numbers.Integral)):
        raise TypeError(f"{name}: {argument} must be an int, not {type(value).__name__}")
    if not -(2**63) <= value < 2**63:
        raise ValueError(f"{name}: {argument} must fit in 64 bits, and {value} does not")
    return operator.index(value)


def check_varying_integer(name: str, argument: str, value: int) -> int:
    """Like `check_integer`, but under torch.compile the value is not read, so that one graph serves every value."""
    if isinstance(value, torch.SymInt) or (type(value) is int and torch.compiler.is_compiling()):
        return value
    return check_integer(name, argument, value)


def unwrapped(value: Any) -> Any:
    """Converts a 0-dim CPU tensor to its number, as torch does. Other values pass unchanged."""
    is_number = isinstance(value, Tensor) and value.dim() == 0 and not value.requires_grad and can_read_values(value)
    return value.item() if is_number else value


def check_flag(name: str, argument: str, value: bool) -> None:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name}: {argument} must be a bool, not {type(value).__name__}")


def check_choice(name: str, argument: str, value: str, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name}: {argument} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_beside(name: str, argument: str, value: Tensor, other: str, model: Tensor) -> None:
    """Checks that `value` is a tensor on the same device as `model`, which is the argument named `other`."""
    check_tensor(name, argument, value)
    if value.device != model.device:
        raise RuntimeError(f"{name}: {argument} is on {value.device}, but {other} is on {model.device}")


def check_companion(name: str, argument: str, value: Tensor, input: Tensor) -> None:
    """Checks that `value` is a tensor on the same device as the operation's input."""
    check_beside(name, argument, value, {"token_logprobs": "logits", "divergence": "student"}.get(name, "input"), input)


def check_logits(name: str, argument: str, logits: Tensor) -> torch.dtype:
    """Checks a tensor of logits, and returns the dtype of the results."""
    check_tensor(name, argument, logits)
    if logits.dtype not in FLOATS:
        raise NotImplementedError(f"{name}: {argument} has dtype {logits.dtype}; pass floating-point logits")
    if logits.dim() == 0:
        raise IndexError(f"{name}: {argument} is 0-d, and needs a dim of classes")
    return torch.float64 if logits.dtype == torch.float64 else torch.float32


def check_integers(name: str, argument: str, tensor: Tensor) -> None:
    if tensor.dtype not in INTEGERS:
        raise TypeError(f"{name}: {argument} must hold integers, not {tensor.dtype}")


def as_indices(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype in (torch.int32, torch.int64) else tensor.int()


def check_classes(call: Call, tensors: Tensors, classes: int) -> None:
    """Checks the class weights and the tokens against the number of classes.

    Tokens on a GPU are not read here. The kernel gives NaN for one that is out of range.
    """
    name, token = call.name, tensors["token"]
    if "weight" in tensors and tensors["weight"].numel() != classes:
        raise RuntimeError(f"{name}: weight has {tensors['weight'].numel()} entries, but there are {classes} classes")
    if can_read_values(token):
        check_within(call, token, classes)


def extremes(tensor: Tensor) -> tuple[float, float]:
    """The minimum and maximum of a CPU tensor, both NaN if it holds a NaN. Python is faster for a few integers."""
    if tensor.numel() == 0:
        return math.inf, -math.inf
    if tensor.dim() == 1 and tensor.numel() <= 32 and not tensor.is_floating_point():
        values = tensor.tolist()
        return min(values), max(values)
    least, most = tensor.detach().aminmax()
    return least.item(), most.item()


def check_within(call: Call, token: Tensor, classes: int) -> None:
    least, most = extremes(token)
    if least >= 0 and most < classes:
        return
    out_of_range = (token < 0) | (token.long() >= classes)
    if call.options.ignore_index is not None:
        out_of_range &= token.long() != call.options.ignore_index
    if out_of_range.any():
        argument = "target" if call.is_loss else "tokens"
        first = int(token[out_of_range][0])
        raise IndexError(f"{call.name}: {argument} holds {first}, out of bounds for {classes} classes")


def check_tensor(name: str, argument: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name}: {argument} must be a Tensor, not {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        kind = "a nested tensor" if value.is_nested else f"a tensor with layout {value.layout}"
        raise NotImplementedError(f"{name}: {argument} must be a dense tensor, not {kind}")
    check_allocated(name, argument, value)


def has_torch_only_layout(value: object) -> bool:
    """Whether `value` is a tensor that is not dense, but that torch's own softmax or attention may take."""
    return isinstance(value, Tensor) and (value.is_nested or value.is_mkldnn or type(value) is MaskedTensor)


def check_dim(name: str, dim: int | None, rank: int) -> int:
    return _check_index(name, implicit_dim(name, rank) if dim is None and name != "rms_softmax" else dim, rank)


def _check_index(name: str, dim: Any, rank: int) -> int:
    if type(dim) is not int and (isinstance(dim, bool) or not hasattr(dim, "__index__")):
        raise TypeError(f"{name}: dim must be an int, not {type(dim).__name__}")
    index = operator.index(dim)  # Under torch.compile this also turns a symbolic dim into a constant.
    limit = max(rank, 1)
    if not -limit <= index < limit:
        raise IndexError(f"{name}: dim {index} is out of range for a {rank}-d input (from {-limit} to {limit - 1})")
    return index % limit


def _autocast_dtype(input: Tensor) -> torch.dtype:
    """The result's dtype. Autocast runs these operations in float32, except on a CPU."""
    widens = input.dtype in (torch.float16, torch.bfloat16) and not input.is_cpu and autocast_dtype(input) is not None
    return torch.float32 if widens else input.dtype


def _cast_if_needed(input: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts the input to `dtype` first, as torch does, because a cast can change the values.

    An upcast from 16 bits to float32 is exact, so it is left to the backend.
    """
    if input.dtype == dtype or (dtype == torch.float32 and input.dtype in (torch.float16, torch.bfloat16)):
        return input
    return input.to(dtype)

"""Reads a call of one of torch's functions as a call of softfuse's drop-in.

Torch has matched the arguments to a signature before a reader sees them. A reader declines what the drop-in would treat
differently from torch, such as a call that only torch rejects. It reads no state that a recomputation would not repeat.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from softfuse.core import private
from softfuse.core.call import Tensors
from softfuse.core.tensors import PLAIN_TYPES
from softfuse.dispatch import modes
from softfuse.ops.attention.dense import attention
from softfuse.ops.checks.spellings import ALIASES
from softfuse.ops.lm_head.functions import linear_cross_entropy
from softfuse.ops.rows import functions, losses
from softfuse.reference import stock

ATTENTION, HEAD = "scaled_dot_product_attention", "linear_cross_entropy"
DROP_INS: dict[str, Callable[..., Any]] = {
    "softmax": functions.softmax,
    "log_softmax": functions.log_softmax,
    "logsumexp": functions.logsumexp,
    "cross_entropy": losses.cross_entropy,
    HEAD: linear_cross_entropy,
    ATTENTION: attention,
}
"""By the name of torch's function."""

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_UNUSUAL = "an argument has a type or a value that is torch's to interpret or reject"


class Request(NamedTuple):
    """The keyword arguments of a drop-in."""

    tensors: Tensors
    options: dict[str, Any]
    """Plain Python values, which can be part of a key."""
    dtype: torch.dtype | None = None
    """The dtype of torch's result, where the drop-in's may be another."""


Reader = Callable[..., Request | str | None]
"""Gives a request, the reason to leave the call to torch, or None to look at the calls that the function makes."""


def _softmax(input: Any = None, dim: Any = None, dtype: Any = None, out: Any = None, **others: Any) -> Request | str:
    if others:
        return _respelled(_softmax, {"input": input, "dim": dim, "dtype": dtype, "out": out}, others)
    if type(dim) is not int:
        return _UNUSUAL
    if dtype is not None and dtype not in _DTYPES:
        return f"the result is {dtype}"
    return _row_request(input, out, dtype, {"dim": dim} if dtype is None else {"dim": dim, "dtype": dtype})


def _functional_softmax(input: Any, dim: Any = None, _stacklevel: int = 3, dtype: Any = None) -> Request | str | None:
    return None if dim is None else _softmax(input, dim, dtype)  # Without a dim, torch warns and chooses one.


def _logsumexp(
    input: Any = None, dim: Any = None, keepdim: Any = False, out: Any = None, **others: Any
) -> Request | str:
    if others:
        return _respelled(_logsumexp, {"input": input, "dim": dim, "keepdim": keepdim, "out": out}, others)
    dims = tuple(dim) if isinstance(dim, list | tuple) else (dim,)
    if not dims or any(type(each) is not int for each in dims) or type(keepdim) is not bool:
        return _UNUSUAL
    return _row_request(input, out, None, {"dim": dims if len(dims) > 1 else dims[0], "keepdim": keepdim})


def _respelled(reader: Callable[..., Request | str], named: dict[str, Any], aliased: dict[str, Any]) -> Request | str:
    if any(alias not in ALIASES for alias in aliased):
        return _UNUSUAL
    return reader(**{**named, **{ALIASES[alias]: value for alias, value in aliased.items()}})


def _row_request(input: Any, out: Any, dtype: torch.dtype | None, options: dict[str, Any]) -> Request | str:
    tensors = {"input": input} if out is None else {"input": input, "out": out}
    if reason := _unfit(tensors):
        return reason
    if out is not None and out.dtype != (dtype or input.dtype):
        return _UNUSUAL
    return Request(tensors, options)


def _cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: Any = -100,
    reduce: Any = None,
    reduction: Any = "mean",
    label_smoothing: Any = 0.0,
) -> Request | str:
    if size_average is not None or reduce is not None:
        return "size_average and reduce are deprecated"
    return _loss({"input": input, "target": target}, weight, reduction, ignore_index, label_smoothing)


def _linear_cross_entropy(
    input: Any,
    linear_weight: Any,
    target: Any,
    linear_bias: Any = None,
    weight: Any = None,
    reduction: Any = "mean",
    ignore_index: Any = None,
    label_smoothing: Any = 0.0,
    options: Any = None,
    **others: Any,
) -> Request | str:
    if options is not None or others:
        return "options ask for torch's own chunks"
    tensors = {"input": input, "linear_weight": linear_weight, "target": target}
    if linear_bias is not None:
        tensors["linear_bias"] = linear_bias
    request = _loss(tensors, weight, reduction, -100 if ignore_index is None else ignore_index, label_smoothing)
    if isinstance(request, Request) and (input.dim() != 2 or linear_weight.dim() != 2):
        return "input or linear_weight is not a matrix"
    return request


def _loss(tensors: Tensors, weight: Any, reduction: Any, ignore_index: Any, smoothing: Any) -> Request | str:
    if weight is not None:
        tensors["weight"] = weight
    if reason := _unfit(tensors):
        return reason
    if tensors["target"].dtype != torch.int64:
        return "the target is not int64 class indices"
    input = tensors["input"]
    dtype = input.dtype if modes.autocast_dtype(input) is None else torch.float32
    is_usual = type(reduction) is str and reduction in losses.REDUCTIONS and type(ignore_index) is int
    if not (is_usual and type(smoothing) in (int, float) and 0 <= smoothing <= 1):
        return _UNUSUAL
    if input.dim() < 2 or (weight is not None and weight.dtype != dtype):
        return _UNUSUAL
    return Request(tensors, {"reduction": reduction, "ignore_index": ignore_index, "label_smoothing": smoothing}, dtype)


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    scale: Any = None,
    enable_gqa: Any = False,
    **others: Any,
) -> Request | str:
    tensors = {"query": query, "key": key, "value": value}
    if attn_mask is not None:
        tensors["attn_mask"] = attn_mask
    if reason := _unfit(tensors):
        return reason
    has_numbers = type(dropout_p) in (int, float) and (scale is None or type(scale) in (int, float))
    if others or not has_numbers or not (scale is None or 0 < scale < math.inf):
        return _UNUSUAL
    if dropout_p != 0:
        return "no kernel has dropout"
    if not (query.dim() == key.dim() == value.dim() == 4) or key.shape[:3] != value.shape[:3]:
        return "the tensors are not (batch, heads, tokens, dim), with as many keys as values"
    if query.shape[0] != key.shape[0] or (query.shape[1] != key.shape[1] and not enable_gqa):
        return "the tensors broadcast"
    if attn_mask is not None:
        if is_causal or attn_mask.dim() < 2:
            return _UNUSUAL
        if attn_mask.dtype not in (torch.bool, computed_dtype(query)) or modes.wants_gradient([attn_mask]):
            return "attn_mask needs a cast or a gradient"
    return Request(tensors, {"is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa})


def computed_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a matrix product takes the tensor."""
    return modes.autocast_dtype(tensor) or tensor.dtype


def _unfit(tensors: dict[str, Any]) -> str | None:
    """Why no operation takes these tensors. The first one decides the dtype and the device."""
    is_compiling = is_dynamo_compiling()
    if private.is_exporting() if is_compiling else private.is_jit_tracing():  # These would record a test of a size.
        return "an export or a trace holds torch's own operations"
    for tensor in tensors.values():
        if type(tensor) not in PLAIN_TYPES:
            return f"an argument is a {type(tensor).__name__}, not a plain tensor"
        if tensor.is_nested or tensor.layout is not torch.strided:
            return "a tensor is nested or sparse"
        if not (_is_known(tensor.numel() > 0) if is_compiling else tensor.numel()):
            return "a tensor is empty"
    first = next(iter(tensors.values()))
    if not (first.is_cuda or first.is_cpu):
        return f"there are no kernels for {first.device.type} tensors"
    return None if first.dtype in _DTYPES else f"the input is {first.dtype}"


def _is_known(condition: bool) -> bool:
    """False if the compiler cannot tell, as for a size that depends on a tensor's values."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # It is slow to import.

    return guard_or_false(condition)


def _inner_calls(*args: Any, **kwargs: Any) -> None:
    return None


def _spellings(name: str, reader: Reader) -> dict[Any, tuple[str, Reader]]:
    return {
        each: (name, reader) for each in (getattr(stock, name), getattr(Tensor, name), getattr(torch.special, name))
    }


READERS: dict[Any, tuple[str, Reader]] = {
    **_spellings("softmax", _softmax),
    **_spellings("log_softmax", _softmax),
    **_spellings("logsumexp", _logsumexp),
    F.softmax: ("softmax", _functional_softmax),
    F.log_softmax: ("log_softmax", _functional_softmax),
    F.cross_entropy: ("cross_entropy", _cross_entropy),
    stock.scaled_dot_product_attention: (ATTENTION, _attention),
    **{each: (each.__name__, _inner_calls) for each in (F.softmin, F.gumbel_softmax, F.multi_head_attention_forward)},
    **({getattr(F, HEAD): (HEAD, _linear_cross_entropy)} if hasattr(F, HEAD) else {}),
}
"""The name and the reader of each of torch's functions that `patch` looks at."""

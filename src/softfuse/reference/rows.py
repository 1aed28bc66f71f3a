"""The row operations and their gradients. All of them are differentiable."""

import math
from collections.abc import Callable

from torch import Tensor

from softfuse.core.call import PLAIN, Call, Tensors
from softfuse.reference import stock, transform
from softfuse.reference.state import origin, weigh
from softfuse.reference.transform import has_empty_rows


def softmax(call: Call, tensors: Tensors) -> Tensor:
    return _normalised(_softmax, 0.0, call, tensors)


def log_softmax(call: Call, tensors: Tensors) -> Tensor:
    return _normalised(stock.log_softmax, -math.inf, call, tensors)


def logsumexp(call: Call, tensors: Tensors) -> Tensor:
    """Keeps `dim`. Avoids torch.logsumexp, whose gradient exp(x - result) loses the sum if the maximum is large."""
    x, dim = tensors["input"], call.dim
    if has_empty_rows(x, dim) or x.is_complex():
        return stock.logsumexp(x, dim, keepdim=True)
    top, weights, _ = weigh(x, dim)
    return weights.sum(dim, keepdim=True).log() + top


def rms_softmax(call: Call, tensors: Tensors) -> Tensor:
    x, dim = tensors["input"], call.dim
    if has_empty_rows(x, dim):
        return _softmax(x, dim)
    return _softmax((x - origin(x, dim)) * _inverse_rms(x, dim, call.options.eps), dim)


def softmax_backward(call: Call, tensors: Tensors) -> Tensor:
    y, keep = tensors["input"], transform.kept(call, tensors)
    dy = tensors["grad"]
    if keep is not None:
        dy = dy.where(keep & (y != 0).any(call.dim, keepdim=True), 0.0)
    return transform.backward(call, tensors, tensors.get("logits", y), _softmax_vjp(y, dy, call.dim), keep)


def log_softmax_backward(call: Call, tensors: Tensors) -> Tensor:
    y, dy, keep = tensors["input"], tensors["grad"], transform.kept(call, tensors)
    if keep is not None:
        dy = dy.where(keep & ~y.isneginf().all(call.dim, keepdim=True), 0.0)
    dz = dy - y.exp() * dy.sum(call.dim, keepdim=True)
    return transform.backward(call, tensors, tensors.get("logits", y), dz, keep)


def logsumexp_backward(call: Call, tensors: Tensors) -> Tensor:
    return tensors["grad"] * _softmax(tensors["input"], call.dim)


def rms_softmax_backward(call: Call, tensors: Tensors) -> Tensor:
    x, dy, dim = tensors["input"], tensors["grad"], call.dim
    if has_empty_rows(x, dim):
        return x * dy
    scale = _inverse_rms(x, dim, call.options.eps)
    z = (x - origin(x, dim)) * scale
    dz = _softmax_vjp(_softmax(z, dim), dy, dim)
    return scale * (dz - x * scale * (dz * z).mean(dim, keepdim=True))


def _normalised(function: Callable[[Tensor, int], Tensor], masked_value: float, call: Call, tensors: Tensors) -> Tensor:
    """Applies `function` to the transformed logits. A fully masked row is filled with `masked_value`."""
    x, dim = tensors["input"], call.dim
    if len(tensors) == 1 and call.options == PLAIN:
        return function(x, dim)
    if has_empty_rows(x, dim):  # The empty result depends on every input, so that each gets a gradient.
        return math.prod(tensors.values(), start=x)
    keep = transform.kept(call, tensors)
    z = transform.shifted_logits(call, tensors, keep)
    if keep is None:
        return function(z, dim)
    empty = z.isneginf().all(dim, keepdim=True)
    y = function(z.masked_fill(empty, 0.0), dim)
    return y.where(keep, y.detach()).masked_fill(empty, masked_value)


def _softmax_vjp(y: Tensor, dy: Tensor, dim: int) -> Tensor:
    return y * (dy - (y * dy).sum(dim, keepdim=True))


def _inverse_rms(x: Tensor, dim: int, eps: float) -> Tensor:
    """1 / sqrt(mean(x * x) + eps), or NaN where the squares overflow: 0 would silently give a uniform row."""
    mean_square = x.detach().square().mean(dim, keepdim=True)
    unit = (mean_square + eps).rsqrt() + (mean_square - mean_square)
    # `unit` is the answer, but detached. Autograd differentiates the formula on x * unit instead of on x, because the
    # derivative of rsqrt is a cube, which underflows for large x.
    result: Tensor = unit * ((x * unit).square().mean(dim, keepdim=True) + eps * unit * unit).rsqrt()
    return result


def _softmax(x: Tensor, dim: int) -> Tensor:
    """torch's softmax, renormalised on a CPU. There it sums a long row sequentially, and `sum` is more accurate."""
    y = stock.softmax(x, dim)
    return y / y.sum(dim, keepdim=True) if x.is_cpu else y

"""The row operations and their gradients, in float32 or wider. All of them are differentiable."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def softmax(x: Tensor, dim: int, eps: float) -> Tensor:
    return torch.softmax(x, dim)


def log_softmax(x: Tensor, dim: int, eps: float) -> Tensor:
    return torch.log_softmax(x, dim)


def logsumexp(x: Tensor, dim: int, eps: float) -> Tensor:
    """Keeps `dim`. Torch's own gradient is exp(x - result), which loses the sum beside a large maximum."""
    if _has_empty_rows(x, dim) or x.is_complex():
        return torch.logsumexp(x, dim, keepdim=True)
    origin = _origin(x, dim)
    return (x - origin).exp().sum(dim, keepdim=True).log() + origin


def rms_softmax(x: Tensor, dim: int, eps: float) -> Tensor:
    if _has_empty_rows(x, dim):
        return torch.softmax(x, dim)
    return torch.softmax((x - _origin(x, dim)) * _inverse_rms(x, dim, eps), dim)


def softmax_backward(y: Tensor, dy: Tensor, dim: int, eps: float) -> Tensor:
    return y * (dy - (y * dy).sum(dim, keepdim=True))


def log_softmax_backward(y: Tensor, dy: Tensor, dim: int, eps: float) -> Tensor:
    return dy - y.exp() * dy.sum(dim, keepdim=True)


def logsumexp_backward(x: Tensor, dy: Tensor, dim: int, eps: float) -> Tensor:
    return dy * torch.softmax(x, dim)


def rms_softmax_backward(x: Tensor, dy: Tensor, dim: int, eps: float) -> Tensor:
    if _has_empty_rows(x, dim):
        return x * dy
    scale = _inverse_rms(x, dim, eps)
    z = (x - _origin(x, dim)) * scale
    dz = softmax_backward(torch.softmax(z, dim), dy, dim, eps)
    return scale * (dz - x * scale * (dz * z).mean(dim, keepdim=True))


def _has_empty_rows(x: Tensor, dim: int) -> bool:
    """Asks nothing about the number of rows, which torch.compile may not know."""
    return x.dim() > 0 and x.shape[dim] == 0


def _origin(x: Tensor, dim: int) -> Tensor:
    """The maximum, as a constant to subtract; 0 where it is not finite."""
    return x.detach().amax(dim, keepdim=True).nan_to_num(0.0, 0.0, 0.0)


def _inverse_rms(x: Tensor, dim: int, eps: float) -> Tensor:
    """NaN where the squares overflow: 0 would give a quietly uniform row."""
    mean_square = x.detach().square().mean(dim, keepdim=True)
    unit = (mean_square + eps).rsqrt() + (mean_square - mean_square)
    # The same again in that unit, for autograd: the derivative of rsqrt is a cube, which underflows for large x.
    result: Tensor = unit * ((x * unit).square().mean(dim, keepdim=True) + eps * unit * unit).rsqrt()
    return result


FORMULAS: dict[str, Callable[..., Tensor]] = {
    "softmax": softmax,
    "log_softmax": log_softmax,
    "logsumexp": logsumexp,
    "rms_softmax": rms_softmax,
    "softmax_backward": softmax_backward,
    "log_softmax_backward": log_softmax_backward,
    "logsumexp_backward": logsumexp_backward,
    "rms_softmax_backward": rms_softmax_backward,
}


def run(name: str, inputs: Sequence[Tensor], dim: int, dtype: torch.dtype, eps: float) -> Tensor:
    """The named formula, as a contiguous tensor of `dtype`."""
    wide = torch.promote_types(dtype, torch.float32)
    return FORMULAS[name](*[tensor.to(wide) for tensor in inputs], dim, eps).to(dtype).contiguous()

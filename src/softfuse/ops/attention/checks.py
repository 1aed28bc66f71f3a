"""The checks that the attention operations share."""

import torch
from torch import Tensor

from softfuse.core.attention import Attending
from softfuse.core.call import TINY, Tensors
from softfuse.ops import checks
from softfuse.ops.checks.spellings import as_float


def present(**tensors: Tensor | None) -> Tensors:
    return {role: tensor for role, tensor in tensors.items() if tensor is not None}


def check_options(name: str, scale: float | None, softcap: float | None, window: int | None) -> Attending:
    if scale is not None:
        scale = checks.check_number(name, "scale", as_float(scale))
    if softcap is not None:
        # Float32 would round a smaller cap to zero. Any cap this small makes all the weights equal.
        softcap = max(checks.check_number(name, "softcap", softcap, "positive"), TINY)
    if window is not None:
        window = checks.check_varying_integer(name, "window", window)
        if window < 1:
            raise ValueError(f"{name}: window must be 1 or more, or None, not {window}")
    return Attending(name, scale, softcap, window=window)


def check_alike(name: str, tensors: Tensors) -> None:
    """Floating tensors, by the names of their arguments, with one dtype and one device."""
    first, model = next(iter(tensors.items()))
    for argument, tensor in tensors.items():
        checks.check_beside(name, argument, tensor, first, model)
        if tensor.dtype not in checks.FLOATS:
            wanted = "float16, bfloat16, float32 or float64"
            raise NotImplementedError(f"{name}: {argument} must be {wanted}, not {tensor.dtype}")
        if tensor.dtype != model.dtype:
            raise RuntimeError(f"{name}: {argument} has dtype {tensor.dtype}, but {first} has {model.dtype}")


def check_sinks(name: str, sinks: Tensor, query: Tensor, heads: int) -> Tensor:
    checks.check_beside(name, "sinks", sinks, "query", query)
    if sinks.dtype not in checks.FLOATS:
        raise TypeError(f"{name}: sinks must hold floating-point logits, not {sinks.dtype}")
    if sinks.dim() != 1 or sinks.shape[0] != heads:
        raise RuntimeError(
            f"{name}: sinks must have shape ({heads},), one for each query head, not {tuple(sinks.shape)}"
        )
    return sinks.float() if sinks.dtype == torch.float64 and query.dtype != torch.float64 else sinks

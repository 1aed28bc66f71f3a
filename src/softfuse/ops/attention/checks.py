"""The checks that the attention operations share."""

import torch
from torch import Tensor

from softfuse.core.attention import Attention, Keys
from softfuse.core.call import TINY, Tensors
from softfuse.ops import checks
from softfuse.ops.checks.spellings import as_float


def check_options(
    keys: Keys,
    scale: float | None,
    softcap: float | None,
    window: int | None,
    causal: str | None = None,
    dropout: float = 0.0,
) -> Attention:
    call = with_scaling(Attention(keys, causal=causal, dropout=dropout), scale, softcap)
    if window is not None:
        window = checks.check_varying_integer(call.name, "window", window)
        if window < 1:
            raise ValueError(f"{call.name}: window must be 1 or more, or None, not {window}")
    return call._replace(window=window)


def with_scaling(call: Attention, scale: float | None, softcap: float | None) -> Attention:
    if scale is not None:
        scale = checks.check_number(call.name, "scale", as_float(scale))
    if softcap is not None:
        # Float32 would round a smaller cap to zero. Any cap this small makes all the weights equal.
        softcap = max(checks.check_number(call.name, "softcap", softcap, "positive"), TINY)
    return call._replace(scale=scale, softcap=softcap)


def check_alike(name: str, tensors: Tensors) -> None:
    """Checks that the tensors, keyed by argument name, are floating and share one dtype and one device."""
    first, model = next(iter(tensors.items()))
    for argument, tensor in tensors.items():
        checks.check_beside(name, argument, tensor, first, model)
        if tensor.dtype not in checks.FLOATS:
            wanted = "float16, bfloat16, float32 or float64"
            raise NotImplementedError(f"{name}: {argument} must be {wanted}, not {tensor.dtype}")
        if tensor.dtype != model.dtype:
            raise RuntimeError(f"{name}: {argument} has dtype {tensor.dtype}, but {first} has {model.dtype}")


def autocast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts as autocast does, which leaves float64 alone."""
    return tensor.to(dtype) if tensor.dtype in checks.FLOATS[:3] else tensor


def check_heads(name: str, query: Tensor, keys: tuple[str, Tensor], values: tuple[str, Tensor]) -> None:
    """Checks tensors whose last two dims are (heads, dim). The keys and the values come with their argument names."""
    (key_name, key), (value_name, value) = keys, values
    (heads, dim), (key_heads, key_dim) = query.shape[-2:], key.shape[-2:]
    if value.shape[:-1] != key.shape[:-1]:
        shapes = f"{tuple(value.shape)}, but {key_name} has {tuple(key.shape)}"
        raise RuntimeError(f"{name}: {value_name} has shape {shapes}; only the last dim may differ")
    if key_dim != dim:
        raise RuntimeError(f"{name}: query has head dim {dim}, but {key_name} has {key_dim}")
    if key_heads == 0 or heads % key_heads:
        raise RuntimeError(f"{name}: query has {heads} heads, but {key_name} has {key_heads}, which must divide them")


def check_boundaries(name: str, argument: str, boundaries: Tensor, query: Tensor) -> Tensor:
    """Checks all but the values of cumulative sequence lengths, and returns them as int32 or int64."""
    checks.check_beside(name, argument, boundaries, "query", query)
    checks.check_integers(name, argument, boundaries)
    if boundaries.dim() != 1 or boundaries.shape[0] == 0:
        raise RuntimeError(f"{name}: {argument} must have shape (sequences + 1,), not {tuple(boundaries.shape)}")
    return checks.as_indices(boundaries)


def check_sinks(name: str, sinks: Tensor, query: Tensor, heads: int) -> Tensor:
    checks.check_beside(name, "sinks", sinks, "query", query)
    if sinks.dtype not in checks.FLOATS:
        raise TypeError(f"{name}: sinks must hold floating-point logits, not {sinks.dtype}")
    if sinks.dim() != 1 or sinks.shape[0] != heads:
        raise RuntimeError(
            f"{name}: sinks must have shape ({heads},), one for each query head, not {tuple(sinks.shape)}"
        )
    return sinks.float() if sinks.dtype == torch.float64 and query.dtype != torch.float64 else sinks

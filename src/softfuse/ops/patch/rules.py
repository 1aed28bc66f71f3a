"""Decides whether softfuse or torch serves a request. The thresholds follow docs/figures.md."""

import math
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from softfuse.core import private
from softfuse.core.backend import Settings
from softfuse.core.call import Tensors
from softfuse.dispatch import modes, replay
from softfuse.dispatch.backends import FORCED
from softfuse.dispatch.settings import current, use_settings
from softfuse.ops.explain import explain
from softfuse.ops.patch.requests import ATTENTION, DROP_INS, HEAD, Request, computed_dtype

MIN_GPU_VALUES = 2**22
MIN_GPU_WIDTH = 2**15
"""A row operation on a GPU must reach one of these two, or its gain is less than the host time that it adds."""
MIN_CPU_VALUES = 2**18
MIN_CPU_VALUES_WITH_GRADIENT = 2**21
MIN_CPU_WIDTH = 512
"""On a CPU it must reach both a number of values and this width."""
MIN_QUERIES = 128
"""Attention with fewer queries is decoding, where cuDNN is faster."""
MIN_ATTENTION_PRODUCTS = 2**32
"""With fewer multiplications for its scores, attention takes less time on the GPU than the patch does on the host."""
MIN_HEAD_PRODUCTS = 2**38
"""An LM head with fewer multiplications for its logits is bound by softfuse's host time."""

REJECTED, SMALL = "softfuse rejects the arguments", "torch is as fast on a small input"

_CHECK_ERRORS = (IndexError, RuntimeError, TypeError, ValueError)


def reason_for_torch(name: str, request: Request) -> str | None:
    """Why torch should serve, or None if softfuse should. The cheapest tests come first."""
    settings = current.settings
    if settings.backend == "reference":
        return "use_backend('reference') is in force"
    # Under `batch_invariant` the size of a batch must not choose the implementation.
    wants_speed = settings.backend is None and not settings.invariant
    if wants_speed and (reason := _SLOWER.get(name, _slower_rows)(request)):
        return reason
    if name == ATTENTION and _is_attention_restricted():
        return "sdpa_kernel or torch.backends restricts torch's attention"
    tensors = request.tensors
    if is_dynamo_compiling():
        return _while_compiling(name, tensors, wants_speed)

    given, options = tuple(tensors.values()), tuple(request.options.values())
    key: replay.Key = (("patch", name, *tensors), options, ())
    if (known := replay.replay(key, given)) is None:
        if not all(map(modes.is_direct, given)) or private.is_watched():
            return "a transform, a tracer or a dispatch mode is active"
        try:
            known = _no_kernel(name, tensors, request.options, wants_speed) or ""
        except _CHECK_ERRORS:
            return REJECTED  # This is not kept, because the cause may be a tensor's values.
        out = "out" if "out" in tensors else None
        script = replay.guarded(tuple(tensors), given, (), lambda numbers, layouts: known, out=out)
        script.add("return bound")
        replay.keep(key, given[0], script)
    return known or None


def _slower_rows(request: Request) -> str | None:
    input, dim = request.tensors["input"], request.options.get("dim", 1)
    values = input.numel()
    if input.is_cuda:
        if values >= MIN_GPU_VALUES or (values >= MIN_GPU_WIDTH and _width(input.shape, dim) >= MIN_GPU_WIDTH):
            return None
    elif values >= (
        MIN_CPU_VALUES_WITH_GRADIENT if input.requires_grad and torch.is_grad_enabled() else MIN_CPU_VALUES
    ):
        return None if _width(input.shape, dim) >= MIN_CPU_WIDTH else "torch is as fast on short rows"
    return SMALL


def _width(shape: torch.Size, dim: int | tuple[int, ...]) -> int:
    """A dim that is out of range counts as 1 here. The drop-in's checks reject it."""
    return math.prod(
        [shape[each] for each in (dim if isinstance(dim, tuple) else (dim,)) if -len(shape) <= each < len(shape)]
    )


def _slower_attention(request: Request) -> str | None:
    query, mask = request.tensors["query"], request.tensors.get("attn_mask")
    if query.shape[2] < MIN_QUERIES:
        return "torch is faster with few queries"
    if computed_dtype(query) == torch.float32:
        return "torch is faster in float32"
    if mask is not None and mask.dtype != torch.bool:
        return "only a boolean attn_mask lets the kernels skip tiles"
    return None if query.numel() * request.tensors["key"].shape[2] >= MIN_ATTENTION_PRODUCTS else SMALL


def _slower_head(request: Request) -> str | None:
    products = request.tensors["input"].shape[0] * request.tensors["linear_weight"].numel()
    return None if products >= MIN_HEAD_PRODUCTS else SMALL


_SLOWER = {ATTENTION: _slower_attention, HEAD: _slower_head}


@private.constant_to_dynamo
def _is_attention_restricted() -> bool:
    cuda: Any = torch.backends.cuda
    fused = cuda.flash_sdp_enabled() and cuda.mem_efficient_sdp_enabled() and cuda.cudnn_sdp_enabled()
    return not (fused and cuda.math_sdp_enabled())


def _no_kernel(name: str, tensors: Tensors, options: dict[str, Any], wants_speed: bool) -> str | None:
    """Why no kernel serves or, if `wants_speed`, none that is faster than torch. This may compile the kernel."""
    # Without a mask only the CUDA kernels beat torch's attention. Forcing them avoids compiling Triton's in vain.
    needs_cuda = wants_speed and name == ATTENTION and "attn_mask" not in tensors
    try:
        with use_settings(Settings("cuda") if needs_cuda else current.settings):
            found = explain(DROP_INS[name], **tensors, **options)
    except RuntimeError as error:
        if reason := str(error).partition(FORCED)[2]:
            return reason
        raise
    if found.backend == "reference":
        return found.reason
    return "the chunked LM head is not faster" if wants_speed and found.schedule == "chunked" else None


def _while_compiling(name: str, tensors: Tensors, wants_speed: bool) -> str | None:
    if name == HEAD:
        return "Dynamo traces the body of torch's function"
    if any(modes.needs_formula(tensor) for tensor in tensors.values()):
        return "a transform is active"
    described = []
    for role, tensor in tensors.items():
        last = [_specialized(tensor.shape[-1])] if role in ("query", "key", "value") else []  # The head dim.
        if role != "out":
            described.append((role, (*[2] * (tensor.dim() - len(last)), *last), tensor.dtype, tensor.device))
    return _no_kernel_for_miniatures(name, tuple(described), wants_speed)


def _specialized(size: int) -> int:
    """Makes a symbolic size a constant of the graph."""
    return range(size).stop


@private.constant_to_dynamo
def _no_kernel_for_miniatures(name: str, described: tuple[tuple[Any, ...], ...], wants_speed: bool) -> str | None:
    """A compiler's tensors have no memory, so small real ones stand in for them."""
    tensors = {role: torch.zeros(shape, dtype=dtype, device=device) for role, shape, dtype, device in described}
    try:
        return _no_kernel(name, tensors, {}, wants_speed)
    except _CHECK_ERRORS:
        return REJECTED

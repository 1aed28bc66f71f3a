"""The implementations that the benchmark compares, each called the way that its users would call it."""

import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

import softfuse
from softfuse.lab.bench import attention, fused, head_peers, lm_head, sampling, serving, serving_peers
from softfuse.lab.bench.cases import (
    ATTENTION,
    BETAS,
    BOUNDED,
    DRAFT,
    DTYPES,
    FP8,
    FUSED,
    HEAD,
    HEAD_LOSSES,
    LOSSES,
    MIXED,
    PACKED,
    PAGED_PREFILL,
    PREFILL,
    SAMPLING,
    SERVING,
    WITH_QUERIES,
    Case,
)

Function = Callable[..., Any]
"""Takes the input and any mask, tokens or teacher, and returns one or two results.

Attention, sampling and the LM head have other signatures: see `by_softfuse` in their modules.
"""
EPS = 1e-5
QUACK_ROW_BYTES = 16 * 227 * 1024
"""The longest row for QuACK's softmax, which keeps a row in the shared memory of one cluster."""
FA4_MODULE = "flash_attn.cute"
FA4_DIMS = range(8, 257, 8)


class NotOffered(Exception):
    """The contender has no such operation."""


@dataclass(frozen=True)
class Contender:
    name: str
    build: Callable[[Case], Function]
    module: str | None = None
    """A module that must be installed. A contender that names one runs only on `device_type`."""
    compiles_slowly: bool = False
    uncaptured: tuple[str, ...] = ()
    """The operations in which the contender synchronises with the GPU, so that a CUDA graph cannot capture them."""
    device_type: str = "cuda"
    holds_logits: bool = False
    """Whether its LM head holds all the logits at once."""

    def runs_on(self, device: torch.device) -> bool:
        return self.module is None or (device.type == self.device_type and _is_installed(self.module))


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except Exception:  # The search for a submodule imports its package, which may be missing or broken in any way.
        return False


def _softfuse(case: Case) -> Function:
    if case.operation in (*ATTENTION, *SERVING):
        return attention.by_softfuse
    if case.operation in SAMPLING:
        return partial(sampling.by_softfuse, case)
    if case.operation in HEAD:
        return partial(lm_head.by_softfuse, case)
    if case.operation not in FUSED:
        return partial(getattr(softfuse, case.operation), dim=case.dim)

    def call(*inputs: Tensor) -> Any:
        function, args, kwargs = fused.arguments(case, *inputs)
        result = function(*args, **kwargs)
        return result.mean() if case.operation in BETAS else result

    return call


def _chunked(case: Case) -> Function:
    """The same call as softfuse's. It is given a head in columns: see `lm_head.column_major`."""
    if case.operation not in HEAD:
        raise NotOffered
    return _softfuse(case)


def _only_for(operations: tuple[str, ...], function: Function, case: Case) -> Function:
    if case.operation not in operations:
        raise NotOffered
    return function


def _torch(case: Case) -> Function:
    dim = case.dim
    if case.operation in (BOUNDED, *SERVING):
        raise NotOffered
    if case.operation in HEAD:
        return lm_head.in_torch(case)
    if case.operation in ATTENTION:
        return partial(attention.by_torch, None)
    if case.operation in SAMPLING:
        return partial(sampling.by_torch, case)
    if case.operation in FUSED:
        return fused.IN_TORCH[case.operation]
    if case.operation != "rms_softmax":
        function = getattr(torch, case.operation)
        return lambda x: function(x, dim)
    if case.on_last_dim:
        return lambda x: torch.softmax(torch.nn.functional.rms_norm(x, x.shape[-1:], eps=EPS), dim)
    return lambda x: torch.softmax(x * torch.rsqrt(x.square().mean(dim, keepdim=True) + EPS), dim)


def _torch_backend(backend: SDPBackend, case: Case) -> Function:
    has_mask = case.operation in ("padded_attention", "windowed_attention")
    takes_no_mask = backend == SDPBackend.FLASH_ATTENTION
    if case.operation not in ATTENTION or case.dtype == "float32" or (has_mask and takes_no_mask):
        raise NotOffered
    return partial(attention.by_torch, backend)


def _flash(case: Case) -> Function:
    if case.operation != PACKED:
        return _torch_backend(SDPBackend.FLASH_ATTENTION, case)
    if case.dtype == "float32":
        raise NotOffered
    return serving_peers.torch_varlen()


def _fa4(case: Case, deterministic: bool = False) -> Function:
    if case.operation in SERVING:
        return _fa4_varlen(case, deterministic=deterministic)
    if case.operation not in PREFILL or case.operation == "padded_attention":
        raise NotOffered
    return partial(attention.by_fa4, _fa4_function("flash_attn_func", case, deterministic))


def _fa4_varlen(case: Case, deterministic: bool = False, tma: bool = False, per_head: bool = False) -> Function:
    """By default FlashAttention-4 packs a group's query heads into one tile. `per_head` gives each head its own."""
    if case.operation not in (WITH_QUERIES if tma else SERVING) or case.operation in FP8:
        raise NotOffered  # It takes an fp8 cache only with fp8 queries, and not on Hopper.
    if per_head and case.operation not in (PACKED, *PAGED_PREFILL):
        raise NotOffered  # A sequence with few queries would have its keys read once for each head.
    function = _fa4_function("flash_attn_varlen_func", case, deterministic)
    return partial(serving_peers.by_fa4, partial(function, pack_gqa=False if per_head else None), tma=tma)


def _fa4_function(name: str, case: Case, deterministic: bool) -> Function:
    if case.dtype == "float32" or case.shape[-1] not in FA4_DIMS or (deterministic and not case.backward):
        raise NotOffered
    return partial(getattr(importlib.import_module(FA4_MODULE), name), deterministic=deterministic)


def _scipy(case: Case) -> Function:
    if case.operation not in ("softmax", "log_softmax", "logsumexp") or case.backward or case.dtype != "float32":
        raise NotOffered
    function = getattr(importlib.import_module("scipy.special"), case.operation)
    return lambda x: torch.as_tensor(function(x.numpy(), case.dim))


def _topk(case: Case) -> Function:
    if "top_k" not in SAMPLING.get(case.operation, ()):
        raise NotOffered
    return partial(sampling.by_torch, case, sorts=False)


def compiled(case: Case) -> Function:
    if case.operation in (*ATTENTION, *SERVING):
        raise NotOffered  # torch.compile would run the same attention kernel as eager torch.
    torch.compiler.reset()  # Each shape gets a kernel of its own, with no limit on recompilations.
    return torch.compile(_torch(case), fullgraph=True, dynamic=False)


def _last_dim_softmax(module: str, function: str, case: Case) -> Function:
    if case.operation != "softmax" or not case.on_last_dim:
        raise NotOffered
    softmax = getattr(importlib.import_module(module), function)
    return lambda x: softmax(x.view(-1, x.shape[-1])).view(x.shape)


def _quack(case: Case) -> Function:
    if case.operation in HEAD:
        if case.operation not in HEAD_LOSSES or case.operation == BOUNDED or case.dtype == "float32":
            raise NotOffered
        return head_peers.quack()
    if case.operation not in LOSSES:
        if case.shape[-1] * DTYPES[case.dtype].itemsize * (1 + case.backward) > QUACK_ROW_BYTES:
            raise NotOffered
        return _last_dim_softmax("quack.softmax", "softmax", case)
    loss = importlib.import_module("quack.cross_entropy").cross_entropy
    return lambda *inputs: loss(*fused.flat(*inputs), inplace_backward=case.operation == "inplace_cross_entropy")


def _liger(case: Case) -> Function:
    """Liger's loss always overwrites the logits with their gradient, and does so in the forward pass."""
    if case.operation in HEAD_LOSSES:
        return head_peers.liger()
    module = "liger_kernel.transformers.functional"
    if case.operation in BETAS:
        # It takes log-probabilities. They are fastest in the logits' dtype, but a mixture needs float32 to be right.
        dtype = torch.float32 if 0 < BETAS[case.operation] < 1 else None
        jsd = partial(importlib.import_module(module).liger_jsd, beta=BETAS[case.operation])
        return lambda *sides: jsd(*(x.flatten(0, -2).log_softmax(-1, dtype) for x in sides))
    if case.operation not in LOSSES:
        return _last_dim_softmax(module, "liger_softmax", case)
    loss = importlib.import_module(module).liger_cross_entropy
    return lambda *inputs: loss(*fused.flat(*inputs))


def _liger_per_token(case: Case) -> Function:
    if case.operation not in HEAD or case.dtype != "bfloat16":
        raise NotOffered
    return head_peers.liger_per_token(case)


SOFTFUSE = Contender("softfuse", _softfuse)
PEERS = (
    Contender("torch", _torch, holds_logits=True),
    Contender("compile", compiled, compiles_slowly=True, holds_logits=True),
    Contender("quack", _quack, "quack", compiles_slowly=True),
    Contender("liger", _liger, "liger_kernel", compiles_slowly=True, uncaptured=(*LOSSES, *BETAS)),
    Contender("liger_token", _liger_per_token, "liger_kernel"),
    Contender("scipy", _scipy, "scipy", device_type="cpu"),
    Contender("topk", _topk),
    Contender("flash", _flash, "torch.nn.attention"),
    Contender("cudnn", partial(_torch_backend, SDPBackend.CUDNN_ATTENTION), "torch.nn.attention"),
    Contender("fa4", _fa4, FA4_MODULE),
    Contender("fa4_deterministic", partial(_fa4, deterministic=True), FA4_MODULE),
    Contender("fa4_per_head", partial(_fa4_varlen, per_head=True), FA4_MODULE),
    Contender("fa4_tma", partial(_fa4_varlen, tma=True), FA4_MODULE),
    Contender("fa4_tma_per_head", partial(_fa4_varlen, tma=True, per_head=True), FA4_MODULE),
    Contender("chunked", _chunked),
    Contender("triton", partial(_only_for, (*ATTENTION, *SERVING), attention.by_triton), "triton"),
    Contender("dense", partial(_only_for, (*PAGED_PREFILL, DRAFT), serving.by_dense)),
    Contender("apart", partial(_only_for, (MIXED,), serving.by_two_calls)),
    Contender("unquantized", partial(_only_for, FP8, serving.by_unquantized)),
)

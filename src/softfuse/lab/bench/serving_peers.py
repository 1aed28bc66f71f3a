"""How the benchmark calls other libraries on packed and paged batches."""

import importlib
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from softfuse.lab.bench import attention
from softfuse.lab.bench.cases import PACKED
from softfuse.lab.bench.serving import Inputs


def by_fa4(
    flash_attn_varlen_func: Callable[..., tuple[Tensor, Any]], given: Inputs, upstream: Tensor | None, tma: bool = False
) -> list[Tensor]:
    """With `tma`, FlashAttention-4 gets the same keys and values in pages of the size that it loads by TMA."""
    tensors = (given.query, given.key, given.value)
    layout = {"cu_seqlens_k": given.cu_seq_q}
    if given.case.operation != PACKED:
        paged = given.in_tma_pages if tma else given.paged
        tensors = (given.query, paged.key_cache, paged.value_cache)
        layout = {"page_table": paged.block_table, "seqused_k": paged.lengths}
    longest = {"max_seqlen_q": given.longest_query, "max_seqlen_k": given.longest_key}

    def attend(*tensors: Tensor) -> Tensor:
        return flash_attn_varlen_func(*tensors, cu_seqlens_q=given.cu_seq_q, causal=True, **layout, **longest)[0]

    return attention.passes(attend, tensors, upstream)


def torch_varlen() -> Callable[[Inputs, Tensor | None], list[Tensor]]:
    """Torch's FlashAttention-2 on packed sequences. Torch 2.11 takes grouped queries without an option."""
    varlen_attn = importlib.import_module("torch.nn.attention.varlen").varlen_attn
    options: dict[str, Any] = {"window_size": (-1, 0)}  # That window is causal, with no limit on the left.
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:
        options["enable_gqa"] = True

    def call(given: Inputs, upstream: Tensor | None) -> list[Tensor]:
        layout = (given.cu_seq_q, given.cu_seq_q, given.longest_query, given.longest_key)
        return attention.passes(lambda *tensors: varlen_attn(*tensors, *layout, **options), given.tensors, upstream)

    return call

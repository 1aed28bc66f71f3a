"""QuACK's and Liger's LM heads. Each function imports its peer, and returns a function of (input, weight, target).

The calls are those of quack-kernels 0.6.5 and liger-kernel 0.8.7.
"""

import functools
import importlib
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor

from softfuse.lab.bench.cases import HEAD_LOSSES, WITH_ENTROPY, Case
from softfuse.lab.bench.lm_head import IGNORE_INDEX

QUACK_CHUNK = 4096


def quack() -> Callable[..., Any]:
    """QuACK's loss with its default chunks, and without its slow autotuning."""
    loss = _patched_quack().chunked_linear_cross_entropy
    return functools.partial(loss, chunk_size=QUACK_CHUNK, tuned=False, use_scaled_exp=None)


def _scale_rows(acc: Any, v: Any) -> dict[str, Any]:
    return {"D": acc * v}


@functools.cache
def _patched_quack() -> ModuleType:
    """QuACK raises "m == n makes row/col inference ambiguous" if a chunk has as many rows as the input has features.

    This declares the operand in question a column vector, which is what QuACK infers for every other shape.
    """
    module = importlib.import_module("quack.linear_cross_entropy")
    epilogue = importlib.import_module("quack.epilogue.frontend").gemm_epilogue
    column = importlib.import_module("quack.epilogue.ops").ColVecLoad
    vars(module)["_lce_vscale_epi"] = epilogue(ops={"v": column("v")})(_scale_rows)
    return module


def liger() -> Callable[..., Any]:
    """Liger's default loss: three of cuBLAS's products over small chunks of rows. It waits for the GPU."""
    function = importlib.import_module("liger_kernel.ops.fused_linear_cross_entropy")
    apply = function.LigerFusedLinearCrossEntropyFunction.apply
    # An autograd function takes no keywords. The last three of these choose the default row kernel and chunks.
    options = (None, None, IGNORE_INDEX, 0.0, 0.0, "mean", None, False, None, False, False, False, None, None, 1)
    return lambda x, weight, target: apply(x, weight, target, *options)[0]


def liger_per_token(case: Case) -> Callable[..., Any]:
    """Liger's kernel for each token's loss and entropy, which computes the logits again in its backward pass."""
    os.environ.setdefault("LIGER_SCALED_CE_SM90_VALIDATE_TARGETS", "0")  # That check waits for the GPU.
    function = importlib.import_module("liger_kernel.ops.fused_linear_scaled_cross_entropy")
    apply, with_entropy = function.LigerFusedLinearScaledCrossEntropyFunction.apply, case.operation == WITH_ENTROPY

    def call(x: Tensor, weight: Tensor, target: Tensor) -> Any:
        found = apply(x, weight, target, 1.0, IGNORE_INDEX, 1, with_entropy, None, None)
        if case.operation in HEAD_LOSSES:
            return found.sum() / (target != IGNORE_INDEX).sum()
        return (-found[0], found[1]) if with_entropy else -found

    return call

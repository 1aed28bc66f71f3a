"""Finds out what a model does with its logits, before its first step.

The model itself must not run for that: a forward pass may rescale its weights, change its attention, or start a
collective. So a twin runs, which is built from the same class and config on the meta device, and has no values.
"""

import contextlib
import copy
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from softfuse.hf import head, internals

TOKENS = 4
_ANSWERS: dict[Any, object] = {
    **dict.fromkeys((Tensor.__bool__, Tensor.__contains__, torch.equal), False),
    **dict.fromkeys((Tensor.item, Tensor.__int__, Tensor.__index__), 0),
}


class _Guessing(TorchFunctionMode):
    """Answers a layer's questions about its values. The answers shape the hidden states, and not the logits' use."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _ANSWERS and args[0].is_meta:
            return _ANSWERS[func]
        return func(*args, **kwargs or {})


def why_not_fused(model: Any, owners: list[str]) -> str | None:
    """Why a training step of the model's class cannot be fused. None if it can be, or may be.

    `owners` names the submodules that get softfuse's loss. A real step checks again, so None is never a risk.
    """
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
        config = copy.deepcopy(model.config)
        config._attn_implementation = "eager"  # Any other might fetch a kernel, or need a GPU.
        with torch.device("meta"):
            twin = type(model)(config).train()
            tokens = torch.ones(1, TOKENS, dtype=torch.int64)
        for name in owners:
            twin.get_submodule(name).loss_function = head.Loss({})
        with contextlib.suppress(ValueError):  # The other implementations read values, or need bfloat16.
            twin.set_experts_implementation("batched_mm")
        with _Guessing(), torch.enable_grad():
            return head.run(twin, True, twin, (), {"input_ids": tokens, "labels": tokens})[1].why_not_fused()
    # The twin needs other inputs, such as audio. It is still certain that a model cannot call what it never names.
    codes = (code for name in owners for code in internals.own_code(type(model.get_submodule(name))))
    return None if any("loss_function" in code.co_names for code in codes) else head.OWN_LOSS

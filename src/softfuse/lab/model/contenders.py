"""The model, and each contender's copy of it. transformers and Liger are imported only where they are used."""

import copy
import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

import softfuse
from softfuse.lab.model.runs import STOCK, Shape

SHAPES = {"cuda": Shape(16, 2048, 32, 8, 8192, 128256, "bfloat16"), "cpu": Shape(2, 32, 4, 1, 128, 128256, "float32")}
"""The model's shape for each device type. On a GPU it is that of Llama-3.2-1B."""
LIGER_CHUNK_MEMORY = 16
"""Liger's `chunk_mem_const`. Its default of 1 splits this model's logits into 64 chunks, and 16 splits them into 4."""


class Unavailable(Exception):
    """A peer cannot run here, which is no failure."""


class Contender(NamedTuple):
    name: str
    change: Callable[[Any], Any]
    """Changes a stock model in place. It returns the report of `apply`, or None if it does not call that."""
    may_switch_attention: bool = False


def build(shape: Shape, device: torch.device) -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        num_hidden_layers=shape.layers,
        hidden_size=shape.hidden,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.key_heads,
        intermediate_size=shape.mlp,
        vocab_size=shape.vocabulary,
        tie_word_embeddings=True,
        max_position_embeddings=2**18,
        eos_token_id=None,  # Every call of `generate` then makes all its tokens.
    )
    torch.manual_seed(0)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=getattr(torch, shape.dtype), attn_implementation="sdpa")


def sharing_weights(model: Any) -> Any:
    """A copy with its own modules and config, and the same parameters and buffers."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})


def why_no_liger(device: torch.device) -> str | None:
    if device.type != "cuda":
        return "Liger needs a GPU"
    return None if importlib.util.find_spec("liger_kernel") else "liger-kernel is not installed"


def _with_liger(model: Any, **options: int) -> None:
    """Installs Liger's loss alone. Its `forward` passes keyword arguments on to that loss."""
    if reason := why_no_liger(model.device):
        raise Unavailable(reason)
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama(model=model, fused_linear_cross_entropy=True, rope=False, rms_norm=False, swiglu=False)
    model.forward = partial(model.forward, **options)


_STOCK = Contender(STOCK, lambda model: None)
_SOFTFUSE = Contender("softfuse", lambda model: softfuse.hf.apply(model), may_switch_attention=True)
TRAINING = (
    _STOCK,
    Contender("Liger loss", _with_liger),
    Contender("Liger loss, large chunks", partial(_with_liger, chunk_mem_const=LIGER_CHUNK_MEMORY)),
    Contender("softfuse loss", lambda model: softfuse.hf.apply(model, attention=False)),
    _SOFTFUSE,
)
GENERATION = (_STOCK, _SOFTFUSE)

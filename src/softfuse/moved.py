"""Keeps the released import paths working, for programs that use them and for pickles that name them."""

import importlib
import sys

from softfuse.ops.attention.dense import Attended
from softfuse.ops.rows.losses import TokenLogprobs
from softfuse.ops.sampling.function import Sampled

MODULES = {
    "call": "core.call",
    "common": "core",
    "common.layout": "core.layout",
    "common.operations": "core.operations",
    "cuda.plan": "cuda.rows.plan",
    "cuda.schedule": "cuda.rows.schedule",
    "ops.decoding": "ops.attention.paged",
    "ops.logits": "ops.rows.losses",
    "ops.settings": "dispatch.settings",
}
"""The released path of each module that holds a public name, or a class inside an `Explanation`, and its new path."""

for _released, _current in MODULES.items():
    _module = sys.modules[f"softfuse.{_released}"] = importlib.import_module(f"softfuse.{_current}")
    _parent, _, _name = f"softfuse.{_released}".rpartition(".")
    setattr(sys.modules[_parent], _name, _module)

# `torch.load(weights_only=True)` compares class names as text, so the result types keep their released names.
Attended.__module__ = "softfuse.ops.attention"
Sampled.__module__ = "softfuse.ops.sampling"
TokenLogprobs.__module__ = "softfuse.ops.logits"

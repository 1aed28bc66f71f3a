"""The sampler in `generate`. Importing this module imports transformers.

`generate` calls its processors, then `softmax`, then `multinomial`. Here the processors return a stand-in for their
scores, and those two calls on it become one `sample`. Whatever else reads the stand-in gets the stock scores.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import Module

from softfuse.core import private
from softfuse.core.errors import Unsupported
from softfuse.cuda.runtime import RUNTIMES, runtime_of
from softfuse.hf import state
from softfuse.hf.lazy import Lazy, can_stand_in
from softfuse.ops.sampling.function import sample

_WARPERS = (
    (transformers.TemperatureLogitsWarper, "temperature"),
    (transformers.TopKLogitsWarper, "top_k"),
    (transformers.TopPLogitsWarper, "top_p"),
    (transformers.MinPLogitsWarper, "min_p"),
)
"""The processors that `sample` can replace, in the order in which it applies their settings."""
_SOFTMAX = (torch.nn.functional.softmax, torch.softmax, Tensor.softmax)
_MULTINOMIAL = (torch.multinomial, Tensor.multinomial)


def get_processors(model: Module, build: Callable[..., Any], generation_config: Any, *args: Any, **kwargs: Any) -> Any:
    """Takes the place of the method that builds the processors of a `generate` call."""
    processors, config = build(generation_config, *args, **kwargs), generation_config
    applied = state.of(model)
    returns_scores = config.output_scores and config.return_dict_in_generate
    is_plain = config.get_generation_mode() == "sample" and type(processors) is transformers.LogitsProcessorList
    return Processors(processors) if applied and applied.sampler and is_plain and not returns_scores else processors


def unsupported_reason(device: torch.device) -> str | None:
    """Why no kernel samples on the device. The reference would be slower than transformers' own processors."""
    if device.type not in RUNTIMES:
        return None if device.type == "cpu" else f"there are no kernels for {device.type} tensors"
    try:
        runtime_of(device)
    except Unsupported as error:
        return str(error)
    return None


class Processors(transformers.LogitsProcessorList):  # type: ignore[misc]
    """The stock processors, in a list that defers the last few. Assisted decoding still finds them all in it."""

    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Tensor:
        if scores.dim() != 2 or unsupported_reason(scores.device) or not can_stand_in():
            return super().__call__(input_ids, scores, **kwargs)  # type: ignore[no-any-return]
        first, settings = _deferrable(self)
        scores = transformers.LogitsProcessorList(self[:first])(input_ids, scores, **kwargs)
        rest = transformers.LogitsProcessorList(self[first:])
        return LazyScores.of(scores, settings, lambda: rest(input_ids, scores))


def _deferrable(processors: Sequence[Any]) -> tuple[int, dict[str, Any]]:
    """Where the processors that `sample` can replace begin, and their settings."""
    first, settings = len(processors), {}
    for kind, name in reversed(_WARPERS):
        if first and type(last := processors[first - 1]) is kind:
            is_usual = getattr(last, "filter_value", -math.inf) == -math.inf and math.isfinite(getattr(last, name))
            if not is_usual or getattr(last, "min_tokens_to_keep", 1) != 1:
                break
            first, settings[name] = first - 1, getattr(last, name)
    return first, settings


class LazyScores(Lazy):
    """The scores that `settings` leave of `logits` or, if `is_softmax`, the softmax of those."""

    logits: Tensor
    settings: dict[str, Any]
    is_softmax: bool
    compute: Callable[[], Tensor]
    built: Tensor | None

    @staticmethod
    def of(logits: Tensor, settings: dict[str, Any], compute: Callable[[], Tensor]) -> "LazyScores":
        lazy = LazyScores.blank(logits.shape, logits.dtype, logits.device)
        lazy.logits, lazy.settings, lazy.compute = logits, settings, compute
        lazy.is_softmax, lazy.built = False, None
        return lazy

    def materialized(self) -> Tensor:
        if self.built is None:
            self.built = self.compute()
        return self.built

    def shortcut(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        given = [x for name, x in (*enumerate(args), *kwargs.items()) if x is not None and name != "_stacklevel"]
        if self.built is not None:
            return None
        if func in _SOFTMAX and not self.is_softmax and given in ([-1], [1]):
            probabilities = LazyScores.of(self.logits, self.settings, lambda: self.compute().softmax(-1))
            probabilities.is_softmax = True
            return probabilities
        if func in _MULTINOMIAL and self.is_softmax and given == [1]:
            tokens = sample(self.logits, **self.settings).tokens
            private.assert_async((tokens + 1).all(), "generate: a row of logits has NaN or +inf, or no finite value")
            return tokens.unsqueeze(1)
        return None

"""What training and generation share: the interface of a step, and the means to see which code really ran."""

import contextlib
import cProfile
import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend

import softfuse
from softfuse.core import private
from softfuse.lab.model.contenders import Contender
from softfuse.lab.model.runs import Case, Shape

CallCounter = Callable[[Any], int]
"""Says how often a Python function was called."""


class Checked(NamedTuple):
    error: float | None
    """The relative error against stock, or None for the result that the others are compared with."""
    loss: float | None = None
    remark: str | None = None
    """What a reader of the times should know. It is no failure."""


def needed_bytes(shape: Shape, case: Case) -> int:
    """An estimate of the stock model's peak memory."""
    size, key_width = getattr(torch, shape.dtype).itemsize, shape.hidden // shape.heads * shape.key_heads
    weights = shape.hidden * (shape.vocabulary + shape.layers * (2 * shape.hidden + 2 * key_width + 3 * shape.mlp))
    activations = 4 * shape.mlp + 12 * shape.hidden  # Values per token and layer.
    if case.new_tokens:  # The KV cache, and one layer's activations in the prefill.
        copies, per_token = 1, size * (activations + shape.layers * 2 * key_width)
    else:  # Gradients and two moments beside the weights, float32 copies of the logits, and each layer's packed mask.
        mask = case.tokens if case.step == "packed" else 0
        copies, per_token = 4, size * shape.layers * (activations + mask) + 12 * shape.vocabulary
    return int(copies * size * weights + case.batch * (case.tokens + case.new_tokens) * per_token)


def expects_kernels(device: torch.device) -> bool:
    """Whether it is a failure if softfuse leaves its work to the reference, or to transformers."""
    return device.type == "cuda"


def expects_attention(device: torch.device) -> bool:
    """Whether `apply` must switch the attention, as it does on Hopper."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)


@contextlib.contextmanager
def watching(device: torch.device) -> Iterator[CallCounter]:
    """Forces softfuse's kernels where they are expected, and counts the calls of Python functions.

    The counts are ready after the block. A profiler takes them, as a wrapper could make torch.compile compile again.
    """
    counts: Counter[Any] = Counter()
    forced = softfuse.use_backend("cuda") if expects_kernels(device) else contextlib.nullcontext()
    with forced, cProfile.Profile(subcalls=False, builtins=False) as profile:
        yield lambda function: counts[inspect.unwrap(function).__code__]
    for entry in profile.getstats():
        counts[entry.code] += entry.callcount


class Step:
    """One case's inputs, and the work that each contender's model does on them."""

    contenders: tuple[Contender, ...]
    part: str
    """The field of `apply`'s report that this step measures."""

    def __init__(self, model: Any, case: Case) -> None:
        self.model, self.case, self.device = model, case, model.device
        shape, generator = (case.batch, case.tokens), torch.Generator(self.device).manual_seed(0)
        self.tokens = torch.randint(model.config.vocab_size, shape, generator=generator, device=self.device)

    def __call__(self, model: Any) -> object:
        """Does the work that is timed. Every call does the same work."""
        raise NotImplementedError

    def check(self, contender: Contender, model: Any) -> Checked:
        """Compares a contender with stock, which has to go first. It raises if the wrong code has run."""
        raise NotImplementedError

    def prepare(self) -> None:
        """Readies the step for timing, after the checks."""

    def compilations(self) -> int:
        """How often torch.compile has compiled, or recorded a CUDA graph, for this step."""
        return 0

    def check_report(self, contender: Contender, report: Any) -> None:
        parts = [self.part] if expects_kernels(self.device) else []
        parts += ["attention"] if contender.may_switch_attention and expects_attention(self.device) else []
        if missing := [part for part in parts if not getattr(report, part)]:
            raise RuntimeError(f"apply did not switch the {' or the '.join(missing)}")

    def sdpa(self) -> str:
        """The backend that torch picks for stock attention. With a mask, transformers repeats the KV heads."""
        config, case, training = self.model.config, self.case, not self.case.new_tokens
        queries, keys = case.tokens if training else 1, case.tokens + case.new_tokens
        masked, heads = case.step in ("packed", "compiled"), config.num_attention_heads
        query, key = (
            self.tokens.new_empty((case.batch, *shape, config.head_dim), dtype=self.model.dtype).requires_grad_(
                training
            )
            for shape in ((heads, queries), (heads if masked else config.num_key_value_heads, keys))
        )
        mask = self.tokens.new_empty((case.batch, 1, queries, keys), dtype=torch.bool) if masked else None
        try:
            choice = private.fused_sdp_choice(
                query, key, key, mask, is_causal=training and not masked, enable_gqa=not masked
            )
            return str(SDPBackend(choice).name).lower().removesuffix("_attention")
        except (AttributeError, RuntimeError, TypeError):  # The function is private.
            return "unknown"

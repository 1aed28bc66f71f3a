"""The model, and each contender's training step and decode step. transformers is imported only where it is used."""

import contextlib
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

import softfuse
from softfuse.core import private
from softfuse.lab.model.runs import STOCK, Case, Shape

SHAPES = {"cuda": Shape(16, 2048, 32, 8, 8192, 128256, "bfloat16"), "cpu": Shape(2, 32, 4, 1, 128, 128256, "float32")}
"""The model's shape for each device type. On a GPU it is that of Llama-3.2-1B."""
TOP_K, TOP_P = 50, 0.9
UNMASKED = "_unmasked"
"""A suffix under which each attention function is registered again. transformers builds no mask for such a name."""


class Contender(NamedTuple):
    name: str
    fused: bool
    """Whether the loss, or the sampler, is softfuse's."""
    attention: str


def build(shape: Shape, device: torch.device) -> Any:
    from transformers import AttentionInterface, AutoModelForCausalLM, LlamaConfig

    softfuse.hf.register()
    for name in ("sdpa", "softfuse"):
        AttentionInterface.register(name + UNMASKED, AttentionInterface()[name])
    config = LlamaConfig(
        num_hidden_layers=shape.layers,
        hidden_size=shape.hidden,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.key_heads,
        intermediate_size=shape.mlp,
        vocab_size=shape.vocabulary,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=getattr(torch, shape.dtype), attn_implementation="sdpa")


def needed_bytes(shape: Shape, case: Case) -> int:
    """An estimate of the stock model's peak memory."""
    size, key_width = getattr(torch, shape.dtype).itemsize, shape.hidden // shape.heads * shape.key_heads
    weights = shape.hidden * (shape.vocabulary + shape.layers * (2 * shape.hidden + 2 * key_width + 3 * shape.mlp))
    activations = 4 * shape.mlp + 16 * shape.hidden  # Values per token and layer.
    if case.step == "training":  # Gradients and two moments beside the weights, and float32 copies of the logits.
        copies, per_token = 4, size * shape.layers * activations + 16 * shape.vocabulary
    else:  # Five copies of the KV cache: the context, its extended copy, and one in each contender's graph.
        copies, per_token = 1, size * (activations + 5 * shape.layers * 2 * key_width)
    return int(copies * size * weights + case.batch * case.tokens * per_token)


def forced_on_gpu(backend: str, device: torch.device) -> contextlib.AbstractContextManager[None]:
    """On a GPU, forces `backend`, so that a call raises where it would fall back to the reference."""
    return softfuse.use_backend(backend) if device.type == "cuda" else contextlib.nullcontext()


class Step:
    """A step of the model. Each call repeats the same step, with the contender that was last passed to `choose`."""

    contenders: tuple[Contender, ...]

    def __init__(self, model: Any, case: Case) -> None:
        self.model, self.case, self.device, self.fused = model, case, model.device, False
        self.generator = torch.Generator(self.device).manual_seed(0)
        self.tokens = self.random_tokens(case.tokens)

    def random_tokens(self, count: int) -> Tensor:
        shape = (self.case.batch, count)
        return torch.randint(self.model.config.vocab_size, shape, generator=self.generator, device=self.device)

    def choose(self, contender: Contender, suffix: str = "") -> None:
        self.fused = contender.fused
        self.model.set_attn_implementation(contender.attention + suffix)
        if self.model.config._attn_implementation != contender.attention + suffix:  # transformers only logs a warning.
            raise RuntimeError(f"transformers did not switch to {contender.attention} attention")

    def sdpa(self) -> str:
        config, training = self.model.config, self.case.step == "training"
        queries, keys = (self.case.tokens,) * 2 if training else (1, self.case.tokens + 1)
        query, key = (
            torch.empty(
                (self.case.batch, heads, count, config.head_dim), dtype=self.model.dtype, device=self.device
            ).requires_grad_(training)
            for heads, count in ((config.num_attention_heads, queries), (config.num_key_value_heads, keys))
        )
        try:
            choice = private.fused_sdp_choice(query, key, key, is_causal=training, enable_gqa=True)
            return str(SDPBackend(choice).name).lower().removesuffix("_attention")
        except (AttributeError, RuntimeError, TypeError):  # The function is private.
            return "unknown"

    def __call__(self) -> object:
        raise NotImplementedError

    def probe(self) -> tuple[float | None, list[Tensor]]:
        """Returns the loss, if there is one, and tensors to compare with stock's. On a GPU, a fallback raises."""
        raise NotImplementedError


class Training(Step):
    contenders = (
        Contender(STOCK, False, "sdpa"),
        Contender("softfuse loss", True, "sdpa"),
        Contender("softfuse loss + attention", True, "softfuse"),
    )

    def __init__(self, model: Any, case: Case) -> None:
        super().__init__(model.train(), case)
        # A learning rate of 0 costs as much as any other, and keeps the weights the same in every step.
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)

    def choose(self, contender: Contender, suffix: str = "") -> None:
        from transformers.loss.loss_utils import ForCausalLMLoss

        super().choose(contender, suffix)
        self.model.loss_function = softfuse.hf.causal_lm_loss if contender.fused else ForCausalLMLoss

    def _backward(self) -> Tensor:
        loss: Tensor = self.model(self.tokens, labels=self.tokens, use_cache=False).loss
        loss.backward()
        return loss.detach()

    def __call__(self) -> None:
        self._backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _attention_backend(self) -> str:
        """The backend whose kernels the timed steps should run."""
        x = self.tokens.new_zeros((1, 1, self.tokens.shape[1], self.model.config.head_dim), dtype=self.model.dtype)
        return "cuda" if softfuse.explain(softfuse.attention, x, x, x).backend == "cuda" else "triton"

    def probe(self) -> tuple[float, list[Tensor]]:
        plain, first = self.model.loss_function, self.model.model.layers[0].self_attn

        def loss_function(**arguments: Any) -> Any:
            with forced_on_gpu("cuda", self.device):
                return plain(**arguments)

        self.model.loss_function = loss_function
        try:
            with forced_on_gpu(self._attention_backend(), self.device):
                loss = self._backward()
            # These gradients have passed through every layer (lm_head is tied to the embeddings).
            return float(loss), [x.weight.grad for x in (self.model.lm_head, first.q_proj, first.k_proj, first.v_proj)]
        finally:
            self.model.loss_function = plain
            self.optimizer.zero_grad()


class Decode(Step):
    contenders = (
        Contender(STOCK, False, "sdpa"),
        Contender("softfuse sample", True, "sdpa"),
        Contender("softfuse sample + attention", True, "softfuse"),
    )

    def __init__(self, model: Any, case: Case) -> None:
        from transformers import LogitsProcessorList, TopKLogitsWarper, TopPLogitsWarper

        super().__init__(model.eval(), case)
        self.warpers = LogitsProcessorList([TopKLogitsWarper(TOP_K), TopPLogitsWarper(TOP_P)])
        self.last = self.random_tokens(1)
        self.choose(self.contenders[0])
        # Older releases of transformers accept only `past_key_values`, and newer ones deprecate it.
        name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        with torch.no_grad():
            self.past = {name: model(self.tokens, use_cache=True, logits_to_keep=1)[name]}
        self.context = [(layer, layer.keys, layer.values) for layer in self.past[name].layers]

    @torch.no_grad()
    def _logits(self) -> Tensor:
        for layer, keys, values in self.context:  # Undo the last step, which appended a token to the cache.
            layer.keys, layer.values = keys, values
        logits: Tensor = self.model(self.last, use_cache=True, logits_to_keep=1, **self.past).logits
        return logits[:, -1]

    def _sample(self, logits: Tensor) -> Tensor:
        if self.fused:
            return softfuse.sample(logits, top_k=TOP_K, top_p=TOP_P).tokens
        scores = self.warpers(self.tokens, logits.to(torch.float32, copy=True))
        return torch.multinomial(scores.softmax(-1), 1).squeeze(1)

    def __call__(self) -> tuple[Tensor, Tensor]:
        logits = self._logits()
        return logits, self._sample(logits)

    def probe(self) -> tuple[None, list[Tensor]]:
        with forced_on_gpu("triton", self.device):
            logits = self._logits()
        with forced_on_gpu("cuda", self.device):
            tokens = self._sample(logits)
        drawn = torch.arange(logits.shape[1], device=self.device) == tokens[:, None]
        if not (drawn & (logits >= logits.topk(TOP_K).values[:, -1:])).any(1).all():
            raise RuntimeError(f"a sampled token is not among the top {TOP_K}")
        return None, [logits]

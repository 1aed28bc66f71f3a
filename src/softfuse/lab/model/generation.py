"""A call of `generate`: eager with a dynamic cache, or compiled with a static one."""

import inspect
from typing import Any

import torch
from torch import Tensor

import softfuse
from softfuse.core import private
from softfuse.lab import accuracy
from softfuse.lab.model import contenders, steps
from softfuse.lab.model.contenders import Contender
from softfuse.lab.model.runs import STOCK, Case

TOP_K, TOP_P = 50, 0.9
CHECKED_TOKENS = 8
TOP_P_SLACK = 1e-4
"""The rounding that is allowed in a sum of probabilities."""


class Generation(steps.Step):
    contenders, part = contenders.GENERATION, "sampler"

    def __init__(self, model: Any, case: Case) -> None:
        super().__init__(model.eval(), case)
        self.options = {"attention_mask": torch.ones_like(self.tokens), "do_sample": True}
        self.options |= {"top_k": TOP_K, "top_p": TOP_P}

    def generate(self, model: Any, new_tokens: int, **options: Any) -> Any:
        return model.generate(self.tokens, max_new_tokens=new_tokens, **self.options, **options)

    def __call__(self, model: Any) -> None:
        if self.generate(model, self.case.new_tokens).shape[1] != self.case.tokens + self.case.new_tokens:
            raise RuntimeError("generate stopped early")

    def check(self, contender: Contender, model: Any) -> steps.Checked:
        """The contenders draw different tokens, so each is compared with a stock forward pass over its own."""
        count = min(CHECKED_TOKENS, self.case.new_tokens)
        with steps.watching(self.device) as calls:
            output = self.generate(model, count, return_dict_in_generate=True, output_logits=True)
        if contender.name != STOCK and steps.expects_kernels(self.device) and calls(softfuse.sample) < count:
            raise RuntimeError("softfuse.sample did not draw the tokens")
        logits = torch.stack(output.logits, 1)
        if not _are_kept(output.sequences[:, -count:], logits):
            raise RuntimeError(f"a token is outside top-k {TOP_K} and top-p {TOP_P}")
        with torch.no_grad():
            expected = self.model(output.sequences[:, :-1], use_cache=False, logits_to_keep=count).logits
        return steps.Checked(accuracy.norm_error(logits, expected.float()), remark=self.check_calls(calls))

    def check_calls(self, calls: steps.CallCounter) -> str | None:
        """Judges the functions that a call of `generate` ran. It raises, or returns a remark or None."""
        return None


class CompiledGeneration(Generation):
    """`generate` compiles its decode steps whenever it has a static cache on a GPU."""

    def __init__(self, model: Any, case: Case) -> None:
        from transformers import StaticCache

        super().__init__(model, case)
        # `cache_implementation="static"` makes a cache in each call, and new addresses make torch record its CUDA graph
        # again. So all calls share one cache. Older releases of transformers accept only `past_key_values`.
        self.cache = StaticCache(config=model.config, max_cache_len=case.tokens + case.new_tokens)
        name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        self.options[name] = self.cache
        torch.compiler.reset()  # After another batch size, Dynamo would compile for dynamic shapes.
        self.started = started = list[None]()
        private.on_compilation(lambda _: started.append(None), lambda _: None)

    def generate(self, model: Any, new_tokens: int, **options: Any) -> Any:
        self.cache.reset()
        return super().generate(model, new_tokens, **options)

    def compilations(self) -> int:
        return len(self.started)

    def check(self, contender: Contender, model: Any) -> steps.Checked:
        self(model)  # This compiles, which would be slow under the profiler.
        return super().check(contender, model)

    def check_calls(self, calls: steps.CallCounter) -> str | None:
        layers = self.model.model.layers
        if calls(type(layers[0].mlp).forward) > len(layers):  # Only the prefill runs the layers' Python.
            raise RuntimeError("generate did not compile its decode steps")
        return None if calls(torch.cuda.CUDAGraph.replay) else "it ran without CUDA graphs"


def _are_kept(tokens: Tensor, logits: Tensor) -> bool:
    """Whether top-k and then top-p keep every token. Ties are settled in the token's favour."""
    own, least = logits.gather(-1, tokens[..., None]), logits.topk(TOP_K).values[..., -1:]
    more_likely = (logits.where(logits >= least, -torch.inf).softmax(-1) * (logits > own)).sum(-1)
    return bool((own >= least).all() and (more_likely < TOP_P + TOP_P_SLACK).all())

"""Generation from a paged cache: prefill through `attention`, decode through `paged_attention`, and `sample`.

    pip install transformers
    python examples/paged_generation.py       # downloads HuggingFaceTB/SmolLM2-135M-Instruct (Apache 2.0)
    python examples/paged_generation.py --model distilbert/distilgpt2 --tokens 10 "Once upon a time"
    python examples/paged_generation.py --temperature 0.8 --top-p 0.9 --seed 1

Prompts of different lengths decode in one batch, with no padding. Greedy tokens are compared with the stock model's.
In 16-bit dtypes the two round differently, so their texts may diverge where two tokens are nearly tied.
"""

import argparse
import inspect
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import softfuse

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ("The river had risen in the night, and by morning the road to the village", "To make onion soup,")
PAGE_SIZE = 16


class PagedCache:
    """Each layer has one pool of pages for all the sequences. A sequence takes a new page when its last one is full."""

    def __init__(self, capacities: Sequence[int], device: torch.device) -> None:
        pages = [-(-capacity // PAGE_SIZE) for capacity in capacities]
        self.pool_pages, self.next_page = sum(pages), 0
        self.table = torch.full((len(pages), max(pages)), -1, dtype=torch.int32, device=device)
        self.lengths = [0] * len(pages)
        self.pools: dict[torch.nn.Module, Tensor] = {}

    def extend(self, sequences: Sequence[int], count: int) -> Tensor:
        """Makes room for `count` more tokens in each of the sequences, and returns their positions."""
        starts = [self.lengths[sequence] for sequence in sequences]
        for sequence, start in zip(sequences, starts, strict=True):
            self.lengths[sequence] += count
            for page in range(-(-start // PAGE_SIZE), -(-(start + count) // PAGE_SIZE)):
                self.table[sequence, page], self.next_page = self.next_page, self.next_page + 1
        self.positions = (torch.tensor(starts)[:, None] + torch.arange(count)).to(self.table.device)
        self.batch_table, self.is_prefill = self.table[list(sequences)], not any(starts)
        return self.positions

    def attend(self, layer: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """Writes the new keys and values to the cache, and runs attention for the sequences of the last `extend`.

        The inputs have shape (batch, heads, tokens, dim), and the result has shape (batch, tokens, heads, dim).
        """
        new = torch.cat([key, value], -1).transpose(1, 2)  # K and V side by side.
        if layer not in self.pools:
            self.pools[layer] = new.new_empty(self.pool_pages, PAGE_SIZE, *new.shape[2:])
        pool = self.pools[layer]
        pool[self.batch_table.gather(1, self.positions // PAGE_SIZE), self.positions % PAGE_SIZE] = new
        if self.is_prefill:
            return softfuse.attention(query, key, value, is_causal=True, enable_gqa=True, **options).transpose(1, 2)
        keys, values = pool.split([key.shape[-1], value.shape[-1]], -1)
        lengths = self.positions[:, 0] + 1
        return softfuse.paged_attention(query[:, :, 0], keys, values, self.batch_table, lengths, **options)[:, None]


@torch.no_grad()
def generate(model: Any, prompts: Sequence[Sequence[int]], count: int, **settings: Any) -> list[list[int]]:
    """Generates `count` tokens after each prompt. `settings` go to `softfuse.sample`, and the default is greedy."""
    cache = PagedCache([len(prompt) + count for prompt in prompts], model.device)

    def layer(module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, _: None, **given: Any) -> Any:
        names = {"scale": "scaling", "window": "sliding_window", "softcap": "softcap", "sinks": "s_aux"}
        return cache.attend(module, query, key, value, **{ours: given.get(name) for ours, name in names.items()}), None

    def step(sequences: Sequence[int], tokens: Tensor) -> Tensor:
        positions = cache.extend(sequences, tokens.shape[1])
        logits = model(tokens, position_ids=positions, use_cache=False).logits[:, -1:]
        return softfuse.sample(logits, position=positions[:, -1:], **{"temperature": 0.0} | settings).tokens

    stock = model.config._attn_implementation
    AttentionInterface.register("softfuse-pages", layer)
    model.set_attn_implementation("softfuse-pages")
    try:
        steps = [torch.cat([step([i], torch.tensor([each], device=model.device)) for i, each in enumerate(prompts)])]
        while len(steps) < count:
            steps.append(step(range(len(prompts)), steps[-1]))
    finally:
        model.set_attn_implementation(stock)
    return torch.cat(steps, 1).tolist()


@torch.no_grad()
def generate_by_stock(model: Any, prompt: Sequence[int], count: int) -> list[int]:
    # Older releases of transformers accept only `past_key_values`, and newer ones deprecate it in favour of `cache`.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    tokens, past, result = torch.tensor([prompt], device=model.device), None, []
    for _ in range(count):
        output = model(tokens, use_cache=True, **{name: past})
        tokens, past = output.logits[:, -1:].argmax(-1), output[name]
        result.append(int(tokens))
    return result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", nargs="*", default=PROMPTS, metavar="PROMPT")
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--tokens", type=int, default=24, help="tokens to generate after each prompt")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--temperature", type=float, default=0.0, help="0, the default, is greedy")
    parser.add_argument("--top-k", type=int)
    parser.add_argument("--top-p", type=float)
    parser.add_argument("--seed", type=int, help="makes each prompt's text independent of the other prompts")
    options = parser.parse_args()
    settings = {name: getattr(options, name) for name in ("temperature", "top_k", "top_p", "seed")}
    try:
        softfuse.sample(torch.zeros(1), **settings)
    except ValueError as error:
        parser.error(str(error))
    if options.tokens < 1:
        parser.error(f"--tokens must be 1 or more, not {options.tokens}")
    try:
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=getattr(torch, options.dtype))
    except (OSError, ValueError) as error:
        parser.error(f"--model {options.model} cannot be loaded: {str(error).splitlines()[0]}")
    prompts = [tokenizer(text).input_ids for text in options.prompts]
    max_positions = getattr(model.config, "max_position_embeddings", sys.maxsize)
    if not all(0 < len(prompt) <= max_positions - options.tokens for prompt in prompts):
        parser.error(f"a PROMPT must not be empty, and with --tokens must fit the model's {max_positions} positions")

    model = model.to("cuda" if torch.cuda.is_available() else "cpu").eval()
    probe = torch.empty(1, 16, dtype=model.dtype, device=model.device)
    print(f"{options.model} on {model.device}, backend {softfuse.explain('attention', probe, probe, probe).backend}")
    agree, generated = True, generate(model, prompts, options.tokens, **settings)
    for text, prompt, tokens in zip(options.prompts, prompts, generated, strict=True):
        print(f"\n{text}{tokenizer.decode(tokens)}")
        if options.temperature == 0:
            same = tokens == generate_by_stock(model, prompt, options.tokens)
            print(f"[{'the same as' if same else 'DIFFERENT from'} the stock model]")
            agree &= same
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())

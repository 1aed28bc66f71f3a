"""Continuous batching over a paged cache: each step is one `paged_attention` call per layer, and one `sample`.

    pip install transformers
    python examples/paged_generation.py       # downloads HuggingFaceTB/SmolLM2-135M-Instruct (Apache 2.0)
    python examples/paged_generation.py --model distilbert/distilgpt2 --tokens 10 "Once upon a time"
    python examples/paged_generation.py --temperature 0.8 --top-p 0.9 --seed 1

Requests arrive and finish at different steps. A step packs up to `--budget` tokens with no padding: one for each
request that is decoding, and then chunks of prompts. The full pages of a prefix that requests share are computed once,
and a finished request's pages are reused. Greedy tokens are compared with the stock model's. In 16-bit dtypes the two
round differently, so their texts may diverge where two tokens are nearly tied.
"""

import argparse
import inspect
import itertools
import sys
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import softfuse

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PREFIX = (
    "These lines come from a notebook that was found in an old farmhouse. Its owner wrote down recipes, the weather and"
    " the news of the valley, in plain words, for more than forty years.\n\n"
)
PROMPTS = (
    "The river had risen in the night, and by morning the road to the village",
    "To make onion soup,",
    "The first snow of the winter fell on the day that the new schoolteacher arrived, and",
    "Bees",
)
PAGE_SIZE = 16
BUDGET = 32


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


@dataclass(eq=False)
class Request:
    prompt: Sequence[int]
    count: int
    """How many tokens to generate."""
    arrival: int = 0
    """The step at which the request arrives."""
    generated: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    cached: int = 0
    """How many tokens have their keys and values in `pages`."""

    def pending(self) -> list[int]:
        """The tokens that the model has yet to see: the rest of the prompt, or the last generated token."""
        return [*self.prompt, *self.generated][self.cached :]

    def prefix(self, page: int) -> tuple[int, ...]:
        """The tokens that a page of the prompt depends on: its own, and all before them."""
        return tuple(self.prompt[: (page + 1) * PAGE_SIZE])


class PagedCache:
    """Each layer has one pool of pages for all the requests. A page is free when no request uses it."""

    def __init__(self, pages: int) -> None:
        self.size, self.free = pages, list(range(pages))
        self.users: Counter[int] = Counter()
        self.page_of_prefix: dict[tuple[int, ...], int] = {}
        self.pools: dict[torch.nn.Module, Tensor] = {}

    def admit(self, request: Request) -> bool:
        """Gives the request all the pages that it will need, if there are enough. It shares those of a known prefix."""
        # The prompt's last token always runs, because its logits are needed.
        prefixes = [request.prefix(page) for page in range((len(request.prompt) - 1) // PAGE_SIZE)]
        shared = [self.page_of_prefix[x] for x in itertools.takewhile(self.page_of_prefix.__contains__, prefixes)]
        needed = pages_for(len(request.prompt) + request.count - 1) - len(shared)
        if needed > len(self.free):
            return False
        request.pages, request.cached = shared + [self.free.pop() for _ in range(needed)], len(shared) * PAGE_SIZE
        self.users.update(request.pages)
        # These pages can be shared before they are written. Prompts run in the order of their admission, and in each
        # layer a step writes all its keys before it reads any.
        for page in range(len(shared), len(request.prompt) // PAGE_SIZE):
            self.page_of_prefix.setdefault(request.prefix(page), request.pages[page])
        return True

    def release(self, request: Request) -> None:
        self.users.subtract(request.pages)
        self.free += [page for page in request.pages if not self.users[page]]
        self.page_of_prefix = {prefix: page for prefix, page in self.page_of_prefix.items() if self.users[page]}

    def extend(self, chunks: dict[Request, list[int]], device: torch.device) -> Tensor:
        """Describes the next step, which appends a chunk of tokens to each request. Returns their positions."""
        places = [(x, x.cached + i) for x, chunk in chunks.items() for i in range(len(chunk))]
        for request, chunk in chunks.items():
            request.cached += len(chunk)
        width, integers = max(len(x.pages) for x in chunks), {"dtype": torch.int32, "device": device}
        self.table = torch.tensor([x.pages + [-1] * (width - len(x.pages)) for x in chunks], **integers)
        self.lengths = torch.tensor([x.cached for x in chunks], **integers)
        self.cu_seq_q = torch.tensor([0, *itertools.accumulate(map(len, chunks.values()))], **integers)
        self.slots = torch.tensor([x.pages[i // PAGE_SIZE] * PAGE_SIZE + i % PAGE_SIZE for x, i in places]).to(device)
        return torch.tensor([position for _, position in places], device=device)

    def attend(self, layer: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """Writes the step's keys and values to the cache, and runs attention. Shapes are (tokens, heads, dim)."""
        new = torch.cat([key, value], -1)  # K and V side by side.
        if layer not in self.pools:
            self.pools[layer] = new.new_empty(self.size, PAGE_SIZE, *new.shape[1:])
        self.pools[layer].flatten(0, 1)[self.slots] = new
        keys, values = self.pools[layer].split([key.shape[-1], value.shape[-1]], -1)
        return softfuse.paged_attention(
            query, keys, values, self.table, self.lengths, cu_seq_q=self.cu_seq_q, **options
        )


def schedule(requests: Sequence[Request], cache: PagedCache, budget: int) -> Iterator[dict[Request, list[int]]]:
    """Yields each step's tokens, by request. The oldest requests go first, and so decodes go before prompts."""
    waiting, running = deque(sorted(requests, key=lambda request: request.arrival)), list[Request]()
    for step in itertools.count():
        while waiting and waiting[0].arrival <= step and cache.admit(waiting[0]):
            running.append(waiting.popleft())
        if not running and not waiting:
            return
        if not running and waiting[0].arrival <= step:
            raise ValueError(f"pages is {cache.size}, which is too few for a prompt and the tokens that follow it")
        chunks, left = {}, budget
        for request in running:
            if left:
                chunks[request] = request.pending()[:left]
                left -= len(chunks[request])
        if chunks:
            yield chunks
        for request in [x for x in running if len(x.generated) == x.count]:
            running.remove(request)
            cache.release(request)


@torch.no_grad()
def serve(
    model: Any, requests: Sequence[Request], budget: int = BUDGET, pages: int | None = None, **settings: Any
) -> list[list[int]]:
    """Fills in each request's `generated`, and returns for each step how many tokens each of its requests ran.

    By default there are enough pages for all the requests at once. `settings` go to `softfuse.sample`, and the default
    is greedy.
    """
    if budget < 1 or not all(request.prompt and request.count > 0 for request in requests):
        raise ValueError("budget, and each request's count and prompt length, must be 1 or more")
    cache = PagedCache(sum(pages_for(len(x.prompt) + x.count) for x in requests) if pages is None else pages)

    def layer(module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, _: None, **given: Any) -> Any:
        names = {"scale": "scaling", "window": "sliding_window", "softcap": "softcap", "sinks": "s_aux"}
        packed = (x[0].transpose(0, 1) for x in (query, key, value))
        return cache.attend(module, *packed, **{ours: given.get(name) for ours, name in names.items()})[None], None

    stock, steps = model.config._attn_implementation, []
    AttentionInterface.register("softfuse-pages", layer)
    model.set_attn_implementation("softfuse-pages")
    try:
        for chunks in schedule(requests, cache, budget):
            tokens = torch.tensor([list(itertools.chain(*chunks.values()))], device=model.device)
            positions, last = cache.extend(chunks, model.device), cache.cu_seq_q[1:].long() - 1
            logits = model(tokens, position_ids=positions[None], use_cache=False, logits_to_keep=last).logits[0]
            sampled = softfuse.sample(logits, position=positions[last], **{"temperature": 0.0} | settings).tokens
            for request, token in zip(chunks, sampled.tolist(), strict=True):
                if not request.pending():  # Otherwise the chunk ended inside the prompt.
                    request.generated.append(token)
            steps.append([len(chunk) for chunk in chunks.values()])
    finally:
        model.set_attn_implementation(stock)
    return steps


def generate(model: Any, prompts: Sequence[Sequence[int]], count: int, **settings: Any) -> list[list[int]]:
    """Generates `count` tokens after each prompt. `settings` go to `serve`."""
    requests = [Request(prompt, count) for prompt in prompts]
    serve(model, requests, **settings)
    return [request.generated for request in requests]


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
    parser.add_argument("--prefix", help="text to put before every prompt; the default prompts have one of their own")
    parser.add_argument("--budget", type=int, default=BUDGET, help="the most tokens in one step")
    parser.add_argument("--interval", type=int, default=3, help="steps between the arrivals of two prompts")
    parser.add_argument("--pages", type=int, help=f"pages of {PAGE_SIZE} tokens; a prompt waits until enough are free")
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
    for name, least in (("tokens", 1), ("budget", 1), ("interval", 0)):
        if getattr(options, name) < least:
            parser.error(f"--{name} must be {least} or more, not {getattr(options, name)}")
    try:
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=getattr(torch, options.dtype))
    except (OSError, ValueError) as error:
        parser.error(f"--model {options.model} cannot be loaded: {str(error).splitlines()[0]}")
    prefix = PREFIX if options.prefix is None and options.prompts is PROMPTS else options.prefix or ""
    prompts = [tokenizer(prefix + text).input_ids for text in options.prompts]
    max_positions = getattr(model.config, "max_position_embeddings", sys.maxsize)
    if not all(0 < len(prompt) <= max_positions - options.tokens for prompt in prompts):
        parser.error(f"a PROMPT must not be empty, and with --tokens must fit the model's {max_positions} positions")
    needed = pages_for(max(map(len, prompts)) + options.tokens - 1)
    if options.pages is not None and options.pages < needed:
        parser.error(f"--pages must be {needed} or more to hold the longest prompt and --tokens, not {options.pages}")

    model = model.to("cuda" if torch.cuda.is_available() else "cpu").eval()
    probe = torch.empty(1, 16, dtype=model.dtype, device=model.device)
    print(f"{options.model} on {model.device}, backend {softfuse.explain('attention', probe, probe, probe).backend}")
    requests = [Request(prompt, options.tokens, i * options.interval) for i, prompt in enumerate(prompts)]
    steps = serve(model, requests, options.budget, options.pages, **settings)
    print("Tokens in each step, by request:", *("+".join(map(str, step)) for step in steps))
    saved = sum(len(prompt) + options.tokens - 1 for prompt in prompts) - sum(map(sum, steps))
    print(f"Shared pages saved {saved} of the prompts' {sum(map(len, prompts))} tokens.")
    agree = True
    for text, request in zip(options.prompts, requests, strict=True):
        print(f"\n{text}{tokenizer.decode(request.generated)}")
        if options.temperature == 0:
            same = request.generated == generate_by_stock(model, request.prompt, options.tokens)
            print(f"[{'the same as' if same else 'DIFFERENT from'} the stock model]")
            agree &= same
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())

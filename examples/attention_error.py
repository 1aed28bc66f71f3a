"""The error of softfuse's attention, and of cuDNN's, on a language model's real queries, keys and values.

    pip install transformers
    python examples/attention_error.py                 # downloads HuggingFaceTB/SmolLM2-135M (Apache 2.0)
    python examples/attention_error.py --layers 0 15 29 --heads 1 --save qkv.pt    # ... and keeps a small part
    python examples/attention_error.py --load qkv.pt   # on a host with no network; needs no transformers

Real scores are a harder input than random ones: they spread far wider, and a few keys take most of the weight. Every
layer is run as plain causal attention, with a random upstream gradient. Without a GPU, torch's own attention stands in
for cuDNN. The exit status is 1 if an error of softfuse's is more than 1.5 times the other's.
"""

import argparse
import contextlib
import math
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import softfuse
from softfuse.lab import accuracy

MODEL = "HuggingFaceTB/SmolLM2-135M"
TEXT = Path(__file__).parents[1] / "docs" / "architecture.md"
TOKENS = 1024
RESULTS = ("output", "query grad", "key grad", "value grad")
ALLOWED_RATIO = 1.5

Layer = tuple[Tensor, Tensor, Tensor, float]
"""A layer's query, key and value, each (1, heads, tokens, dim) in bfloat16, and the scale of its scores."""


def capture(model: Any, tokens: Tensor) -> list[Layer]:
    """Runs a transformers model, and returns what each layer passes to attention. That is after any RoPE."""
    from transformers import AttentionInterface

    layers, sdpa = [], AttentionInterface()["sdpa"]

    def recording(module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Any:
        scale = options.get("scaling") or query.shape[-1] ** -0.5
        layers.append((*(x.bfloat16().contiguous() for x in (query, key, value)), float(scale)))
        return sdpa(module, query, key, value, *args, **options)

    AttentionInterface.register("recording", recording)
    model.set_attn_implementation("recording")
    with torch.no_grad():
        model(tokens, use_cache=False)
    if not layers:
        raise ValueError("its attention does not go through transformers' AttentionInterface")
    return layers


def hardest_heads(layer: Layer, count: int) -> Layer:
    """Keeps the `count` KV heads in which the scores of one query spread widest, with all their query heads."""
    query, key, value, scale = layer
    query = query.unflatten(1, (key.shape[1], -1))
    scores = query.float() @ key[:, :, None].float().mT
    hidden = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    spread = scores.masked_fill(hidden, -math.inf).amax(-1) - scores.masked_fill(hidden, math.inf).amin(-1)
    heads = spread.amax((0, 2, 3)).argsort(descending=True)[:count]
    return query[:, heads].flatten(1, 2), key[:, heads], value[:, heads], scale


def run_model(name: str, text: Path, numbers: Sequence[int] | None, heads: int | None) -> dict[str, Layer]:
    from transformers import AutoModel, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(name)(text.read_text("utf-8"), truncation=True, max_length=TOKENS).input_ids
    if len(tokens) < 2:
        raise ValueError(f"--text {text} has fewer than two tokens")
    layers = capture(AutoModel.from_pretrained(name, dtype=torch.float32), torch.tensor([tokens]))
    if not all(0 <= number < len(layers) for number in numbers or ()):
        raise ValueError(f"--layers must be from 0 to {len(layers) - 1}")
    return {
        f"{Path(name).name} layer {number}": hardest_heads(layers[number], heads) if heads else layers[number]
        for number in numbers or range(len(layers))
    }


def load(file: Path) -> dict[str, Layer]:
    layers = torch.load(file, weights_only=True)
    if not isinstance(layers, dict) or not layers:
        raise ValueError("it holds no layers")
    for name, layer in layers.items():
        if not isinstance(layer, tuple) or list(map(type, layer)) != [Tensor, Tensor, Tensor, float]:
            raise ValueError(f"{name!r} is not a query, a key, a value and a scale")
        softfuse.explain(softfuse.attention, *layer[:3], enable_gqa=True)  # This checks the shapes.
    return layers


def errors(layer: Layer, dtype: torch.dtype, device: str) -> tuple[str, list[float], list[float]]:
    """softfuse's backend, and its errors and torch's in each of `RESULTS`: the norm of the difference over the norm."""
    inputs, scale = [x.to(device, dtype) for x in layer[:3]], layer[3]
    shape, tokens = (*inputs[0].shape[:-1], inputs[2].shape[-1]), inputs[0].shape[-2]
    upstream = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)

    def results(attend: Callable[..., Tensor], tensors: Sequence[Tensor], **options: Any) -> list[Tensor]:
        leaves = [x.detach().requires_grad_() for x in tensors]
        output = attend(*leaves, **options)
        return [output.detach(), *torch.autograd.grad(output, leaves, upstream.to(output.dtype))]

    causal = torch.ones(tokens, tokens, dtype=torch.bool, device=device).tril()
    exact = results(lambda *xs: accuracy.attention(*xs, causal, scale)[0], [x.double() for x in inputs])
    options = {"is_causal": True, "scale": scale, "enable_gqa": inputs[0].shape[1] != inputs[1].shape[1]}
    ours = results(softfuse.attention, inputs, **options)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION) if device == "cuda" else contextlib.nullcontext():
        theirs = results(torch.nn.functional.scaled_dot_product_attention, inputs, **options)
    backend = softfuse.explain(softfuse.attention, *inputs, **options).backend
    return backend, list(map(accuracy.norm_error, ours, exact)), list(map(accuracy.norm_error, theirs, exact))


def report(layers: dict[str, Layer], device: str) -> bool:
    """Prints every error and the worst ratios, and returns whether all are within `ALLOWED_RATIO`."""
    peer, width, passed = "cuDNN" if device == "cuda" else "torch", max(map(len, layers)), True
    for dtype in (torch.bfloat16, torch.float16):
        print(f"\n{dtype}: error against float64, softfuse / {peer}")
        print(f"{'':<{width}}  {'backend':<9}", *(f"{result:>20}" for result in RESULTS))
        ratios = {}
        for name, layer in layers.items():
            backend, ours, theirs = errors(layer, dtype, device)
            pairs = list(zip(ours, theirs, strict=True))
            print(f"{name:<{width}}  {backend:<9}", *(f"{f'{our:.2e} / {their:.2e}':>20}" for our, their in pairs))
            ratios[name] = [our / max(their, sys.float_info.min) if our < math.inf else our for our, their in pairs]
        for index, result in enumerate(RESULTS):
            ratio, name = max((each[index], name) for name, each in ratios.items())
            print(f"worst {result}: {ratio:.2f} times {peer}'s error, in {name}")
            passed &= ratio <= ALLOWED_RATIO
    return passed


def path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", help=f"a name on the Hugging Face hub, or a folder; default: {MODEL}")
    add("--text", type=path, metavar="FILE", help=f"its first {TOKENS} tokens are used; default: docs/{TEXT.name}")
    add("--layers", type=int, nargs="+", metavar="N", help="the layers to keep, counted from 0; default: all")
    add("--heads", type=int, metavar="N", help="keep the N KV heads of a layer whose scores spread widest")
    add("--save", type=path, metavar="FILE", help="write the queries, keys and values to a new file")
    add("--load", type=path, metavar="FILE", help="read them from a file, and run no model")
    options = parser.parse_args()
    if options.load and any(value is not None for name, value in vars(options).items() if name != "load"):
        parser.error("--load runs no model, so it goes with no other option")
    if options.heads is not None and options.heads < 1:
        parser.error(f"--heads must be at least 1, not {options.heads}")
    if options.save and options.save.exists():
        parser.error(f"--save {options.save} exists already")
    model, text = options.model or MODEL, options.text or TEXT
    try:
        layers = load(options.load) if options.load else run_model(model, text, options.layers, options.heads)
        if options.save:
            with options.save.open("xb") as file:
                torch.save(layers, file)
    except (ImportError, OSError, LookupError, ValueError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        doing = f"--load {options.load} is not a file from --save" if options.load else f"cannot run or save {model}"
        parser.error(f"{doing}: {str(error).splitlines()[0] if str(error) else type(error).__name__}")
    return 0 if report(layers, "cuda" if torch.cuda.is_available() else "cpu") else 1


if __name__ == "__main__":
    sys.exit(main())

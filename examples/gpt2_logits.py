"""softfuse on a language model's real logits, checked against float64.

    pip install transformers
    python examples/gpt2_logits.py                     # downloads distilbert/distilgpt2 (Apache 2.0)
    python examples/gpt2_logits.py --save logits.pt    # ... and keeps its logits
    python examples/gpt2_logits.py --load logits.pt    # on a host with no network; needs no transformers

These logits are a harder input than random numbers: the vocabulary size, 50,257, is odd, so most rows do not start on
a 16-byte boundary, and the values lie far below zero.
"""

import argparse
import os
import pickle
import sys
from pathlib import Path

import torch
from torch import Tensor

import softfuse
from softfuse.lab import accuracy

MODEL = "distilbert/distilgpt2"
TEXTS = (
    "The river had risen in the night, and by morning the road to the village was under water.",
    "To make the soup, cut two onions into thin slices and cook them slowly in butter until they turn brown.",
)
LENGTH = 16
ALLOWED_ERROR = {torch.float32: 2e-5, torch.bfloat16: 2**-8 + 2e-5, torch.float16: 2**-11 + 2e-5}
"""The relative error of rounding the result once, plus that of rounding `x - max` in float32 before the exponential."""


def run_model() -> dict[str, Tensor]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = torch.tensor([tokenizer(text).input_ids[:LENGTH] for text in TEXTS])
    with torch.no_grad():
        return {"tokens": tokens, "logits": AutoModelForCausalLM.from_pretrained(MODEL)(tokens).logits}


def report(logits: Tensor, tokens: Tensor) -> bool:
    """Prints each operation's error against float64, and returns whether all are within `ALLOWED_ERROR`."""
    print(f"logits {tuple(logits.shape)} on {logits.device}, from {logits.min():.1f} to {logits.max():.1f}\n")
    # Each position predicts the next token. Slicing off the last one makes a strided view, which is not copied.
    print(softfuse.explain(softfuse.log_softmax, logits[:, :-1]))
    chosen = softfuse.log_softmax(logits[:, :-1]).gather(-1, tokens[:, 1:, None])
    print(f"\nperplexity {chosen.mean().neg().exp():.2f}\n\nlargest relative error against float64")

    passed = True
    for dtype, allowed in ALLOWED_ERROR.items():
        x = logits.to(dtype)[:, :-1]
        for operation in (softfuse.softmax, softfuse.log_softmax, softfuse.logsumexp, softfuse.rms_softmax):
            name = operation.__name__
            error = accuracy.error(name, operation(x), accuracy.formula(name, x))
            verdict = "ok" if error <= allowed else "WRONG"
            print(f"  {name:<12} {dtype!s:<15} {softfuse.explain(operation, x).backend:<10} {error:.1e}  {verdict}")
            passed &= error <= allowed
    return passed


def path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    files = parser.add_mutually_exclusive_group()
    files.add_argument("--save", type=path, metavar="FILE", help="write the logits to a new file")
    files.add_argument("--load", type=path, metavar="FILE", help="read saved logits, and run no model")
    options = parser.parse_args()
    if options.save and options.save.exists():
        parser.error(f"--save {options.save} exists already")
    try:
        data = torch.load(options.load, weights_only=True) if options.load else run_model()
        logits, tokens = data["logits"], data["tokens"]
        if options.save:
            with options.save.open("xb") as file:
                torch.save(data, file)
    except (ImportError, OSError, LookupError, TypeError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        doing = f"--load {options.load} is not a file from --save" if options.load else f"cannot run or save {MODEL}"
        parser.error(f"{doing}: {str(error).splitlines()[0] if str(error) else type(error).__name__}")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    with softfuse.use_backend(device):
        return 0 if report(logits.to(device), tokens.to(device)) else 1


if __name__ == "__main__":
    sys.exit(main())

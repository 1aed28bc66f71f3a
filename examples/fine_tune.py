"""Fine-tunes a language model twice, with its stock loss and with `linear_cross_entropy`, and compares the curves.

    pip install transformers
    python examples/fine_tune.py                   # downloads HuggingFaceTB/SmolLM2-135M-Instruct (Apache 2.0)
    python examples/fine_tune.py --model FOLDER    # a saved model and its tokenizer, on a host with no network

Both runs start from the same weights and see the same batches. The text is the language reference that ships with
Python. As in supervised fine-tuning, each sequence starts with a prompt whose tokens the loss ignores. A GPU trains
under bfloat16 autocast, and a CPU in float32. The exit status is 1 if the losses differ at any step by more than 0.03
in bfloat16, or 0.001 in float32.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import softfuse

MODEL, IGNORED = "HuggingFaceTB/SmolLM2-135M-Instruct", -100
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 3e-2}
"""In nats. Under autocast the stock loss rounds its logits to bfloat16, and the fused one does not."""

Loss = Callable[[PreTrainedModel, Tensor, Tensor], Tensor]


def stock_loss(model: PreTrainedModel, tokens: Tensor, labels: Tensor) -> Tensor:
    return model(tokens, labels=labels, use_cache=False).loss


def fused_loss(model: PreTrainedModel, tokens: Tensor, labels: Tensor) -> Tensor:
    return softfuse.linear_cross_entropy(**head_arguments(model, tokens, labels))


def head_arguments(model: PreTrainedModel, tokens: Tensor, labels: Tensor) -> dict[str, Any]:
    """Runs the model without its head. Each position predicts the next token."""
    hidden, head = model.base_model(tokens, use_cache=False).last_hidden_state, model.get_output_embeddings()
    return {"input": hidden[:, :-1], "linear_weight": head.weight, "target": labels[:, 1:], "linear_bias": head.bias}


def draw_batches(text: Tensor, steps: int, batch: int, length: int) -> tuple[Tensor, Tensor]:
    """Tokens and labels, each (steps, batch, length). A prompt takes from a quarter to three quarters of a sequence."""
    generator, positions = torch.Generator().manual_seed(0), torch.arange(length)
    tokens = text[torch.randint(len(text) - length, (steps, batch, 1), generator=generator) + positions]
    prompts = torch.randint(length // 4, 3 * length // 4, (steps, batch, 1), generator=generator)
    return tokens, tokens.masked_fill(positions < prompts, IGNORED)


def train(name: str, loss_of: Loss, model: PreTrainedModel, tokens: Tensor, labels: Tensor, rate: float) -> Tensor:
    """Returns the loss at each step."""
    torch.manual_seed(0)  # Both runs must draw the same dropout.
    optimiser, losses, seconds = torch.optim.AdamW(model.parameters(), rate, fused=True), [], []
    if tokens.is_cuda:
        torch.cuda.reset_peak_memory_stats()
    for batch in zip(tokens, labels, strict=True):
        start = time.perf_counter()
        with autocast(tokens):
            loss = loss_of(model, *batch)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())  # This waits for the GPU.
        seconds.append(time.perf_counter() - start)
    if tokens.is_cuda:
        step, peak = 1e3 * statistics.median(seconds), torch.cuda.max_memory_allocated() / 2**30
        print(f"{name}: {step:.1f} ms for the median step, {peak:.2f} GiB at the peak")
    return torch.tensor(losses)


def autocast(tokens: Tensor) -> torch.autocast:
    return torch.autocast(tokens.device.type, torch.bfloat16, enabled=tokens.is_cuda)


def main() -> int:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=os.path.expanduser, default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=16 if on_gpu else 2, help="sequences in a step")
    parser.add_argument("--length", type=int, default=512 if on_gpu else 64, help="tokens in a sequence")
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    options = parser.parse_args()
    if min(options.steps, options.batch) < 1 or options.length < 4 or not options.learning_rate > 0:
        parser.error("--steps, --batch and --learning-rate must be positive, and --length at least 4")
    try:
        text = AutoTokenizer.from_pretrained(options.model)("\n".join(topics.values()), verbose=False).input_ids
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    except (OSError, ValueError) as error:
        parser.error(f"cannot load {options.model}: {str(error).splitlines()[0]}")
    if options.length > (longest := min(len(text) - 1, getattr(model.config, "max_position_embeddings", len(text)))):
        parser.error(f"--length must be at most {longest}")

    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    batches = draw_batches(torch.tensor(text), options.steps, options.batch, options.length)
    tokens, labels = (each.to(device) for each in batches)
    initial = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model.to(device).train()
    sizes = f"{options.steps} steps of {options.batch} × {options.length} tokens"
    print(f"{options.model} on {torch.cuda.get_device_name() if on_gpu else 'a CPU'}, in {dtype}")
    print(f"{sizes}, {(labels == IGNORED).float().mean():.0%} of them in prompts\n")
    with autocast(tokens):
        print(
            softfuse.explain(softfuse.linear_cross_entropy, **head_arguments(model, tokens[0], labels[0])), end="\n\n"
        )

    curves = []
    for name, loss_of in {"stock": stock_loss, "softfuse": fused_loss}.items():
        model.load_state_dict(initial)
        curves.append(train(name, loss_of, model, tokens, labels, options.learning_rate))
    print("step     stock  softfuse  difference")
    for step, (stock, fused) in enumerate(zip(*curves, strict=True)):
        print(f"{step:4} {stock:9.5f} {fused:9.5f} {fused - stock:11.1e}")
    largest = (curves[1] - curves[0]).abs().max().item()
    passed = largest <= TOLERANCE[dtype]
    print(f"\nlargest difference {largest:.1e}, {'within' if passed else 'BEYOND'} the tolerance of {TOLERANCE[dtype]}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())

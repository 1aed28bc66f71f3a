"""Times attention on inputs that need the safe pass of the Hopper kernels, beside ordinary ones.

    python examples/attention_repair.py

A CPU has no safe pass. It times the reference on a small input, which only shows that the script works.
"""

import argparse
from functools import partial

import torch
from torch import Tensor

import softfuse
from softfuse.lab import timing


def cases(shape: list[int], device: torch.device) -> dict[str, list[Tensor]]:
    query, key, value = torch.randn(3, *shape, dtype=torch.bfloat16, device=device)
    one_query, last_value = query.clone(), value.clone()
    one_query[:, 0, -1] = 100 * key[:, 0, shape[2] // 2]
    last_value[:, :, -1] = torch.nan
    return {
        "ordinary": [query, key, value],
        "one query of each sequence overflows": [one_query, key, value],
        "the last value of each head is NaN": [query, key, last_value],
        "every tile overflows": [query * 300, key, value],
        "every score is huge": [query * 1e5, key, value],
    }


def step(tensors: list[Tensor], grad: Tensor | None) -> object:
    leaves = [x.detach().requires_grad_(grad is not None) for x in tensors]
    output = softfuse.attention(*leaves, is_causal=True)
    return output if grad is None else torch.autograd.grad(output, leaves, grad)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    default = [4, 16, 4096, 128] if device.type == "cuda" else [1, 2, 128, 64]
    parser.add_argument("--shape", nargs=4, type=int, default=default, help="batch, heads, tokens and dim")
    shape = parser.parse_args().shape
    inputs = cases(shape, device)
    print(softfuse.explain(softfuse.attention, *inputs["ordinary"], is_causal=True))
    for title, grad in (("forward", None), ("forward + backward", torch.randn_like(inputs["ordinary"][0]))):
        times = timing.device_times({name: partial(step, tensors, grad) for name, tensors in inputs.items()}, device)
        print(title)
        for name, time in times.items():
            print(f"  {name:<38} {time:9,.0f} µs  {time / times['ordinary']:.2f}×")


if __name__ == "__main__":
    main()

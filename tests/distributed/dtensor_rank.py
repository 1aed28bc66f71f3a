"""One rank of the DTensor test: every operation on DTensors gives the results and gradients of whole tensors."""

import datetime
import os
import re
import sys

import torch
import torch.distributed as dist
from support import release
from support.calls import EXAMPLES, assert_agree, attend
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh

import softfuse

RANK, STORE = int(sys.argv[1]), sys.argv[2]


def gradients(results, leaves):
    loss = sum(each.sin().sum() for each in results if each.requires_grad)
    return torch.autograd.grad(loss, leaves, allow_unused=True) if torch.is_tensor(loss) else ()


def check(example, dim, label):
    """Every tensor that has `dim` is sharded along it."""
    torch.manual_seed(0)
    whole = example.inputs()
    parts = [
        distribute_tensor(x, MESH, [Shard(dim) if dim < x.dim() and x.shape[dim] > 1 else Replicate()]) for x in whole
    ]
    leaves = [[x.requires_grad_() for x in each if x.is_floating_point()] for each in (parts, whole)]
    found, exact = example.results(*parts), example.exact(*whole)
    assert all(isinstance(each, DTensor) for each in found), label
    found, exact = ([*each, *gradients(each, own)] for each, own in zip((found, exact), leaves, strict=True))
    assert_agree([x.full_tensor() for x in found if x is not None], [x for x in exact if x is not None], label)


def several_tokens():
    x, tokens = torch.randn(4, 30).requires_grad_(), torch.tensor([[3, 3, 9], [-100] * 3, [0, -100, 0], [29, 1, 2]])
    parts = [distribute_tensor(each, MESH, [Shard(0)]) for each in (x, tokens)]
    found, whole = (softfuse.token_logprobs(*each, ignore_index=-100) for each in (parts, (x, tokens)))
    found, whole = [*found, *gradients(found, parts[:1])], [*whole, *gradients(whole, [x])]
    assert_agree([each.full_tensor() for each in found], whole, "several tokens")


def random_calls():
    query, key, value = (distribute_tensor(x, MESH, [Shard(0)]) for x in EXAMPLES["attention"].inputs())
    dropped = attend(query, key, torch.ones_like(value), dropout_p=0.5, softcap=5.0).full_tensor()
    assert 0.8 < dropped.mean() < 1.2
    assert dropped.std() > 0.1
    logits = distribute_tensor(torch.zeros(400, 4), MESH, [Shard(0)])
    assert softfuse.sample(logits).tokens.full_tensor().bincount().min() > 50


if __name__ == "__main__":
    dist.init_process_group("gloo", f"file://{STORE}", datetime.timedelta(seconds=120), 2, RANK)
    MESH = init_device_mesh("cpu", (2,))
    for name, example in EXAMPLES.items():
        for dim in range(4):
            try:
                check(example, dim, f"{name}, sharded along dim {dim}")
            except RuntimeError as error:
                # An older DTensor refuses some views and gathers across a sharded dim that is not the first. The
                # tokens of a call with boundaries end up in such a dim.
                is_known = (dim or "varlen" in name or "boundaries" in name) and release(torch.__version__) < (2, 13)
                if not (is_known and re.search("flatten|MaskBuffer", str(error))):
                    raise
    several_tokens()
    random_calls()
    dist.destroy_process_group()
    print("all passed", flush=True)
    os._exit(0)  # Gloo's threads can abort Python as it shuts down.

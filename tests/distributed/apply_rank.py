"""One rank of a transformers model under `softfuse.hf.apply`, with FSDP2 or DDP.

Each rank trains on its own batch. The oracle is the stock model in one process, in float64, on all the batches.
"""

import copy
import datetime
import os
import sys
import warnings
from functools import partial

import torch
import torch.distributed as dist
from data_parallel import assert_near, fsdp
from hf.inputs import tokens
from hf.models import tiny
from hf.observing import fused_heads
from torch.distributed.fsdp import MixedPrecisionPolicy

import softfuse

RANK, SIZE = map(int, sys.argv[1:3])
STORE, BACKEND, DEVICE = sys.argv[3:6]
LAYERS = ["model.layers.0", "model.layers.1"]


def train(wrap, applies_first, is_fused=True, is_tied=False, allowed=1e-4):
    torch.manual_seed(0)
    model = tiny(implementation="sdpa", tie_word_embeddings=is_tied, num_hidden_layers=2).to(DEVICE)
    oracle = copy.deepcopy(model).double()
    report = softfuse.hf.apply(model) if applies_first else None
    wrapped = wrap(model)
    report = report or softfuse.hf.apply(wrapped)
    assert report.loss == is_fused, report
    optimisers = [torch.optim.SGD(each.parameters(), 0.1) for each in (wrapped, oracle)]
    for step in range(2):
        batches = tokens(SIZE, 2, 9, seed=step).to(DEVICE)
        exact = torch.stack([oracle(ids, labels=ids).loss for ids in batches])
        with fused_heads() as fused, softfuse.use_backend(torch.device(DEVICE).type):
            output = wrapped(batches[RANK], labels=batches[RANK])
            output.loss.backward()
        assert (len(fused), output.logits is None, report.loss) == (is_fused,) * 3
        exact.mean().backward()
        assert_near(output.loss, exact[RANK], allowed, f"the loss at step {step}")
        for (name, parameter), truth in zip(model.named_parameters(), oracle.parameters(), strict=True):
            assert_near(parameter.grad, truth.grad, allowed, f"the gradient of {name} at step {step}")
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()


if __name__ == "__main__":
    dist.init_process_group(BACKEND, f"file://{STORE}", datetime.timedelta(seconds=120), SIZE, RANK)
    warnings.filterwarnings("ignore", "softfuse.hf.apply.*sharded")
    mixed = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for applies_first in (True, False):
        train(partial(fsdp, DEVICE, LAYERS), applies_first)
        train(partial(fsdp, DEVICE, LAYERS, reshard_after_forward=True), applies_first, is_tied=True)
        train(partial(fsdp, DEVICE, LAYERS, mp_policy=mixed), applies_first, allowed=6e-2)
        train(partial(fsdp, DEVICE, [*LAYERS, "lm_head"]), applies_first, is_fused=False)
        train(torch.nn.parallel.DistributedDataParallel, applies_first, is_tied=True)
    dist.destroy_process_group()
    print("all passed", flush=True)
    os._exit(0)  # Gloo's threads can abort Python as it shuts down.

"""Trains an output layer whose vocabulary is split across processes, and checks it against the unsharded loss.

    torchrun --nproc-per-node 2 examples/sharded_vocabulary.py

With a GPU for each process it uses NCCL. Otherwise it uses gloo, on a shared GPU or on the CPU.
"""

import os
import sys

import torch
import torch.distributed as dist

import softfuse

VOCABULARY, HIDDEN, TOKENS, STEPS = 50257, 32, 64, 3
SMOOTHING, LEARNING_RATE = 0.1, 4.0


def main() -> int:
    if "LOCAL_RANK" not in os.environ:
        sys.exit(f"start this with torchrun --nproc-per-node 2 {sys.argv[0]}")
    gpus = torch.cuda.device_count()
    device = torch.device(f"cuda:{int(os.environ['LOCAL_RANK']) % gpus}" if gpus else "cpu")
    if gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    rank, size = dist.get_rank(), dist.get_world_size()

    # Every rank has the same hidden states and labels. 50,257 is odd, so the slices are uneven.
    torch.manual_seed(0)
    hidden, labels = torch.randn(TOKENS, HIDDEN).to(device), torch.randint(VOCABULARY, (TOKENS,)).to(device)
    whole = (0.1 * torch.randn(VOCABULARY, HIDDEN)).to(device).requires_grad_()
    shard = whole.detach().tensor_split(size)[rank].clone().requires_grad_()
    optimiser = torch.optim.SGD([shard, whole], LEARNING_RATE)

    for step in range(STEPS):
        optimiser.zero_grad()
        loss = softfuse.cross_entropy(hidden @ shard.T, labels, label_smoothing=SMOOTHING, group=dist.group.WORLD)
        loss.backward()  # No collective is needed here. Earlier layers would need `hidden`'s gradient all-reduced.

        expected = torch.nn.functional.cross_entropy(hidden @ whole.T, labels, label_smoothing=SMOOTHING)
        expected.backward()
        torch.testing.assert_close(loss, expected)
        torch.testing.assert_close(shard.grad, whole.grad.tensor_split(size)[rank], rtol=1e-4, atol=1e-7)
        optimiser.step()
        if rank == 0:
            print(f"step {step}: loss {loss.item():.4f} on {size} ranks, equal to the unsharded loss and gradient")
    dist.destroy_process_group()
    return 0


if __name__ == "__main__":
    sys.exit(main())

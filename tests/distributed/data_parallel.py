"""DDP and FSDP2 around models that end in the LM head, for lm_head_rank.py.

Each rank trains on its own batch. The oracle is the same model in one process, in float64, on all the batches.
"""

import contextlib
import copy
from functools import cache, partial
from unittest import mock

import torch
import torch.distributed as dist
from support.lm_head import exact_linear_loss
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh

import softfuse

CLASSES, FEATURES, STEPS, LEARNING_RATE = 131, 40, 3, 0.5


class Model(nn.Module):
    """Its head is the function on the embedding's weight, or else the module."""

    def __init__(self, is_tied, bias):
        super().__init__()
        self.embedding = nn.Embedding(CLASSES, FEATURES)
        self.body = nn.Sequential(nn.Linear(FEATURES, FEATURES), nn.Tanh())
        self.head = None if is_tied else softfuse.nn.LinearCrossEntropyLoss(FEATURES, CLASSES, bias=bias)

    def forward(self, tokens, target):
        hidden = self.body(self.embedding(tokens))
        if self.head:
            return self.head(hidden, target)
        return softfuse.linear_cross_entropy(hidden, self.embedding.weight, target)

    def exact(self, tokens, target):
        head = self.head.linear if self.head else self.embedding
        hidden = self.body(self.embedding(tokens))
        return exact_linear_loss(hidden, head.weight, target, linear_bias=getattr(head, "bias", None))


@cache
def mesh_of(device):
    return init_device_mesh(torch.device(device).type, (dist.get_world_size(),))


def fsdp(device, units, model, **options):
    """Shards the named submodules, each on its own, and then what is left of the model."""
    for name in (*units, ""):
        fully_shard(model.get_submodule(name), mesh=mesh_of(device), **options)
    return model


def assert_near(found, exact, allowed, label):
    found = found.full_tensor() if isinstance(found, DTensor) else found
    error = ((found.double() - exact).norm() / exact.norm()).item()
    assert error <= allowed, f"{label}: relative error {error:.3g}"


@contextlib.contextmanager
def schedules():
    """Yields a set that receives the schedule of each call of the function, including those that the module makes."""
    found, function = set(), softfuse.linear_cross_entropy

    def spy(*arguments, **options):
        found.add(softfuse.explain(function, *arguments, **options).schedule)
        return function(*arguments, **options)

    with mock.patch("softfuse.linear_cross_entropy", spy), mock.patch("softfuse.nn.linear_cross_entropy", spy):
        yield found


def train(wrap, device, schedule, allowed=1e-5, is_tied=False, bias=False):
    """Compares the loss and every gradient at each step, and the parameters at the end.

    `schedule` is None where the module must take the loss from all the logits.
    """
    model, rank, size = Model(is_tied, bias).to(device), dist.get_rank(), dist.get_world_size()
    oracle, wrapped = copy.deepcopy(model).double(), wrap(model)
    optimisers = [torch.optim.SGD(each.parameters(), LEARNING_RATE, momentum=0.5) for each in (wrapped, oracle)]
    pairs = list(zip(model.named_parameters(), oracle.parameters(), strict=True))
    for step in range(STEPS):
        tokens, target = torch.randint(CLASSES, (2, size, 2, 9)).to(device)
        target[..., :3] = -100
        exact = torch.stack([oracle.exact(*batch) for batch in zip(tokens, target, strict=True)])
        with schedules() as ran:
            loss = wrapped(tokens[rank], target[rank])
        assert ran == {schedule} - {None}, ran
        loss.backward()
        exact.mean().backward()
        assert_near(loss, exact[rank], allowed, f"the loss at step {step}")
        for (name, parameter), truth in pairs:
            assert_near(parameter.grad, truth.grad, allowed, f"the gradient of {name} at step {step}")
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()
    for (name, parameter), truth in pairs:
        assert_near(parameter, truth, allowed, name)


def with_fsdp(device, schedule, allowed, bias, **options):
    for reshards in (True, False):
        options["reshard_after_forward"] = reshards
        train(partial(fsdp, device, ["body"], **options), device, schedule, allowed, is_tied=True)
        train(partial(fsdp, device, ["body", "head"], **options), device, schedule, allowed, bias=bias)


def in_float32(device):
    train(nn.parallel.DistributedDataParallel, device, "chunked", is_tied=True)
    train(nn.parallel.DistributedDataParallel, device, "chunked", bias=True)
    with_fsdp(device, "chunked", 1e-5, bias=True)
    # Only a call of `linear` gathers its weight, so the module must not read that weight directly.
    train(partial(fsdp, device, ["head.linear"]), device, None, bias=True)


def in_mixed_precision(device, schedule):
    """The whole model computes in bfloat16, which sets the tolerance."""
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    with_fsdp(device, schedule, 2e-2, bias=False, mp_policy=policy)

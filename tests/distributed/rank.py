"""One rank of test_shards.py. Every rank draws the same whole tensors, and compares its slice with float64."""

import contextlib
import datetime
import os
import sys
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from capturing import captured
from emulator import Emulator
from support import INF, NAN, assert_matches, exact_logprobs, exact_loss, logits
from support.lm_head import exact_linear_logprobs

import softfuse
from softfuse.cuda.runtime import RUNTIMES
from softfuse.ops.rows import shards

RANK, SIZE = map(int, sys.argv[1:3])
STORE, BACKEND, DEVICE, BUILDS = sys.argv[3:]


def sharded(function, sizes, dim=-1, **fixed):
    """Wraps `function` to take a whole tensor, pass on this rank's slice, and all-reduce the gradient."""

    def call(x, *args, **options):
        x.register_hook(summed) if x.requires_grad else None
        return function(x.split(sizes, dim)[RANK], *args, **options, **{"group": dist.group.WORLD} | fixed)

    return call


def summed(grad):
    grad = grad.float() if grad.itemsize == 2 else grad.clone()
    dist.all_reduce(grad)
    return grad.to(summed.dtype)


def check(function, oracle, sizes, x, *args, dim=-1, fixed=None, **options):
    summed.dtype = x.dtype
    assert_matches(sharded(function, sizes, dim, **fixed or {}), oracle, x, *args, dim=dim, slack=2, **options)


def draw(sizes, dtype=torch.float32, rows=9):
    x, ends = logits(rows, sum(sizes), dtype=dtype, device=DEVICE), torch.tensor(sizes).cumsum(0)
    tokens = torch.cat([ends - 1, ends, torch.randint(sum(sizes), (rows,))])[:rows].clamp(0, sum(sizes) - 1)
    return x, tokens.to(DEVICE)


@contextlib.contextmanager
def collectives():
    """Yields a list that receives the bytes that this rank sends in each collective."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        found = []
        yield found
    found += [4 * event.input_shapes[1][0] for event in profile.events() if event.name.startswith("c10d::")]


def any_split():
    # Each split shares some rank's width with an earlier one, so cached starts go stale.
    for sizes in ([64, 64, 64], [96, 64, 64], [64, 0, 96], [0, 64, 96], [64, 64, 64]):
        x, tokens = draw(sizes := sizes[:SIZE])
        weight, ignoring = torch.rand(sum(sizes)).add(0.1).to(DEVICE), tokens.where(tokens != tokens[-1], -100)
        check(softfuse.cross_entropy, exact_loss, sizes, x, ignoring)
        options = {"label_smoothing": 0.2, "z_loss": 1e-3, "softcap": 40.0, "reduction": "none"}
        check(softfuse.cross_entropy, exact_loss, sizes, x, ignoring, weight, **options)
        check(softfuse.token_logprobs, exact_logprobs, sizes, x, tokens, temperature=torch.rand(9).add(0.5).to(DEVICE))


def strides_that_differ_between_ranks():
    def loss(x, *args, **options):
        return softfuse.cross_entropy(x.contiguous() if RANK == 0 else x, *args, **options)

    x, tokens = draw(sizes := [64, 64, 64][:SIZE], rows=10)
    check(loss, exact_loss, sizes, x.view(2, 5, -1).transpose(1, 2), tokens.view(2, 5), dim=1, reduction="none")


def a_real_vocabulary():
    x, tokens = draw(sizes := [50257 - 16000 * (SIZE - 1), 16000, 16000][:SIZE], torch.bfloat16)
    check(softfuse.cross_entropy, exact_loss, sizes, x, tokens, label_smoothing=0.1)


def a_slice_of_minus_infinity_and_values_far_from_zero():
    x, tokens = draw(sizes := [64, 96, 64][:SIZE])
    check(softfuse.cross_entropy, exact_loss, sizes, x.mul(10) - 1e6, tokens, label_smoothing=0.1)
    x[:, :64] = -INF
    check(softfuse.token_logprobs, exact_logprobs, sizes, x, tokens.clamp(min=64))


def a_local_token_is_never_taken_for_the_ignored_one():
    x, tokens = draw(sizes := [128, 64, 64][:SIZE])
    for ignore_index, token in ((-100, 28), (5, 133), (5, 5), (-100, 126)):
        tokens[0] = token
        check(softfuse.cross_entropy, exact_loss, sizes, x, tokens, ignore_index=ignore_index)


def exact_with_ignored_tokens(x, tokens, **options):
    return exact_linear_logprobs(x, torch.eye(x.shape[-1], device=DEVICE), tokens, **options)[:2]


def ignored_and_several_tokens():
    for sizes, ignore_index in (([128, 64, 64], -100), ([0, 64, 96], 5)):
        x, tokens = draw(sizes := sizes[:SIZE])
        several = torch.stack([tokens, tokens.flip(0), tokens, tokens.roll(1), tokens * 0 + 28], 1)
        x[3], several[3], several[::2, 1] = NAN, ignore_index, ignore_index
        options = {"ignore_index": ignore_index, "softcap": 40.0, "temperature": torch.rand(9).add(0.5).to(DEVICE)}
        for each in (several, several[:, 1], several[:, 1:2], several[:, :0]):
            check(softfuse.token_logprobs, exact_with_ignored_tokens, sizes, x, each, **options)


def one_collective_forward_and_none_backward():
    x, tokens = draw(sizes := [96, 128, 64][:SIZE])
    own = x.split(sizes, -1)[RANK].clone().requires_grad_()
    calls = [
        (3, partial(softfuse.cross_entropy, own, tokens)),
        (5, partial(softfuse.cross_entropy, own, tokens, label_smoothing=0.1)),
        (4, lambda **options: sum(softfuse.token_logprobs(own, tokens, **options)).sum()),
        (6, lambda **options: softfuse.token_logprobs(own, tokens[:, None].expand(-1, 3), **options).logprobs.sum()),
    ]
    for floats, call in calls:
        for how in ("given", "cached"):
            options = {"vocab_start": sum(sizes[:RANK])} if how == "given" else {}
            shards._starts.clear() if how == "given" else call(group=dist.group.WORLD)
            with collectives() as sent:
                call(group=dist.group.WORLD, **options).backward()
            assert sent == [24 + 4 * floats * len(x)]


def compiled():
    x, tokens = draw(sizes := [96, 64, 64][:SIZE])
    function = torch.compile(softfuse.cross_entropy, fullgraph=True, backend="aot_eager")
    check(
        function,
        exact_loss,
        sizes,
        x,
        tokens,
        torch.rand(sum(sizes)).to(DEVICE),
        label_smoothing=0.2,
        z_loss=1e-3,
        softcap=40.0,
    )
    function = torch.compile(softfuse.token_logprobs, fullgraph=True, backend="aot_eager")
    several = torch.stack([tokens, tokens.flip(0), tokens], 1)
    check(function, exact_with_ignored_tokens, sizes, x, several, ignore_index=95)


def where_the_headers_cannot_be_read_a_stale_start_is_never_quietly_wrong():
    shards._starts.clear()
    with mock.patch.object(shards, "_can_read_headers", return_value=False):
        x, tokens = draw(sizes := [96, 64, 64][:SIZE])
        for _ in range(2):
            check(softfuse.cross_entropy, exact_loss, sizes, x, tokens)
        x, tokens = draw(sizes := [128, 64, 64][:SIZE])
        with pytest.raises(RuntimeError, match="pass vocab_start") if RANK == 0 else contextlib.nullcontext():
            assert sharded(softfuse.cross_entropy, sizes)(x, tokens).isnan()
        check(softfuse.cross_entropy, exact_loss, sizes, x, tokens, fixed={"vocab_start": sum(sizes[:RANK])})
        assert sharded(softfuse.cross_entropy, sizes, vocab_start=0)(x, tokens).isnan()


def refusals():
    x, tokens = draw(sizes := [64] * SIZE)
    loss, summed.dtype = sharded(softfuse.cross_entropy, sizes), x.dtype
    with pytest.raises(ValueError, match="vocab_start is 0 on rank 1, but the ranks before it hold 64"):
        sharded(softfuse.cross_entropy, sizes, vocab_start=0)(x, tokens)
    with pytest.raises(RuntimeError, match=f"weight has 64 entries, but there are {64 * SIZE} classes"):
        loss(x, tokens, torch.ones(64, device=DEVICE))
    with pytest.raises(IndexError, match="out of bounds") if DEVICE == "cpu" else contextlib.nullcontext():
        assert loss(x, tokens + 64).isnan()
    with pytest.raises(NotImplementedError, match="not probabilities"):
        loss(x, x[:, :64])
    with pytest.raises(NotImplementedError, match="first gradient"):
        torch.autograd.grad(loss(x.requires_grad_(), tokens), x, create_graph=True)
    assert sharded(partial(softfuse.explain, "cross_entropy"), sizes)(x, tokens).backend == BACKEND
    logprobs, several = sharded(softfuse.token_logprobs, sizes), torch.stack([tokens, tokens], 1)
    with pytest.raises(IndexError, match="token_logprobs: tokens") if DEVICE == "cpu" else contextlib.nullcontext():
        assert logprobs(x, several + 64 * SIZE).logprobs.isnan().all()
    with pytest.raises(NotImplementedError, match=r"token_logprobs: group= .* first gradient"):
        torch.autograd.grad(logprobs(x, several).logprobs.sum(), x, create_graph=True)
    assert sharded(partial(softfuse.explain, "token_logprobs"), sizes)(x, several).backend == BACKEND


def captured_with_nccl():
    x, tokens = draw([50257], torch.bfloat16)

    def step(**options):
        leaf = x.detach().requires_grad_()
        loss = softfuse.cross_entropy(leaf, tokens, label_smoothing=0.1, **options)
        return loss, torch.autograd.grad(loss, leaf)[0]

    graph, results = captured(step)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(results, step())
    graph.reset()


SCENARIOS = [
    any_split,
    strides_that_differ_between_ranks,
    a_real_vocabulary,
    a_slice_of_minus_infinity_and_values_far_from_zero,
    a_local_token_is_never_taken_for_the_ignored_one,
    ignored_and_several_tokens,
    one_collective_forward_and_none_backward,
    *[compiled] * (SIZE == 2),  # It is slow, and the same for any number of ranks.
    where_the_headers_cannot_be_read_a_stale_start_is_never_quietly_wrong,
    refusals,
]

if __name__ == "__main__":
    nccl, timeout = BACKEND == "nccl", datetime.timedelta(seconds=120)
    dist.init_process_group("nccl" if nccl else "gloo", f"file://{STORE}", timeout, SIZE, RANK)
    if (BACKEND, DEVICE) == ("cuda", "cpu"):
        RUNTIMES["cpu"] = lambda index: Emulator(BUILDS)
    with softfuse.use_backend("cuda" if nccl else BACKEND):
        for scenario in [captured_with_nccl] if nccl else SCENARIOS:
            torch.manual_seed(0)
            scenario()
    dist.destroy_process_group()
    print("all passed", flush=True)
    # torch's profiler and compiler keep the group alive. Its threads can then abort Python as it shuts down.
    os._exit(0)

"""One rank of the LM head's tests. Every rank draws the same whole head, passes on its slice, and checks all of it."""

import contextlib
import datetime
import os
import sys
from dataclasses import replace
from functools import partial
from unittest import mock

import data_parallel
import pytest
import torch
import torch.distributed as dist
from capturing import captured
from emulator import HOPPER, Emulator
from support import NAN, forget
from support.lm_head import ORACLES, assert_right, exact_logits, head, least_memory, trainable

import softfuse
from softfuse import linear_cross_entropy, linear_token_logprobs
from softfuse.cuda.runtime import RUNTIMES
from softfuse.dispatch import modes
from softfuse.ops import checks
from softfuse.ops.checks import transforms

RANK, SIZE = map(int, sys.argv[1:3])
STORE, SUITE, DEVICE, BUILDS = sys.argv[3:]
IS_HOPPER = DEVICE != "cpu" and torch.cuda.get_device_capability() == (9, 0)
SCHEDULE = "fused" if SUITE == "fused" or (SUITE == "nccl" and IS_HOPPER) else "chunked"
DTYPE = torch.float32 if SUITE == "chunked" else torch.bfloat16
ROWS, FEATURES = 21, 40
UNEVEN = [301, 77, 130][:SIZE]


def summed(grad):
    total = grad.to(torch.float64, copy=True)
    dist.all_reduce(total)
    return total.to(grad.dtype)


def own(tensor, sizes):
    """This rank's slice. The slices' gradients are put together, so that each rank gets that of the whole tensor."""
    whole = tensor.view_as(tensor)
    if whole.requires_grad:
        whole.register_hook(summed)
    return whole.split(sizes)[RANK]


def sharded(function, sizes, **fixed):
    """Wraps `function` to take the whole head. The input's gradient is left as the library gives it."""

    def call(x, w, tokens, linear_bias=None, **options):
        bias = None if linear_bias is None else own(linear_bias, sizes)
        return function(x, own(w, sizes), tokens, linear_bias=bias, group=dist.group.WORLD, **options, **fixed)

    return call


def check(function, sizes, *tensors, wrapper=None, fixed=None, frozen=(), entropy=False, **options):
    """Compares with the unsharded oracle, and across the ranks. Returns the results, the gradients and the plan."""
    call = sharded(wrapper or function, sizes, **fixed or {})
    with mock.patch.dict(ORACLES, {call: ORACLES[function]}):
        results, grads = assert_right(call, *tensors, frozen=frozen, entropy=entropy, **options)
    for tensor in (*results, *grads):
        first = tensor.detach().to("cpu", torch.float64, copy=True)
        dist.broadcast(first, 0)
        assert torch.equal(first, tensor.cpu().double()), "the ranks disagree"
    x, w, tokens = tensors
    x, w = x.detach().requires_grad_("input" not in frozen), w.detach().requires_grad_("linear_weight" not in frozen)
    explained = sharded(partial(softfuse.explain, function), sizes)(x, w, tokens, **options)
    assert explained.schedule == (SCHEDULE if sizes[RANK] else "chunked"), explained
    return results, grads, explained.head


def draw(sizes, dtype=DTYPE, rows=ROWS, tokens=None):
    """The first rows' tokens lie on both sides of each boundary between slices. The last row is ignored, and NaN."""
    x, w, token = head(rows, FEATURES, sum(sizes), dtype, DEVICE, tokens, ignored=0.25)
    ends = torch.tensor([0, *sizes]).cumsum(0)
    edges = torch.cat([ends - 1, ends]).clamp(0, sum(sizes) - 1)
    token.view(rows, -1)[: len(edges), 0] = edges.to(DEVICE)
    x[-1], token[-1] = NAN, -100
    return x, w, token


def vector(length, dtype=torch.float32):
    return torch.rand(length).add(0.5).to(DEVICE, dtype)


def any_split():
    # Some splits share a rank's width with an earlier one, so cached starts go stale.
    for sizes in ([64, 64, 64], [301, 64, 64], [0, 64, 96], [64, 0, 96], [1, 130, 1]):
        x, w, target = draw(sizes := sizes[:SIZE])
        for fixed in ({}, {"vocab_start": sum(sizes[:RANK])}):
            check(linear_cross_entropy, sizes, x, w, target, fixed=fixed)
            check(linear_token_logprobs, sizes, x, w, target, fixed=fixed)


def every_option_of_the_loss():
    for sizes in (UNEVEN, [0, 90, 33][:SIZE]):
        x, w, target = draw(sizes)
        options = {"linear_bias": vector(len(w), DTYPE), "weight": vector(len(w)), "logit_scale": 0.7}
        options |= {"label_smoothing": 0.2, "z_loss": 1e-2, "softcap": 15.0}
        for reduction in ("none", "mean", "sum"):
            check(linear_cross_entropy, sizes, x, w, target, reduction=reduction, **options)


def smoothing_without_a_softcap():
    """Only then do the fused kernels keep slopes under smoothing, whose share for each class depends on all ranks."""
    x, w, target = draw(UNEVEN)
    for weight in (None, vector(len(w))):
        check(linear_cross_entropy, UNEVEN, x, w, target, weight=weight, label_smoothing=0.2, z_loss=1e-2)


def every_option_of_the_logprobs():
    for sizes, several in ((UNEVEN, None), (UNEVEN, 3), ([90, 0, 33][:SIZE], 3)):
        x, w, tokens = draw(sizes, tokens=several)
        options = {"linear_bias": vector(len(w), DTYPE), "logit_scale": 0.7, "softcap": 15.0}
        check(linear_token_logprobs, sizes, x, w, tokens, entropy=True, temperature=vector(ROWS), **options)


def the_best_of_a_slice_is_top1_only_if_no_other_rank_beats_it():
    x, w, _ = head(ROWS, FEATURES, sum(UNEVEN), DTYPE, DEVICE)
    bests = [part.argmax(1) + sum(UNEVEN[:n]) for n, part in enumerate(exact_logits(x, w).split(UNEVEN, 1))]
    (_, _, is_top1), *_ = check(linear_token_logprobs, UNEVEN, x, w, torch.stack(bests, 1))
    assert (is_top1.sum(1) == 1).all()
    assert is_top1.any(0).all()


def a_local_token_is_never_taken_for_the_ignored_one():
    x, w, target = head(ROWS, FEATURES, sum(UNEVEN), DTYPE, DEVICE)
    target[:5] = torch.tensor([5, UNEVEN[0] + 5, UNEVEN[0] - 100, UNEVEN[0] - 1, UNEVEN[0] - 2])
    for ignore_index in (-100, 5, UNEVEN[0] + 5):
        check(linear_cross_entropy, UNEVEN, x, w, target, ignore_index=ignore_index, reduction="none")
        check(linear_token_logprobs, UNEVEN, x, w, target, ignore_index=ignore_index)


def a_target_far_below_the_best_logit_on_another_rank(dtype=DTYPE):
    """Row 0 has its target on the first rank and its best logit on the last. Row 1 has them the other way round."""
    x, w, target = draw(UNEVEN, dtype)
    x[:, 1:3], w[:, 1:3] = 0, 0
    x[0, 1], x[1, 2], w[-1, 1], w[0, 2] = 16, 16, 13.5, 13.5
    target[0], target[1] = 1, len(w) - 2
    (losses,), *_ = check(linear_cross_entropy, UNEVEN, x, w, target, reduction="none")
    assert (losses[:2] > 200).all()
    check(linear_token_logprobs, UNEVEN, x, w, target)


def in_float16():
    a_target_far_below_the_best_logit_on_another_rank(torch.float16)


def in_16_bits():
    """The ranks sum the input's gradient in its own dtype."""
    for dtype in (torch.bfloat16, torch.float16):
        x, w, target = draw(UNEVEN, dtype)
        # No fused kernel takes an odd number of features.
        check(linear_cross_entropy, UNEVEN, x[:, :-1], w[:, :-1], target, reduction="none")


def in_little_memory():
    """The first rank cuts its logits into blocks. The others may have room to keep their slopes."""
    sizes = [1601, 77, 130][:SIZE]
    x, w, target = head(280, FEATURES, sum(sizes), DTYPE, DEVICE)
    for function in (linear_cross_entropy, linear_token_logprobs):
        least = least_memory(function, *trainable(x, w[: sizes[0]]), target, group=dist.group.WORLD)
        *_, plan = check(function, sizes, x, w, target, max_memory=least)
        assert plan.scratch_bytes <= least < len(x) * sizes[0] * x.itemsize, "the first rank's logits must not fit"


def frozen():
    x, w, target = draw(UNEVEN)
    for roles in (["linear_weight"], ["input"], ["input", "linear_weight"]):
        _, grads, _ = check(linear_token_logprobs, UNEVEN, x, w, target, frozen=roles)
        assert len(grads) == 2 - len(roles)


def the_module():
    def through_module(x, w, target, linear_bias, **options):
        module = softfuse.nn.LinearCrossEntropyLoss(FEATURES, len(w), **options)
        return torch.func.functional_call(module, {"linear.weight": w}, (x, target))

    x, w, target = draw(UNEVEN)
    check(linear_cross_entropy, UNEVEN, x, w, target, wrapper=through_module, weight=vector(len(w)))


def compiled():
    compile = partial(torch.compile, fullgraph=True, backend="aot_eager")
    x, w, tokens = draw(UNEVEN, tokens=2)
    options = {"weight": vector(len(w)), "z_loss": 1e-2}
    check(linear_cross_entropy, UNEVEN, x, w, tokens[:, 0], wrapper=compile(linear_cross_entropy), **options)
    options = {"entropy": True, "temperature": vector(ROWS), "fixed": {"vocab_start": sum(UNEVEN[:RANK])}}
    check(linear_token_logprobs, UNEVEN, x, w, tokens, wrapper=compile(linear_token_logprobs), **options)


@contextlib.contextmanager
def values_unseen():
    """As on a GPU, where no check may look at a tensor's values."""
    with contextlib.ExitStack() as stack:
        for module in (checks, modes, transforms):
            stack.enter_context(mock.patch.object(module, "can_read_values", return_value=False))
        forget()
        yield
    forget()


def a_target_out_of_range():
    x, w, target = draw(UNEVEN)
    loss, logprobs = sharded(linear_cross_entropy, UNEVEN, reduction="none"), sharded(linear_token_logprobs, UNEVEN)
    for call in (loss, lambda *tensors: logprobs(*tensors).logprobs):
        for wrong in (len(w), -1):
            target[3], (leaf, weight) = wrong, trainable(x, w)
            if DEVICE == "cpu":
                with pytest.raises(IndexError, match="out of bounds"):
                    call(leaf, weight, target)
            with values_unseen():
                found = call(leaf, weight, target)
                found.sum().backward()
            assert found.isnan().nonzero().tolist() == [[3]]
            assert leaf.grad.isnan().any(1).nonzero().tolist() == [[3]]


def refusals():
    x, w, target = head(ROWS, FEATURES, sum(UNEVEN), DTYPE, DEVICE)
    loss, logprobs = sharded(linear_cross_entropy, UNEVEN), sharded(linear_token_logprobs, UNEVEN)
    with pytest.raises(ValueError, match=f"vocab_start is 0 on rank 1, but the ranks before it hold {UNEVEN[0]}"):
        loss(x, w, target, vocab_start=0)
    with pytest.raises(RuntimeError, match=f"weight has {len(w) - 1} entries, but there are {len(w)} classes"):
        loss(x, w, target, weight=vector(len(w) - 1))
    with pytest.raises(NotImplementedError, match="group is not supported with probabilities"):
        loss(x, w, x.new_ones(ROWS, UNEVEN[RANK]))
    unsupported = partial(pytest.raises, NotImplementedError, match="group= supports .* first gradients")
    with unsupported():
        logprobs(x, w, target, temperature=vector(ROWS).requires_grad_())
    for call in (lambda x: loss(x, w, target), lambda x: logprobs(x, w, target).entropy.sum()):
        with unsupported():
            torch.func.grad(call)(x)
        with unsupported():
            torch.func.vmap(call)(x[None])
        with unsupported():
            torch.func.jvp(call, (x,), (x,))
        (leaf,) = trainable(x)
        with unsupported():
            torch.autograd.grad(call(leaf), leaf, create_graph=True)
    check(linear_cross_entropy, UNEVEN, x, w, target)  # No refusal has left a rank out of step.


def captured_with_nccl():
    x, w, target = head(300, 128, 50257, device=DEVICE, ignored=0.25)

    def step(**options):
        leaves = trainable(x, w)
        loss = linear_cross_entropy(*leaves, target, label_smoothing=0.1, **options)
        return loss, *torch.autograd.grad(loss, leaves)

    graph, results = captured(step)
    x.normal_()
    target.copy_(target.flip(0))
    graph.replay()
    assert all(map(torch.equal, results, step(group=dist.group.WORLD)))
    torch.testing.assert_close(results[0], step()[0])
    assert softfuse.explain(linear_cross_entropy, x, w, target, group=dist.group.WORLD).schedule == SCHEDULE
    graph.reset()


SHARDED = [
    any_split,
    every_option_of_the_loss,
    every_option_of_the_logprobs,
    the_best_of_a_slice_is_top1_only_if_no_other_rank_beats_it,
    a_local_token_is_never_taken_for_the_ignored_one,
    a_target_far_below_the_best_logit_on_another_rank,
    in_little_memory,
    frozen,
    the_module,
    a_target_out_of_range,
    *[compiled] * (SIZE == 2),  # It is slow, and the same for any number of ranks.
]
IN_FLOAT32 = partial(data_parallel.in_float32, DEVICE)
IN_MIXED_PRECISION = partial(data_parallel.in_mixed_precision, DEVICE, SCHEDULE)
# NCCL refuses ranks that share a GPU, so on a GPU DDP and FSDP2 run with one rank.
SUITES = {
    "chunked": [
        *SHARDED,
        in_16_bits,
        smoothing_without_a_softcap,
        *[IN_FLOAT32, IN_MIXED_PRECISION] * (DEVICE == "cpu"),
    ],
    "fused": [*SHARDED, in_float16, *[IN_MIXED_PRECISION] * (DEVICE == "cpu"), smoothing_without_a_softcap],
    "nccl": [captured_with_nccl, IN_FLOAT32, IN_MIXED_PRECISION],
}

if __name__ == "__main__":
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("nccl" if SUITE == "nccl" else "gloo", f"file://{STORE}", timeout, SIZE, RANK)
    if (SUITE, DEVICE) == ("fused", "cpu"):
        RUNTIMES["cpu"] = lambda index: Emulator(BUILDS, replace(HOPPER, multiprocessors=2))
    torch.manual_seed(0)
    if SUITE != "nccl":
        refusals()  # A forced backend would refuse first, with another message.
    with softfuse.use_backend("cpu" if (SUITE, DEVICE) == ("chunked", "cpu") else "cuda"):
        for scenario in SUITES[SUITE]:
            torch.manual_seed(0)
            scenario()
    dist.destroy_process_group()
    print("all passed", flush=True)
    os._exit(0)  # Gloo's threads can abort Python as it shuts down.

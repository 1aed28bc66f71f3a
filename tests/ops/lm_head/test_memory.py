"""`max_memory` against what the allocator sees, and the blocks that it leads to."""

import gc
import itertools
import random

import pytest
import torch
from emulator import HOPPER
from support.lm_head import head, least_memory, trainable

import softfuse
from softfuse import linear_cross_entropy as loss
from softfuse import linear_token_logprobs as logprobs
from softfuse.core.backend import Settings
from softfuse.core.blocking import Blocking
from softfuse.core.call import Call
from softfuse.core.lm_head import Head
from softfuse.cuda.lm_head import plan as fused
from softfuse.ops.lm_head import chunked

BOTH = ("input", "linear_weight")


def peak_bytes(run, device):
    """The most memory that `run` holds at once."""
    if device.type == "cuda":
        # Autograd's own thread would drop this run's gradients at some later time.
        with torch.autograd.set_multithreading_enabled(False):
            run()  # cuBLAS takes its workspace on a first call.
        gc.collect()  # Memory that is freed during the run would hide as much.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        with torch.autograd.set_multithreading_enabled(False):
            run()
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        run()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def scratch_bytes(function, leaves, tokens, **options):
    def run():
        found = function(*leaves[:2], tokens, **options)
        total = found if function is loss else found.logprobs.sum() + found.entropy.sum()
        if total.requires_grad:
            torch.autograd.grad(total, [leaf for leaf in leaves if leaf.requires_grad])

    return peak_bytes(run, tokens.device) - sum(leaf.nbytes for leaf in leaves if leaf.requires_grad)


@pytest.mark.parametrize("share", [1, 2, 5])
@pytest.mark.parametrize("kind", ["loss", "everything", "several", "no-gradient"])
def test_scratch_stays_within_max_memory(head_device, kind, share):
    rows, classes = (
        (520, 1600) if softfuse.explain(loss, *head(1, 8, 8, device=head_device)).schedule == "fused" else (130, 900)
    )
    x, w, tokens = head(rows, 64, classes, device=head_device, tokens=3 if kind == "several" else None)
    leaves, options = [x, w] if kind == "no-gradient" else trainable(x, w), {}
    if kind == "everything":
        leaves += trainable(w[:, 1].clone())
        options = {"linear_bias": leaves[2], "weight": torch.rand(classes, device=head_device), "label_smoothing": 0.1}
    function = loss if kind in ("loss", "everything") else logprobs
    bound = share * least_memory(function, *leaves[:2], tokens, **options)
    assert bound / 8 < scratch_bytes(function, leaves, tokens, max_memory=bound, **options) <= bound


def test_the_least_bound_is_the_least(head_device):
    x, w, target = head(20, 72, 300, device=head_device)
    least = least_memory(loss, *trainable(x, w), target)
    with pytest.raises(ValueError, match=f"pass at least {least}"):
        loss(*trainable(x, w), target, max_memory=least - 2)


def test_by_default_a_cpu_takes_a_small_part_of_the_stock_losss_memory():
    x, w, target = head(1024, 64, 8000, torch.float32)
    leaves = trainable(x, w)
    stock = peak_bytes(lambda: torch.nn.functional.cross_entropy(leaves[0] @ leaves[1].T, target).backward(), x.device)
    assert scratch_bytes(loss, leaves, target) < stock / 8


def test_a_frozen_head_costs_no_buffer_of_its_size(head_device):
    x, w, target = head(4, 256, 6000, device=head_device)
    assert scratch_bytes(loss, [*trainable(x), w], target) < w.nbytes / 2


def planned(rows, features, classes, max_memory=None, wanted=BOTH, name="linear_cross_entropy"):
    """The plans of a call too large to run here: the fused forward and backward passes, and the chunked one."""
    x, w = (
        torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in ((1, rows, features), (classes, features))
    )
    tensors = {"input": x, "linear_weight": w, "token": torch.empty(rows, 1, dtype=torch.int64, device="meta")}
    call = Head(Call(name, 1, torch.float32), max_memory=max_memory, wanted=wanted)
    keeps = bool(wanted) and fused.slopes_fit(call, tensors, 1)
    passes = [call._replace(keeps_slopes=keeps, is_backward=each) for each in (False, bool(wanted))]
    return *(fused.plan(each, tensors, HOPPER, False, 1, keeps) for each in passes), chunked.plan(
        call, tensors, Settings(), 1, True
    )


@pytest.mark.parametrize(("features", "classes"), [(896, 151936), (2048, 128256), (4096, 128256)])
def test_the_plans_of_real_heads(features, classes):
    assert planned(8192, features, classes)[0].products == 3
    assert planned(8192, features, classes, 256 * 2**20)[0].products == 4
    assert planned(65536, features, classes)[0].products == 4
    assert planned(8192, features, classes, wanted=(), name="linear_token_logprobs")[0].scratch_bytes < 62 * 2**20


def test_the_default_bound_refuses_no_number_of_rows():
    assert all(plan.scratch_bytes <= 2**32 for plan in planned(10**8, 8192, 262144))


def test_every_plan_fits_its_bound():
    draw = random.Random(0)
    for _ in range(60):
        sizes = int(2 ** draw.uniform(0, 22)), 8 * int(2 ** draw.uniform(0, 11)), int(2 ** draw.uniform(0, 18.5))
        wanted, bound = draw.choice([(), BOTH[:1], BOTH[1:], BOTH]), int(2 ** draw.uniform(31, 32))
        assert all(plan.scratch_bytes <= bound for plan in planned(*sizes, bound, wanted)), (sizes, wanted, bound)


class Recorder:
    def __init__(self):
        self.calls = []

    def __getattr__(self, step):
        return lambda where: self.calls.append((step, where))


@pytest.mark.parametrize(("blocking", "sweeps"), [(Blocking(7, 4), 1), (Blocking(3, 4, True), 1), (Blocking(3, 4), 2)])
def test_each_logit_adds_to_each_gradient_once(blocking, sweeps):
    blocking.run(steps := Recorder(), 7, 10, BOTH)
    for step, times in (("differentiate", sweeps), ("add_to_input", 1), ("add_to_head", 1)):
        visits = torch.zeros(7, 10)
        for block in (where for name, where in steps.calls if name == step):
            visits[block.rows, block.columns] += 1
        assert (visits == times).all()

"""Tensors of more than 2^32 values. In the emulator the same steps run on small ones."""

import math
import traceback
from functools import partial

import pytest
import torch
from support import assert_gradient, assert_right, exact_logprobs, exact_loss, tolerance

import softfuse
from softfuse.lab import accuracy

pytestmark = [pytest.mark.soak, pytest.mark.thorough]
GIB = 2**30
PEAK = 30 * GIB


class Pool:
    """A buffer of random values that is well over `limit` long. All inputs are views of it."""

    def __init__(self, limit, device):
        self.limit, self.size = limit, limit + max(limit // 64, 2**18)
        self.values = torch.empty(self.size + 8, dtype=torch.bfloat16, device=device).normal_()

    def view(self, *shape):
        """A view of the pool, in which the dim given as -1 is as long as possible."""
        others = -math.prod(shape)
        return self.values[: self.size // others * others].view(shape)

    def marks(self, x):
        assert x.numel() > self.limit
        return 0, self.limit // 2, self.limit, x.numel() - 1

    def windows(self, x, axis=0):
        """The slices along `axis` around the start, half the limit, the limit and the end."""
        reach = max(2, 2048 * x.shape[axis] // x.numel())
        middles = [mark // x.stride(axis) % x.shape[axis] for mark in self.marks(x)]
        return [(slice(None),) * axis + (slice(max(middle - reach, 0), middle + reach + 1),) for middle in middles]


def rows(name, shape, dim, pool):
    x = pool.view(*shape).requires_grad_()
    result = getattr(softfuse, name)(x, dim)
    upstream = pool.values[8 : 8 + result.numel()].view(result.shape)
    (grad,) = torch.autograd.grad(result, x, upstream)
    for at in pool.windows(x, int(dim == 0)):
        assert_right(name, result[at], x[at], dim)
        assert_gradient(name, grad[at], x[at], result[at], upstream[at], dim)


def loss(pool):
    x = pool.view(-1, 50257).requires_grad_()
    target, upstream = torch.randint(50257, (len(x),), device=x.device), torch.rand(len(x), device=x.device) + 0.5
    losses = softfuse.cross_entropy(x, target, reduction="none")
    (grad,) = torch.autograd.grad(losses, x, upstream)
    logprobs = softfuse.token_logprobs(x.detach(), target)
    for at in pool.windows(x):
        double = x.detach()[at].double().requires_grad_()
        exact = exact_loss(double, target[at], reduction="none")
        for found, truth in zip((losses, *logprobs), (exact, *exact_logprobs(double, target[at])), strict=True):
            assert accuracy.error("log_softmax", found[at], truth.detach()) <= tolerance(torch.float32)
        # Compare value by value, because the target's entry would dominate a norm.
        (truth,) = torch.autograd.grad(exact, double, upstream[at].double())
        assert accuracy.error("softmax", grad[at], truth) <= tolerance(x.dtype) + 1e-5


def sampling(pool):
    x = pool.view(-1, 151936)
    seed, settings = torch.arange(len(x), device=x.device), {"temperature": 0.8, "top_k": 50, "top_p": 0.9}
    tokens, logprobs = softfuse.sample(x, seed=seed, **settings)
    for at in pool.windows(x):
        assert accuracy.sampling_error(x[at], tokens[at], logprobs[at], seed=seed[at], **settings) < 3e-6


def one_row(pool):
    """Much of the weight lies on four values, so a sum that misses one of them is far off."""
    x = pool.view(-1)[:-3]
    for mark in pool.marks(x):
        x[mark] = math.log(len(x))
    total = sum(part.double().exp().sum() for part in x.split(2**26))
    assert accuracy.error("logsumexp", softfuse.logsumexp(x), total.log()) <= tolerance(x.dtype)
    result = softfuse.softmax(x)
    for at in pool.windows(x):
        assert accuracy.error("softmax", result[at], x[at].double().exp() / total) <= tolerance(x.dtype)


CASES = {
    "rows of 1": partial(rows, "logsumexp", (-1, 1), 1),
    "rows of 21": partial(rows, "softmax", (-1, 21), 1),
    "rows of 77": partial(rows, "log_softmax", (-1, 77), 1),
    "rows of 4096": partial(rows, "rms_softmax", (-1, 4096), 1),
    "rows of 50257": partial(rows, "log_softmax", (-1, 50257), 1),
    "the first dim": partial(rows, "softmax", (1000, -1), 0),
    "a middle dim": partial(rows, "log_softmax", (-1, 21, 1001), 1),
    "losses": loss,
    "sampling": sampling,
    "one row": one_row,  # Last, as it changes the values.
}


def test_values_around_2_to_the_31_and_2_to_the_32(device):
    """One test, so that no two cases hold their memory at once."""
    on_gpu, failures = device.type == "cuda", []
    if on_gpu:
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < PEAK:
            pytest.skip(f"needs {PEAK // GIB} GiB of free GPU memory")
        torch.cuda.reset_peak_memory_stats()
    pool = Pool(2**32 if on_gpu else 2**17, device)
    for label, case in CASES.items():
        try:
            case(pool)
        except Exception:
            failures.append(f"{label}: {traceback.format_exc()}")
        torch.cuda.empty_cache()
    del pool
    torch.cuda.empty_cache()
    assert not failures, "\n".join(failures)
    assert not on_gpu or torch.cuda.max_memory_allocated() <= PEAK

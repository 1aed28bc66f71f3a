"""Inputs that break softmax kernels, each with its right value, on every backend."""

import math

import pytest
import torch
from support import DTYPES, INF, NAMES, NAN, assert_right, assert_right_gradient, logits, short

import softfuse


def close(tensor, expected, relative=1e-6):
    expected = torch.as_tensor(expected, dtype=torch.float64).expand(tensor.shape)
    torch.testing.assert_close(tensor.detach().cpu().double(), expected, rtol=relative, atol=0)


@pytest.mark.parametrize("place", [0, 32767, 65534])
def test_whole_shares_of_minus_infinity(any_backend, place):
    x = torch.full((1, 65536), -INF, device=any_backend)
    x[0, place : place + 2] = 0
    assert torch.equal(softfuse.softmax(x), (x == 0) * 0.5)
    close(softfuse.log_softmax(x), x.cpu() - math.log(2))
    close(softfuse.logsumexp(x.requires_grad_()), math.log(2))
    assert torch.equal(torch.autograd.grad(softfuse.logsumexp(x), x)[0], (x == 0) * 0.5)


@pytest.mark.parametrize("dim", [0, 1])
def test_the_sum_survives_beside_a_large_maximum(any_backend, dim):
    x = torch.full((3, 3), -1e7, device=any_backend, requires_grad=True)
    close(softfuse.log_softmax(x, dim), -math.log(3))
    close(torch.autograd.grad(softfuse.logsumexp(x, dim).sum(), x)[0], 1 / 3)
    close(torch.autograd.grad(softfuse.logsumexp(x, dim).sum(), x, create_graph=True)[0], 1 / 3)
    (grad,) = torch.autograd.grad(softfuse.log_softmax(x, dim).select(dim, 0).sum(), x)
    close(grad.movedim(dim, -1), [2 / 3, -1 / 3, -1 / 3])


@pytest.mark.parametrize("dtype", DTYPES, ids=short)
def test_rows_of_the_extreme_finite_values_are_uniform(any_backend, dtype):
    info = torch.finfo(dtype)
    x = torch.tensor([[info.min] * 64, [info.max] * 64], dtype=dtype, device=any_backend)
    close(softfuse.softmax(x), 1 / 64)
    close(softfuse.log_softmax(x), -math.log(64), info.eps)
    x[0, 5] = info.max
    assert torch.equal(softfuse.softmax(x)[0], (x[0] > 0).to(dtype))


@pytest.mark.parametrize("name", NAMES[:3])
def test_very_low_scores_are_ordinary(any_backend, name):
    x = logits(4, 1000, device=any_backend) - torch.tensor([[1e5], [1e6], [1e9], [1e30]], device=any_backend)
    assert_right_gradient(name, x)


def test_padding_is_not_a_logit(any_backend):
    x = torch.full((2, 50257), -20.0, device=any_backend)
    close(softfuse.log_softmax(x), -10.824905)
    close(softfuse.logsumexp(x), -20 + 10.824905)
    close(softfuse.rms_softmax(x), 1 / 50257)


def test_minus_infinity_gets_a_zero_gradient(any_backend):
    x = torch.tensor([1.0, 1.0, -INF], device=any_backend, requires_grad=True)
    close(torch.autograd.grad(softfuse.softmax(x)[0], x)[0], [0.25, -0.25, 0])
    close(torch.autograd.grad(softfuse.log_softmax(x)[0], x)[0], [0.5, -0.5, 0])
    close(torch.autograd.grad(softfuse.logsumexp(x), x)[0], [0.5, 0.5, 0])


def test_the_gradient_of_logsumexp_beside_infinity_is_torchs(any_backend):
    x = logits(65536, device=any_backend).index_fill_(0, torch.tensor(9).to(any_backend), INF).requires_grad_()
    ours, theirs = (torch.autograd.grad(function(x, 0), x)[0] for function in (softfuse.logsumexp, torch.logsumexp))
    torch.testing.assert_close(ours, theirs, equal_nan=True)


def test_sums_and_squares_are_wider_than_16_bits(any_backend):
    half = {"dtype": torch.float16, "device": any_backend}
    close(softfuse.logsumexp(torch.zeros(70_000, **half)), 11.156, 1e-3)
    close(softfuse.log_softmax(torch.zeros(70_000, **half)), -11.156, 1e-3)
    close(softfuse.rms_softmax(torch.tensor([300, 0], **half)), [0.8044, 0.1956], 1e-3)


@pytest.mark.parametrize("name", NAMES)
def test_nan_and_infinity_as_torch_defines_them(any_backend, name):
    x = torch.tensor([[-INF, -INF], [INF, 0], [NAN, 0], [INF, -INF], [INF, NAN], [-INF, 0]], device=any_backend)
    expected = torch.full_like(x, NAN) if name == "rms_softmax" else getattr(torch, name)(x, -1)
    torch.testing.assert_close(getattr(softfuse, name)(x), expected, equal_nan=True)


def test_squares_that_overflow_never_give_a_uniform_row(any_backend):
    x = torch.tensor([[3e19, 0.0], [3e38, -3e38], [1e19, 0.0]], device=any_backend)
    result = softfuse.rms_softmax(x)
    assert result[:2].isnan().all()
    close(result[2], [0.80443, 0.19557], 1e-4)


@pytest.mark.parametrize("size", [1e-15, 1e15, 1e18])
@pytest.mark.parametrize("create_graph", [False, True])
def test_the_gradient_of_rms_softmax_scales_with_its_input(any_backend, size, create_graph):
    x = torch.tensor([size, 0, 2 * size], device=any_backend, requires_grad=True)
    (grad,) = torch.autograd.grad(softfuse.rms_softmax(x, eps=0)[0], x, create_graph=create_graph)
    close(grad * size, [0.1747, -0.0271, -0.0873], 2e-3)


def test_eps_dominates_in_rows_near_zero(any_backend):
    x = torch.tensor([[1e-3, 0.0], [0.0, 0.0]], device=any_backend)
    for eps in (1e-5, 1e-9, 1):
        assert_right("rms_softmax", softfuse.rms_softmax(x, eps=eps), x, eps=eps)
    assert softfuse.rms_softmax(x, eps=0)[1].isnan().all()


@pytest.mark.parametrize("name", NAMES)
def test_upstream_gradients_with_zero_strides(any_backend, name):
    x = logits(3, 1003, device=any_backend)
    weights, across = torch.tensor([0.0, 1.0, 2.0], device=any_backend), torch.randn(1003).to(any_backend)
    if name == "logsumexp":
        upstreams = [weights, weights[2].expand(3)]
    elif name == "log_softmax":
        upstreams = [weights[:, None].expand(3, 1003), weights[2].expand(3, 1003), across.expand(3, 1003)]
    else:  # An upstream gradient that is constant along a row of probabilities gives zero, which tests nothing.
        upstreams = [across.expand(3, 1003)]
    for upstream in upstreams:
        assert_right_gradient(name, x, upstream=upstream)


@pytest.mark.parametrize("name", NAMES)
def test_backward_twice_gives_the_same_gradient(any_backend, name):
    x = torch.randn(3, 1003).to(any_backend).requires_grad_()
    result = getattr(softfuse, name)(x.tanh())
    upstream = torch.randn_like(result)
    kept = result.detach().clone(), upstream.clone()
    first, second = (torch.autograd.grad(result, x, upstream, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    assert torch.equal(result, kept[0])
    assert torch.equal(upstream, kept[1])

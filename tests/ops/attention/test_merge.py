"""`merge_attention`."""

import pytest
import torch
from support import DTYPES, INF, NAN, short
from support.attention import TOLERANCE, assert_close, exact, gradients, inputs

import softfuse
from softfuse.lab import accuracy


@pytest.mark.parametrize("dtype", DTYPES, ids=short)
def test_split_keys_merge_into_attention_over_all_of_them(attention_device, dtype):
    leaves = q, k, v = [x.requires_grad_() for x in inputs(attention_device, 20, 50, 24, dtype, batch=2)]
    keep = torch.ones(20, 50, dtype=torch.bool, device=attention_device).tril(25).triu(10)
    keep[3] = False
    spans = (slice(0, 12), slice(12, 12), slice(12, 50))
    parts = [softfuse.attention(q, k[:, :, s], v[:, :, s], keep[:, s], return_lse=True) for s in spans]
    merged = softfuse.merge_attention(*zip(*parts, strict=True))
    doubles = [x.detach().double().requires_grad_() for x in leaves]
    truth, upstream = exact(*doubles, keep), [torch.randn(x.shape).to(x) for x in merged]
    assert_close(merged, truth)
    for ours, true in zip(gradients(merged, leaves, upstream), gradients(truth, doubles, upstream), strict=True):
        assert accuracy.norm_error(ours, true) <= 2 * TOLERANCE[dtype]


@pytest.mark.parametrize("shape", [(5,), (3, 300), (2, 1, 3, 2, 8), (0, 4)], ids=str)
@pytest.mark.parametrize("count", [1, 3, 9])
def test_sequences_and_stacks_of_any_rank(attention_device, shape, count):
    outputs = torch.randn(count, *shape, device=attention_device)
    lses = 5 * torch.randn(count, *shape[:-1], device=attention_device) + 1e4
    truth = (lses.double().softmax(0)[..., None] * outputs).sum(0), lses.double().logsumexp(0)
    for arguments in ((outputs, lses), (list(outputs), list(lses)), (outputs, tuple(lses))):
        assert_close(softfuse.merge_attention(*arguments), truth)


def test_an_empty_part_has_no_effect(attention_device):
    outputs = torch.tensor([[[NAN], [NAN]], [[3.0], [INF]]], device=attention_device, requires_grad=True)
    lses = torch.tensor([[-INF, -INF], [2.0, -INF]], device=attention_device, requires_grad=True)
    merged = softfuse.merge_attention(outputs, lses)
    assert [x.tolist() for x in merged] == [[[3.0], [0.0]], [2.0, -INF]]
    grads = torch.autograd.grad(merged, (outputs, lses), [torch.ones_like(x) for x in merged])
    assert [grad.flatten().tolist() for grad in grads] == [[0.0, 0.0, 1.0, 0.0]] * 2


@pytest.mark.parametrize("bad", [NAN, INF])
def test_an_lse_of_nan_or_infinity_makes_the_merge_nan(attention_device, bad):
    lses = torch.tensor([0.0, bad], device=attention_device)
    assert all(x.isnan().all() for x in softfuse.merge_attention(torch.ones(2, 4, device=attention_device), lses))


def test_derivatives_of_any_order():
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 2, 4), (3, 2))]
    assert torch.autograd.gradcheck(softfuse.merge_attention, leaves, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(softfuse.merge_attention, leaves)

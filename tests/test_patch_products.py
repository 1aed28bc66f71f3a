"""`patch` on attention and the LM head."""

import pytest
import torch
import torch.nn.functional as F
from support import attention as attending
from support import tolerance
from support.lm_head import exact_linear_loss, head
from torch import bfloat16, float16, float32, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

import softfuse
from softfuse.core.backend import Settings
from softfuse.cuda import hopper
from softfuse.dispatch.settings import use_settings
from softfuse.lab import accuracy
from softfuse.ops.patch import rules

needs_head = pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="this torch has no such function")


@pytest.fixture
def unforced_hopper(hopper_device, monkeypatch):
    monkeypatch.setattr(rules, "MIN_ATTENTION_PRODUCTS", 128 * 128 * 56)
    with use_settings(Settings()):
        yield hopper_device


def test_attention(unforced_hopper, launches):
    leaves = [x.requires_grad_() for x in attending.inputs(unforced_hopper, 128, 128, 64)]
    doubles = [x.detach().double().requires_grad_() for x in leaves]
    with softfuse.patch() as report:
        found = sdpa(*leaves, None, 0.0, True, scale=0.2, enable_gqa=True)
    assert launches
    launches.clear()
    assert report.sent == {"scaled_dot_product_attention": 1}
    assert found.transpose(1, 2).is_contiguous()
    exact, upstream = attending.exact(*doubles, is_causal=True, scale=0.2)[0], torch.randn_like(found)
    gradients = torch.autograd.grad(found, leaves, upstream), torch.autograd.grad(exact, doubles, upstream.double())
    assert launches
    launches.clear()
    for ours, truth in ((found, exact), *zip(*gradients, strict=True)):
        assert accuracy.norm_error(ours.detach(), truth.detach()) < 2 * attending.TOLERANCE[float16]


def test_attention_stays_torchs_where_that_is_faster_or_asked_for(unforced_hopper, launches, triton_launches):
    q, k, v = attending.inputs(unforced_hopper, 128, 128, 64, heads=(1, 1))
    calls = {
        "few queries": lambda: sdpa(q[:, :, :127], k, v),
        "small input": lambda: sdpa(q, k[:, :, :9], v[:, :, :9]),
        "float32": lambda: sdpa(q.float(), k.float(), v.float()),
        "boolean": lambda: sdpa(q, k, v, q.new_zeros(128, 128)),
        "multiples of 8": lambda: sdpa(q[..., :60], k[..., :60], v),
        "sdpa_kernel": sdpa_kernel(SDPBackend.MATH)(lambda: sdpa(q, k, v)),
    }
    for reason, call in calls.items():
        with softfuse.patch() as report:
            found = call()
        assert reason in str(report)
        assert torch.equal(found, call())
    assert launches == triton_launches == []


def test_attention_on_a_cpu_stays_torchs(monkeypatch):
    monkeypatch.setattr(rules, "MIN_ATTENTION_PRODUCTS", 0)
    q = torch.randn(1, 1, 128, 8).bfloat16()
    with softfuse.patch() as report:
        sdpa(q, q, q), sdpa(q, q, q, torch.ones(128, 128, dtype=torch.bool))
    assert not report.sent
    assert all("no kernels for cpu tensors" in reason for _, reason in report.left)


def test_a_query_without_keys_gives_zeros(triton_device, triton_launches):
    q, k, v = attending.inputs(triton_device, 5, 7, heads=(1, 1))
    mask = torch.ones(5, 7, dtype=torch.bool, device=triton_device).tril(-1)
    with softfuse.patch():
        found = sdpa(q, k, v, attn_mask=mask)
    assert triton_launches
    assert not found[:, :, 0].any()
    assert accuracy.norm_error(found, attending.exact(q, k, v, mask)[0]) < attending.TOLERANCE[float16]


@pytest.mark.parametrize("need_weights", [False, True])
def test_inside_multi_head_attention(hopper_device, launches, need_weights):
    layer, x = nn.MultiheadAttention(128, 2).to(hopper_device), torch.randn(9, 2, 128, device=hopper_device)
    with softfuse.patch() as report, torch.autocast(hopper_device.type, float16):
        found = layer(x, x, x, need_weights=need_weights)[0]
    assert len(launches) == 1
    assert report.sent == {"softmax" if need_weights else "scaled_dot_product_attention": 1}
    assert found.dtype == float16
    assert accuracy.norm_error(found.detach(), layer.double()(*[x.double()] * 3)[0].detach()) < 2e-3


@needs_head
def test_the_fused_head(fused_device, launches, monkeypatch):
    x, w, target = head(20, 72, 300, bfloat16, fused_device, ignored=0.2)
    monkeypatch.setattr(rules, "MIN_HEAD_PRODUCTS", 20 * 72 * 300)
    with use_settings(Settings()), softfuse.patch() as report:
        found = F.linear_cross_entropy(x, w, target)
        assert launches
        launches.clear()
        F.linear_cross_entropy(x[1:], w, target[1:])
        monkeypatch.setattr(hopper, "CAPABILITY", (0, 0))
        F.linear_cross_entropy(x.half(), w.half(), target)
    assert (launches, report.sent, found.dtype) == ([], {"linear_cross_entropy": 1}, bfloat16)
    assert ("linear_cross_entropy", "the chunked LM head is not faster") in report.left
    assert accuracy.error("log_softmax", found, exact_linear_loss(x, w, target)) <= tolerance(bfloat16)


@needs_head
def test_a_head_that_is_left_to_torch_still_gets_the_loss_kernel(launches):
    x, w, target = head(512, 8, 512, float32)
    with softfuse.patch() as report:
        found = F.linear_cross_entropy(x, w, target)
    assert (launches[0], report.sent) == ("cross_entropy", {"cross_entropy": 1})
    assert accuracy.error("log_softmax", found, exact_linear_loss(x, w, target)) <= tolerance(float32)

"""Inputs that have broken fused heads elsewhere, each with its right value."""

import math

import pytest
import torch
from support import INF, NAN, short, thorough
from support.lm_head import assert_right, head, least_memory, trainable
from torch import bfloat16, float16

import softfuse
from softfuse import linear_cross_entropy as loss
from softfuse import linear_token_logprobs as logprobs

LN_2, LN_3 = math.log(2), math.log(3)
each_memory = pytest.mark.parametrize("is_tight", [False, True], ids=["default", "least"])


def column(values, device, dtype=bfloat16):
    """A matrix whose first feature has the values. The seven others are zero, and let the fused kernels take it."""
    return torch.nn.functional.pad(torch.tensor(values, dtype=dtype, device=device)[:, None], (0, 7)).requires_grad_()


def bounded(function, is_tight, *given, **options):
    return function(*given, **options, max_memory=least_memory(function, *given, **options) if is_tight else None)


def approx(values):
    return pytest.approx(values, rel=8e-3, nan_ok=True)


@each_memory
def test_the_heads_gradient_is_summed_in_float32(head_device, is_tight):
    x, w = column([1.0] * 4096, head_device), column([0.0, 0.0], head_device)
    bounded(loss, is_tight, x, w, torch.zeros(4096, dtype=torch.int64, device=head_device), reduction="sum").backward()
    assert w.grad[:, 0].tolist() == [-2048, 2048]


@each_memory
def test_the_loss_scale_arrives_before_float16_rounds(head_device, is_tight):
    """One row has the logits' gradient of a mean over 4,096 rows."""
    x, w = column([1.0], head_device, float16), column([0.0] * 30000, head_device, float16)
    (bounded(loss, is_tight, x, w, torch.tensor([0], device=head_device)) / 4096 * 65536).backward()
    assert w.grad[1:, 0].unique().tolist() == [pytest.approx(16 / 30000, rel=2e-3)]


@each_memory
def test_an_upstream_gradient_for_each_token_reaches_the_head_and_the_bias(head_device, is_tight):
    x, w = column([1.0, 2.0, 3.0], head_device, float16), column([0.0, 0.0], head_device, float16)
    (bias,), target = trainable(w.new_tensor([0, LN_3])), torch.tensor([0, 1, -100], device=head_device)
    losses = bounded(loss, is_tight, x, w, target, linear_bias=bias, reduction="none")
    losses.backward(losses.new_tensor([0, 2, 5]))
    assert losses.tolist() == approx([1.3863, 0.2877, 0])
    assert (w.grad[:, 0].tolist(), bias.grad.tolist()) == (approx([1, -1]), approx([0.5, -0.5]))


@each_memory
def test_chunks_that_are_wholly_ignored(head_device, is_tight):
    x, w = column([NAN] * 600 + [1.0] * 2, head_device), column([0.0, 0.0], head_device)
    found = bounded(loss, is_tight, x, w, torch.tensor([-100] * 600 + [0, 0], device=head_device))
    found.backward()
    assert found.item() == pytest.approx(LN_2)
    assert w.grad.tolist() == [[-0.5] + [0] * 7, [0.5] + [0] * 7]
    assert not x.grad.any()


@each_memory
@pytest.mark.parametrize(("reduction", "expected"), [("sum", 0.0), ("mean", NAN)])
def test_a_batch_that_is_wholly_ignored(head_device, is_tight, reduction, expected):
    x, w = column([NAN] * 4, head_device), column([1.0, 2.0], head_device)
    found = bounded(loss, is_tight, x, w, torch.full((4,), -100, device=head_device), reduction=reduction)
    found.backward()
    assert found.item() == approx(expected)
    assert not x.grad.any()
    assert not w.grad.any()


@pytest.mark.parametrize("entropy", [False, True])
def test_an_ignored_row_has_no_effect_whatever_it_holds(head_device, entropy, values_unseen):
    x, w, tokens = head(20, 72, 300, device=head_device)
    tokens[::3] = -100
    temperature = torch.ones(20, device=head_device)

    def run(fill):
        x[::3] = temperature[::3] = fill
        found = logprobs(*(leaves := trainable(x, w)), tokens, temperature=temperature)
        upstream = torch.ones(20, device=head_device).masked_fill(tokens < 0, fill)
        return *found, *torch.autograd.grad(found[: 1 + entropy], leaves, [upstream] * (1 + entropy))

    clean, poisoned = run(1.0), run(NAN)
    assert all(map(torch.equal, clean, poisoned))
    assert not any(each[::3].any() for each in poisoned[:4])


def test_the_scale_comes_before_the_softcap(head_device):
    x, w, target = column([1.0], head_device), column([8.0, 0.0], head_device), torch.tensor([1], device=head_device)
    assert loss(x, w, target, logit_scale=0.25, softcap=2.0).item() == pytest.approx(1.7204, abs=1e-4)
    assert loss(x * 750, w, target, softcap=30.0).item() == pytest.approx(30.0)


@pytest.mark.parametrize("dtype", [bfloat16, float16], ids=short)
def test_a_target_far_below_the_best_logit(head_device, dtype):
    """The gaps lie on both sides of what a shared reference can take, and the best logit is in another tile."""
    x, w, target = head(40, 72, 801, dtype, head_device)
    x[:, 1], w[:, 1], target[:] = torch.linspace(0, 200, 40), 0, 5
    w[700, 1] = 1
    assert_right(loss, x, w, target, reduction="none", slack=4)


def test_logits_far_from_zero(head_device):
    x, w, tokens = (
        column([1.0] * 2, head_device),
        column([-1e7] * 3, head_device),
        torch.tensor([2, 2], device=head_device),
    )
    (found, entropy, is_top1), _ = assert_right(logprobs, x, w, tokens, frozen=["input"])
    assert (found.tolist(), entropy.tolist(), is_top1.tolist()) == (approx([-LN_3] * 2), approx([LN_3] * 2), [True] * 2)


@pytest.mark.parametrize(("least", "scale"), [(torch.finfo(torch.float32).tiny, 1.0), (1e-33, 65536.0)])
def test_a_greedy_row_adds_nothing_to_the_entropys_gradient(head_device, least, scale):
    x, w, tokens = head(40, 16, 200, device=head_device)
    temperature = torch.ones(40, device=head_device).index_fill(0, torch.tensor(3, device=head_device), least)
    found = []
    for each in (tokens, tokens.where(temperature == 1, -100)):
        entropy = logprobs(*(leaves := trainable(x, w)), each, temperature=temperature).entropy
        found.append(torch.autograd.grad(entropy.sum() * scale, leaves))
    torch.testing.assert_close(*found)


def test_a_tiny_temperature(head_device):
    """A logit's rounding error is then worth many nats."""
    x, w, _ = head(40, 72, 801, device=head_device)
    tokens = (x.double() @ w.double().T).argmax(1)
    found = logprobs(*(leaves := trainable(x, w)), tokens, temperature=1e-9)
    assert found.is_top1.all()
    assert not any(each.any() for each in (*found[:2], *torch.autograd.grad(found.logprobs.sum(), leaves)))


@pytest.mark.parametrize("entropy", [False, thorough(True)])
def test_a_bias_may_forbid_classes(head_device, entropy):
    x, w, tokens = head(20, 72, 801, device=head_device)
    bias = torch.zeros_like(w[:, 0])
    bias[:400], bias[790:] = -INF, -INF
    assert_right(logprobs, x, w, tokens % 390 + 400, linear_bias=bias, entropy=entropy)


def test_padding_is_not_a_logit(head_device):
    x, w = column([1.0], head_device).detach(), column([-20.0] * 50257, head_device).detach()
    found = logprobs(x, w, torch.tensor([50256], device=head_device))
    assert (found.logprobs.item(), found.entropy.item()) == pytest.approx((-10.8249, 10.8249), abs=1e-4)


def test_a_tied_weight_gets_both_gradients(head_device):
    table, ids = column([1.0, 0.0], head_device), torch.tensor([0, 1], device=head_device)
    found = loss(torch.nn.functional.embedding(ids[:1], table), table, ids[1:])
    found.backward()
    assert found.item() == pytest.approx(1.3133, abs=1e-4)
    assert table.grad[:, 0].tolist() == approx([1.4621, -0.7311])


def test_a_second_backward_pass_gives_the_same_gradients(head_device):
    x, w, tokens = head(20, 72, 300, device=head_device)
    found, upstream = logprobs(*(leaves := trainable(x, w)), tokens), torch.rand(20, device=head_device)
    first = torch.autograd.grad(found.logprobs, leaves, upstream, retain_graph=True)
    torch.autograd.grad(found.entropy.sum(), leaves, retain_graph=True)
    assert all(map(torch.equal, first, torch.autograd.grad(found.logprobs, leaves, upstream)))


@each_memory
@pytest.mark.parametrize("function", [loss, logprobs], ids=["loss", "logprobs"])
@pytest.mark.parametrize("fault", [-1, 300, 2**32 + 5, NAN])
def test_a_bad_row_is_nan_and_spares_the_other_rows(head_device, values_unseen, function, fault, is_tight):
    x, w, tokens = head(5, 72, 300, device=head_device)
    (x[2] if fault is NAN else tokens[2]).fill_(fault)
    (x,) = trainable(x)
    found = bounded(function, is_tight, x, w, tokens, **({"reduction": "none"} if function is loss else {}))
    value = found if function is loss else found.logprobs
    value.sum().backward()
    assert value.isnan().tolist() == x.grad.isnan().all(1).tolist() == [False, False, True, False, False]
    assert x.grad[[0, 1, 3, 4]].isfinite().all()
    assert function is loss or not found.is_top1[2]


class Adapted(torch.nn.Linear):
    """A head with a low-rank adapter, whose `weight` is only the frozen part."""

    def forward(self, input):
        return super().forward(input) + input * input.new_tensor([LN_3, 0.0])


@pytest.mark.parametrize("how", ["subclass", "hook", "patched", "parametrized"])
def test_the_module_calls_a_head_that_is_more_than_its_weight(how):
    module = softfuse.nn.LinearCrossEntropyLoss(1, 2)
    if how == "subclass":
        module.linear = Adapted(1, 2, bias=False)
    torch.nn.init.zeros_(module.linear.weight)
    shift = torch.tensor([LN_3, 0.0])
    if how == "hook":
        module.linear.register_forward_hook(lambda _, given, logits: logits + shift)
    elif how == "patched":
        module.linear.forward = lambda input: input * shift
    elif how == "parametrized":
        adapter = torch.nn.Identity()
        adapter.forward = lambda weight: weight + shift[:, None]
        torch.nn.utils.parametrize.register_parametrization(module.linear, "weight", adapter)
    assert module(torch.ones(2, 3, 1), torch.zeros(2, 3, dtype=torch.int64)).item() == pytest.approx(0.2877, abs=1e-4)
    module.max_memory = 2**20
    with pytest.raises(NotImplementedError, match="max_memory needs linear to be a plain"):
        module(torch.ones(1, 1), torch.tensor([0]))

"""cross_entropy and token_logprobs."""

import itertools
import math

import pytest
import torch
from support import (
    DTYPES,
    INF,
    NAN,
    SCHEDULES,
    assert_matches,
    bits,
    exact_logprobs,
    exact_loss,
    forced,
    logits,
    rows_for,
    short,
    tolerance,
)

import softfuse
from softfuse import cross_entropy, token_logprobs
from softfuse.core.errors import Unavailable
from softfuse.cuda.rows import backend
from softfuse.lab import accuracy

EXTRAS = {"label_smoothing": 0.2, "z_loss": 1e-3, "softcap": 40.0}


def targets(x, ignored=0, dim=-1):
    """Random targets that include the first and the last class, which lie in a row's head and tail."""
    width = x.shape[dim]
    target = torch.randint(width, x.select(dim, 0).shape)
    target.view(-1)[-2:] = torch.tensor([0, width - 1])[-target.numel() :]
    target.view(-1)[:ignored] = -100
    return target.to(x.device)


def weights(classes, device):
    return torch.rand(classes).add(0.1).to(device)


@pytest.mark.parametrize(("label", "dtype"), list(zip(SCHEDULES, itertools.cycle(DTYPES))), ids=short)
def test_every_schedule(device, launches, label, dtype):
    with forced(label, device) as width:
        x = rows_for(label, 38 if width < 1000 else 9, width, dtype, device)
        assert_matches(cross_entropy, exact_loss, x, targets(x, 2), weights(width, device), reduction="none", **EXTRAS)
        x[:, 1 : width // 2], tokens = -INF, targets(x).clamp(min=width // 2).int()
        assert_matches(token_logprobs, exact_logprobs, x, tokens, temperature=weights(len(x), device) + 0.6)
    assert launches == ["cross_entropy", "cross_entropy_backward", "token_logprobs", "token_logprobs_backward"]


@pytest.mark.parametrize("width", [1, 5, 1000, 50257, 151936])
def test_tuned_schedules(any_backend, width):
    x = logits(5, width, dtype=torch.bfloat16, device=any_backend)
    assert_matches(cross_entropy, exact_loss, x, targets(x, 1))
    assert_matches(token_logprobs, exact_logprobs, x, targets(x))


def test_the_token_may_be_at_any_position_whatever_the_alignment(device):
    x = logits(107, 110, dtype=torch.float16, device=device)[:, 2:109]
    assert_matches(cross_entropy, exact_loss, x, torch.arange(107, device=device), reduction="sum")


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("weighted", [False, True])
def test_each_option_alone(any_backend, reduction, weighted):
    x, weight = logits(7, 64, device=any_backend), weights(64, any_backend) if weighted else None
    for options in ({}, {"label_smoothing": 1.0}, *({key: value} for key, value in EXTRAS.items())):
        assert_matches(cross_entropy, exact_loss, x, targets(x, 2), weight, reduction=reduction, **options)
    assert_matches(cross_entropy, exact_loss, x, targets(x), weight, reduction=reduction, ignore_index=63)


def test_logprobs_under_a_softcap_and_a_temperature(any_backend):
    x = logits(2, 7, 64, device=any_backend)
    assert_matches(token_logprobs, exact_logprobs, x, targets(x), softcap=25.0, temperature=0.6, slack=2)


@pytest.mark.parametrize("shape", [(21,), (6, 21), (2, 21, 40), (2, 21, 3, 4)], ids=str)
def test_every_form_that_torch_takes(any_backend, shape):
    x, weight, dim = logits(*shape, device=any_backend), weights(21, any_backend), min(len(shape) - 1, 1)
    target, soft = targets(x, dim=dim), torch.softmax(torch.randn_like(x), dim)
    for reduction, each in itertools.product(("mean", "none"), (target, target.int(), target.to(torch.uint8), soft)):
        assert_matches(cross_entropy, exact_loss, x, each, weight, reduction=reduction, dim=dim, **EXTRAS)


def test_float64_stays_float64_and_soft_targets_get_a_gradient():
    x = logits(4, 9, dtype=torch.float64)
    assert_matches(cross_entropy, exact_loss, x, targets(x, 1), weights(9, "cpu"), **EXTRAS)
    assert_matches(token_logprobs, exact_logprobs, x, targets(x), temperature=0.7)
    assert torch.autograd.gradcheck(cross_entropy, (x.requires_grad_(), torch.rand_like(x).requires_grad_()))


def test_transposed_logits_get_a_gradient_laid_out_like_them(any_kernels):
    x = logits(2, 5, 64, device=any_kernels).transpose(1, 2)
    grad = assert_matches(cross_entropy, exact_loss, x, targets(x, 1, dim=1), reduction="none", dim=1)
    assert grad.stride() == x.stride()


def test_views_are_read_once_with_no_copy(emulate):
    traffic, whole = emulate().traffic, logits(2, 4, 50257, dtype=torch.bfloat16)
    x, tokens = whole[:, :-1], targets(whole)[:, 1:]
    calls = [(token_logprobs, x, tokens), (cross_entropy, x.transpose(1, 2), tokens)]
    for function, *arguments in calls:
        traffic.clear()
        with torch.profiler.profile(profile_memory=True) as profile:
            function(*arguments)
        assert max(event.cpu_memory_usage for event in profile.events()) <= 24 * tokens.numel()
        assert 1 < traffic["loaded"] / (2 * x.numel()) < 1.2  # Every thread reads the token too.
        assert not softfuse.explain(function, *arguments).copies_input
    assert_matches(token_logprobs, exact_logprobs, x, tokens)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_ignored_rows_have_no_gradient_whatever_they_hold(any_backend, reduction):
    x = logits(4, 64, device=any_backend)
    x[0], x[1] = NAN, -INF
    for ignored in (2, 4):
        leaf = x.clone().requires_grad_()
        loss = cross_entropy(leaf, targets(x, ignored), reduction=reduction, **EXTRAS)
        assert loss.isnan().all() if (ignored, reduction) == (4, "mean") else loss.isfinite().all()
        loss.sum().backward()
        assert not leaf.grad[:ignored].any()
        assert leaf.grad[ignored:].abs().sum(-1).gt(0).all()


def test_row_i_gets_its_own_weight(any_backend):
    x = logits(1, 64, device=any_backend).expand(3, 64).clone().requires_grad_()
    losses = cross_entropy(x, torch.full((3,), 5, device=any_backend), reduction="none")
    (summed,) = torch.autograd.grad(losses.sum(), x, retain_graph=True)
    losses *= torch.arange(3.0, device=any_backend)
    losses.sum().backward()
    assert summed.abs().max() > 0.5
    assert torch.equal(x.grad, summed * torch.arange(3.0, device=any_backend)[:, None])


@pytest.mark.parametrize("first", [0, 32767, 65534])
def test_a_row_that_is_almost_all_minus_infinity(any_backend, first):
    x = torch.full((1, 65536), -INF, device=any_backend)
    x[0, first : first + 2] = 0.0
    token = torch.tensor([first + 1], device=any_backend)
    found = [cross_entropy(x, token), *token_logprobs(x, token)]
    assert [each.item() for each in found] == pytest.approx([math.log(2), -math.log(2), math.log(2)], rel=1e-6)
    assert cross_entropy(x, token * 0 + 9).item() == cross_entropy(x, token, label_smoothing=0.1).item() == INF


@pytest.mark.parametrize("value", [-20.0, -1e7, torch.finfo(torch.float32).min])
def test_uniform_rows_far_from_zero(any_backend, value):
    x, tokens = (
        torch.full((2, 50257), value, device=any_backend, requires_grad=True),
        torch.tensor([0, 50256]).to(any_backend),
    )
    logprobs, entropy = token_logprobs(x, tokens, temperature=0.5)
    loss = cross_entropy(x, tokens, label_smoothing=0.1, reduction="none")
    assert torch.cat([-logprobs, entropy, loss]).tolist() == pytest.approx([math.log(50257)] * 6, rel=1e-6)
    (grad,) = torch.autograd.grad(loss.sum(), x)
    assert grad[0, :2].tolist() == pytest.approx([0.9 / 50257 - 0.9, 0.9 / 50257], rel=1e-5)


def test_the_entropy_of_a_row_with_minus_infinity(any_backend):
    x = torch.tensor([1.0, 1.0, -INF], device=any_backend, requires_grad=True)
    logprob, entropy = token_logprobs(x, torch.tensor(2, device=any_backend))
    assert (logprob.item(), entropy.item()) == pytest.approx((-INF, math.log(2)))
    entropy.backward()
    assert x.grad.abs().max() < 1e-7
    assert x.grad[2] == 0


def test_nothing_is_summed_in_16_bits(any_backend):
    loss = cross_entropy(
        torch.zeros(40000, 8).to(any_backend, torch.float16), torch.zeros(40000).to(any_backend, torch.int64)
    )
    assert (loss.dtype, loss.item()) == (torch.float32, pytest.approx(math.log(8), rel=1e-6))


def test_nan_and_infinite_rows_are_nan_as_in_torch(any_backend):
    x = logits(4, 64, device=any_backend)
    x[0, 9], x[1, 9], x[2] = NAN, INF, -INF
    for result in (cross_entropy(x, targets(x), reduction="none"), *token_logprobs(x, targets(x))):
        assert result.isnan().tolist() == [True, True, True, False]


def test_a_token_out_of_range_that_cannot_be_checked_gives_nan(any_backend, values_unseen):
    x, tokens = (
        logits(5, 64, device=any_backend).requires_grad_(),
        torch.tensor([64, -1, 2**40, -(2**63), 3]).to(any_backend),
    )
    logprobs, entropy = token_logprobs(x, tokens)
    assert entropy.isfinite().all()
    for result in (logprobs, cross_entropy(x, tokens, weights(64, any_backend), reduction="none")):
        (grad,) = torch.autograd.grad(result.sum(), x)
        assert result.isnan().tolist() == grad.isnan().all(-1).tolist() == [True] * 4 + [False]


def test_empty_batches(any_backend):
    x, tokens = (
        torch.empty(0, 8, device=any_backend, requires_grad=True),
        torch.empty(0, dtype=torch.int64, device=any_backend),
    )
    assert cross_entropy(x, tokens).isnan()
    loss = cross_entropy(x, tokens, reduction="sum") + sum(token_logprobs(x, tokens)).sum()
    assert loss == 0
    assert torch.autograd.grad(loss, x)[0].shape == (0, 8)


def test_backward_twice_leaves_the_logits_alone(any_backend):
    x = logits(4, 64, device=any_backend).add(20).requires_grad_()
    activated = torch.tanh(x)
    loss = cross_entropy(activated, targets(x))
    first, second = (torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    assert torch.equal(activated, torch.tanh(x))


@pytest.mark.parametrize("width", [64, 50257])
def test_inplace_backward(any_kernels, width):
    x = logits(4, width, dtype=torch.bfloat16, device=any_kernels).requires_grad_()
    target, own = targets(x, 1), x * 1
    (expected,) = torch.autograd.grad(cross_entropy(x, target, softcap=40.0), x)
    loss = cross_entropy(own, target, softcap=40.0, inplace_backward=True)
    assert torch.equal(own, x)
    (grad,) = torch.autograd.grad(loss, own, retain_graph=True)
    assert grad.data_ptr() == own.data_ptr()
    assert torch.equal(bits(grad), bits(expected))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inplace_backward_never_corrupts_a_gradient_silently(any_kernels):
    x = logits(4, 64, device=any_kernels).requires_grad_()
    target = targets(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        cross_entropy(torch.tanh(x), target, inplace_backward=True).backward()
    shared = x[:1].expand(4, 64)
    grads = [torch.autograd.grad(cross_entropy(shared, target, inplace_backward=on), x)[0] for on in (True, False)]
    assert torch.equal(*grads)


def test_inplace_backward_under_checkpointing_and_hooks(any_kernels):
    x = logits(4, 64, device=any_kernels).add(20).requires_grad_()
    target = targets(x)

    def loss(x, on=True):
        return cross_entropy(torch.tanh(x), target, inplace_backward=on)

    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
        hooked = loss(x)
    (expected,) = torch.autograd.grad(loss(x, False), x)
    for result in (hooked, torch.utils.checkpoint.checkpoint(loss, x, use_reentrant=False)):
        assert torch.equal(torch.autograd.grad(result, x)[0], expected)


def test_only_the_logits_and_a_few_floats_a_row_are_saved(any_backend):
    x, saved = logits(4, 1000, dtype=torch.bfloat16, device=any_backend).requires_grad_(), []
    for function in (cross_entropy, token_logprobs):
        saved.clear()
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.nbytes), lambda _: None):
            function(x, targets(x))
        assert 0 < sum(saved) - x.nbytes <= 40 * len(x)


def torch_operations(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        work()
    names = [event.name.removeprefix("aten::") for event in profile.events()]
    return [name for name in names if name in ("sum", "div", "clone", "copy_", "zeros")]


def test_a_mean_runs_few_torch_operations(any_kernels):
    x, target = logits(9, 300, device=any_kernels).requires_grad_(), torch.randint(300, (9,), device=any_kernels)
    one = torch.ones((), device=any_kernels)
    found = torch_operations(lambda: torch.autograd.grad(softfuse.cross_entropy(x, target), x, one))
    assert found == (["div"] if softfuse.explain("softmax", x).backend == "cuda" else ["sum", "div", "div"])


@pytest.mark.parametrize("rows", [(), (5,), (3, 4)])
def test_repeated_logprobs_copy_nothing_and_can_be_modified_separately(any_kernels, rows):
    x, tokens = logits(*rows, 300, device=any_kernels), torch.randint(300, rows, device=any_kernels)
    first, again = (softfuse.token_logprobs(x, tokens) for _ in range(2))
    assert torch_operations(lambda: softfuse.token_logprobs(x, tokens)) == []
    for ours, theirs in zip(again, first, strict=True):
        assert ours.is_contiguous()
        assert torch.equal(ours, theirs)
    weight = torch.ones(rows, device=any_kernels, requires_grad=True)
    product = (weight * again.logprobs).sum()
    again.entropy.add_(weight)
    assert torch.equal(torch.autograd.grad(product, weight)[0], first.logprobs)


def test_numbers_in_tensors_and_float64_targets_as_in_torch():
    x = logits(4, 9)
    target, soft = targets(x), torch.rand(4, 9, dtype=torch.float64)
    wrapped = cross_entropy(x, target, ignore_index=torch.tensor(0), label_smoothing=torch.tensor(0.25))
    assert wrapped == cross_entropy(x, target, ignore_index=0, label_smoothing=0.25)
    torch.testing.assert_close(cross_entropy(x, soft), exact_loss(x, soft))


def test_batch_invariance(any_backend):
    x = logits(5, 1003, device=any_backend)
    tokens = targets(x)
    with softfuse.batch_invariant():
        whole, alone = token_logprobs(x, tokens), token_logprobs(x[3].clone(), tokens[3])
        assert [each[3] for each in whole] == list(alone)
        assert_matches(cross_entropy, exact_loss, x, tokens, weights(1003, any_backend), label_smoothing=0.1)


def test_the_module_takes_the_place_of_torchs(any_backend):
    x, weight = logits(4, 64, device=any_backend), weights(64, "cpu")
    target, module = targets(x, 1), softfuse.nn.CrossEntropyLoss(torch.ones(64), reduction="sum", **EXTRAS)
    module.load_state_dict(torch.nn.CrossEntropyLoss(weight).state_dict())
    assert module.to(any_backend)(x, target) == cross_entropy(x, target, weight.to(x), reduction="sum", **EXTRAS)
    assert repr(softfuse.nn.CrossEntropyLoss(z_loss=0.5)) == "CrossEntropyLoss(z_loss=0.5)"
    with pytest.raises(ValueError, match="CrossEntropyLoss: reduction"):
        softfuse.nn.CrossEntropyLoss(reduction="average")


X, T = torch.zeros(3, 8), torch.zeros(3, dtype=torch.int64)


@pytest.mark.parametrize(
    ("call", "error", "complaint"),
    [
        (lambda: cross_entropy(X, T[:2]), ValueError, r"target must have shape \(3,\)"),
        (lambda: cross_entropy(X, T[:, None]), ValueError, "target must have shape"),
        (lambda: cross_entropy(X, T.float()), RuntimeError, "target must be int64 or int32"),
        (lambda: cross_entropy(X, T.bool()), RuntimeError, "target must be int64 or int32"),
        (lambda: cross_entropy(X, [0, 0, 0]), TypeError, "target must be a Tensor"),
        (lambda: cross_entropy(X, T.to("meta")), RuntimeError, "target is on meta"),
        (lambda: cross_entropy(X, T + 8), IndexError, "target holds 8, out of bounds for 8 classes"),
        (lambda: cross_entropy(X, T - 1), IndexError, "target holds -1"),
        (lambda: cross_entropy(X.long(), T), NotImplementedError, "input has dtype torch.int64"),
        (lambda: cross_entropy(X[0, 0], T[0]), IndexError, "input is 0-d"),
        (lambda: cross_entropy(X, T, torch.ones(7)), RuntimeError, "weight must have one entry for each of 8"),
        (lambda: cross_entropy(X, T, torch.ones(8).long()), TypeError, "weight must be floating"),
        (lambda: cross_entropy(X, T, torch.ones(8, requires_grad=True)), RuntimeError, "no gradient for weight"),
        (lambda: cross_entropy(X, X, ignore_index=0), RuntimeError, "ignore_index needs class indices"),
        (lambda: cross_entropy(X, T, ignore_index=None), TypeError, "ignore_index must be an int"),
        (lambda: cross_entropy(X, T, ignore_index=2**63), ValueError, "ignore_index must fit"),
        (lambda: cross_entropy(X, T, reduction="avg"), ValueError, "reduction must be one of"),
        (lambda: cross_entropy(X, T, label_smoothing=1.5), ValueError, "label_smoothing must be between"),
        (lambda: cross_entropy(X, T, z_loss=-1), ValueError, "z_loss must be zero or positive"),
        (lambda: cross_entropy(X, T, softcap=-1), ValueError, "softcap must be positive"),
        (lambda: cross_entropy(X, T, inplace_backward=1), TypeError, "inplace_backward must be a bool"),
        (lambda: cross_entropy(X, T, group="world"), TypeError, "group must be a ProcessGroup"),
        (lambda: cross_entropy(X, T, vocab_start=0), ValueError, "vocab_start needs a group"),
        (lambda: token_logprobs(X, T[:2]), ValueError, "tokens must have shape"),
        (lambda: token_logprobs(X, T.double()), RuntimeError, "tokens must be int64"),
        (lambda: token_logprobs(X, T - 100), IndexError, "tokens holds -100"),
        (lambda: token_logprobs(X, T, temperature=0), ValueError, "temperature must be positive"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_named(call, error, complaint):
    with pytest.raises(error, match=complaint):
        call()


@pytest.mark.parametrize("rows", [0, 1, 256, 257, 2049, 4097])
def test_the_mean_takes_one_kernel_and_may_be_changed_in_place(device, launches, rows):
    x, weight = logits(rows, 8, device=device).requires_grad_(), weights(8, device)
    target = torch.randint(9, (rows,), device=device)
    target[target == 8], target[:1] = -100, 3
    loss, exact = cross_entropy(x, target, weight), exact_loss(x, target, weight)
    assert launches == ["cross_entropy"] * (len(x) > 0) + ["mean_loss"]
    assert accuracy.error("log_softmax", loss, exact.detach()) <= tolerance(torch.float32)
    assert torch.equal(bits(loss), bits(cross_entropy(x.detach(), target, weight)))
    loss /= 4
    (grad,), (truth,) = torch.autograd.grad(loss, x), torch.autograd.grad(exact / 4, x)
    assert accuracy.gradient_error(grad, truth.double(), 1) <= 1e-5


def test_a_mean_whose_kernel_fails_is_no_silent_fallback(device, monkeypatch):
    def prepare(call, *rest, real=backend.prepare):
        if call.name == "mean_loss":
            raise Unavailable("no room")
        return real(call, *rest)

    monkeypatch.setattr(backend, "prepare", prepare)
    x = logits(4, 8, device=device)
    with pytest.raises(RuntimeError, match=r"mean_loss: .* forced, but no room"):
        cross_entropy(x, targets(x))

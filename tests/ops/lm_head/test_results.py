"""The LM head's results and gradients against float64, on every path, with each option and in each kind of blocking."""

import pytest
import torch
from support import bits, short, thorough
from support.lm_head import assert_right, head, least_memory, trainable
from torch import bfloat16, float16, float32, float64

import softfuse
from softfuse import linear_cross_entropy as loss
from softfuse import linear_token_logprobs as logprobs

SHAPE = (150, 72, 801)
"""Two tiles of rows, two steps of features, and a ragged second slice of the vocabulary."""


@pytest.fixture(params=["default", "least"])
def memory(request):
    """Gives a call's `max_memory` option."""

    def option(function, x, w, tokens, **options):
        if request.param == "default":
            return {}
        trained = options | {role: trainable(options[role])[0] for role in {"linear_bias"} & options.keys()}
        return {"max_memory": least_memory(function, *trainable(x, w), tokens, **trained)}

    return option


@pytest.mark.parametrize("dtype", [bfloat16, float16], ids=short)
def test_the_loss(head_device, dtype, memory):
    given = head(*SHAPE, dtype, head_device, ignored=0.1)
    assert_right(loss, *given, **memory(loss, *given))


@pytest.mark.parametrize("dtype", [bfloat16, thorough(float16)], ids=short)
@pytest.mark.parametrize("entropy", [False, True])
def test_log_probabilities(head_device, dtype, entropy):
    x, w, tokens = head(*SHAPE, dtype, head_device, ignored=0.1)
    tokens[::3] = (x[::3].double() @ w.double().T).argmax(1)
    temperature = torch.rand(len(x), device=head_device) + 0.5
    (_, _, is_top1), _ = assert_right(logprobs, x, w, tokens, entropy=entropy, temperature=temperature)
    assert is_top1[::3].all()


@pytest.mark.parametrize("softcap", [None, 15.0])
def test_every_option_of_the_loss(head_device, softcap, memory):
    x, w, target = head(*SHAPE, device=head_device)
    weight = torch.rand(len(w), device=head_device) * (torch.arange(len(w), device=head_device) % 5 > 0)
    target[::4] = 7
    options = {"linear_bias": w[:, 1] * 5, "weight": weight, "label_smoothing": 0.1, "z_loss": 1e-2, "ignore_index": 7}
    options |= {"logit_scale": -0.7 if softcap else 0.7, "softcap": softcap, "reduction": "none" if softcap else "mean"}
    assert_right(loss, x, w, target, **options, **memory(loss, x, w, target, **options))


@pytest.mark.parametrize("dtype", [bfloat16, thorough(float16)], ids=short)
@pytest.mark.parametrize("count", [thorough(1), 4])
def test_every_option_of_the_log_probabilities(head_device, dtype, count):
    x, w, tokens = head(*SHAPE, dtype, head_device, tokens=count, ignored=0.4)
    tokens[::2, -1] = tokens[::2, 0]
    options = {"linear_bias": w[:, 1] * 5, "logit_scale": 1.5, "softcap": 25.0, "temperature": 0.7}
    assert_right(logprobs, x, w, tokens, entropy=count > 1, **options)


def test_upstream_gradients_that_cancel_in_the_softmax(head_device):
    """For a difference of two log-probabilities, only the two tokens' rows of the head are left."""
    x, w, tokens = head(9, 72, 801, device=head_device, tokens=2)
    (x,) = trainable(x)
    found = logprobs(x, w, tokens).logprobs
    (grad,) = torch.autograd.grad((found[:, 0] - found[:, 1]).sum(), x)
    assert torch.equal(grad, (w[tokens[:, 0]].float() - w[tokens[:, 1]].float()).to(grad.dtype))


@pytest.mark.parametrize("frozen", [("input",), ("linear_weight",), ("input", "linear_weight")], ids="-".join)
def test_frozen_tensors(head_device, frozen, memory):
    x, w, target = head(*SHAPE, device=head_device, ignored=0.1)
    options = {"linear_bias": w[:, 1] * 5} if len(frozen) == 2 else {}
    assert_right(loss, x, w, target, frozen=frozen, **options, **memory(loss, x, w, target, **options))


@pytest.mark.parametrize("dtype", [float32, float64], ids=short)
def test_wide_dtypes(any_kernels, dtype):
    with softfuse.use_backend("reference") if dtype == float64 else torch.enable_grad():
        assert_right(loss, *head(40, 13, 300, dtype, any_kernels, ignored=0.2), logit_scale=0.5)
        assert_right(logprobs, *head(40, 13, 300, dtype, any_kernels, tokens=2, ignored=0.2), entropy=True)


@pytest.mark.parametrize("rows", [(), (1,), (3, 4), (2, 3, 2)], ids=str)
def test_any_leading_dims(head_device, rows):
    x, w, tokens = head(torch.Size(rows).numel(), 72, 200, device=head_device)
    x, tokens = x.view(*rows, 72), tokens.view(rows)
    assert_right(loss, x, w, tokens, reduction="none")
    assert_right(logprobs, x, w, tokens.int(), temperature=torch.rand(rows[-1:], device=head_device) + 0.5)


@pytest.mark.parametrize("layout", ["shifted", "transposed", "strided", "misaligned", "expanded"])
def test_a_view_of_the_input_is_not_copied_and_gives_the_same_bits(head_device, layout):
    x, w, tokens = head(3 * 6, 144, 200, device=head_device)
    x, w, tokens = x.view(3, 6, 144), w[:, :72], tokens.view(3, 6)
    x, tokens = {
        "shifted": (x[:, :-1, :72], tokens[:, 1:]),
        "transposed": (x[..., :72].transpose(0, 1), tokens.T),
        "strided": (x[..., ::2], tokens),
        "misaligned": (x[..., 1:73], tokens),
        "expanded": (x[:1, :, :72].expand(3, 6, 72), tokens),
    }[layout]
    assert not softfuse.explain(loss, x, w, tokens).copies_input
    viewed, copied = (assert_right(loss, each, w, tokens, reduction="none") for each in (x, x.contiguous()))
    assert all(map(torch.equal, (*viewed[0], *viewed[1]), (*copied[0], *copied[1])))


@pytest.mark.parametrize(("rows", "features"), [(0, 8), (3, 0)])
def test_empty_tensors(any_backend, rows, features):
    x, w = trainable(*(torch.ones(size, features, dtype=bfloat16, device=any_backend) for size in (rows, 4)))
    found = loss(x, w, torch.zeros(rows, dtype=torch.int64, device=any_backend), reduction="sum")
    assert found.item() == pytest.approx(rows * 1.3862944)
    found.backward()
    assert x.grad.shape == x.shape
    assert torch.equal(w.grad, torch.zeros_like(w))


def test_a_row_without_tokens_is_ignored(any_backend):
    x, w, tokens = head(3, 8, 5, device=any_backend, tokens=0)
    found = logprobs(*(leaves := trainable(x, w)), tokens)
    assert found.logprobs.shape == found.is_top1.shape == (3, 0)
    assert not any(each.any() for each in (found.entropy, *torch.autograd.grad(found.entropy.sum(), leaves)))


@pytest.mark.parametrize("dtype", [bfloat16, thorough(float16)], ids=short)
def test_under_batch_invariant_a_row_does_not_depend_on_the_others(head_device, dtype):
    x, w, tokens = head(9, 72, 3300, dtype, head_device)
    upstream = torch.rand(9, device=head_device) * 10.0 ** -torch.arange(9, device=head_device)

    def run(rows):
        (leaf,) = trainable(x[rows])
        with softfuse.batch_invariant():
            found = logprobs(leaf, w, tokens[rows], temperature=0.7)
        return found.logprobs, found.entropy, *torch.autograd.grad(found.logprobs, leaf, upstream[rows])

    together = run(slice(None))
    for rows in (slice(4, 5), slice(6, 9)):
        assert all(torch.equal(bits(part), bits(whole[rows])) for part, whole in zip(run(rows), together, strict=True))

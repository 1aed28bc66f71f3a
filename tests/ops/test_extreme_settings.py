"""Settings that pass their checks as float64, and that float32 would round to zero or to infinity."""

import itertools

import pytest
import torch
from support import exact_logprobs, exact_loss, exact_masked
from support.attention import exact, inputs

import softfuse
from softfuse.lab import accuracy

SMALL = (1e-300, 1e-50, 1e-42, 1e-37)
BIG = (1e30, 3e38)


@pytest.fixture(params=["cuda", "cpu", "reference"])
def x(request):
    """Logits for each backend. No kernel is forced, because a setting that float32 cannot hold falls back."""
    values = torch.randn(3, 64).index_fill(1, torch.tensor(5), 0.0)
    if request.param == "reference":
        with softfuse.use_backend("reference"):
            yield values
    else:
        yield values.to(request.getfixturevalue("kernel_device")) if request.param == "cuda" else values


def assert_near(found, truth, label):
    torch.testing.assert_close(found.double(), truth, rtol=2e-5, atol=1e-30, msg=lambda text: f"{label}: {text}")


@pytest.mark.parametrize("temperature", SMALL + BIG)
def test_a_temperature_tensor_acts_as_the_number_does(x, temperature):
    tokens, truth = x.argmax(-1), exact_masked("softmax", x, temperature=temperature)
    held = [x.new_full((3,), temperature, dtype=dtype) for dtype in (torch.float64, torch.float32, torch.bfloat16)]
    for given in (temperature, *(each for each in held if each.all() and each.isfinite().all())):
        assert_near(softfuse.softmax(x, temperature=given), truth, given)
        logprobs = softfuse.token_logprobs(x, tokens, temperature=given).logprobs
        assert_near(logprobs, exact_logprobs(x, tokens, temperature=temperature)[0], given)
        assert_near(softfuse.sample(x, temperature=given).logprobs, truth.amax(-1).log(), given)


def test_scales_and_softcaps(x):
    target = torch.arange(3, device=x.device)
    for scale, softcap in itertools.product((1.0, -1e-50, 1e-42, 1e30), (None, 1.0, *SMALL[1:], *BIG)):
        options = {"scale": scale, "softcap": softcap}
        assert_near(softfuse.softmax(x, **options), exact_masked("softmax", x, **options), options)
    for softcap in (*SMALL, *BIG):
        assert_near(softfuse.cross_entropy(x, target, softcap=softcap), exact_loss(x, target, softcap=softcap), softcap)


@pytest.mark.parametrize("both", SMALL[1:])
def test_a_small_temperature_undoes_a_small_scale(x, both):
    for temperature in (both, x.new_full((3,), both, dtype=torch.float64)):
        assert_near(softfuse.softmax(x, scale=-both, temperature=temperature), (-x.double()).softmax(-1), temperature)


@pytest.mark.parametrize("eps", SMALL)
def test_a_small_eps_still_keeps_a_row_of_zeros_finite(x, eps):
    x = x * x.new_tensor([0.0, 1e-25, 1.0])[:, None]
    assert_near(softfuse.rms_softmax(x, eps=eps), accuracy.formula("rms_softmax", x, -1, eps), eps)


@pytest.mark.parametrize("softcap", [*SMALL, *BIG])
@pytest.mark.parametrize("scale", [None, 1e-50])
def test_attention(attention_device, scale, softcap):
    query, key, value = inputs(attention_device, 5, 9, dtype=torch.float32)
    query[:, :, 0] = 0.0
    found = softfuse.attention(query, key, value, enable_gqa=True, scale=scale, softcap=softcap)
    assert accuracy.norm_error(found, exact(query, key, value, scale=scale, softcap=softcap)[0]) < 1e-5

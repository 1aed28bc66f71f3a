"""`top_logprobs`, against a stable sort in float64."""

import random

import pytest
import torch
from emulator import AMPERE
from support import DTYPES, INF, NAN, logits, short, transformed
from support.sampling import SCHEDULES, varied

import softfuse
from softfuse.cuda.rows.sampler import MAX_ORDERED
from softfuse.dispatch.settings import use_schedule
from softfuse.lab import accuracy


def assert_right(x, n, limit=2e-6, **options):
    tokens = torch.randint(x.shape[-1], x.shape[:-1], device=x.device)
    found = softfuse.top_logprobs(x, n, tokens, **options)
    assert [each.dtype for each in found] == [torch.int64, torch.float32, torch.float32, torch.int64]
    exact = accuracy.formula("log_softmax", transformed(x, **options))
    ids = x.double().cpu().argsort(dim=-1, descending=True, stable=True)[..., :n].to(x.device)
    assert torch.equal(found.ids, ids)
    assert accuracy.error("log_softmax", found.logprobs, exact.gather(-1, ids)) < limit
    assert accuracy.error("log_softmax", found.token_logprobs, exact.gather(-1, tokens[..., None])[..., 0]) < limit
    assert torch.equal(found.ranks, (x > x.gather(-1, tokens[..., None])).sum(-1) + 1)


@pytest.mark.parametrize(
    ("label", "dtype"), [*zip(SCHEDULES, DTYPES, strict=True), ("cluster", torch.float32)], ids=short
)
def test_any_n_on_every_schedule(device, label, dtype):
    chance = random.Random(1)
    with use_schedule(SCHEDULES[label]):
        for width in (1, 7, 1003, 2501):
            for n in {min(n, width) for n in (0, 1, 3, 20, MAX_ORDERED, MAX_ORDERED + 1, 900, width)}:
                assert_right(varied(12, width, chance).to(device, dtype), n)


def test_the_reference():
    chance = random.Random(2)
    for n in (0, 5, 1003):
        assert_right(varied(40, 1003, chance), n)


def test_a_gpu_without_clusters(emulate):
    emulate(AMPERE)
    with softfuse.use_backend("cuda"):
        assert_right(logits(2, 20_001), 20)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=short)
@pytest.mark.parametrize("width", [50_257, 151_936, 2**21 + 3])
def test_real_sizes(device, width, dtype):
    x = varied(min(2**22 // width + 1, 40), width, random.Random(width)).to(device, dtype)
    for n in (1, 5, 20, 200, 5000, width):
        assert_right(x, n)


def test_the_temperature_and_the_softcap(served):
    x = 3 * torch.randn(2, 3, 1003, device=served)
    assert_right(x, 5, temperature=torch.rand(2, 3, device=served) + 0.5)
    assert_right(x, 5, temperature=0.7, softcap=30.0)
    assert_right(20 * x, 20, softcap=2.0)  # In float32 these capped logits are all equal, but they keep their order.
    capped = softfuse.top_logprobs(x[0], 4, softcap=torch.tensor([3.0, INF, 3.0], device=served)).logprobs
    assert torch.equal(capped[1], softfuse.top_logprobs(x[0, 1], 4).logprobs)
    assert torch.equal(capped[2], softfuse.top_logprobs(x[0, 2], 4, softcap=3.0).logprobs)


@pytest.mark.parametrize("n", [4, 300])
def test_ties_go_to_the_lower_id(served, n):
    x = torch.zeros(4, 1003, device=served)
    x[0, [1002, 40]], x[1, ::2], x[2, 1:], x[3, :1001] = 1.0, -0.0, -INF, -INF
    x[3, 1001] = torch.finfo(torch.float32).min
    ids = softfuse.top_logprobs(x, n).ids[:, :4].tolist()
    assert ids == [[40, 1002, 0, 1], [0, 1, 2, 3], [0, 1, 2, 3], [1002, 1001, 0, 1]]
    assert_right(x, n)


@pytest.mark.parametrize("n", [2, 300])
def test_what_cannot_be_checked_on_a_gpu_gives_minus_one(served, values_unseen, n):
    x = torch.zeros(8, 300, device=served)
    x[0, 7], x[1, 7], x[2] = NAN, INF, -INF
    temperature = torch.tensor([1, 1, 1, 0, NAN, 1, 1, 1], device=served)
    found = softfuse.top_logprobs(x, n, torch.tensor([0] * 5 + [-1, 300, 299], device=served), temperature=temperature)
    assert (found.ids == -1).all(-1).tolist() == found.logprobs.isnan().all(-1).tolist() == [True] * 5 + [False] * 3
    assert found.ranks.tolist() == [-1] * 7 + [1]
    assert found.token_logprobs.isnan().tolist() == [True] * 7 + [False]


def test_it_takes_the_minus_one_of_sample(served):
    x = torch.tensor([[0.0, 1.0], [-INF, -INF]], device=served)
    for _ in range(2):
        assert softfuse.top_logprobs(x, 1, softfuse.sample(x, temperature=0).tokens).ranks.tolist() == [1, -1]


def test_empty_inputs(served):
    x = torch.zeros(2, 5, device=served)
    assert softfuse.top_logprobs(x[:0], 3).ids.shape == (0, 3)
    assert softfuse.top_logprobs(x[:, :0], 0).logprobs.shape == (2, 0)


def test_a_repeated_call_is_one_launch_and_follows_n(device, launches):
    x = torch.arange(9.0, device=device)
    for n in (2, 3, 2, 3):
        ids, _, token_logprobs, ranks = softfuse.top_logprobs(x, n)
        assert (ids.tolist(), token_logprobs, ranks) == ([8, 7, 6][:n], None, None)
    assert launches == ["top_logprobs"] * 4


def test_it_compiles_and_has_a_gradient(served):
    x, tokens = logits(3, 70, device=served), torch.tensor([0, 5, 69], device=served)
    torch.compiler.reset()
    compiled = torch.compile(softfuse.top_logprobs, fullgraph=True, backend="aot_eager", dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for n in (4, 5, 20):
            assert all(map(torch.equal, compiled(x, n, tokens), softfuse.top_logprobs(x, n, tokens)))
    with softfuse.use_backend("reference"):
        leaf = x.double().requires_grad_()
        assert torch.autograd.gradcheck(lambda x: softfuse.top_logprobs(x, 4, tokens, softcap=30.0)[1:3], leaf)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"n": 6}, ValueError, "n must be from 0 to the 5 tokens of a row, not 6"),
        ({"n": -1}, ValueError, "n must be from 0"),
        ({"n": True}, TypeError, "n must be an int"),
        ({"n": [1]}, TypeError, "n must be an int"),
        ({"n": torch.tensor(1)}, TypeError, "n must be an int"),
        ({"tokens": [0, 1]}, TypeError, "tokens must be a Tensor"),
        ({"tokens": torch.zeros(2)}, TypeError, "tokens must hold integers"),
        ({"tokens": torch.zeros(2, 1).long()}, ValueError, r"tokens must have shape \(2,\)"),
        ({"tokens": torch.tensor([0, 5])}, IndexError, "tokens holds 5, out of bounds"),
        ({"temperature": 0}, ValueError, "temperature must be positive"),
        ({"softcap": -1.0}, ValueError, "softcap must be positive"),
    ],
)
def test_a_bad_argument_is_named(change, error, message):
    with pytest.raises(error, match=f"top_logprobs: {message}"):
        softfuse.top_logprobs(**{"logits": torch.zeros(2, 5), "n": 1} | change)

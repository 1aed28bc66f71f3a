"""`sample`. Every draw is checked against a float64 sort, at the quantile that its Philox number selects."""

import math
import random

import pytest
import torch
from emulator import AMPERE
from support import DTYPES, INF, NAN, logits, short
from support.sampling import SCHEDULES, chi_square, every_setting, mixed, varied

import softfuse
from softfuse.dispatch.settings import use_schedule
from softfuse.lab import accuracy
from softfuse.reference import philox


def draw(x, **settings):
    return softfuse.sample(x, **every_setting(x, **settings))


def assert_draws(x, **settings):
    settings = every_setting(x, **settings)
    found = softfuse.sample(x, **settings)
    assert (found.tokens.dtype, found.logprobs.dtype) == (torch.int64, torch.float32)
    assert accuracy.sampling_error(x, *found, **settings) < 3e-6
    return found


def test_philox_gives_its_published_answer():
    zero = torch.tensor(0)
    assert [int(word) for word in philox.block(zero, zero)] == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@pytest.mark.parametrize(
    ("label", "dtype"), [*zip(SCHEDULES, DTYPES, strict=True), ("cluster", torch.float32)], ids=short
)
def test_mixed_batches_on_every_schedule(device, label, dtype):
    chance, rows = random.Random(3), 2000 if device.type == "cuda" else 60
    with use_schedule(SCHEDULES[label]):
        for width in (1, 7, 1003, 2501):
            assert_draws(varied(rows, width, chance).to(device, dtype), **mixed(rows, width, chance))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_mixed_batches_on_a_cpu(backend):
    chance = random.Random(4)
    sizes = [(100, 1), (100, 7), (100, 1003), *[(60, 9001), (12, 70_000), (1, 151_936)] * (backend == "cpu")]
    with softfuse.use_backend(backend):
        for (rows, width), dtype in zip(sizes, [torch.float32] * 4 + list(DTYPES[:2]), strict=False):
            assert_draws(varied(rows, width, chance).to(dtype), **mixed(rows, width, chance))


def test_a_real_vocabulary_is_read_once(emulate):
    emulator, x = emulate(), logits(1, 151_936)
    with softfuse.use_backend("cuda"):
        assert_draws(x, top_k=50, top_p=0.9)
        assert softfuse.explain(softfuse.sample, x, **every_setting(x)).schedule == "cluster"
    assert x.nbytes <= emulator.traffic["loaded"] <= x.nbytes + 16 * 256 * 36  # Each thread reads the settings.


def test_a_gpu_without_clusters(emulate):
    emulate(AMPERE)
    with softfuse.use_backend("cuda"):
        assert_draws(logits(3, 20_001), top_k=[0, 900, 0], top_p=[1.0, 0.9, 0.5])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=short)
@pytest.mark.parametrize("width", [4096, 32_000, 50_257, 151_936, 262_208, 800_000, 2**21 + 3])
def test_real_sizes(device, width, dtype):
    chance, rows = random.Random(width), min(2**24 // width, 200)
    assert_draws(varied(rows, width, chance).to(device, dtype), **mixed(rows, width, chance))


@pytest.mark.parametrize("spread", [1.0, 1e-6, 1e-44])
def test_top_k_keeps_exactly_k_and_their_ties(any_backend, spread):
    """At this temperature every kept token is as likely as any other, so the log-probability counts them."""
    x, k = (
        torch.randn(1003).mul(spread).expand(12, -1),
        torch.tensor([1, 2, 3, 5, 8, 9, 100, 500, 501, 502, 1002, 5000]),
    )
    counts = (x >= x[0].sort(descending=True).values[k.clamp(max=1003) - 1, None]).sum(-1)
    found = draw(x.to(any_backend), top_k=k, temperature=1e12)
    assert torch.equal(found.logprobs.neg().exp().round().long().cpu(), counts)


def test_top_p_stops_where_the_sum_reaches_it(any_backend):
    x = torch.tensor([[0.0, 0.0, -INF, 0.0, 0.0]] * 2 + [[2.0, 1.0, -INF, 1.0, -9.0]] * 3, device=any_backend)
    found = draw(x, top_p=[0.25, 0.5, 0.57, 0.58, 0.9999], seed=0, position=1)  # A draw near the end.
    totals = [4, 4, 1, 1 + 2 / math.e, 1 + 2 / math.e]
    weights = (x.gather(1, found.tokens[:, None])[:, 0] - x.amax(1)).exp()
    assert (weights / found.logprobs.exp()).tolist() == pytest.approx(totals, rel=1e-6)


@pytest.mark.parametrize("top_p", [0, 1e-50, torch.zeros(7), torch.full((7,), 1e-50, dtype=torch.float64)], ids=str)
def test_a_top_p_of_zero_keeps_the_largest(any_backend, top_p):
    x = torch.randn(7, 1003, device=any_backend)
    for top_k in (None, 40):
        found = softfuse.sample(x, top_k=top_k, top_p=top_p.to(any_backend) if torch.is_tensor(top_p) else top_p)
        assert torch.equal(found.tokens, x.argmax(-1))
        assert found.logprobs.abs().max() < 1e-6


def test_greedy_takes_the_first_maximum(any_backend):
    x = torch.zeros(3, 1003, device=any_backend)
    x[0, [1002, 40, 700]], x[1, 1002], x[2, 5:] = 2.0, 1e-45, -0.0
    found = draw(x, temperature=0.0, top_p=0.1)
    assert (found.tokens.tolist(), found.logprobs.tolist()) == ([40, 1002, 0], [0.0] * 3)


def test_hard_rows(any_backend):
    low = torch.finfo(torch.float32).min
    rows = [[-INF, 0, -INF], [12, 11, 0], [-INF] * 3, [0, NAN, 9], [0, INF, 1], [low] * 3, [-1e7] * 3, [low, -low, 0]]
    x = torch.tensor(rows, device=any_backend)
    for filters in ({}, {"top_k": 1}, {"top_k": 2, "top_p": 0.5}):
        tokens, logprobs = draw(x, temperature=[1, 1e-4, 1, 1, 0, 1, 1, 1], **filters)
        assert tokens[[0, 1, 2, 3, 4, 7]].tolist() == [1, 0, -1, -1, -1, 1]
        expected = [0, 0, NAN, NAN, NAN, -math.log(3), -math.log(3), 0]
        assert logprobs.tolist() == pytest.approx(expected, nan_ok=True, abs=1e-6)
    assert softfuse.sample(x[:, :0]).tokens.tolist() == [-1] * 8
    assert softfuse.sample(x[:0]).tokens.shape == (0,)


def test_rows_that_a_grammar_has_nearly_emptied(any_backend):
    x = torch.full((6, 2501), -INF)
    for row, allowed in zip(x, ([0], [2500], [0, 1], [1200, 2500], [3, 4, 2499], [7]), strict=True):
        row[allowed] = torch.randn(len(allowed))
    assert_draws(x.to(any_backend), top_k=[0, 50, 1, 50, 2, 0], top_p=[1.0, 0.9, 1.0, 0.99, 0.9, 0.1])


@pytest.mark.parametrize(("bits", "token"), [("0", 1), ("~0ull", 1001)])
def test_the_most_extreme_draws_land_on_kept_tokens(emulate, bits, token):
    emulate(edit={"sampling/philox.cuh": ("return u64(c0) << 32 | c1;", f"return {bits};")})
    x = torch.full((1, 1003), -INF)
    x[0, [1, 500, 1001]] = torch.tensor([-25.0, 0.0, -25.0])
    with softfuse.use_backend("cuda"):
        assert softfuse.sample(x).tokens.item() == token


def test_a_setting_out_of_range_on_a_gpu_gives_minus_one(any_backend, monkeypatch):
    monkeypatch.setattr("softfuse.dispatch.modes.can_read_values", lambda tensor: False)
    x = logits(3, 1003, device=any_backend)
    for name, good, bad in (
        ("temperature", 1, (-1, INF, NAN)),
        ("top_p", 1, (-0.5, 1.5, NAN)),
        ("min_p", 0, (-1, 2, NAN)),
    ):
        for value in bad:
            tokens, logprobs = draw(x, **{name: [good, value, good]})
            assert (tokens == -1).tolist() == logprobs.isnan().tolist() == [False, True, False]


def test_a_request_gets_the_same_token_in_any_batch_and_layout(any_backend):
    x = torch.randn(9, 1003, device=any_backend)
    settings = every_setting(x, **mixed(9, 1003, random.Random(8)))
    together = softfuse.sample(x, **settings)
    transposed = softfuse.sample(
        x.t().contiguous().t().view(3, 3, -1), **{k: v.view(3, 3) for k, v in settings.items()}
    )
    assert all(torch.equal(a, b.flatten()) for a, b in zip(together, transposed, strict=True))
    for row in range(9):
        alone = softfuse.sample(x[row].clone(), **{name: value[row].item() for name, value in settings.items()})
        assert [y.item() for y in alone] == [y[row].item() for y in together]


@pytest.mark.parametrize("source", ["seed", "position", "generator"])
def test_frequencies_follow_the_distribution(any_backend, source):
    draws = 2**20 if any_backend.type == "cuda" else 3000
    x, options = torch.randn(19), {"temperature": 2.0, "top_k": 12, "top_p": 0.9}
    counter = torch.arange(draws, device=any_backend)
    randomness = {"seed": {"seed": counter}, "position": {"seed": 5, "position": counter}}.get(source, {})
    tokens = softfuse.sample(x.to(any_backend).expand(draws, -1), **options, **randomness).tokens
    assert chi_square(tokens, accuracy.filtered(x[None], **options)[0].exp()) < 4
    assert chi_square(tokens, accuracy.filtered(x[None], **options | {"temperature": 1.3})[0].exp().clamp(min=1e-2)) > 4


@pytest.mark.gpu
def test_the_far_tail_is_reached(device):
    x = torch.zeros(131_073, device=device)
    x[70_000] = 20
    tokens = softfuse.sample(x.expand(2_000_000, -1), seed=1, position=torch.arange(2_000_000, device=device)).tokens
    tail = tokens[tokens != 70_000]
    assert abs(len(tail) - 540) < 4 * 540**0.5
    assert chi_square(tail // 16_385, torch.full((8,), 1 / 8)) < 4


@pytest.mark.parametrize("source", ["random", "distilbert/distilgpt2"])
def test_the_kept_set_is_that_of_transformers(device, source):
    transformers = pytest.importorskip("transformers")
    x = logits(4, 50_257)
    if source != "random":
        try:
            model = transformers.AutoModelForCausalLM.from_pretrained(source)
        except OSError as error:
            pytest.skip(f"{source} cannot be fetched: {error}")
        x = model(torch.tensor([[464, 7850, 550, 17450]])).logits[0].detach()
    settings = {"temperature": [0.7, 1.0, 1.5, 1.0], "top_k": [50, 50_257, 9000, 40], "top_p": [0.9, 0.95, 0.8, 1.0]}
    settings["min_p"] = [0.0, 0.0, 0.01, 0.05]
    tokens, logprobs = assert_draws(x.to(device), **settings)
    kinds = [getattr(transformers, f"{name}LogitsWarper") for name in ("Temperature", "TopK", "TopP", "MinP")]
    for row, *values in zip(range(4), *settings.values(), strict=True):
        processors = transformers.LogitsProcessorList(kind(value) for kind, value in zip(kinds, values, strict=True))
        theirs = processors(None, x[row, None].double()).log_softmax(-1)
        assert logprobs[row].item() == pytest.approx(theirs[0, tokens[row]].item(), abs=3e-6)


def test_an_unsigned_seed_tensor_acts_as_the_number_does():
    x = torch.zeros(1000)
    for seed, dtype in ((2**64 - 3, torch.uint64), (2**32 - 3, torch.uint32)):
        assert softfuse.sample(x, seed=torch.tensor(seed, dtype=dtype)).tokens == softfuse.sample(x, seed=seed).tokens


def test_the_generator_is_used_and_advances(any_backend):
    x, generator = torch.zeros(8, 1000, device=any_backend), torch.Generator(any_backend).manual_seed(1)
    first, second = (softfuse.sample(x, generator=generator).tokens for _ in range(2))
    assert len({*first.tolist(), *second.tolist()}) > 12
    assert torch.equal(softfuse.sample(x, generator=generator.manual_seed(1)).tokens, first)
    torch.manual_seed(1)
    assert torch.equal(softfuse.sample(x).tokens, first)


def test_a_repeated_call_is_one_launch_and_follows_its_numbers(any_kernels, launches, monkeypatch):
    x = torch.zeros(2, 1000, device=any_kernels)
    softfuse.sample(x, seed=0, position=0)
    monkeypatch.delattr("softfuse.ops.sampling.function.check_sampling")
    for seed, position in ((0, 1), (2**64 - 1, 2**40), (-1, 2**40), (3, -2)):
        expected = philox.uniform(torch.tensor(seed - 2**64 * (seed >= 2**63)), torch.tensor(position)) * 1000
        assert softfuse.sample(x, seed=seed, position=position).tokens.tolist() == [int(expected)] * 2
    assert launches == ["sample"] * 5
    with pytest.raises(ValueError, match="seed must fit in 64 bits"):
        softfuse.sample(x, seed=2**64, position=0)


@pytest.mark.gpu
def test_a_graph_follows_its_inputs_and_draws_anew(device):
    x, graph = torch.randn(16, 151_936, device=device), torch.cuda.CUDAGraph()
    settings = {name: value.clone() for name, value in every_setting(x, top_k=500, top_p=0.9).items()}
    with torch.cuda.graph(graph):
        seeded, unseeded = softfuse.sample(x, **settings), softfuse.sample(x, top_p=0.9)
    seen = set()
    for _ in range(3):
        settings["position"] += 16
        settings["top_k"] //= 2
        graph.replay()
        assert accuracy.sampling_error(x, *seeded, **settings) < 3e-6
        seen.update(unseeded.tokens.tolist())
    assert len(seen) > 44


@pytest.mark.gpu
def test_two_streams_give_their_solo_results(device):
    work = [(torch.randn(32, 151_936, device=device), torch.cuda.Stream()) for _ in range(2)]
    options = {"top_k": 3000, "top_p": 0.9, "seed": 3}
    solo = [softfuse.sample(x, **options) for x, _ in work]
    torch.cuda.synchronize()
    found = []
    for x, stream in work * 1000:
        with torch.cuda.stream(stream):
            found.append(softfuse.sample(x, **options))
    torch.cuda.synchronize()
    assert all(all(map(torch.equal, ours, theirs)) for ours, theirs in zip(found, solo * 1000, strict=True))


def test_one_compiled_graph_serves_every_setting(any_backend):
    def step(x, position, top_p):
        return softfuse.sample(x, top_k=9, top_p=top_p, seed=4, position=position), softfuse.sample(x).tokens

    torch.compiler.reset()
    backend = "inductor" if any_backend.type == "cuda" else "aot_eager"
    compiled, seen = torch.compile(step, fullgraph=True, dynamic=True, backend=backend), set()
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows, position, top_p in ((3, 5, 0.9), (4, 6, 0.5), (5, 70, 0.7)):
            x = torch.randn(rows, 1000, device=any_backend) / 9
            seeded, unseeded = compiled(x, position, top_p)
            assert all(map(torch.equal, seeded, step(x, position, top_p)[0]))
            seen.update(unseeded.tolist())
    assert len(seen) > 9


def test_the_log_probability_has_a_gradient_through_the_formula():
    x, temperature = torch.randn(3, 9, dtype=torch.float64), torch.tensor([0.5, 0.0, 2.0], requires_grad=True)
    x[:, 2] = -INF
    options = {"temperature": temperature, "top_k": 5, "seed": 2}
    assert softfuse.explain(softfuse.sample, x, **options).backend == "reference"
    tokens, logprobs = softfuse.sample(x.requires_grad_(), **options)
    leaves, keep = (x, temperature), x >= x.topk(5).values[:, -1:]
    truth = (x.where(keep, 0.0)[::2] / temperature[::2, None]).where(keep[::2], -INF).log_softmax(-1)
    expected = torch.autograd.grad(truth.gather(1, tokens[::2, None]).sum(), leaves)
    torch.testing.assert_close(torch.autograd.grad(logprobs.sum(), leaves), expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"logits": [1.0]}, TypeError, "logits must be a Tensor"),
        ({"logits": torch.zeros(3).long()}, NotImplementedError, "pass floating-point logits"),
        ({"logits": torch.zeros(())}, IndexError, "logits is 0-d"),
        ({"logits": torch.zeros(1).expand(2**30 + 1)}, ValueError, "logits may have up to"),
        ({"temperature": -1}, ValueError, "temperature must be zero or positive"),
        ({"temperature": None}, TypeError, "temperature must be a number"),
        ({"temperature": torch.tensor([1, -2.0])}, ValueError, "temperature must be .* but holds -2"),
        ({"temperature": torch.tensor(1e300, dtype=torch.float64)}, ValueError, "finite in float32, but holds 1e"),
        ({"top_p": -1e-50}, ValueError, "top_p must be from 0 to 1"),
        ({"top_p": 1.01}, ValueError, "top_p must be from 0 to 1"),
        ({"top_p": torch.ones(3)}, RuntimeError, "top_p must have one value for each row"),
        ({"min_p": NAN}, ValueError, "min_p must be"),
        ({"top_k": 2.0}, TypeError, "top_k must be an int"),
        ({"top_k": torch.ones(2)}, TypeError, "top_k must hold integers"),
        ({"seed": True}, TypeError, "seed must be an int"),
        ({"position": torch.ones(2, device="meta").long()}, RuntimeError, "position is on meta"),
        ({"generator": 3}, TypeError, "generator must be a torch.Generator"),
        ({"generator": torch.Generator(), "seed": 1}, ValueError, "a seed or a generator, not both"),
    ],
)
def test_a_bad_argument_is_named(change, error, message):
    with pytest.raises(error, match=message):
        softfuse.sample(**{"logits": torch.zeros(2, 5)} | change)

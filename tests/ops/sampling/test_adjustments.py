"""The sampler's settings that come before the temperature, `draw`, and `sampling_probs`."""

import math
import random

import pytest
import torch
from emulator import AMPERE
from support import DTYPES, INF, NAN, logits, short
from support.sampling import SCHEDULES, adjustments, chi_square, every_setting, mixed, packed, varied

import softfuse
from softfuse.cuda.rows.source import source
from softfuse.dispatch.settings import use_schedule
from softfuse.lab import accuracy
from softfuse.reference import philox

FILTERS = ("temperature", "top_k", "top_p", "min_p")
RANDOMNESS = ("seed", "position", "draw")


def assert_right(x, **settings):
    """Checks a draw, and the whole distribution. Adjusted logits are rounded to float32, which is most of the error."""
    found = softfuse.sample(x, **settings)
    assert accuracy.sampling_error(x, *found, **settings) < 3e-5
    settings = {name: value for name, value in settings.items() if name not in RANDOMNESS}
    filters = {name: settings[name] for name in FILTERS if name in settings}
    exact = accuracy.filtered(accuracy.adjusted(x, **settings), **filters).exp()
    probabilities = softfuse.sampling_probs(x, **settings)
    assert probabilities.dtype == torch.float32
    assert accuracy.error("softmax", probabilities, exact) < 5e-5
    assert torch.equal(probabilities > 1e-30, exact > 1e-30)
    assert torch.allclose(probabilities.gather(1, found.tokens[:, None])[:, 0].log(), found.logprobs, atol=1e-5)


@pytest.mark.parametrize(("label", "dtype"), list(zip(SCHEDULES, DTYPES, strict=True)), ids=short)
def test_mixed_batches_on_every_schedule(device, label, dtype):
    chance, rows = random.Random(5), 24
    with use_schedule(SCHEDULES[label]):
        for width in (1, 7, 1003, 2504):
            x = (3 * torch.randn(rows, width)).to(device, dtype)
            settings = every_setting(x, **mixed(rows, width, chance)) | adjustments(rows, width, chance, device)
            assert_right(x, **settings, draw=torch.arange(rows, device=device))


def test_mixed_batches_by_the_reference_in_slabs(monkeypatch):
    monkeypatch.setattr("softfuse.reference.slabs.CPU_SLAB_VALUES", 5000)
    chance, x = random.Random(6), 3 * torch.randn(24, 1003)
    settings = every_setting(x, **mixed(24, 1003, chance)) | adjustments(24, 1003, chance, "cpu")
    assert softfuse.explain("sample", x, **settings).backend == "reference"
    assert_right(x, **settings)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=short)
@pytest.mark.parametrize("width", [32_000, 50_257, 151_936, 262_208, 2**20 + 3])
def test_real_sizes(device, width, dtype):
    chance, x = random.Random(width), (3 * torch.randn(16, width)).to(device, dtype)
    settings = every_setting(x, top_k=[0, 50, 1, 3000] * 4, temperature=[1.0] * 15 + [0.0])
    assert_right(x, **settings, **adjustments(16, width, chance, device))
    assert_right(x, **every_setting(x, top_k=50, top_p=0.9), **adjustments(16, width, chance, device))


def test_a_gpu_without_clusters_reads_its_inputs_once(emulate):
    emulate(AMPERE)
    x = 3 * torch.randn(2, 9001)
    settings = {"top_k": 900, "seed": 1} | adjustments(2, 9001, random.Random(1), "cpu")
    with softfuse.use_backend("cuda"):
        assert_right(x, **settings)
        assert softfuse.explain("sample", x, **settings).plan.scratch_bytes == 2 * 9004 * 4


def test_probabilities_without_adjustments(served):
    chance = random.Random(2)
    x = varied(30, 1003, chance).to(served)
    filters = {name: every_setting(x, **mixed(30, 1003, chance))[name] for name in FILTERS}
    exact = accuracy.filtered(x, **filters).exp()
    assert accuracy.error("softmax", softfuse.sampling_probs(x, **filters), exact) < 2e-5


def test_a_kept_token_that_is_too_unlikely_to_draw_still_has_its_probability(served):
    found = softfuse.sampling_probs(torch.tensor([0.0, -60.0, -70.0], device=served), top_k=2)
    assert found.tolist() == pytest.approx([1.0, math.exp(-60), 0.0], rel=1e-5, abs=0)


@pytest.mark.parametrize(
    ("penalties", "expected"),
    [({"repetition_penalty": 2}, [1, 2, -2, 0]), ({"frequency_penalty": 0.5, "presence_penalty": 1}, [1, 2, -2.5, 0])],
)
def test_a_penalty_never_rewards_a_negative_logit(served, penalties, expected):
    x, counts = torch.tensor([1.0, 4, -1, 0], device=served), torch.tensor([0, 2, 1, 0], device=served)
    found = softfuse.sampling_probs(x, counts=counts, **penalties)
    assert found.tolist() == pytest.approx(torch.tensor(expected).double().softmax(0).tolist(), rel=1e-6)


def test_the_processors_of_transformers_give_the_same_distribution(served):
    transformers = pytest.importorskip("transformers")
    x, prompt, generated = 3 * torch.randn(1, 5003), torch.randint(5003, (1, 900)), torch.randint(5003, (1, 900))
    banned, biases = list(range(0, 5003, 3)), {(int(t),): 2.5 for t in x[0].topk(40).indices[::2]}
    processors = transformers.LogitsProcessorList(
        [
            transformers.SequenceBiasLogitsProcessor(biases),
            transformers.RepetitionPenaltyLogitsProcessor(1.4),
            transformers.SuppressTokensLogitsProcessor(banned),
            transformers.TemperatureLogitsWarper(1.7),
            transformers.TopKLogitsWarper(200),
            transformers.TopPLogitsWarper(0.95),
            transformers.MinPLogitsWarper(0.02),
        ]
    )
    exact = processors(torch.cat([prompt, generated], 1), x.double()).softmax(-1)
    tensors = {
        "bias": torch.zeros(5003).index_fill(0, torch.tensor(list(biases))[:, 0], 2.5),
        "counts": generated[0].bincount(minlength=5003),
        "in_prompt": prompt[0].bincount(minlength=5003) > 0,
        "allowed": packed(torch.arange(5003) % 3 > 0),
    }
    numbers = {"repetition_penalty": 1.4, "temperature": 1.7, "top_k": 200, "top_p": 0.95, "min_p": 0.02}
    found = softfuse.sampling_probs(x.to(served), **{k: v.to(served) for k, v in tensors.items()}, **numbers).cpu()
    assert torch.equal(found > 0, exact > 0)
    assert accuracy.error("softmax", found, exact) < 1e-5


@pytest.mark.parametrize("width", [1003, 1024])
def test_every_format_and_layout_gives_the_same_bits(device, width):
    x = torch.randn(6, width, device=device)
    base = adjustments(6, width, random.Random(3), device) | {"top_k": 40}
    base["bias"] = base["bias"].mul(8).round() / 8
    base["softcap"], base["frequency_penalty"] = torch.full_like(x[:, 0], 8.0), torch.full_like(x[:, 0], 0.25)
    expected = softfuse.sampling_probs(x, **base)

    def shifted(tensor):
        return torch.cat([tensor[:, :1], tensor], 1)[:, 1:]

    changes = [
        *({"counts": base["counts"].to(dtype)} for dtype in (torch.uint8, torch.int8, torch.int16, torch.int64)),
        *({name: base[name].to(dtype)} for name in ("bias", "softcap") for dtype in (*DTYPES[:2], torch.float64)),
        {"in_prompt": packed(base["in_prompt"]), "allowed": accuracy.unpacked(base["allowed"], width)},
        {"softcap": 8.0, "frequency_penalty": 0.25, "top_k": torch.tensor(40, dtype=torch.int32, device=device)},
        *({name: shifted(base[name])} for name in ("bias", "counts", "in_prompt", "allowed")),
        *({name: base[name].t().contiguous().t()} for name in ("bias", "counts", "in_prompt", "allowed")),
    ]
    for change in changes:
        assert torch.equal(softfuse.sampling_probs(x, **base | change), expected), change
    split = {name: value.unflatten(0, (2, 3)) if torch.is_tensor(value) else value for name, value in base.items()}
    across = x.view(2, 3, -1).transpose(0, 1).contiguous().transpose(0, 1)
    assert torch.equal(softfuse.sampling_probs(across, **split).flatten(0, 1), expected)


def test_tensors_broadcast_over_the_rows(served):
    x = torch.randn(2, 3, 70, device=served)
    each = {name: value[0] for name, value in adjustments(1, 70, random.Random(0), served).items()}
    each["counts"] = torch.randint(3, (2, 1, 70), device=served)
    whole = {name: value.expand(2, 3, -1).contiguous() if value.dim() else value for name, value in each.items()}
    assert torch.equal(softfuse.sampling_probs(x, **each), softfuse.sampling_probs(x, **whole))
    shift = torch.full((2, 3, 1), 0.5, device=served)
    assert torch.equal(softfuse.sampling_probs(x, bias=shift), softfuse.sampling_probs(x + 0.5))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=short)
def test_settings_that_change_no_logit_change_no_bit(device, dtype):
    x = logits(12, 2501, dtype=dtype, device=device)
    settings = every_setting(x, **mixed(12, 2501, random.Random(9)))
    neutral = adjustments(12, 2501, random.Random(9), device) | {"softcap": None, "bias": torch.zeros_like(x)}
    neutral |= {"allowed": None, "repetition_penalty": torch.ones_like(x[:, 0]), "frequency_penalty": 0}
    with use_schedule(SCHEDULES["cluster"]):
        found = softfuse.sample(x, **settings, **neutral | {"presence_penalty": 0, "draw": 0})
        assert all(map(torch.equal, found, softfuse.sample(x, **settings)))


def test_any_mix_of_settings_needs_one_of_three_kernels(device):
    x = logits(2, 1000, device=device)
    tensors = every_setting(x, top_k=5) | adjustments(2, 1000, random.Random(0), device) | {"draw": x[:, 0].long()}
    chance, sources = random.Random(1), set()
    for size in [*range(len(tensors) + 1)] * 4:
        mix = {name: tensors[name] for name in chance.sample(sorted(tensors), size)}
        mix["counts"] = tensors["counts"].to(chance.choice([torch.uint8, torch.int64]))
        mix |= {name: mix[name][0].item() for name in mix if mix[name].dim() == 1 and chance.random() < 0.5}
        mix |= {"softcap": 30.0} if isinstance(mix.get("softcap"), float) else {}
        sources.add(source(softfuse.explain("sample", x, **mix).plan.kernel).text)
    assert len(sources) == 3


def test_penalties_that_are_off_read_no_counts(emulate):
    emulator, x = emulate(), logits(2, 4096)
    tensors = {"counts": torch.ones(2, 4096, dtype=torch.int32), "in_prompt": x < 0}
    with softfuse.use_backend("cuda"):
        for penalty, rows_read in ((1.0, 0), (torch.tensor([1.0, 1.0]), 0), (torch.tensor([1.0, 1.2]), 1)):
            emulator.traffic.clear()
            softfuse.sample(x, seed=1, repetition_penalty=penalty, **tensors)
            assert 0 <= emulator.traffic["loaded"] - x.nbytes - rows_read * 4096 * 5 < 1000


def test_a_repeated_call_is_one_launch_and_follows_its_numbers(device, launches, monkeypatch):
    x, counts = torch.tensor([[3.0, 2.0, 0.0]], device=device), torch.tensor([[1, 0, 0]], device=device)
    options = {"counts": counts, "temperature": 0.0, "seed": 0}
    assert softfuse.sample(x, presence_penalty=0.5, **options).tokens.item() == 0
    assert softfuse.sample(x, presence_penalty=0.0, temperature=0.0, seed=0).tokens.item() == 0
    monkeypatch.delattr("softfuse.ops.sampling.function.check_sampling")
    assert softfuse.sample(x, presence_penalty=1.5, **options).tokens.item() == 1
    counts[0, 1] = 1
    assert softfuse.sample(x, presence_penalty=4.0, **options).tokens.item() == 2
    assert launches == ["sample"] * 4
    with pytest.raises(ValueError, match="presence_penalty needs counts"):
        softfuse.sample(x, presence_penalty=1.0, temperature=0.0, seed=0)


def test_a_tiny_softcap_makes_every_token_as_likely(served):
    x = torch.tensor([-1.0, 0.0, 2.0, 5.0], device=served)
    assert softfuse.sampling_probs(x, softcap=x.new_tensor(1e-42)).tolist() == pytest.approx([0.25] * 4)


def test_hard_rows(served):
    x = torch.tensor([[NAN, 1.0, INF], [0.0, 1.0, 2.0], [NAN, 1.0, 2.0], [0.0, 0.0, -1.0]], device=served)
    allowed = torch.tensor([[0b010], [0], [0b011], [0b111]], dtype=torch.int32, device=served)
    assert softfuse.sample(x, allowed=allowed, temperature=0).tokens.tolist() == [1, -1, -1, 0]
    found = softfuse.sampling_probs(x, allowed=allowed, temperature=0).flatten().tolist()
    assert found == pytest.approx([0, 1, 0, *[NAN] * 6, 1, 0, 0], nan_ok=True)
    assert softfuse.sampling_probs(x[:, :0], bias=x[:, :0]).shape == (4, 0)
    assert softfuse.sample(x[:, :0], bias=x[:, :0]).tokens.tolist() == [-1] * 4
    assert softfuse.sampling_probs(x[:0]).shape == (0, 3)


def test_a_setting_out_of_range_on_a_gpu_gives_minus_one(served, values_unseen):
    x, counts = logits(3, 70, device=served), torch.zeros(3, 70, dtype=torch.int64, device=served)
    bad = {"softcap": (0, -1, NAN), "repetition_penalty": (0, -1, INF, NAN)}
    for name, values in (bad | dict.fromkeys(("frequency_penalty", "presence_penalty"), (INF, -INF, NAN))).items():
        for value in values:
            settings = {"counts": counts, name: torch.tensor([1.0, value, 1.0], device=served)}
            tokens, logprobs = softfuse.sample(x, **settings)
            assert (tokens == -1).tolist() == logprobs.isnan().tolist() == [False, True, False]
    counts[1, 69] = -(2**32)
    found = softfuse.sampling_probs(x, counts=counts, presence_penalty=1.0)
    assert found.isnan().all(-1).tolist() == found.isnan().any(-1).tolist() == [False, True, False]


def test_draw_is_the_upper_half_of_the_counter(any_backend):
    ones = torch.tensor(-1)
    assert [int(word) for word in philox.block(ones, ones, ones)] == [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]
    x, draws = torch.zeros(4, 1000, device=any_backend), torch.tensor([0, 1, -1, 2**40])
    expected = (philox.uniform(torch.tensor(3), torch.tensor(5), draws) * 1000).long().tolist()
    assert softfuse.sample(x, seed=3, position=5, draw=draws.to(any_backend)).tokens.tolist() == expected
    assert [softfuse.sample(x[0], seed=3, position=5, draw=n).tokens.item() for n in draws.tolist()] == expected
    assert softfuse.sample(x[0], seed=3, position=5).tokens.item() == expected[0]


def test_two_draws_at_one_position_are_independent(any_backend):
    x, seeds = torch.zeros(2000, 4, device=any_backend), torch.arange(2000, device=any_backend)
    first, second = (softfuse.sample(x, seed=seeds, draw=n).tokens for n in (0, 1))
    assert chi_square(4 * first + second, torch.full((16,), 1 / 16)) < 4


@pytest.mark.gpu
def test_a_graph_follows_its_tensors(device):
    x, graph = torch.randn(8, 151_936, device=device), torch.cuda.CUDAGraph()
    settings = every_setting(x, top_k=50) | adjustments(8, 151_936, random.Random(0), device)
    with torch.cuda.graph(graph):
        found = softfuse.sample(x, **settings)
    for seed in (1, 2):
        for name, value in adjustments(8, 151_936, random.Random(seed), device).items():
            settings[name].copy_(value)
        graph.replay()
        assert accuracy.sampling_error(x, *found, **settings) < 3e-5


def test_one_compiled_graph_serves_every_penalty(served):
    def step(x, counts, penalty, draw):
        options = {"counts": counts, "repetition_penalty": penalty, "allowed": x > -1, "top_k": 9}
        return *softfuse.sample(x, seed=4, draw=draw, **options), softfuse.sampling_probs(x, **options)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows, penalty, draw in ((3, 1.5, 5), (4, 1.25, 6), (5, 2.0, 70)):
            given = torch.randn(rows, 1000, device=served), torch.randint(2, (rows, 1000), device=served), penalty, draw
            assert all(map(torch.equal, compiled(*given), step(*given)))


def test_probabilities_have_a_gradient_through_the_formula():
    x, bias = (torch.randn(3, 9, dtype=torch.float64, requires_grad=True) for _ in range(2))
    options = {"counts": torch.randint(3, (3, 9)), "repetition_penalty": 1.3, "softcap": 4.0, "top_k": 5}
    assert torch.autograd.gradcheck(lambda x, bias: softfuse.sampling_probs(x, bias=bias, **options), (x, bias))


COUNTS = torch.zeros(2, 40, dtype=torch.int64)
BAD = [
    ({"softcap": 0}, ValueError, "softcap must be positive"),
    ({"softcap": torch.tensor([1.0, NAN])}, ValueError, "softcap must be positive, but holds nan"),
    ({"bias": 1.0}, TypeError, "bias must be a Tensor"),
    ({"bias": COUNTS}, TypeError, "bias must be floating"),
    ({"bias": torch.zeros(3, 40)}, RuntimeError, r"bias must have a value for each token, in shape \(2, 40\)"),
    ({"allowed": COUNTS}, TypeError, "allowed must be boolean, or int32 with a bit for each token, not torch.int64"),
    ({"allowed": COUNTS.int()}, RuntimeError, r"allowed must have a bit for each token, .* \(2, 2\)"),
    ({"allowed": COUNTS[:, :1].int()}, RuntimeError, "allowed must have a bit for each token"),
    ({"in_prompt": COUNTS[:, :1].bool()}, RuntimeError, "in_prompt must have a value for each token"),
    ({"in_prompt": COUNTS.bool().to("meta")}, RuntimeError, "in_prompt is on meta, but logits is on cpu"),
    ({"counts": COUNTS.float()}, TypeError, "counts must hold integers"),
    ({"counts": COUNTS - 1}, ValueError, "counts must be zero or positive, but holds -1"),
    ({"counts": COUNTS, "repetition_penalty": 0}, ValueError, "repetition_penalty must be positive"),
    ({"counts": COUNTS, "presence_penalty": INF}, ValueError, "presence_penalty must be .* finite"),
    ({"counts": COUNTS, "frequency_penalty": None}, TypeError, "frequency_penalty must be a number"),
    ({"repetition_penalty": 1.2}, ValueError, "repetition_penalty needs counts or in_prompt"),
    ({"in_prompt": COUNTS.bool(), "frequency_penalty": torch.ones(2)}, ValueError, "frequency_penalty needs counts"),
]


@pytest.mark.parametrize("name", ["sample", "sampling_probs"])
@pytest.mark.parametrize(("change", "error", "message"), BAD)
def test_a_bad_argument_is_named(name, change, error, message):
    with pytest.raises(error, match=f"{name}: {message}"):
        getattr(softfuse, name)(torch.zeros(2, 40), **change)

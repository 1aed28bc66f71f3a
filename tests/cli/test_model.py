"""`softfuse model`, on a very small Llama."""

import argparse
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import softfuse
from softfuse.cli import model as cli
from softfuse.lab import timing
from softfuse.lab.model import contenders, generation, measure, runs, steps, training
from softfuse.lab.model.runs import Case, Shape

transformers = pytest.importorskip("transformers")

SMALL = Shape(1, 32, 2, 1, 32, 200, "float32")
RUN = ("model", "--device", "cpu", "--tokens", 5, "--output", "run.json")
VERSION_1 = Path(__file__).parents[1] / "data" / "model-version-1.json"
TRAINING, PACKED = Case("training", 2, 5), Case("packed", 1, 40)
GENERATE, COMPILED = Case("generate", 2, 5, 4), Case("compiled", 2, 5, 4)


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    monkeypatch.setitem(contenders.SHAPES, "cpu", SMALL)
    monkeypatch.setattr(measure, "CPU_ROUNDS", 2)


@pytest.fixture
def model():
    return contenders.build(SMALL, torch.device("cpu"))


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Makes a fallback a failure, with the CPU's kernels in place of CUDA's."""
    use_backend = softfuse.use_backend
    monkeypatch.setattr(steps, "expects_kernels", lambda device: True)
    monkeypatch.setattr(softfuse, "use_backend", lambda name: use_backend("cpu"))


@pytest.fixture
def compiling(monkeypatch):
    """Lets `generate` compile on a CPU, with Dynamo alone."""
    config = transformers.CompileConfig(backend="eager", mode=None)
    config._compile_all_devices = True
    generate = generation.Generation.generate
    monkeypatch.setattr(generation.Generation, "generate", lambda *a, **k: generate(*a, **k, compile_config=config))
    yield
    torch.compiler.reset()


def spy(monkeypatch, owner, name, change=lambda result: result):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(args) or change(real(*args, **kwargs)))
    return calls


def notes(model, case):
    """The notes of stock and of softfuse, each after a check that only a failure has cost the contender its times."""
    found = measure.measure(model, case).measurements
    for each in found.values():
        assert len(each.wall_microseconds) == (0 if ":" in (each.note or "") else 2)
    return found["stock"].note, found["softfuse"].note


def after_apply(monkeypatch, change):
    apply = softfuse.hf.apply
    monkeypatch.setattr(softfuse.hf, "apply", lambda model, **options: (apply(model, **options), change(model))[0])


@pytest.mark.filterwarnings("error:.*past_key_values")
def test_a_run_is_saved_and_shown(command, refusal):
    printed = command(*RUN, "--layers", 2, "--batch", 3)
    assert printed == command("model", "--show", "run.json") + " Saved 4 of 4 cases to run.json"
    assert "Liger loss: unavailable: Liger needs a GPU" in printed
    assert "with its prefill" in printed
    run = runs.FORMAT.load(Path("run.json"))
    assert (run.model.layers, run.machine["transformers"]) == (2, transformers.__version__)
    generated = [Case("generate", batch, 5, 2) for batch in (1, 32)]
    assert [x.case for x in run.results] == [Case("training", 3, 5), Case("packed", 1, 15), *generated]
    rounds = [len(each.wall_microseconds) for x in run.results for each in x.measurements.values()]
    assert rounds == [2, 0, 0, 2, 2] * 2 + [2, 2] * 2

    data = json.loads(Path("run.json").read_text())
    stock, ours = (data["results"][0]["measurements"][name] for name in ("stock", "softfuse loss"))
    stock.update(wall_microseconds=[3000], peak_bytes=2**31)
    ours.update(wall_microseconds=[9000, 4000, 1000], peak_bytes=2**29)
    Path("run.json").write_text(json.dumps(data))
    assert "softfuse loss 4.00 1.00 to 9.00 0.750 0.50 0.250" in command("model", "--show", "run.json")
    ours.update(wall_microseconds=[0])
    Path("run.json").write_text(json.dumps(data))
    assert "is damaged" in refusal("model", "--show", "run.json")


def test_the_default_cases_on_a_gpu_and_a_choice_of_them():
    def cases(chosen):
        return cli._cases(argparse.Namespace(steps=chosen, batch=None, tokens=None), torch.device("cuda"))

    trained = [Case("training", 4, 2048), Case("training", 1, 16384), Case("packed", 1, 16384)]
    generated = [Case(step, batch, 512, 64) for step in ("generate", "compiled") for batch in (1, 32)]
    assert cases(None) == trained + generated
    assert cases(["compiled", "packed"]) == trained[2:] + generated[2:]


def test_the_contenders_share_the_weights_and_change_neither_them_nor_stock(model):
    weights, copy = [x.clone() for x in model.parameters()], contenders.sharing_weights(model)
    assert [id(x) for x in copy.parameters()] == [id(x) for x in model.parameters()]
    assert copy.model.layers[0].self_attn.config is copy.config is not model.config
    assert notes(model, TRAINING) == (None, "its attention is stock's")
    assert all(map(torch.equal, weights, model.parameters()))
    tokens = torch.ones(1, 3, dtype=torch.long)
    assert model(tokens, labels=tokens).logits is not None


def test_the_packed_row_is_the_collators_and_keeps_its_sequences_apart(model):
    step, lengths = training.Training(model, PACKED), training.packed_lengths(40)
    assert len(set(lengths)) > 2
    sequences = step.tokens[0].split(lengths)
    collated = transformers.DataCollatorWithFlattening()([{"input_ids": x.tolist()} for x in sequences])
    assert {name: x.tolist() for name, x in step.inputs.items()} == {name: x.tolist() for name, x in collated.items()}
    total = sum(model(x[None], labels=x[None]).loss.item() * (len(x) - 1) for x in sequences if len(x) > 1)
    assert step.check(step.contenders[0], model).loss == pytest.approx(total / (40 - len(lengths)), rel=1e-6)


def test_the_time_of_generate_is_for_each_new_token(model, monkeypatch):
    spy(monkeypatch, timing, "timed", lambda timed: (timed[0], 2.0))
    assert measure.measure(model, GENERATE).measurements["softfuse"].wall_microseconds == [5e5] * 2


@pytest.mark.parametrize("case", [TRAINING, PACKED, GENERATE], ids=str)
def test_a_wrong_contender_is_not_timed(model, monkeypatch, case):
    after_apply(monkeypatch, lambda model: setattr(model.model.layers[0].self_attn, "scaling", 9.0))
    stock, ours = notes(model, case)
    assert (stock, ours.partition(" error")[0]) == (None, "wrong: relative")


def test_a_wrong_loss_with_right_gradients_is_not_timed(model, monkeypatch):
    def add_to_loss(module, inputs, output):
        output.loss = output.loss + 0.1

    after_apply(monkeypatch, lambda model: model.register_forward_hook(add_to_loss))
    assert notes(model, TRAINING) == (None, "wrong: the loss is not stock's")


@pytest.mark.parametrize("rank", [49, 50], ids=["outside top-p", "outside top-k"])
def test_a_token_that_should_have_been_dropped_is_a_failure(model, monkeypatch, rank):
    def sample(logits, **settings):
        return SimpleNamespace(tokens=logits.topk(rank + 1).indices[:, rank])

    monkeypatch.setattr("softfuse.hf.generation.sample", sample)
    monkeypatch.setattr("softfuse.hf.generation.unsupported_reason", lambda logits: None)
    monkeypatch.setattr(generation, "TOP_P", 0.9 if rank == 49 else 1.0)
    stock, ours = notes(model, GENERATE)
    assert (stock, "a token is outside top-k" in ours) == (None, True)


def test_running_out_of_memory_in_a_turn_costs_only_that_contender(command, monkeypatch):
    def run_out_in_the_last_turn(model):
        calls = iter(range(3))  # The check, the warm-up and the first turn.

        def hook(*_):
            if next(calls, None) is None:
                raise torch.OutOfMemoryError("CUDA out of memory")

        model.register_forward_hook(hook)

    after_apply(monkeypatch, run_out_in_the_last_turn)
    assert "softfuse: failed: OutOfMemoryError" in command(*RUN, "--steps", "packed", status=1)
    (result,) = runs.load(Path("run.json")).results
    assert [len(each.wall_microseconds) for each in result.measurements.values()] == [2, 0, 0, 0, 0]


def test_without_a_stock_result_the_rest_are_skipped(model, monkeypatch):
    spy(monkeypatch, torch, "multinomial", lambda tokens: 1 / 0)
    assert [note.partition(":")[0] for note in notes(model, GENERATE)] == ["failed", "skipped"]


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize(
    ("case", "part", "unnoticed"), [(TRAINING, "loss", "was not fused"), (GENERATE, "sampler", "did not draw")]
)
def test_a_fallback_is_a_failure_where_kernels_are_expected(model, monkeypatch, case, part, unnoticed):
    apply = softfuse.hf.apply
    assert ":" not in (notes(model, case)[1] or "")
    with monkeypatch.context() as patch:
        patch.setattr(steps, "expects_attention", lambda device: True)
        assert "did not switch the attention" in notes(model, case)[1]
    with monkeypatch.context() as patch:
        patch.setattr(softfuse.hf, "apply", lambda model, **options: apply(model, **{part: False}))
        assert f"did not switch the {part}" in notes(model, case)[1]
    monkeypatch.setattr(softfuse.hf, "apply", lambda model, **options: SimpleNamespace(loss=True, sampler=True))
    assert unnoticed in notes(model, case)[1]


def test_a_long_row_must_get_the_attention_that_apply_reports(model, monkeypatch):
    monkeypatch.setattr(steps, "expects_attention", lambda device: True)
    monkeypatch.setattr(softfuse.hf.auto, "is_long", lambda rows, queries: True)
    apply = softfuse.hf.apply
    monkeypatch.setattr(softfuse.hf, "apply", lambda model, **options: apply(model, attention=True))
    assert notes(model, PACKED) == (None, None)
    after_apply(monkeypatch, lambda model: model.set_attn_implementation("sdpa"))
    monkeypatch.setattr(steps.Step, "check_report", lambda *_: None)
    assert "attention did not run" in notes(model, PACKED)[1]


def test_the_check_forces_the_cuda_backend(model, monkeypatch):
    monkeypatch.setattr(steps, "expects_kernels", lambda device: True)
    assert "the 'cuda' backend was forced" in notes(model, TRAINING)[1]


@pytest.mark.usefixtures("compiling")
def test_compiled_turns_do_not_compile_and_one_that_does_is_a_failure(model, monkeypatch):
    assert notes(model, COMPILED) == ("it ran without CUDA graphs",) * 2
    timed = timing.timed
    monkeypatch.setattr(measure.CompiledGeneration, "contenders", contenders.GENERATION[:1])
    compiled = torch.compile(lambda x: x + 1, backend="eager")
    monkeypatch.setattr(timing, "timed", lambda *args: (compiled(torch.ones(1)), timed(*args))[1])
    assert "a timed turn compiled" in measure.measure(model, COMPILED).measurements["stock"].note


def test_generate_that_does_not_compile_is_a_failure(model):
    assert "did not compile" in notes(model, COMPILED)[0]


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (("--tokens", 1), "from 2 to"),
        (("--layers", 256, "--batch", 4096, "--tokens", 2**17), "more than is free"),
        (("--show", "run.json", "--batch", 2), "does not go with --batch"),
        (("--show", "run.json", "--steps", "packed"), "does not go with --steps"),
        (("--device", "cpu", "--steps", "compiled"), "needs a GPU"),
        (("--output", "."), "exists already"),
    ],
)
def test_bad_options(refusal, words, reason):
    assert reason in refusal("model", *words)


@pytest.mark.parametrize("module", [None, SimpleNamespace(__version__="4.57.0")])
def test_without_transformers_5(refusal, monkeypatch, module):
    monkeypatch.setitem(sys.modules, "transformers", module)
    assert "needs transformers 5" in refusal(*RUN)
    assert not Path("run.json").exists()


def test_a_run_of_version_1_opens_whole(command):
    old = json.loads(VERSION_1.read_text())
    assert old["version"] == 1
    for result in old["results"]:
        result["case"]["new_tokens"] = 0
    assert json.loads(runs.FORMAT.dump(runs.load(VERSION_1))) == old | {"version": 2}
    printed = command("model", "--show", VERSION_1)
    assert "softfuse loss 166.24" in printed
    assert "decode step, 32 × 2,048 tokens" in printed
    assert "GPU speed-up" in printed
    assert "prefill" not in printed

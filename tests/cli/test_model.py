"""`softfuse model`, on a very small Llama."""

import contextlib
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import softfuse
from softfuse.lab import timing
from softfuse.lab.model import measure, runs, steps
from softfuse.lab.model.runs import Case, Shape

transformers = pytest.importorskip("transformers")

SMALL = Shape(1, 32, 2, 1, 32, 200, "float32")
RUN = ("model", "--device", "cpu", "--tokens", 5, "--output", "run.json")


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    monkeypatch.setitem(steps.SHAPES, "cpu", SMALL)
    monkeypatch.setattr(measure, "CPU_ROUNDS", 2)
    with softfuse.use_backend("reference"):  # Nothing to compile.
        yield


@pytest.fixture
def model():
    return steps.build(SMALL, torch.device("cpu"))


def spy(monkeypatch, owner, name, change=lambda result: result):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(args) or change(real(*args, **kwargs)))
    return calls


@pytest.mark.filterwarnings("error:.*past_key_values")
def test_a_run_is_saved_and_shown(command, refusal):
    printed = command(*RUN, "--layers", 2, "--batch", 3)
    assert printed == command("model", "--show", "run.json") + " Saved 3 of 3 cases to run.json"
    run = runs.FORMAT.load(Path("run.json"))
    assert (run.model.layers, run.machine["transformers"]) == (2, transformers.__version__)
    assert [x.case for x in run.results] == [Case("training", 3, 5), Case("decode", 1, 5), Case("decode", 32, 5)]
    assert [len(each.wall_microseconds) for x in run.results for each in x.measurements.values()] == [2] * 9

    data = json.loads(Path("run.json").read_text())
    stock, ours, _ = data["results"][0]["measurements"].values()
    stock.update(wall_microseconds=[3000], gpu_microseconds=[2000])
    ours.update(wall_microseconds=[9000, 4000, 1000], gpu_microseconds=[1000], peak_bytes=2**29)
    Path("run.json").write_text(json.dumps(data))
    assert "softfuse loss 4.00 1.00 to 9.00 0.750 1.00 1.00 to 1.00 2.000 0.50" in command(
        "model", "--show", "run.json"
    )
    ours.update(wall_microseconds=[0])
    Path("run.json").write_text(json.dumps(data))
    assert "is damaged" in refusal("model", "--show", "run.json")


@pytest.mark.parametrize(
    ("kind", "case", "owner", "name"),
    [
        (steps.Training, Case("training", 2, 5), softfuse.hf.loss, "cross_entropy"),
        (steps.Decode, Case("decode", 2, 5), softfuse, "sample"),
    ],
)
def test_each_contender_runs_what_it_says_on_the_same_input(model, monkeypatch, kind, case, owner, name):
    step, weights = kind(model, case), [x.clone() for x in model.parameters()]
    fused, attended = spy(monkeypatch, owner, name), spy(monkeypatch, softfuse.hf.attention, "attention")
    stock = spy(monkeypatch, torch.nn.functional, "scaled_dot_product_attention")
    for contender, counts in zip(step.contenders[::-1], [(1, 1, 0), (2, 1, 1), (2, 1, 2)], strict=True):
        step.choose(contender)
        step()
        assert (len(fused), len(attended), len(stock)) == counts
    assert [key.shape[2] for _, key, *_ in attended + stock] == [5 if kind is steps.Training else 6] * 3
    assert all(map(torch.equal, weights, model.parameters()))


@pytest.mark.parametrize(
    ("owner", "name", "change", "notes"),
    [
        (softfuse.hf.attention, "attention", lambda x: x * 1.1, [None, None, "wrong"] * 3),
        (softfuse.hf.loss, "cross_entropy", lambda x: x + 0.1, [None, "wrong", "wrong"] + [None] * 6),
        (
            softfuse,
            "sample",
            lambda x: x._replace(tokens=x.tokens * 0 - 1),
            [None] * 3 + [None, "failed", "failed"] * 2,
        ),
        (torch, "multinomial", lambda x: 1 / 0, [None] * 3 + ["failed", "skipped", "skipped"] * 2),
    ],
)
def test_a_wrong_contender_is_not_timed_and_the_rest_are(command, monkeypatch, owner, name, change, notes):
    spy(monkeypatch, owner, name, change)
    printed = command(*RUN, status=1)
    found = [each for x in runs.FORMAT.load(Path("run.json")).results for each in x.measurements.values()]
    assert [each.note and each.note.partition(":")[0] for each in found] == notes
    assert all(each.note in printed and not each.wall_microseconds for each in found if each.note)
    assert all(each.wall_microseconds for each in found if not each.note)


@pytest.mark.parametrize(("backend", "failures"), [("cuda", 2), ("triton", 1)])
def test_a_fallback_is_a_failure_where_kernels_are_expected(model, monkeypatch, backend, failures):
    monkeypatch.setattr("softfuse.triton.backend.unsupported_reason", lambda *_: "it is broken")
    monkeypatch.setattr(
        steps, "forced_on_gpu", lambda name, _: softfuse.use_backend(name if name == backend else "reference")
    )
    for step in steps.Training(model, Case("training", 1, 5)), steps.Decode(model, Case("decode", 1, 5)):
        notes = [each.note for each in measure.eager(step).measurements.values() if each.note]
        assert [f"the '{backend}' backend was forced" in note for note in notes] == [True] * failures


def test_graphs_get_no_mask_and_a_failed_one_costs_only_its_own_time(model, monkeypatch):
    step = steps.Decode(model, Case("decode", 2, 5))
    result = measure.eager(step)

    def captured(call):
        if not step.fused:
            raise RuntimeError("cannot capture")
        call()
        return SimpleNamespace(replay=lambda: None)

    monkeypatch.setattr(timing, "captured", captured)
    monkeypatch.setattr(timing, "side_stream", contextlib.nullcontext)
    monkeypatch.setattr(timing, "event_time", lambda call, repeats: 7.0)
    monkeypatch.setattr("transformers.masking_utils.is_tracing", lambda *_: True)  # As during a capture.
    attended = spy(monkeypatch, softfuse.hf.attention, "attention")
    measure.add_gpu_times(step, result)
    stock, *others = result.measurements.values()
    assert (stock.note, len(stock.wall_microseconds)) == ("no GPU time: failed: RuntimeError cannot capture", 2)
    assert [set(each.gpu_microseconds) for each in (stock, *others)] == [set(), {7.0}, {7.0}]
    assert [mask for _, _, _, mask, *_ in attended] == [None, None]


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (("--tokens", 1), "from 2 to"),
        (("--layers", 256, "--batch", 4096, "--tokens", 2**17), "more than is free"),
        (("--show", "run.json", "--batch", 2), "does not go with --batch"),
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


def test_the_published_run_opens(command):
    printed = command("model", "--show", Path(__file__).parents[2] / "docs" / "runs" / "model" / "h100.json")
    assert "softfuse loss 166.24" in printed

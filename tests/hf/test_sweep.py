"""A sample of the sweep over transformers' models, and planted faults that the sweep must report."""

import json
from unittest import mock

import pytest
import torch
from hf import applied, sweep
from hf.models import model_types
from hf.scenarios import SCENARIOS
from hf.verdicts import AGREES, CRASHED, WRONG, outcome, results_of

from softfuse.core.private import has_saved_tensor_hooks
from softfuse.hf import attention as hook
from softfuse.hf.masks import Pattern

pytestmark = pytest.mark.filterwarnings("ignore:.*cu_seq_lens_q does not keep packed sequences apart")

TEXT = {"plain", "left-padded", "steps", "padded static cache", "prompt lookup", "logits to keep", "packed batch"}
TEXT |= {"right-padded", "packed with a cache"}
SAMPLE = {
    "llama": TEXT | {"checkpointed gradients", "switched", "subclassed model", "subclassed layers"},
    "gemma2": TEXT,
    "gemma4_text": TEXT,
    "gpt_oss": TEXT,
    "deepseek_v3": TEXT,
    "llama4_text": TEXT - {"padded static cache"},  # In transformers 5.17, that fails under eager attention too.
    "doge": {"plain", "left-padded", "steps"},
    "bert": {"right-padded", "padded encoder states"},
    "modernbert": {"plain", "right-padded"},
    "umt5": {"plain", "padded decoder", "padded steps"},
    "whisper": {"plain", "steps", "static cache"},
    "vit": {"plain", "gradients"},
    "gemma3": {"image", "generated from image"},
    "qwen2_vl": {"image", "packed image", "packed with planes"},
    "mllama": {"image", "generated from image"},
}
"""Model types that must agree with eager attention, each with the scenarios that must have run for it."""
OTHERS = {
    "grounding-dino": "differ as sdpa does",
    "blt": "differ as sdpa does",
    "deepseek_v32": "refused in all",
    "git": "refused in all",
    "bloom": "never call the hook",
}


def swept(kind):
    if kind not in model_types():
        pytest.skip(f"this release of transformers has no {kind}")
    return list(results_of(kind))


def scenarios_with(verdict, results):
    return {result.scenario for result in results if result.verdict == verdict}


@pytest.mark.parametrize("kind", SAMPLE)
def test_a_model_agrees_with_eager_attention(kind):
    results = swept(kind)
    assert outcome(results) == "agree", [result for result in results if result.verdict != AGREES]
    assert scenarios_with(AGREES, results) >= SAMPLE[kind]
    assert not [result for result in results if result.dense]


@pytest.mark.parametrize("kind", OTHERS)
def test_a_model_that_is_counted_apart(kind):
    assert outcome(swept(kind)) == OTHERS[kind]


APPLIED = {
    **dict.fromkeys(("gpt2", "gemma3", "qwen2_vl", "mixtral", "gpt_oss", "paligemma"), "fused"),
    **dict.fromkeys(("bart", "chameleon", "t5gemma2"), "reported fallback"),
}
"""PaliGemma's layers are not causal although its mask is. T5Gemma 2 joins a causal mask to a bidirectional one."""


@pytest.mark.parametrize("kind", APPLIED)
def test_a_model_under_apply_gives_the_stock_results(kind):
    results = list(applied.results_of(kind))
    assert applied.outcome(results) == APPLIED[kind], [result for result in results if result.verdict != AGREES]
    assert scenarios_with(AGREES, results) >= {"step (eager)", "padded (eager)", "sampled (eager)"}
    assert any(result.reached for result in results) == (kind != "t5gemma2")


@pytest.mark.parametrize(
    ("target", "fault"),
    [
        ("softfuse.hf.logits.Formula.options", lambda self: {}),
        ("softfuse.hf.generation._deferrable", lambda processors: (0, {})),
        ("softfuse.hf.report._why_no_loss", lambda *_: "untrue"),
    ],
)
def test_a_fault_planted_in_apply_is_found(monkeypatch, target, fault):
    monkeypatch.setattr(target, fault)
    assert applied.outcome(list(applied.results_of("cohere"))) == "wrong"


def plant_in_patterns(monkeypatch, change):
    split_mask = hook._split_mask

    def changed(mask, rows, queries, keys):
        pattern, added = split_mask(mask, rows, queries, keys)
        return change(pattern, queries, keys), added

    monkeypatch.setattr(hook, "_split_mask", changed)


FAULTS = {
    "no causality": ("llama", lambda pattern, *_: pattern._replace(diagonal=None), "plain"),
    "no padding": ("llama", lambda pattern, *_: pattern._replace(keep=None), "left-padded"),
    "no packing": ("llama", lambda pattern, *_: pattern._replace(packed=None), "packed by positions"),
    "no window": ("mistral", lambda pattern, *_: pattern._replace(window=None), "plain"),
    "always top left": ("llama", lambda pattern, *_: pattern._replace(diagonal=0), "steps"),
    "causal cross-attention": ("bart", lambda pattern, *_: pattern._replace(diagonal=pattern.diagonal or 0), "plain"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found(monkeypatch, fault):
    kind, change, scenario = FAULTS[fault]
    plant_in_patterns(monkeypatch, change)
    results = swept(kind)
    assert outcome(results) == "wrong"
    assert scenario in scenarios_with(WRONG, results)


@pytest.mark.parametrize(("kind", "option"), [("gemma2", "softcap"), ("gpt_oss", "s_aux")])
def test_a_dropped_option_is_found(monkeypatch, kind, option):
    attend = hook._attend
    monkeypatch.setattr(hook, "_attend", lambda *args, **kwargs: attend(*args, **kwargs | {option: None}))
    assert "plain" in scenarios_with(WRONG, swept(kind))


def test_an_error_that_does_not_name_the_hook_is_no_refusal(monkeypatch):
    monkeypatch.setattr(hook, "_attend", mock.Mock(side_effect=NotImplementedError("unclear")))
    results = swept("vit")
    assert (outcome(results), {result.verdict for result in results}) == ("crashed", {CRASHED})
    assert not has_saved_tensor_hooks()


def test_a_needless_dense_mask_is_found(monkeypatch):
    plant_in_patterns(monkeypatch, lambda pattern, queries, keys: Pattern(pattern.dense(queries, keys, "cpu")))
    results = swept("llama")
    assert outcome(results) == "agree"
    assert {"plain", "left-padded"} <= {result.scenario for result in results if result.dense}


def test_a_model_whose_results_ignore_attention_does_not_count_as_agreeing(monkeypatch):
    @torch.no_grad()
    def silence(model):
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_()

    monkeypatch.setattr("hf.models._randomize", silence)
    monkeypatch.setattr("hf.verdicts.SCENARIOS", {"plain": SCENARIOS["plain"]})
    assert outcome(swept("llama")) == "never call the hook"


def test_the_command_resumes_and_fails_on_a_wrong_result(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    file = tmp_path / "results.jsonl"
    assert sweep.main(["vit", "--output", str(file)]) == 0
    record = json.loads(file.read_text())
    assert (record["type"], record["outcome"]) == ("vit", "agree")

    record["type"], record["results"][0]["verdict"] = "deit", WRONG
    file.write_text(f'{file.read_text()}{json.dumps(record)}\n{{"type": "interru')
    monkeypatch.setattr(sweep, "model_types", lambda: ["vit", "deit", "bert"])
    monkeypatch.setattr(sweep, "in_workers", mock.Mock(return_value=[("bert", [])]))
    capsys.readouterr()
    assert sweep.main(["--output", str(file), "--resume"]) == 1
    assert sweep.in_workers.call_args.args[0] == ["bert"]
    assert "1 wrong  deit" in capsys.readouterr().out
    assert json.loads(file.read_text().splitlines()[-1])["type"] == "bert"

    file.write_text(json.dumps(record | {"setup": "another release"}))
    with pytest.raises(SystemExit, match="holds the results of another release"):
        sweep.main(["--output", str(file), "--resume"])

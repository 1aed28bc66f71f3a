import string

import pytest
import torch
from support.examples import character_tokenizer, load_example, tiny_gpt2

import softfuse

pytest.importorskip("transformers")
EXAMPLE = load_example("fine_tune")
STEPS = 8


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the example on a saved GPT-2 whose tokens are characters."""
    character_tokenizer(string.printable).save_pretrained(tmp_path)
    tiny_gpt2(vocab_size=len(string.printable), n_embd=64, n_positions=32).save_pretrained(tmp_path)
    monkeypatch.setitem(EXAMPLE["main"].__globals__, "topics", {"pass": EXAMPLE["topics"]["pass"]})

    def run(*words):
        sizes = f"--steps {STEPS} --batch 4 --length 32 --learning-rate 3e-3".split()
        monkeypatch.setattr("sys.argv", ["example", "--model", str(tmp_path), *sizes, *words])
        return EXAMPLE["main"]()

    return run


def test_both_curves_fall_together(run, capsys):
    assert run() == 0
    printed = capsys.readouterr().out
    rows = [line.split() for line in printed.splitlines() if line[:4].strip().isdigit()]
    assert len(rows) == STEPS
    assert all(float(rows[-1][column]) < float(rows[0][column]) - 0.5 for column in (1, 2))
    is_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    assert f"schedule  {'fused' if is_hopper else 'chunked'}" in printed
    assert printed.count("GiB at the peak") == 2 * torch.cuda.is_available()


@pytest.mark.parametrize("factor", [0.0, torch.nan])
def test_a_wrong_gradient_fails_the_comparison(run, monkeypatch, capsys, factor):
    def spoilt(model, tokens, labels):
        arguments = EXAMPLE["head_arguments"](model, tokens, labels)
        arguments["input"].register_hook(lambda grad: grad * factor)
        return softfuse.linear_cross_entropy(**arguments)

    monkeypatch.setitem(EXAMPLE["main"].__globals__, "fused_loss", spoilt)
    assert run() == 1
    assert "BEYOND the tolerance" in capsys.readouterr().out


def test_each_sequence_is_an_ignored_prompt_and_then_an_answer():
    tokens, labels = EXAMPLE["draw_batches"](torch.arange(100), 5, 6, 16)
    assert (tokens.diff() == 1).all()
    prompts = (labels == -100).sum(-1, keepdim=True)
    assert 4 <= prompts.min() < prompts.max() <= 12
    assert torch.equal(labels == tokens, torch.arange(16) >= prompts)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [("--steps 0", "must be positive"), ("--length 33", "at most 32"), ("--model {}/missing", "cannot load")],
)
def test_bad_options(run, tmp_path, capsys, words, complaint):
    with pytest.raises(SystemExit):
        run(*(word.format(tmp_path) for word in words.split()))
    assert complaint in capsys.readouterr().err

import pytest
import torch
from support import logits
from support.examples import load_example

EXAMPLE = load_example("gpt2_logits")
TOKENS = torch.zeros(2, 3, dtype=torch.int64)


def test_the_report_passes_on_the_kernels(device, capsys):
    assert EXAMPLE["report"](logits(2, 3, 50257, device=device) - 60, TOKENS.to(device))
    assert capsys.readouterr().out.count(" cuda ") == 12


def test_the_repair_examples_inputs_need_the_safe_pass(emulate):
    emulator = emulate()
    example = load_example("attention_repair")
    work = {}
    for name, tensors in example["cases"]([1, 1, 512, 128], torch.device("cpu")).items():
        emulator.traffic.clear()
        example["step"](tensors, None)
        work[name] = emulator.traffic["multiplied"]
    ordinary = work.pop("ordinary")
    assert all(ordinary < each <= 2 * ordinary for each in work.values())
    assert work["every score is huge"] == 2 * ordinary


def test_saved_logits_need_no_model_and_are_never_overwritten(tmp_path, monkeypatch, capsys):
    path = tmp_path / "logits.pt"
    torch.save({"logits": torch.zeros(2, 3, 100), "tokens": TOKENS}, path)
    monkeypatch.setattr("sys.argv", ["example", "--save", str(path)])
    with pytest.raises(SystemExit):
        EXAMPLE["main"]()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("sys.argv", ["example", "--load=~/logits.pt"])
    assert EXAMPLE["main"]() == 0
    assert "perplexity 100.00" in capsys.readouterr().out

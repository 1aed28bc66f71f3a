"""The help of `softfuse bench` is short, and what it leaves out can still be found."""

import re
from pathlib import Path

import pytest

from softfuse import cli

MANUAL = (Path(__file__).parents[2] / "docs" / "benchmark.md").read_text()


def test_the_help_fits_a_screen_and_the_manual_has_each_of_its_options(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    with pytest.raises(SystemExit):
        cli.main(["bench", "--help"])
    printed = capsys.readouterr().out
    assert len(printed.splitlines()) <= 30
    assert max(map(len, printed.splitlines())) <= 80
    assert set(re.findall(r"--[a-z]+", printed)) - {"--help"} == set(
        re.findall(r"(?m)^\| `(--[a-z]+)[^`]*` \| [A-Z]", MANUAL)
    )


@pytest.mark.parametrize(
    ("option", "name"),
    [("--suite", "few-rows"), ("--op", "reverse_kl"), ("--dtype", "float16"), ("--peers", "fa4_tma")],
)
def test_the_list_and_a_wrong_name_both_give_the_names(command, refusal, option, name):
    assert name in command("bench", "--list").partition(f"{option}: ")[2].partition("--")[0].split()
    assert name in refusal("bench", option, "nonsense")
    assert not list(Path().iterdir())

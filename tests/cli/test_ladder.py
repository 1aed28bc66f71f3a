import errno
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import needs_triton

from softfuse.lab.ladder import RUNGS, measure, rungs, runs

SMALL = ("ladder", "--rows", 4, "--cols", 300, "--widths", 1200)
PLOTS = ["roofline.png", "speed-by-width.png"]


@pytest.fixture
def small(measurable, monkeypatch):
    needs_triton()
    monkeypatch.setattr(measure, "MATMUL_SIDE", 256)
    monkeypatch.setattr(measure, "LONG_ROW", 5000)
    monkeypatch.setattr(rungs, "MAX_ON_CHIP", 1024)


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def test_a_run_is_saved_with_its_plots_and_shows_the_same_again(command, small):
    printed = command(*SMALL)
    (folder,) = Path().iterdir()
    assert names_in(folder) == sorted([*PLOTS, "run.json"])
    table, wide = runs.load(folder).climbs
    assert (table.rows, table.width, wide.rows, wide.width) == (4, 300, 1, 1200)
    assert [step.rung for step in table.steps if step.microseconds and step.error < 1e-5] == [r.name for r in RUNGS]
    assert [step.rung for step in wide.steps if step.note] == ["triton_row_on_chip"]
    for words in (
        "32MN = 38,400",
        "of copy",
        "speed-up",
        "does not fit in the registers",
        "tied maxima",
        "logits +100",
    ):
        assert words in printed

    assert command("ladder", "--show", folder, "--output", "again").startswith(printed.rpartition(" Saved")[0])
    assert all(Path("again", name).read_bytes() == (folder / name).read_bytes() for name in PLOTS)


def test_a_wrong_rung_is_not_timed_and_fails_the_command(command, small, monkeypatch):
    monkeypatch.setattr("softfuse.lab.ladder.rungs.RUNGS", (rungs.Rung(lambda x: 1.01 * x.softmax(-1), 1), RUNGS[-1]))
    assert "wrong: relative error 0.01" in command(*SMALL, "--output", "run", status=1)
    assert [step.microseconds is None for step in runs.load(Path("run")).climbs[0].steps] == [True, False]


def test_a_run_that_cannot_be_saved_is_still_printed(command, small, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "the disk is full")

    monkeypatch.setattr(rungs, "RUNGS", RUNGS[:1])
    monkeypatch.setattr("softfuse.lab.store.os", SimpleNamespace(fsync=full))
    printed = command(*SMALL, status=2)
    assert "32MN = 38,400" in printed
    assert "Saved" not in printed


def test_without_a_gpu_the_shipped_run_is_shown_with_its_card(command, no_gpu):
    printed = command("ladder", "--rows", 8, "--output", "plots")
    assert printed.startswith("Nothing was measured: torch finds no GPU.")
    for words in ("do not follow --rows", "NVIDIA H", "DRAM bytes by Nsight Compute"):
        assert words in printed
    assert names_in("plots") == PLOTS
    assert all(Path("plots", name).read_bytes().startswith(b"\x89PNG") for name in PLOTS)


def edited(change):
    data = json.loads((runs.SHIPPED / "run.json").read_text())
    change(data)
    Path("run.json").write_text(json.dumps(data))
    return "run.json"


def test_text_from_a_file_stays_text(command):
    odd = "[/bold] $\\nosuch{$ \x1b[2J"
    printed = command("ladder", "--show", edited(lambda run: run["machine"].update(device=odd)), "--output", "plots")
    assert printed.startswith("[/bold] $\\nosuch{$ [2J")
    assert names_in("plots") == PLOTS


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda run: run.update(version=2), "format version 2"),
        (lambda run: run.update(format="softfuse-study"), "not a softfuse ladder run"),
        (lambda run: run.update(climbs=[]), "1 to 64 climbs"),
        (lambda run: run.update(matmul_gflops=0), "matmul_gflops"),
        (lambda run: run.pop("trees"), "lacks 'trees'"),
        (lambda run: run["climbs"][1]["steps"].pop(), "all of the same rungs"),
        (lambda run: run["climbs"][0].update(rows=0), "positive sizes"),
        (lambda run: run["climbs"][0].update(rows=2**60), "more values than any memory holds"),
        (lambda run: run["climbs"][0].update(rows="many"), "run.climbs[0].rows cannot be 'many'"),
        (lambda run: run["climbs"][0].update(copy_microseconds=float("nan")), "copy_microseconds"),
        (lambda run: run["climbs"][0]["steps"][0].update(microseconds=0), "microseconds must be"),
        (lambda run: run["climbs"][0]["steps"][1]["counters"].update(dram_read=-5), "damaged: a counter cannot be"),
        (lambda run: run["climbs"][0]["steps"][1].update(error=-3), "damaged: an error cannot be negative"),
        (lambda run: run["climbs"][0]["steps"][1].update(microseconds=None), "either a time or a note"),
        (lambda run: run["climbs"][0]["steps"][1].update(note="wrong: NaN"), "either a time or a note"),
        (lambda run: run["trees"][0].update(difference=-1), "damaged: an error cannot be negative"),
        (lambda run: run["shifts"][0].update(error_with=-1), "damaged: an error cannot be negative"),
        (lambda run: run["shifts"][0].update(nan_share=7), "damaged: a share must be from 0 to 1"),
        (lambda run: [climb["steps"].pop(0) for climb in run["climbs"]], "first rung must be unfused_chain"),
    ],
    ids=range(19),
)
def test_a_malformed_run(refusal, change, complaint):
    assert complaint in refusal("ladder", "--show", edited(change), "--output", "plots")
    assert names_in(".") == ["run.json"]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--rows", 0], "--rows"),
        (["--cols", 2**22 + 1], "--cols"),
        (["--widths", *range(1, 70)], "--widths takes at most"),
        (["--device", "tpu"], "--device must be"),
        (["--show", "missing"], "missing"),
        (["--show", "mine", "--rows", 4], "does not go with --rows"),
        (["--output", "mine"], "exists already"),
        (["--rows", 2**31 - 1], "more than is free"),
        (["--counters"], "needs Nsight Compute"),
        (["--widths", *range(1, 40), "--widths", *range(40, 70)], "--widths takes at most"),
        (["--show", "mine", "--widths"], "does not go with --widths"),
    ],
    ids=range(11),
)
def test_invalid_options(refusal, measurable, monkeypatch, options, complaint):
    monkeypatch.setattr("softfuse.cli.ladder.shutil.which", lambda name: None)
    Path("mine").mkdir()
    assert complaint in refusal("ladder", *options)
    assert (names_in("."), names_in("mine")) == (["mine"], [])


@pytest.mark.parametrize("columns", [60, 80])
def test_a_narrow_terminal_breaks_no_number_or_name(command, monkeypatch, columns):
    wide = command("ladder", "--show", runs.SHIPPED)
    monkeypatch.setattr("softfuse.cli.PIPED_WIDTH", columns)
    narrow = command("ladder", "--show", runs.SHIPPED)
    assert {word.strip("─") for word in narrow.split()} == {word.strip("─") for word in wide.split()}
    assert narrow.count("thread_per_row_online") > wide.count("thread_per_row_online")  # Each part has the labels.

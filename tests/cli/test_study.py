import collections
import contextlib
import csv
import json
import re
import shutil
import statistics
import types
from pathlib import Path

import pytest
import torch
from support import thorough

from softfuse.lab import info, occupancy, timing
from softfuse.lab.bench import contenders
from softfuse.lab.study import VARIANTS, Ready, cudnn, measure, report, runs
from softfuse.lab.study.compare import Contest
from softfuse.lab.study.tiled import DoesNotFit
from softfuse.lab.study.variants import Variant

SMALL = ("study", "--rows", 1, 3, "--cols", 2048, "--rounds", 3, "--calls", 2, "--seed", 7)
PLOTS = ["clocks-graph.png", "clocks-ordinary.png", "event.png", "evicted.png", "hypothesis.png"]


@pytest.fixture
def small(measurable, monkeypatch):
    """Shrinks the study. Without a GPU, the kernels run in the emulator, and timers and driver queries are stubbed."""
    monkeypatch.setattr(measure, "BLOCK_SIZES", (128,))
    if measurable.type == "cuda":
        return
    ticks = iter(range(1, 10**6))

    def captured(call):
        call()
        return types.SimpleNamespace(replay=call)

    stand_ins = {
        (timing, "side_stream"): contextlib.nullcontext,
        (timing, "evictor"): lambda device, size: None,
        (timing, "captured"): captured,
        (timing, "event_interval"): lambda call, calls, before: 1 + next(ticks) % 7,
        (timing, "host_interval"): lambda call, calls: (2.0, 9.0 + next(ticks) % 5),
        (info, "card"): lambda device: {},
        (occupancy, "limits"): lambda device: {"l2_bytes": 2**20},
        (occupancy, "kernels_in"): lambda graph: [occupancy.KernelFacts("softfuse_", 1, 128, 32, 0, 4)],
        (cudnn, "bind_softmax"): lambda x, y: lambda: torch.softmax(x, 1, out=y),
        (contenders, "compiled"): contenders.PEERS[0].build,
    }
    for (module, name), stand_in in stand_ins.items():
        monkeypatch.setattr(module, name, stand_in)


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def test_a_run_keeps_every_sample_and_shows_the_same_again(command, small):
    printed = command(*SMALL, "--details")
    (folder,) = Path().iterdir()
    assert names_in(folder) == sorted([*PLOTS, "run.json", "samples.csv"])
    assert command("study", "--show", folder, "--details").startswith(printed.rpartition(" Saved")[0])

    record = runs.load(folder).record
    assert (record.seed, record.eviction_bytes >= 256 * 2**20) == (7, True)
    assert [(e.rows, e.variant) for e in record.entries if not e.note] == [
        (r, v.name) for r in (1, 3) for v in VARIANTS
    ]
    for entry in record.entries:
        assert entry.family == "control" or entry.error < 1e-5
        assert entry.variant == "empty" or (entry.kernels and entry.set_up.capture and entry.set_up.first_replay)

    with (folder / "samples.csv").open() as file:
        lines = [line for line in csv.DictReader(file) if line["rows"] == "3"]
    turns = 2 * len(VARIANTS) - 1
    phases = collections.Counter(line["phase"] for line in lines)
    assert (phases["warm"], phases["evicted"]) == (3 * turns, 15 * turns)
    orders = {tuple(line["variant"] for line in lines if (line["phase"], line["round"]) == ("warm", n)) for n in "012"}
    assert len(orders) == 3

    ours = [line for line in lines if line["variant"] == "local3"]
    pilot = {
        tile: statistics.median(
            float(line["event"]) for line in ours if (line["phase"], line["tile"]) == ("pilot", tile)
        )
        for tile in ("1024", "2048")
    }
    assert {pilot[line["tile"]] for line in ours if line["phase"] != "pilot"} == {min(pilot.values())}
    batch = [float(line["batch"]) for line in ours if (line["phase"], line["launch"]) == ("warm", "graph")]
    (summary,) = (
        s for s in record.summaries if (s.rows, s.variant, s.launch, s.clock) == (3, "local3", "graph", "batch")
    )
    assert min(batch) <= summary.p10 <= summary.median == statistics.median(batch) <= summary.p90 <= max(batch)


def stale(x):
    result = torch.softmax(torch.nn.functional.rms_norm(x, x.shape[1:], eps=1e-5), 1)
    return Ready(result.clone)


def test_a_variant_that_ignores_new_input_is_not_timed_and_fails_the_command(command, small, monkeypatch):
    monkeypatch.setattr(measure, "VARIANTS", (Variant(stale, "local", tiled=False), VARIANTS[-2]))
    assert "stale wrong: relative error" in command(*SMALL, "--output", "run", status=1)
    assert {sample.variant for sample in runs.load(Path("run")).samples} == {"copy"}


@pytest.mark.parametrize(("failure", "status"), [(RuntimeError, 1), (DoesNotFit, 0)])
def test_a_run_with_only_a_pilot_can_be_shown(command, small, monkeypatch, failure, status):
    def give_up(*arguments):
        raise failure("after the pilot")

    monkeypatch.setattr(measure, "VARIANTS", VARIANTS[1:2])
    monkeypatch.setattr(measure, "_make_ready", give_up)
    command(*SMALL, "--output", "run", status=status)
    assert {sample.phase for sample in runs.load(Path("run")).samples} == {"pilot"}
    printed = command("study", "--show", "run")
    assert printed.startswith("Verdict: none")
    assert "after the pilot" in printed


def test_an_interrupted_run_keeps_the_row_counts_that_it_finished(command, small, monkeypatch):
    def until_three_rows(x):
        if len(x) == 3:
            raise KeyboardInterrupt
        return VARIANTS[-2].make(x)

    monkeypatch.setattr(measure, "VARIANTS", (Variant(until_three_rows, "control", tiled=False),))
    assert "Saved 1 of 2 row counts" in command(*SMALL, "--output", "run", status=130)
    assert runs.load(Path("run")).record.row_counts == [1]


def test_the_verdict_comes_before_the_measurements(command):
    printed = command("study", "--show", *runs.SHIPPED)
    verdict, _, rest = printed.partition(" Hypothesis: ")
    assert verdict.startswith("Verdict: keeping tiles on chip")
    assert re.findall(r"\d+ of \d+", verdict) == ["8 of 8", "4 of 8", "8 of 8"]
    assert rest.rindex("did not hold") < rest.index("Run 1, ")


def test_a_setting_counts_for_the_verdict_only_if_every_run_agrees():
    contests = [Contest(1, "graph", "a", "b", ratios) for ratios in ([1.3, 1.25], [1.3, 1.2], [1.1, 0.99])]
    assert re.findall(r"\d+ of \d+", report._verdict(contests, contests[2:])) == ["2 of 3", "1 of 3", "0 of 1"]


def test_blocking_launches_are_refused(refusal, measurable, monkeypatch):
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    assert "CUDA_LAUNCH_BLOCKING" in refusal(*SMALL)


def test_without_a_gpu_the_shipped_runs_are_shown_with_their_cards(command, no_gpu):
    printed = command("study", "--output", "plots")
    assert printed.startswith("Nothing was measured: torch finds no GPU.")
    for path in runs.SHIPPED:
        record = runs.load(path).record
        assert f"{record.created}: {record.machine['device']}" in printed
        assert (record.method, record.row_counts) == (runs.Method(131072, 21, 32, 15), [1, 16, 32, 64])
    assert "mean of 2 runs' medians" in printed
    assert names_in("plots") == PLOTS


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text + "\n \n",
        lambda text: text.replace("\n", "\n,,,,,,,,,,,\n", 2),
        lambda text: text.replace(",", " , ").replace("\n", ",\n"),
    ],
    ids=["byte-order mark and CRLF", "blank lines", "empty rows", "padding and a trailing comma"],
)
def test_samples_that_a_spreadsheet_or_an_editor_has_saved(change):
    folder = shutil.copytree(runs.SHIPPED[0], Path("run"), copy_function=shutil.copyfile)
    table, record = folder / "samples.csv", folder / "run.json"
    table.write_bytes(change(table.read_text()).encode())
    record.write_text(record.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert runs.load(folder) == runs.load(runs.SHIPPED[0])


def test_samples_in_another_encoding(refusal):
    table = shutil.copytree(runs.SHIPPED[0], Path("run"), copy_function=shutil.copyfile) / "samples.csv"
    table.write_text(table.read_text(), encoding="utf-16")
    assert "samples.csv is damaged: 'utf-8' codec can't decode" in refusal("study", "--show", "run")


@pytest.mark.parametrize(
    ("file", "change", "complaint"),
    [
        ("samples.csv", lambda text: text[: text.rindex("\n", 0, -1) + 1], "do not give the summaries"),
        ("samples.csv", lambda text: text[:-9], "cells, not 12"),
        ("samples.csv", lambda text: "", "line 1: the columns must be"),
        ("samples.csv", lambda text: text.replace("local3", "=cmd()", 1), "name is not one that a study has"),
        ("samples.csv", lambda text: text + "evicted,1,copy,,,graph,0,0,nan,,,\n", "event must be"),
        ("samples.csv", lambda text: text + "warm,1,copy,,,graph,0,0,1.0,,,\n", "one_call does not go with"),
        ("samples.csv", lambda text: text.replace(",", ";"), "not 'phase;rows;"),
        ("samples.csv", lambda text: text + 'evicted,1,copy,,,graph,0,0,"1,5",,,\n', "event must be a number"),
        ("samples.csv", lambda text: text + "evicted,1,copy,,,graph,0,0,1.5,,,,remark\n", "13 cells"),
        ("run.json", lambda text: text[:500], "not JSON"),
        ("run.json", lambda text: text.replace('"version": 1', '"version": 2'), "format version 2"),
        ("run.json", lambda text: text.replace('"family": "local"', '"family": []'), "family cannot be []"),
        ("run.json", lambda text: json.dumps(json.loads(text) | {"entries": []}), "1 to 16 row counts"),
    ],
    ids=range(13),
)
def test_a_malformed_run(refusal, file, change, complaint):
    path = shutil.copytree(runs.SHIPPED[0], Path("run"), copy_function=shutil.copyfile) / file
    path.write_text(change(path.read_text()))
    assert complaint in refusal("study", "--show", "run")


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda run: run["method"].update(width=-1), "must be positive"),
        (lambda run: run["method"].update(rounds=20), "do not match the samples"),
        (lambda run: run["method"].update(eviction_rounds=3), "do not match the samples"),
        (lambda run: run.update(summaries=[]), "do not match the samples"),
        (lambda run: run.update(entries=[e for e in run["entries"] if e["variant"] != "local3"]), "do not match"),
        (lambda run: run["entries"][0].update(note="wrong: relative error 0.9"), "do not match the samples"),
        (lambda run: run["entries"][0].update(rows=-1), "positive rows"),
        (lambda run: run["entries"][0].update(error=-1), "negative bytes or error"),
        (lambda run: run["entries"].append(run["entries"][0]), "one entry for each variant"),
    ],
    ids=range(9),
)
def test_an_inconsistent_record(refusal, change, complaint):
    folder = shutil.copytree(runs.SHIPPED[0], Path("run"), copy_function=shutil.copyfile)
    data = json.loads((folder / "run.json").read_text())
    change(data)
    (folder / "run.json").write_text(json.dumps(data))
    if not data["summaries"]:
        (folder / "samples.csv").write_bytes(runs.samples.to_csv([]))
    printed = refusal("study", "--show", "run")
    assert "is damaged" in printed
    assert complaint in printed


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--rows", 0], "--rows"),
        (["--rows", *range(1, 18)], "--rows takes at most 16"),
        (["--cols", 50257], "not a multiple of 4"),
        (["--rounds", 0], "--rounds"),
        (["--calls", 1000], "--calls"),
        (["--show", runs.SHIPPED[0], runs.SHIPPED[0]], "run 2 is run 1 again"),
        (["--show", runs.SHIPPED[0], "--seed", 0], "does not go with --seed"),
        (["--show", "."], "run.json"),
        (["--output", "."], "exists already"),
        (["--rows", *range(1, 10), "--rows", *range(10, 18)], "--rows takes at most 16"),
        (["--show", runs.SHIPPED[0], "--show", runs.SHIPPED[0]], "run 2 is run 1 again"),
    ],
    ids=range(11),
)
def test_invalid_options(refusal, options, complaint):
    assert complaint in refusal("study", *options)
    assert names_in(".") == []


@pytest.mark.parametrize("columns", [60, thorough(80)])
def test_a_narrow_terminal_breaks_no_number_or_name(command, monkeypatch, columns):
    words = ("study", "--show", *runs.SHIPPED, "--details")
    wide = command(*words)
    monkeypatch.setattr("softfuse.cli.PIPED_WIDTH", columns)
    narrow = command(*words)
    names = {kernel.name for entry in runs.load(runs.SHIPPED[0]).record.entries for kernel in entry.kernels}
    assert all(name in narrow.replace(" ", "") for name in names)  # Some are longer than a line.
    whole = {word for word in wide.split() if "─" not in word and not any(word in name for name in names)}
    assert whole | {name for name in names if len(name) <= columns} <= set(narrow.split())


def test_the_details_say_that_compilation_is_shared(command):
    assert "compile once for each source file" in command("study", "--show", runs.SHIPPED[0], "--details")

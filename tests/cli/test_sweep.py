"""The parts of `softfuse bench` that serve the sweep: its cases, its summary, its plots and its worker processes."""

import io
import multiprocessing
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from matplotlib import image
from matplotlib.figure import Figure

from softfuse.lab.bench import cases, curves, heat_map, runs, suites, workers
from softfuse.lab.bench.cases import Case
from softfuse.lab.bench.runs import Measurement, Result, Run


def result(shape, **times):
    return Result(Case("softmax", shape, "float32"), "cuda", None, {name: Measurement(t) for name, t in times.items()})


@pytest.fixture
def saved():
    results = [
        result((1, 8), copy=0.5, softfuse=2.0, torch=1.0, compile=3.0),
        result((2**20, 128), copy=100.0, softfuse=100.0, torch=300.0, quack=None),
        result((2**14, 2**13), copy=100.0, softfuse=400.0, torch=800.0),
    ]
    runs.save(Run("", "", {"device": r"$\bad{ card"}, results), Path("run.json"))
    return "run.json"


def test_the_sweep_spans_its_widths_and_rows_within_its_size():
    swept = [case for case in suites.by_name(cases.GPU_VALUES)["sweep"] if case.title == "softmax"]
    assert len(set(swept)) == len(swept)
    assert {case.dtype for case in swept} == set(cases.DTYPES)
    assert {(1, 8), (10**6, 8), (1, 2**22), (32, 2**22)} <= {case.shape for case in swept}
    assert max(case.shape[0] * case.shape[1] for case in swept) == cases.GPU_VALUES
    assert [case.shape[1] for case in swept if case.is_large] == suites.SWEPT_WIDTHS * 3


def test_the_summary_counts_losses_to_peers_and_not_to_the_copy(command, saved):
    printed = command("bench", "--show", saved)
    assert "best peer: lowest 0.500, geometric mean 1.442; below 0.97 in 1 of 3 cases" in printed
    assert "Share of copy, in the 2 large cases: lowest 0.250, geometric mean 0.500" in printed


@pytest.mark.parametrize("option", ["--plot", "--curves"])
@pytest.mark.parametrize(("name", "start"), [("map.svg", b"<?xml"), ("map.PDF", b"%PDF"), ("map", b"\x89PNG")])
def test_the_suffix_chooses_the_format_of_the_plot(command, saved, option, name, start):
    command("bench", "--show", saved, option, name)
    assert Path(name).read_bytes().startswith(start)


def test_an_unknown_format_is_refused(refusal, saved):
    assert "--plot cannot write .docx files" in refusal("bench", "--show", saved, "--plot", "map.docx")
    assert not Path("map.docx").exists()


def test_the_heat_map_has_wins_in_blue_and_losses_in_red(command, refusal, saved):
    command("bench", "--show", saved, "--plot", "map.png")
    content = Path("map.png").read_bytes()
    red, _, blue, _ = image.imread(io.BytesIO(content)).transpose(2, 0, 1)
    assert (red > blue + 0.2).any()
    assert (blue > red + 0.2).any()
    assert "--plot map.png exists already" in refusal("bench", "--show", saved, "--plot", "map.png")
    assert Path("map.png").read_bytes() == content


def test_cases_that_share_a_cell_show_their_worst(monkeypatch):
    drawn = []
    monkeypatch.setattr(heat_map, "_panel", lambda axes, cells, *rest: drawn.append(cells))
    results = [result((rows, 128), softfuse=1.0, torch=peer) for rows, peer in ((2**20, 0.5), (2**21, 3.0))]
    heat_map.image(Run("", "", {}, results), "png")
    heat_map.image(Run("", "", {}, [result((2**17, 128), softfuse=1.0, torch=2.0)]), "png")
    assert drawn == [{("softmax, float32, large", 128): lead} for lead in (0.5, 2.0)]


def test_the_curves_show_the_most_rows_at_each_width_and_skip_a_peer_that_failed(monkeypatch):
    figure = Figure()
    monkeypatch.setattr(curves.drawing, "image", lambda draw, *rest: draw(figure))
    results = [
        result((64, 512), copy=8.0, softfuse=10.0, torch=32.0, quack=None),
        result((256, 128), copy=8.0, softfuse=8.0, torch=16.0, quack=20.0),
        result((256, 129), copy=8.0, softfuse=16.0),
        result((1, 128), copy=1.0, softfuse=9.0, torch=9.0, quack=9.0),
    ]
    shorter = replace(results[0], case=Case("softmax", (64, 512), "bfloat16"))
    curves.image(Run("", "", {}, [shorter, *results]), "png")
    drawn = {line.get_label(): line.get_xydata().tolist() for line in figure.axes[0].lines}
    assert drawn.pop("a copy")[0][1] == 1
    assert drawn == {"softfuse": [[128, 1], [512, 0.8]], "torch": [[128, 0.5], [512, 0.25]], "QuACK": [[128, 0.4]]}
    assert figure.axes[1].lines[0].get_xydata().tolist() == [[129, 0.5]]


def test_no_plot_is_written_if_the_curves_are_refused(refusal):
    runs.save(Run("", "", {}, [result((1, 8), copy=1.0, softfuse=1.0, torch=1.0)]), Path("one.json"))
    assert "--curves needs cases" in refusal("bench", "--show", "one.json", "--plot", "a.png", "--curves", "b.png")
    assert "--curves draws a saved run" in refusal("bench", "--curves", "b.png")
    assert not list(Path().glob("*.png"))


@pytest.mark.thorough
@pytest.mark.parametrize("how", ["interrupted", "a worker dies"])
def test_no_worker_outlasts_a_run_that_ends_early(how):
    before = set(multiprocessing.active_children())
    many = [Case("softmax", (4, width), "float32") for width in range(8, 5000)]
    results = workers.measure_cases(many, torch.device("cpu"), [], 2)
    assert next(results).case == many[0]
    started, start = set(multiprocessing.active_children()) - before, time.monotonic()
    if how == "interrupted":
        results.close()
    else:
        next(iter(started)).kill()
        with pytest.raises(ChildProcessError, match="--jobs died"):
            list(results)
    assert time.monotonic() - start < 30
    assert [process.is_alive() for process in started] == [False, False]


def test_impossible_uses_of_plot_and_jobs_are_refused(refusal):
    runs.save(Run("", "", {}, [result((1, 8), softfuse=1.0)]), Path("alone.json"))
    runs.save(Run("", "", {}, [result((1, w), softfuse=1.0, torch=1.0) for w in range(1, 300)]), Path("wide.json"))
    assert "--plot needs a case" in refusal("bench", "--show", "alone.json", "--plot", "map.png")
    assert "at most 200 widths" in refusal("bench", "--show", "wide.json", "--plot", "map.png")
    assert "needs --show" in refusal("bench", "--plot", "map.png")
    assert "--jobs needs a GPU" in refusal("bench", "--device", "cpu", "--jobs", "2")
    assert not Path("map.png").exists()


def test_overheads_are_refused_where_the_kernels_do_not_work(refusal, monkeypatch):
    monkeypatch.setattr("softfuse.lab.info.trial", lambda backend, device: "broken")
    assert "they are broken" in refusal("bench", "--device", "cpu", "--overheads")


@pytest.mark.gpu
def test_processes_share_the_cases_and_keep_their_order(command):
    shapes = ["1x100", "64x100", "3x5000"]
    command("bench", "--shape", *shapes, "--peers", "torch", "compile", "--jobs", "2", "--output", "run.json")
    results = runs.load(Path("run.json")).results
    assert ["x".join(map(str, each.case.shape)) for each in results] == shapes
    assert all(each.backend == "cuda" and each.time("compile") and each.lead for each in results)
    assert torch.cuda.get_device_name() in Path("run.json").read_text()

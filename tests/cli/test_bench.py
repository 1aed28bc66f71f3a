import argparse
import contextlib
import datetime
import errno
import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import softfuse
from softfuse import cli
from softfuse.lab import timing
from softfuse.lab.bench import cases, lm_head, measure, runs, suites, workers

SMALL = ["bench", "--device", "cpu", "--shape", "4x100", "--peers", "torch"]
SAVED_RUNS = sorted((Path(__file__).parents[2] / "docs" / "runs").glob("*.json"))


def test_bench_prints_a_table_and_saves_a_run_that_shows_the_same(capsys):
    assert cli.main([*SMALL, "--op", "softmax", "logsumexp", "--backward"]) == 0
    printed = capsys.readouterr().out
    for words in ("4 × 100 bfloat16", "GB/s", "of copy", "logsumexp, forward + backward"):
        assert words in printed
    (path,) = Path().glob("softfuse-bench-*.json")
    assert [list(result.measurements) for result in runs.load(path).results] == [["copy", "softfuse", "torch"]] * 2
    assert cli.main(["bench", "--show", str(path)]) == 0
    assert capsys.readouterr().out == printed.rpartition("Saved")[0]


def test_runs_in_the_same_second_each_get_a_name(command, monkeypatch):
    """The second run starts while the first is measuring, and the third starts after both have ended."""
    moment, real = datetime.datetime(2030, 1, 2, 3, 4, 5, tzinfo=datetime.UTC), measure.measure
    clock = SimpleNamespace(UTC=datetime.UTC, datetime=SimpleNamespace(now=lambda zone: moment))
    monkeypatch.setattr(cli.measuring, "datetime", clock)

    def with_another_run(*arguments):
        monkeypatch.setattr(measure, "measure", real)
        command(*SMALL, "--op", "logsumexp")
        return real(*arguments)

    monkeypatch.setattr(measure, "measure", with_another_run)
    assert command(*SMALL).endswith("030405-2.json")
    command(*SMALL, "--op", "log_softmax")
    assert {path.name: runs.load(path).results[0].case.operation for path in Path().iterdir()} == {
        "softfuse-bench-20300102-030405.json": "logsumexp",
        "softfuse-bench-20300102-030405-2.json": "softmax",
        "softfuse-bench-20300102-030405-3.json": "log_softmax",
    }


def test_a_current_folder_that_cannot_be_written(refusal, tmp_path, monkeypatch):
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    assert "cannot be saved in the current folder" in refusal(*SMALL)


def test_a_tilde_is_the_home_folder(command, tmp_path, monkeypatch):
    home = tmp_path / "home"
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    command(*SMALL, "--output=~/run.json")
    command("bench", "--show=~/run.json", "--plot=~/run.png")
    assert (home / "run.json").exists()
    assert (home / "run.png").exists()


def test_a_fallback_is_reported(command):
    with softfuse.use_backend("reference"):
        assert "not kernels" in command(*SMALL)


def test_the_cpu_suite_has_scipy_and_the_overheads(command, monkeypatch):
    monkeypatch.setattr(
        suites, "_for_a_cpu", lambda whole=suites._for_a_cpu: [c for c in whole() if c.shape == suites.TINY]
    )
    monkeypatch.setattr(timing, "first_call_seconds", lambda device: (3.0, 0.25))
    printed = command(
        "bench", "--device", "cpu", "--suite", "cpu", "--peers", "torch", "scipy", "--overheads", "--output", "run.json"
    )
    assert "from the cache: 0.25 s" in printed
    assert "cross_entropy and backward" in printed
    assert runs.load(Path("run.json")).overheads["torch_cross_entropy_backward_host_microseconds"] > 0
    results = runs.load(Path("run.json")).results
    assert {result.backend for result in results} == {"cpu"}
    assert all(result.time("softfuse") and result.time("torch") for result in results)
    assert [result.case.operation for result in results if result.time("scipy")] == ["softmax"]


def test_with_no_options_slow_peers_are_skipped_when_time_is_short(monkeypatch, capsys):
    monkeypatch.setattr(cli.bench, "QUICK_SECONDS", 0)
    monkeypatch.setattr(cases, "GPU_VALUES", 2**18)
    monkeypatch.setattr(cases, "CPU_VALUES", 2**18)
    assert cli.main(["bench"]) == 0
    assert "compile skipped: out of time" in capsys.readouterr().out
    (path,) = Path().iterdir()
    assert all(result.time("softfuse") and result.time("torch") for result in runs.load(path).results)


def test_an_interrupted_run_keeps_what_it_measured(monkeypatch):
    turns = [measure.measure]

    def once(*arguments):
        if not turns:
            raise KeyboardInterrupt
        return turns.pop()(*arguments)

    monkeypatch.setattr(measure, "measure", once)
    assert cli.main([*SMALL, "--dtype", "float32", "float16", "--output", "run.json"]) == 130
    assert len(runs.load(Path("run.json")).results) == 1


def test_a_report_that_cannot_be_printed_does_not_lose_the_run(monkeypatch):
    def hung_up(*objects, **options):
        raise OSError(errno.EIO, "the terminal is gone")

    monkeypatch.setattr(cli.Console, "print", hung_up)
    assert cli.main([*SMALL, "--output", "run.json"]) == 2
    assert len(runs.load(Path("run.json")).results) == 1


def test_a_slightly_wrong_result_of_our_own_fails_the_command(monkeypatch, capsys):
    monkeypatch.setattr("softfuse.softmax", lambda x, dim: torch.softmax(x, dim) * 1.02)
    assert cli.main(SMALL) == 1
    assert "softfuse wrong" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--output", "mine.json"], "exists already"),
        (["--output", "no/such/folder.json"], "cannot be written"),
        (["--dim", "2"], "--dim 2 is out of range"),
        (["--shape", "1000000x1000000000"], "more than is free"),
        (["--device", "cuda:99"], "--device cuda:99"),
        (["--device", "tpu"], "--device must be"),
        (["--peers", "quack"], "--peers quack needs"),
        (["--peers", "fa4"], "--peers fa4 needs a GPU, and the flash_attn.cute module"),
        (["--sustained"], "--sustained needs a GPU"),
        (["--op", "linear_cross_entropy"], "shape must be TOKENSxHIDDENxVOCABULARY"),
    ],
)
def test_bad_options_are_refused_before_any_work(capsys, options, complaint):
    Path("mine.json").write_text("mine")
    assert cli.main([*SMALL, *options]) == 2
    assert complaint in capsys.readouterr().err
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"mine.json": "mine"}


@pytest.mark.parametrize("shape", ["0x4", "4x", "-4", "4,4", "1e3"])
def test_bad_shapes(capsys, shape):
    with pytest.raises(SystemExit):
        cli.main(["bench", f"--shape={shape}"])
    assert "positive sizes" in capsys.readouterr().err


VERSION_1 = {
    "format": "softfuse-bench",
    "version": 1,
    "created": "2026-01-01T00:00:00+00:00",
    "command": "softfuse bench",
    "machine": {"device": "[bold]card[/red] \x1b[2J"},
    "results": [
        {
            "case": {"operation": "softmax", "shape": [1000, 1000], "dtype": "float32", "dim": -1, "backward": False},
            "backend": "cuda",
            "schedule": None,
            "measurements": {
                "copy": {"microseconds": 4.0, "error": None, "extra_bytes": None, "note": None},
                "softfuse": {"microseconds": 5.0, "error": 1e-7, "extra_bytes": 0, "note": None},
                "[/peer]": {"microseconds": 2.5, "error": 1e-7, "extra_bytes": 0, "note": None},
            },
        }
    ],
    "overheads": {},
}
VERSION_2 = json.loads(json.dumps(VERSION_1 | {"version": 2}).replace('"note"', '"peak_bytes": 0, "note"'))
VERSION_3 = json.loads(
    json.dumps(VERSION_2 | {"version": 3}).replace('"note"', '"sustained_microseconds": null, "note"')
)


@pytest.mark.parametrize("run", [VERSION_2, VERSION_3], ids=[2, 3])
def test_versions_2_and_3_open_with_no_sustained_table(command, run):
    Path("run.json").write_text(json.dumps(run))
    printed = command("bench", "--show", "run.json")
    assert "1000 × 1000 float32 4.0 5.0 1,600 0.80 2.5 (0.50×)" in printed
    assert "sustained" not in printed


def test_a_run_of_attention_shows_both_times_its_error_and_its_first_calls(command):
    measurements = {
        "softfuse": runs.Measurement(400.0, 3e-3, sustained_microseconds=500.0),
        "cudnn": runs.Measurement(600.0, 2e-3, sustained_microseconds=550.0),
        "fa4": runs.Measurement(note="failed: no kernel"),
    }
    result = runs.Result(cases.Case("causal_attention", (4, 16, 4096, 128), "bfloat16"), "cuda", None, measurements)
    first_calls = {"attention_first_call_seconds": 1.5, "attention_backward_first_call_seconds": 4.25}
    runs.save(runs.Run("", "", {}, [result], first_calls), Path("run.json"))
    usual, sustained = command("bench", "--show", "run.json").split("causal_attention, sustained")
    assert "bfloat16 400.0 687 600.0 (1.50×) failed" in usual
    assert "at most 1.50 times cuDNN's" in usual
    assert "bfloat16 500.0 550 550.0 (1.10×) Times are" in sustained
    assert "of attention with a cold cache: 1.50 s" in sustained
    assert "of attention and backward with a cold cache: 4.25 s" in sustained


def test_the_serving_suite_runs_on_a_cpu_and_shows_the_same_once_saved(command, monkeypatch):
    small = [cases.Case(name, (2, 4, 3, 20, 8), "bfloat16") for name in (cases.FP8_PREFILL, cases.MIXED, cases.DRAFT)]
    monkeypatch.setattr(suites, "_serving", lambda values, room: small)
    monkeypatch.setattr(
        timing, "wall_times", lambda calls: {name: 2.0 if name == "softfuse" else 3.0 for name in calls}
    )
    printed = command("bench", "--device", "cpu", "--suite", "serving", "--output", "run.json")
    for columns in ("softfuse TFLOP/s dense unquantized", "softfuse TFLOP/s apart", "copy softfuse GB/s of copy dense"):
        assert f"input {columns} ─" in printed
    assert "0.75 3.0 (1.50×) softfuse's backend: reference." in printed
    assert "`apart` is one call" in printed
    assert printed.startswith(command("bench", "--show", "run.json"))


@pytest.mark.parametrize(("gib", "jobs", "keys"), [(8, 1, 1024), (78, 12, 4096)])
def test_the_serving_suite_shrinks_only_on_a_small_card(monkeypatch, gib, jobs, keys):
    monkeypatch.setattr(cli.options, "free_bytes", lambda device: gib * 2**30)
    options = argparse.Namespace(
        suite=["serving"], shape=None, op=None, dtype=None, dim=None, backward=False, jobs=jobs
    )
    assert cli.bench._cases(options, torch.device("cuda", 0))[-1].shape == (64, 32, keys, 128)


def test_the_head_suite_runs_on_a_cpu_and_saves_its_errors(command):
    chosen = ["--suite", "head", "--op", "frozen_linear_cross_entropy", "--peers", "torch", "chunked"]
    printed = command("bench", "--device", "cpu", *chosen, "--output", "run.json")
    assert "input path softfuse products of products torch chunked" in printed
    (result,) = runs.load(Path("run.json")).results
    assert result.schedule.startswith("chunked: ")
    assert list(result.measurements["torch"].errors) == ["loss", "input_grad"]


def test_a_failure_of_the_chunked_path_fails_the_command(command, monkeypatch):
    monkeypatch.setattr(lm_head, "column_major", lambda given: given._replace(weight=2 * given.weight))
    chosen = ["--shape", "8x8x50", "--op", "linear_token_logprobs", "--peers", "chunked"]
    assert "chunked wrong: error" in command("bench", "--device", "cpu", *chosen, status=1)


def test_a_run_of_the_head_shows_its_ratios_scratch_and_errors(command):
    def measured(time, mib, *errors):
        named = dict(zip(("loss", "input_grad", "weight_grad"), errors, strict=True))
        return runs.Measurement(time, max(errors[1:]), mib * 2**20, peak_bytes=2**32, errors=named)

    measurements = {
        "softfuse": measured(300.0, 100, 1e-6, 3e-3, 2e-3),
        "torch": measured(900.0, 2000, 1e-4, 4e-3, 1e-3),
        "chunked": measured(150.0, 50, 1e-6, 1e-3, 1e-3),
        "products": runs.Measurement(800.0),
        "none_ignored": runs.Measurement(1000.0),
    }
    case = cases.Case(cases.IGNORING, (8192, 896, 151936), "bfloat16", backward=True)
    result = runs.Result(case, "cuda", "fused: 3 products, in blocks of 8 × 8 logits", measurements)
    runs.save(runs.Run("", "", {}, [result]), Path("run.json"))
    printed = re.sub("─+ ", "", command("bench", "--show", "run.json"))
    assert "bfloat16 fused 300.0 800.0 0.375" in printed
    assert "1,000.0 0.300" in printed
    assert f"peak MiB beyond the gradients softfuse torch chunked {case} 100.0 2,000.0 50.0" in printed
    assert f"error of weight_grad softfuse torch chunked {case} 2.0e-03 1.0e-03 1.0e-03" in printed
    assert "at most 2.00 times torch's" in printed
    assert result.lead == 3


@pytest.mark.parametrize(("gib", "jobs", "vocabulary"), [(8, 1, 75968), (78, 1, 151936), (78, 16, 151936)])
def test_the_head_suite_shrinks_only_on_a_small_card(monkeypatch, gib, jobs, vocabulary):
    monkeypatch.setattr(cli.options, "free_bytes", lambda device: gib * 2**30)
    options = argparse.Namespace(suite=["head"], shape=None, op=None, dtype=None, dim=None, backward=False, jobs=jobs)
    chosen = cli.bench._cases(options, torch.device("cuda", 0))
    assert (len(chosen), chosen[0].shape) == (24, (8192, 896, vocabulary))


@pytest.mark.parametrize("jobs", [1, 2])
def test_sustained_reaches_the_measurement(command, monkeypatch, jobs):
    def measured(case, device, peers, how, sustained):
        return runs.Result(
            case, "cuda", None, {"softfuse": runs.Measurement(1.0, sustained_microseconds=1.0 + sustained)}
        )

    monkeypatch.setattr(cli.options, "device", lambda name: torch.device("cuda"))
    monkeypatch.setattr(cli.options, "free_bytes", lambda device: 78 * 2**30)
    monkeypatch.setattr(cli.measuring.info, "machine", lambda device: {})
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(measure, "measure", measured)
    monkeypatch.setattr(workers, "measure_cases", lambda chosen, *rest: (measured(case, *rest) for case in chosen))
    command("bench", "--suite", "hopper", "--peers", "cudnn", "--sustained", "--jobs", jobs, "--output", "run.json")
    assert [result.sustained.time("softfuse") for result in runs.load(Path("run.json")).results] == [2.0] * 38


@pytest.mark.gpu
def test_a_gpu_times_attention_in_bursts_and_sustained(command):
    case = ["--shape", "1x4x2048x64", "--op", "windowed_attention", "--backward"]
    command("bench", *case, "--peers", "torch", "--sustained", "--output", "run.json")
    (result,) = runs.load(Path("run.json")).results
    for name in ("softfuse", "torch"):
        assert 0.2 < result.sustained.time(name) / result.time(name) < 5


def test_a_run_with_only_the_host_time_of_softmax_shows_one_line(command):
    overheads = {"host_microseconds": 6.0, "torch_host_microseconds": 4.0, "first_call_seconds": 0.5}
    Path("run.json").write_text(json.dumps(VERSION_1 | {"overheads": overheads}))
    printed = command("bench", "--show", "run.json")
    assert "call softfuse µs torch µs ratio" in printed
    assert "softmax 6.0 4.0 1.50 Times are" in printed


def test_version_1_opens_and_its_text_stays_text(capsys):
    Path("run.json").write_text(json.dumps(VERSION_1))
    assert cli.main(["bench", "--show", "run.json"]) == 0
    printed = capsys.readouterr().out
    assert "1000 × 1000 float32 4.0 5.0 1,600 0.80 2.5 (0.50×)" in " ".join(printed.split())
    assert "[bold]card[/red]" in printed
    assert "[/peer]" in printed
    assert "\x1b" not in printed


@pytest.mark.parametrize(
    "option",
    [
        *("--suite quick", "--shape 4x8", "--op softmax", "--dtype float16", "--dim 0", "--backward", "--peers"),
        *("--overheads", "--sustained", "--jobs 1", "--device cpu", "--output copy.json"),
    ],
)
def test_showing_refuses_an_option_that_it_would_ignore(capsys, option):
    Path("run.json").write_text(json.dumps(VERSION_1))
    assert cli.main(["bench", "--show", "run.json", "--plot", "run.png", *option.split()]) == 2
    printed = capsys.readouterr()
    assert f"does not go with {option.split()[0]}" in printed.err
    assert not printed.out
    assert [path.name for path in Path().iterdir()] == ["run.json"]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("{", "not JSON"),
        ("[]", "not a softfuse benchmark run"),
        (json.dumps(VERSION_1 | {"version": 5}), "format version 5"),
        (json.dumps(VERSION_3 | {"version": 4}), "lacks 'errors'"),
        (json.dumps(VERSION_2 | {"version": 3}), "lacks 'sustained_microseconds'"),
        (json.dumps(VERSION_1 | {"version": 2}), "lacks 'peak_bytes'"),
        (json.dumps(VERSION_1 | {"results": [{}]}), "damaged"),
        (json.dumps(VERSION_1).replace("5.0", '"fast"'), "damaged"),
    ],
    ids=range(8),
)
def test_files_that_are_not_runs(capsys, content, complaint):
    Path("run.json").write_text(content)
    assert cli.main(["bench", "--show", "run.json"]) == 2
    assert complaint in capsys.readouterr().err


@pytest.mark.parametrize("path", SAVED_RUNS, ids=lambda path: path.name)
def test_the_published_runs_open(path):
    results = runs.load(path).results
    assert all(result.backend != "reference" and result.time("softfuse") for result in results)


@pytest.mark.parametrize(("gib", "tokens"), [(8, 1024), (24, 4096), (78, 8192)])
def test_every_suite_shrinks_to_fit_the_card(monkeypatch, gib, tokens):
    monkeypatch.setattr(cli.options, "free_bytes", lambda device: gib * 2**30)
    options = argparse.Namespace(suite=["all"], shape=None, op=None, dtype=None, dim=None, backward=False, jobs=1)
    chosen = cli.bench._cases(options, torch.device("cuda", 0))
    assert {case.shape[0] for case in chosen if case.operation in (*cases.LOSSES, "token_logprobs")} == {tokens}
    assert chosen[0].shape == (2**20, 128)

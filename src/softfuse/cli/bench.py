"""`softfuse bench`."""

import argparse
import re
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from rich.console import Console

from softfuse.cli import options as shared
from softfuse.cli.measuring import Measuring
from softfuse.cli.options import UsageError
from softfuse.lab import info, store
from softfuse.lab.bench import cases, measure, overheads, report, runs, suites, workers
from softfuse.lab.bench.cases import Case
from softfuse.lab.bench.contenders import PEERS, Contender

SUMMARY = "check against float64, then time against a copy and other libraries"
QUICK_SECONDS = 32
"""With no options, peers that compile slowly start no new case after this long, so the run ends within a minute."""
PLOT_FORMATS = (".png", ".svg", ".pdf", ".eps", ".jpg", ".jpeg", ".tif", ".tiff", ".webp")
NAMES = {
    "suite": list(suites.by_name(cases.GPU_VALUES)),
    "op": list(cases.OPERATIONS),
    "dtype": list(cases.DTYPES),
    "peers": [peer.name for peer in PEERS],
}
"""The names that each option takes. They would fill the help, so `--list` prints them."""


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options]"
    add = parser.add_argument
    add("--list", action="store_true", help="print the names of the suites, ops, dtypes and peers")

    add = parser.add_argument_group("what to measure").add_argument
    add("--suite", nargs="+", choices=NAMES["suite"], metavar="S", help="default: quick")
    add("--shape", nargs="+", type=_shape, metavar="MxN", help="your own inputs, such as 64x50257 or 8x21x512")
    add("--op", nargs="+", choices=NAMES["op"], metavar="OP", help="filters a suite; --shape defaults to softmax")
    add("--dtype", nargs="+", choices=NAMES["dtype"], metavar="T", help="filters a suite; --shape defaults to bfloat16")
    add("--dim", type=int, help="for --shape, the dim to normalise; default: the last")
    add("--peers", nargs="*", choices=NAMES["peers"], metavar="P", help="default: all that are installed")
    add("--backward", action="store_true", default=None, help="time forward and backward together")
    add("--overheads", action="store_true", default=None, help="also time small calls on the host, and a first call")
    add("--sustained", action="store_true", default=None, help="also time back to back, at the GPU's power limit")
    add("--jobs", type=shared.whole_number(64), metavar="N", help="processes that compile at once; default: 1")
    add("--device", help="cpu, cuda or cuda:N; default: the GPU if there is one")

    add = parser.add_argument_group("saved runs").add_argument
    add("--output", type=shared.path, metavar="FILE", help="a new file; default: softfuse-bench-<time>.json")
    add("--show", type=shared.path, metavar="FILE", help="print a saved run, and measure nothing")
    add("--plot", type=shared.path, metavar="IMAGE", help="with --show: draw a heat map of every case")
    add("--curves", type=shared.path, metavar="IMAGE", help="with --show: draw each contender's speed by row width")


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9][0-9]{0,17}([x×][1-9][0-9]{0,17}){0,7}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not up to 8 positive sizes joined by x, such as 64x50257")
    return tuple(map(int, re.split("[x×]", text)))


def run(options: argparse.Namespace, console: Console) -> int:
    if options.list:
        console.print(*(f"--{option}: {' '.join(names)}" for option, names in NAMES.items()), sep="\n\n")
        return 0
    if options.show:
        _show(options, console)
        return 0
    if options.plot or options.curves:
        raise UsageError(f"{'--plot' if options.plot else '--curves'} draws a saved run, so it needs --show")
    options.jobs = options.jobs or 1
    device = shared.device(options.device)
    if options.jobs > 1 and device.type != "cuda":
        raise UsageError("--jobs needs a GPU: on a CPU, the compilers would slow what is being timed")
    sustained = bool(options.sustained)
    if sustained and device.type != "cuda":
        raise UsageError("--sustained needs a GPU: it times the contenders at the GPU's power limit")
    chosen, peers = _cases(options, device), _peers(options.peers, device)
    if options.overheads and (verdict := info.trial(device.type, device)) != "works":
        raise UsageError(f"--overheads needs kernels that work on {device}, and they are {verdict}")
    measuring = Measuring(options, device, chosen, ".json")
    found = runs.Run(*measuring.header)
    time_limited = not (options.suite or options.shape or options.peers or options.jobs > 1)
    deadline = time.monotonic() + QUICK_SECONDS - time.process_time()  # Importing torch counts too.

    def describe(case: Case) -> str:
        return f"{case.title}: {case}"

    def skip_reason(contender: Contender) -> str | None:
        measuring.say(f"{describe(chosen[measuring.done])}: {contender.name}")
        late = time_limited and contender.compiles_slowly and time.monotonic() > deadline
        return "out of time; `--suite quick` waits for it" if late else None

    with measuring.saving_on_exit(console, "cases", partial(runs.save, found), partial(report.render, found)):
        if options.overheads:
            found.overheads = overheads.measure(device)
        alone = (measure.measure(case, device, peers, skip_reason, sustained) for case in chosen)
        with closing(
            workers.measure_cases(chosen, device, peers, options.jobs, sustained) if options.jobs > 1 else alone
        ) as results:
            for _ in measuring.each(describe):
                found.results.append(next(results))
    return int(any(result.softfuse_failed for result in found.results))


def _show(options: argparse.Namespace, console: Console) -> None:
    choosing = ("suite", "shape", "op", "dtype", "dim", "backward", "peers")
    shared.refuse_beside_show(options, *choosing, "overheads", "sustained", "jobs", "device", "output")
    with shared.as_usage_error():
        saved = runs.load(options.show)
    if options.plot or options.curves:
        from softfuse.lab.bench import curves, heat_map

        asked = (("--plot", options.plot, heat_map.image), ("--curves", options.curves, curves.image))
        images = [(path, _image(option, path, partial(draw, saved))) for option, path, draw in asked if path]
        for path, content in images:
            store.write_new(path, content)
    console.print(*report.render(saved), sep="\n")


def _image(option: str, path: Path, draw: Callable[[str], bytes]) -> bytes:
    """Checks that `path` can be written, and draws in the format that its suffix names."""
    suffix = shared.new_path(path, option).suffix.lower() or ".png"
    if suffix not in PLOT_FORMATS:
        raise UsageError(f"{option} cannot write {suffix} files; end the name with one of {', '.join(PLOT_FORMATS)}")
    with shared.as_usage_error(f"{option} "):
        return draw(suffix.removeprefix("."))


def _cases(options: argparse.Namespace, device: torch.device) -> list[Case]:
    if options.dim is not None and not options.shape:
        raise UsageError("--dim needs --shape")
    values = cases.GPU_VALUES if device.type == "cuda" else cases.CPU_VALUES
    copies = measure.WORKING_COPIES + (options.jobs - 1) * workers.HELD_COPIES
    room = shared.free_bytes(device) // copies
    named = suites.by_name(cases.values_that_fit(values, room), room)
    chosen = [
        case
        for suite in options.suite or ([] if options.shape else ["quick"])
        for case in named[suite]
        if case.operation in (options.op or cases.OPERATIONS) and case.dtype in (options.dtype or cases.DTYPES)
    ]
    with shared.as_usage_error("--"):
        chosen += [
            Case(operation, shape, dtype, -1 if options.dim is None else options.dim)
            for operation in options.op or ["softmax"]
            for dtype in options.dtype or ["bfloat16"]
            for shape in options.shape or []
        ]
    if not chosen:
        raise UsageError("--op and --dtype leave no case of that suite; choose another --suite, or give a --shape")
    for case in chosen:
        shared.check_room(case, case.tensor_bytes * copies, device)
    if options.backward:
        with shared.as_usage_error("--"):
            chosen = [replace(case, backward=True) for case in [c for c in chosen if c.has_backward] or chosen]
    return list(dict.fromkeys(chosen))


def _peers(names: Sequence[str] | None, device: torch.device) -> list[Contender]:
    for peer in PEERS:
        if peer.name in (names or ()) and not peer.runs_on(device):
            kind = "a GPU" if peer.device_type == "cuda" else "--device cpu"
            raise UsageError(f"--peers {peer.name} needs {kind}, and the {peer.module} module installed")
    return [peer for peer in PEERS if peer.runs_on(device) and (names is None or peer.name in names)]

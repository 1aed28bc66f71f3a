"""`softfuse study`."""

import argparse
import os
import random
import secrets
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console, RenderableType

from softfuse.cli import options as shared
from softfuse.cli.measuring import Measuring, add_plots, gpu_to_measure_on, offer_plots
from softfuse.cli.options import UsageError, whole_number
from softfuse.lab import info, occupancy, timing
from softfuse.lab.study import measure, report, runs, tiled
from softfuse.lab.study.compare import Comparison

SUMMARY = "rms_softmax on a few long rows: keep tiles on chip and synchronise, or relaunch and read again?"
ROW_COUNTS = (1, 16, 32, 64)
MAX_ROWS, MAX_WIDTH, MAX_ROUNDS = 1024, 2**22, 1000
MAX_CALLS = 64
"""The limit of --calls. All the launches of a turn must fit in the driver's queue, which holds about a thousand."""


def add_options(parser: argparse.ArgumentParser) -> None:
    add, usual = parser.add_argument, runs.Method()
    add("--rows", type=whole_number(MAX_ROWS), nargs="+", action="extend", metavar="M", help="default: 1 16 32 64")
    add("--cols", type=whole_number(MAX_WIDTH, tiled.CHUNK, tiled.CHUNK), metavar="N", help=f"default: {usual.width}")
    add("--rounds", type=whole_number(MAX_ROUNDS), help=f"warm rounds; default: {usual.rounds}")
    add("--calls", type=whole_number(MAX_CALLS), help=f"calls per turn of a warm round; default: {usual.calls}")
    add("--seed", type=whole_number(2**32 - 1, 0), help="shuffles the order of turns; default: random")
    add("--details", action="store_true", help="also print tiles, set-up times, registers and occupancy")
    add("--device", help="cuda or cuda:N; default: the first GPU")
    add("--output", type=shared.path, metavar="FOLDER", help="a new folder for the run and its plots")
    together = "report on saved runs together, and measure nothing"
    add("--show", type=shared.path, nargs="+", action="extend", metavar="RUN", help=together)


def run(options: argparse.Namespace, console: Console) -> int:
    counts = sorted(set(options.rows or ROW_COUNTS))
    if len(counts) > runs.MAX_ROW_COUNTS:
        raise UsageError(f"--rows takes at most {runs.MAX_ROW_COUNTS} row counts")
    device = gpu_to_measure_on(options, console, ("rows", "cols", "rounds", "calls", "seed"))
    if device is None:
        with shared.as_usage_error():
            saved = Comparison([runs.load(path).record for path in options.show or runs.SHIPPED])
        console.print(*report.render(saved, options.details), sep="\n")
        offer_plots(options, console, lambda: _draw(saved))
        return 0

    if os.environ.get("CUDA_LAUNCH_BLOCKING", "0") not in ("", "0"):
        raise UsageError("CUDA_LAUNCH_BLOCKING makes every launch wait, which invalidates the timings; unset it")
    usual, limits = runs.Method(), occupancy.limits(device)
    method = runs.Method(options.cols or usual.width, options.rounds or usual.rounds, options.calls or usual.calls)
    eviction_bytes = max(timing.MIN_EVICTION_BYTES, 4 * limits["l2_bytes"])
    needed = 4 * counts[-1] * method.width * measure.WORKING_COPIES + eviction_bytes
    shared.check_room(f"{counts[-1]} × {method.width}", needed, device)
    measuring = Measuring(options, device, counts)
    seed = secrets.randbits(32) if options.seed is None else options.seed
    created, command, machine = measuring.header
    found = runs.Run(runs.Record(created, command, machine | info.card(device), limits, method, seed, eviction_bytes))

    def save(folder: Path) -> None:
        runs.save(found, folder)
        add_plots(folder, _draw(Comparison([found.record])))

    def render() -> Iterator[RenderableType]:
        return report.render(Comparison([found.record]), options.details)

    with measuring.saving_on_exit(console, "row counts, and the plots,", save, render), timing.side_stream(device):
        rng, evict = random.Random(seed), timing.evictor(device, eviction_bytes)
        for rows in measuring.each(lambda rows: f"{rows} × {method.width}"):
            found = found.extended(*measure.at_row_count(rows, method, device, rng, evict))
    return int(any(entry.broken for entry in found.record.entries))


def _draw(comparison: Comparison) -> dict[str, bytes]:
    from softfuse.lab.study import plots

    return plots.draw(comparison)

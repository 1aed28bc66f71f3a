"""`softfuse ladder`."""

import argparse
import shutil
from pathlib import Path

import torch
from rich.console import Console

from softfuse.cli import options as shared
from softfuse.cli.measuring import Measuring, add_plots, gpu_to_measure_on, offer_plots
from softfuse.cli.options import UsageError, whole_number
from softfuse.lab.bench import cases
from softfuse.lab.bench.measure import WORKING_COPIES
from softfuse.lab.ladder import counters, measure, report, runs

SUMMARY = "time each step from a naive softmax to the library's"
DEFAULT_WIDTH = 16384
"""The default width is too wide for a cache to serve a second read, and narrow enough for every rung."""
MAX_ROWS, MAX_WIDTH = 2**31 - 1, 2**22
"""`thread_per_row` reads a whole row three times in one thread. Past `MAX_WIDTH`, that alone takes minutes."""


def add_options(parser: argparse.ArgumentParser) -> None:
    add, width = parser.add_argument, whole_number(MAX_WIDTH)
    add("--rows", type=whole_number(MAX_ROWS), metavar="M", help="rows of the main matrix; default: 2^27 / N")
    add("--cols", type=width, metavar="N", help=f"width of the main matrix; default: {DEFAULT_WIDTH}")
    sweep = "widths to sweep, each with M × N values in all; default: nine widths"
    add("--widths", type=width, nargs="*", action="extend", metavar="N", help=sweep)
    add("--counters", action="store_true", default=None, help="also count DRAM bytes, with Nsight Compute's ncu")
    add("--device", help="cuda or cuda:N; default: the first GPU")
    add("--output", type=shared.path, metavar="FOLDER", help="a new folder for the run and its plots")
    add("--show", type=shared.path, metavar="RUN", help="print a saved run, and measure nothing")


def run(options: argparse.Namespace, console: Console) -> int:
    if len(options.widths or ()) >= runs.MAX_CLIMBS:
        raise UsageError(f"--widths takes at most {runs.MAX_CLIMBS - 1} widths")
    device = gpu_to_measure_on(options, console, ("rows", "cols", "widths", "counters"))
    if device is None:
        with shared.as_usage_error():
            saved = runs.load(options.show or runs.SHIPPED)
        console.print(*report.render(saved), sep="\n")
        offer_plots(options, console, lambda: _draw(saved))
        return 0

    shapes = _shapes(options, device)
    measuring = Measuring(options, device, shapes)

    def save(folder: Path) -> None:
        runs.save(found, folder)
        add_plots(folder, _draw(found))

    with measuring.saving_on_exit(console, "widths, and the plots,", save, lambda: report.render(found)):
        counted = _count(shapes, device) if options.counters else {}
        demonstrations = measure.compare_trees(device), measure.drop_the_maximum(device)
        found = runs.Run(*measuring.header, measure.matmul_gflops(device), *demonstrations)
        for shape in measuring.each(lambda shape: "{} × {}".format(*shape)):
            found.climbs.append(measure.climb(*shape, device, counted.get(shape)))
    return int(any(step.broken for climb in found.climbs for step in climb.steps))


def _shapes(options: argparse.Namespace, device: torch.device) -> list[tuple[int, int]]:
    """The shapes to measure. The first is the one for the report's main table."""
    width = options.cols or DEFAULT_WIDTH
    values = cases.values_that_fit(cases.GPU_VALUES, shared.free_bytes(device) // WORKING_COPIES)
    values = width * (options.rows or max(values // width, 1))
    widths = [w for w in measure.WIDTHS if w <= values] if options.widths is None else options.widths
    shapes = [(max(values // w, 1), w) for w in dict.fromkeys([width, *widths])]
    for rows, w in shapes:
        shared.check_room(f"{rows} × {w}", 4 * rows * w * WORKING_COPIES, device)
    return shapes


def _count(shapes: list[counters.Shape], device: torch.device) -> dict[counters.Shape, dict[str, runs.Counters]]:
    if not shutil.which("ncu"):
        raise UsageError("--counters needs Nsight Compute's ncu on the PATH")
    try:
        return counters.measure(shapes, device)
    except RuntimeError as error:
        raise UsageError(f"--counters: {error}") from error


def _draw(found: runs.Run) -> dict[str, bytes]:
    from softfuse.lab.ladder import plots

    return plots.draw(found)

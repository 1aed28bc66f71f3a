"""A run of `softfuse model` as tables."""

import statistics
from collections.abc import Iterator

from rich.console import RenderableType

from softfuse.lab import tables
from softfuse.lab.model.runs import STOCK, Measurement, Run
from softfuse.lab.tables import figure


def render(run: Run) -> Iterator[RenderableType]:
    yield from map(tables.text, (tables.machine(run.machine), run.model))
    for result in run.results:
        yield tables.heading(f"{result.case} (stock attention: {result.sdpa})")
        stock = result.measurements.get(STOCK, Measurement())
        lines = [{"contender": name} | _cells(found, stock) for name, found in result.measurements.items()]
        headings = [name for name in ("contender", *_cells(stock, stock)) if any(line[name] != "-" for line in lines)]
        yield tables.table(headings, ([line[name] for name in headings] for line in lines))
        yield from (tables.text(f"{name}: {found.note}") for name, found in result.measurements.items() if found.note)
    yield from ("", "Times are medians. A speed-up is stock's time over the contender's: below 1, stock is faster.")
    if any(result.case.new_tokens for result in run.results):
        yield "The times of generate are for each new token: the whole call, with its prefill, over their number."


def _cells(found: Measurement, stock: Measurement) -> dict[str, str]:
    cells = {}
    for clock, times, stock_times in (
        ("wall", found.wall_microseconds, stock.wall_microseconds),
        ("GPU", found.gpu_microseconds, stock.gpu_microseconds),
    ):
        median, base = (statistics.median(each) / 1000 if each else None for each in (times, stock_times))
        cells[f"{clock} ms"] = figure(median, ",.2f")
        cells[f"{clock} range"] = f"{min(times) / 1000:,.2f} to {max(times) / 1000:,.2f}" if times else "-"
        cells[f"{clock} speed-up"] = figure(base / median if base and median else None, ".3f")
    peak = None if found.peak_bytes is None else found.peak_bytes / 2**30
    share = found.peak_bytes / stock.peak_bytes if found.peak_bytes and stock.peak_bytes else None
    return cells | {
        "peak GiB": figure(peak, ",.2f"),
        "peak share": figure(share, ".3f"),
        "loss": figure(found.loss, ".5f"),
        "error": figure(found.error, ".1e"),
    }

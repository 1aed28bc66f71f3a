"""Runs of the study as tables."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple

from rich.console import RenderableType
from rich.table import Table

from softfuse.lab import tables
from softfuse.lab.study.compare import HYPOTHESIS, Comparison, Contest, Figure
from softfuse.lab.study.runs import Entry, Record
from softfuse.lab.study.samples import LAUNCHES
from softfuse.lab.tables import figure, heading, text

OTHER_CLOCKS = ("evicted", "one_call", "enqueue", "batch")
LONG_NAME = 32
"""A kernel name longer than this is printed as a footnote below its table."""
LEGEND = (
    "event: GPU time between two events. evicted: the same for one call, after the L2 cache is emptied.",
    "Host times: one_call until a single call is done, enqueue until many have returned, batch until they are done.",
    "nine_kernels is a teaching baseline, not a framework's. copy and empty are controls.",
)
SET_UP_LEGEND = (
    "Do not sum the compilation times: the lab's kernels compile once for each source file and block size, and every "
    "line that uses the result repeats that time. library shows almost no time once its kernel has been compiled."
)


def render(comparison: Comparison, details: bool = False) -> Iterator[RenderableType]:
    method, hypothesis, library = comparison.method, comparison.hypothesis(), comparison.library_against_the_rest()
    yield text(f"Verdict: {_verdict(hypothesis, library)}", "bold")
    yield heading(f"Hypothesis: the best retained variant is {HYPOTHESIS} times faster than the best local one")
    yield _contests(hypothesis, ("retained", "local"), HYPOTHESIS, ("held", "did not hold"))
    yield heading("Is the library's kernel the fastest variant?")
    yield _contests(library, ("library", "best other"), 1.0, ("yes", "no"))

    yield heading("Measurements")
    for number, record in enumerate(comparison.records, 1):
        yield text(f"Run {number}, {record.created}: {tables.machine(record.machine)}")
    yield text(f"Times are µs per call, over {method.rounds} rounds of {method.calls} calls: {comparison.spread}.")
    yield from map(text, LEGEND)
    for rows in comparison.row_counts:
        yield heading(f"rms_softmax of {rows} × {method.width} float32")
        yield tables.table(("variant", "launch", "event", "", *OTHER_CLOCKS), _lines(comparison, rows), labels=2)
    for number, record in enumerate(comparison.records, 1):
        noted = (entry for entry in record.entries if entry.note)
        yield from (text(f"Run {number}, {entry.rows} rows: {entry.variant} {entry.note}") for entry in noted)
        if details:
            yield from _details(number, record)


def _verdict(hypothesis: Sequence[Contest], library: Sequence[Contest]) -> str:
    """A setting is a row count and a kind of launch. It counts for a claim only if every run supports the claim."""

    def settings(contests: Sequence[Contest], needed: float) -> str:
        return f"{sum(min(contest.ratios) >= needed for contest in contests)} of {len(contests)} settings"

    verdict = "none, as no retained variant was timed beside a local one."
    if hypothesis:
        verdict = (
            f"keeping tiles on chip (retained) is at least as fast as reading them again (local) in "
            f"{settings(hypothesis, 1.0)}, and the predicted {HYPOTHESIS} times as fast in "
            f"{settings(hypothesis, HYPOTHESIS)}."
        )
    return verdict + (f" The library's kernel is the fastest in {settings(library, 1.0)}." if library else "")


def _lines(comparison: Comparison, rows: int) -> Iterator[tuple[object, ...]]:
    for launch in LAUNCHES:
        for variant in comparison.families:
            if event := comparison.figure(rows, variant, launch, "event"):
                others = (comparison.figure(rows, variant, launch, clock) for clock in OTHER_CLOCKS)
                times = (figure(other.middle if other else None) for other in others)
                yield (variant, launch, figure(event.middle, ",.2f"), f"({event.low:.2f} to {event.high:.2f})", *times)


def _contests(contests: Sequence[Contest], sides: tuple[str, str], needed: float, words: tuple[str, str]) -> Table:
    lines = []
    for contest in contests:
        met, runs, ratio = contest.times_met(needed), len(contest.ratios), Figure.spanning(contest.ratios)
        verdict = words[0] if met == runs else f"{words[0]} in {met} of {runs}" if met else words[1]
        span = f" ({ratio.low:.2f} to {ratio.high:.2f})" * (runs > 1)
        lines.append(
            (contest.launch, contest.rows, contest.ours, contest.theirs, f"{ratio.middle:.2f}×{span}", verdict)
        )
    return tables.table(("launch", "rows", *sides, "speed-up", ""), lines, labels=4)


def _details(number: int, record: Record) -> Iterator[RenderableType]:
    entries = [entry for entry in record.entries if entry.kernels]
    yield heading(f"Run {number}: the pilot's tiles, and set-up in ms")
    headings = ("variant", "rows", "tile", "error", "bytes", "allocation", "compilation", "capture", "first replay")
    yield tables.table(headings, map(_set_up, entries), labels=2)
    yield text(SET_UP_LEGEND)
    yield heading(f"Run {number}: kernels")
    yield text(tables.machine({name.replace("_", " "): f"{limit:,}" for name, limit in record.limits.items()}))
    names = dict.fromkeys(k.name for entry in entries for k in entry.kernels if len(k.name) > LONG_NAME)
    marks = {name: f"[{mark}]" for mark, name in enumerate(names, 1)}
    yield tables.table(
        ("variant", "rows", "kernel", "blocks", "threads", "registers", "shared bytes", "resident blocks"),
        [(e.variant, e.rows, marks.get(k.name, k.name), *astuple(k)[1:]) for e in entries for k in e.kernels],
        labels=3,
    )
    yield from (text(f"{mark} {name}") for name, mark in marks.items())


def _set_up(entry: Entry) -> tuple[object, ...]:
    times = (figure(None if seconds is None else 1000 * seconds, ",.2f") for seconds in astuple(entry.set_up))
    tile = entry.tiling.tile if entry.tiling else "-"
    return (entry.variant, entry.rows, tile, figure(entry.error, ".1e"), figure(entry.bytes, ","), *times)

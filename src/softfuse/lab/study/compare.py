"""Computes the study's results from one or more runs. Samples of different runs are never pooled."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass

from softfuse.lab.study.runs import Record
from softfuse.lab.study.samples import LAUNCHES
from softfuse.lab.study.variants import Family

HYPOTHESIS = 1.25
"""The hypothesis: the best retained variant is this many times faster than the best local one, by event time."""
RIVALS: tuple[Family, ...] = ("baseline", "local", "retained", "peer")
MAX_RUNS = 16


@dataclass(frozen=True)
class Figure:
    """A value with its range.

    For one run, these are the median and p10 to p90. For several, they are the mean and the range of the runs' medians.
    """

    middle: float
    low: float
    high: float

    @classmethod
    def spanning(cls, values: Sequence[float]) -> "Figure":
        return cls(statistics.fmean(values), min(values), max(values))


@dataclass(frozen=True)
class Contest:
    """The best variant of one side against the best of another, by event time."""

    rows: int
    launch: str
    ours: str
    theirs: str
    ratios: list[float]
    """The best median of `theirs` over that of `ours`, in each run.

    Ratios are rounded down to hundredths, so that one printed as 1.25 has really reached 1.25.
    """

    def times_met(self, ratio: float) -> int:
        return sum(found >= ratio for found in self.ratios)


class Comparison:
    def __init__(self, records: Sequence[Record]) -> None:
        if not 0 < len(records) <= MAX_RUNS:
            raise ValueError(f"a report takes 1 to {MAX_RUNS} runs, not {len(records)}")
        for number, record in enumerate(records):
            if record in records[:number]:
                raise ValueError(f"run {number + 1} is run {records.index(record) + 1} again")
            ours, first = (asdict(one.method) | {"row counts": one.row_counts} for one in (record, records[0]))
            if odd := [f"{name} ({ours[name]}, not {first[name]})" for name in first if ours[name] != first[name]]:
                raise ValueError(f"run {number + 1} differs from run 1 in its {' and '.join(odd)}")
        self.records, self.method, self.row_counts = records, records[0].method, records[0].row_counts
        self.families = {entry.variant: entry.family for record in records for entry in record.entries}
        self._summaries = [{(s.rows, s.variant, s.launch, s.clock): s for s in r.summaries} for r in records]

    @property
    def spread(self) -> str:
        """What a figure and its range are, in words."""
        if len(self.records) == 1:
            return "median (p10 to p90)"
        return f"mean of {len(self.records)} runs' medians (least to most)"

    def figure(self, rows: int, variant: str, launch: str, clock: str) -> Figure | None:
        found = [run[key] for run in self._summaries if (key := (rows, variant, launch, clock)) in run]
        if not found:
            return None
        if len(self.records) == 1:
            return Figure(found[0].median, found[0].p10, found[0].p90)
        return Figure.spanning([summary.median for summary in found])

    def hypothesis(self) -> list[Contest]:
        return list(self._contests(("retained",), ("local",)))

    def library_against_the_rest(self) -> list[Contest]:
        return list(self._contests(("library",), RIVALS))

    def _contests(self, ours: Sequence[Family], theirs: Sequence[Family]) -> Iterator[Contest]:
        for launch in LAUNCHES:
            for rows in self.row_counts:
                pairs = zip(self._best(ours, rows, launch), self._best(theirs, rows, launch), strict=True)
                if both := [(a, b) for a, b in pairs if a and b]:
                    names = (" / ".join(dict.fromkeys(name for _, name in side)) for side in zip(*both, strict=True))
                    ratios = [math.floor(round(100 * b[0] / a[0], 6)) / 100 for a, b in both]
                    yield Contest(rows, launch, next(names), next(names), ratios)

    def _best(self, families: Sequence[Family], rows: int, launch: str) -> Iterator[tuple[float, str] | None]:
        """Yields, for each run, the median event time and the name of the fastest variant in `families`, or None."""
        keys = [(rows, name, launch, "event") for name, family in self.families.items() if family in families]
        for run in self._summaries:
            yield min(((run[key].median, key[1]) for key in keys if key in run and run[key].median), default=None)

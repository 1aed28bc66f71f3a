"""Every timing of a study, as CSV, and their percentiles."""

import csv
import io
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, fields
from typing import Any

import numpy as np

from softfuse.lab import store

LAUNCHES = ("ordinary", "graph")
PHASES = ("pilot", "warm", "evicted")
WARM_CLOCKS = ("event", "one_call", "enqueue", "batch")
DECIMALS = 3


@dataclass(frozen=True)
class Sample:
    """One turn of one variant. Times are microseconds per call. Only a warm turn has the three host times."""

    phase: str
    rows: int
    variant: str
    tile: int | None
    threads: int | None
    launch: str
    round: int
    turn: int
    event: float
    one_call: float | None = None
    enqueue: float | None = None
    batch: float | None = None

    def __post_init__(self) -> None:
        # Restricting the names also ensures that a spreadsheet cannot read one as a formula.
        if self.phase not in PHASES or self.launch not in LAUNCHES or not re.fullmatch(r"[a-z]\w{0,39}", self.variant):
            found = ", ".join(f"{name!r:.44}" for name in (self.phase, self.launch, self.variant))
            raise ValueError(f"the phase, the launch or the variant's name is not one that a study has: {found}")
        for number, clock in enumerate(WARM_CLOCKS):
            if (getattr(self, clock) is None) == (number == 0 or self.phase == "warm"):
                raise ValueError(f"{clock} does not go with the phase {self.phase}")
            store.check_time(clock, getattr(self, clock), least=0)

    @property
    def clocks(self) -> dict[str, float]:
        """The times that count towards the results, by clock. A pilot sample has none."""
        if self.phase == "warm":
            return {clock: getattr(self, clock) for clock in WARM_CLOCKS}
        return {"evicted": self.event} if self.phase == "evicted" else {}


@dataclass(frozen=True)
class Summary:
    rows: int
    variant: str
    launch: str
    clock: str
    count: int
    p10: float
    median: float
    p90: float

    def agrees_with(self, other: "Summary") -> bool:
        ours, theirs = astuple(self), astuple(other)
        close = (math.isclose(a, b, abs_tol=2 * 10**-DECIMALS) for a, b in zip(ours[-3:], theirs[-3:], strict=True))
        return ours[:-3] == theirs[:-3] and all(close)


COLUMNS = [field.name for field in fields(Sample)]
_TYPES = (str, int, str, int, int, str, int, int, float, float, float, float)
_OPTIONAL = ("tile", "threads", *WARM_CLOCKS[1:])


def summarise(samples: Iterable[Sample]) -> list[Summary]:
    groups: dict[tuple[int, str, str, str], list[float]] = {}
    for sample in samples:
        for clock, time in sample.clocks.items():
            groups.setdefault((sample.rows, sample.variant, sample.launch, clock), []).append(time)
    return [
        Summary(*key, len(times), *(round(float(p), DECIMALS) for p in np.percentile(times, (10, 50, 90))))
        for key, times in sorted(groups.items())
    ]


def to_csv(samples: Iterable[Sample]) -> bytes:
    content = io.StringIO()
    csv.writer(content, lineterminator="\n").writerows([COLUMNS, *map(astuple, samples)])
    return content.getvalue().encode()


def from_csv(content: bytes) -> list[Sample]:
    """Ignores what spreadsheets and editors add: a byte-order mark, empty rows, trailing commas and padding."""
    lines = csv.reader(io.StringIO(content.decode("utf-8-sig"), newline=""), skipinitialspace=True)
    rows = filter(None, map(_trimmed, lines))
    try:
        if (header := next(rows, [])) != COLUMNS:
            raise ValueError(f"the columns must be {','.join(COLUMNS)}, not {','.join(header)!r:.120}")
        return [_sample(cells) for cells in rows]
    except (ValueError, csv.Error) as error:
        raise ValueError(f"line {max(lines.line_num, 1)}: {error!s:.240}") from error


def _trimmed(cells: Sequence[str]) -> list[str]:
    """Strips each cell, and removes empty cells past the last column. A blank row gives no cells."""
    stripped = [cell.strip() for cell in cells]
    if not any(stripped):
        return []
    return stripped if any(stripped[len(COLUMNS) :]) else stripped[: len(COLUMNS)]


def _sample(cells: Sequence[str]) -> Sample:
    if len(cells) != len(COLUMNS):
        raise ValueError(f"it has {len(cells)} cells, not {len(COLUMNS)}")
    typed = zip(COLUMNS, _TYPES, cells, strict=True)
    return Sample(*(_value(name, kind, cell) for name, kind, cell in typed))


def _value(name: str, kind: type, cell: str) -> Any:
    try:
        return None if name in _OPTIONAL and not cell else kind(cell)
    except ValueError:
        wanted = "a whole number in digits alone" if kind is int else "a number such as 1234.5"
        raise ValueError(f"{name} must be {wanted}, not {cell!r:.40}") from None

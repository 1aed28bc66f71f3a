"""A run of the study, and its folder. docs/lab.md describes the format."""

from dataclasses import astuple, dataclass, field, replace
from pathlib import Path

from softfuse.lab import store
from softfuse.lab.occupancy import KernelFacts
from softfuse.lab.study import samples
from softfuse.lab.study.samples import LAUNCHES, WARM_CLOCKS, Sample, Summary
from softfuse.lab.study.tiled import Tiling
from softfuse.lab.study.variants import Family

SAMPLES_FILE = "samples.csv"
MAX_ROW_COUNTS = 16
MAX_VARIANTS = 32


@dataclass(frozen=True)
class Method:
    """The settings of a run. Runs are compared only if these agree."""

    width: int = 131072
    rounds: int = 21
    calls: int = 32
    """The number of calls in each turn of a warm round."""
    eviction_rounds: int = 15

    def __post_init__(self) -> None:
        if min(astuple(self)) < 1:
            raise ValueError("the method's width, rounds and calls must be positive")


@dataclass(frozen=True)
class SetUp:
    """One-off costs in seconds, which no sample includes. A field is None if the variant has no such step."""

    allocation: float | None = None
    compilation: float | None = None
    capture: float | None = None
    first_replay: float | None = None


@dataclass(frozen=True)
class Entry:
    """One variant at one row count."""

    rows: int
    variant: str
    family: Family
    tiling: Tiling | None = None
    """The tiling that was fastest in the pilot."""
    bytes: int | None = None
    error: float | None = None
    """The larger of the errors with ordinary launches and with graph replay."""
    note: str | None = None
    """Why the variant was not timed."""
    set_up: SetUp = field(default_factory=SetUp)
    kernels: list[KernelFacts] = field(default_factory=list)
    """The kernels that one call launches."""

    def __post_init__(self) -> None:
        if self.rows < 1 or min(self.bytes or 0, self.error or 0) < 0:
            raise ValueError("an entry must have positive rows, and no negative bytes or error")

    @property
    def broken(self) -> bool:
        return self.family != "peer" and self.note is not None and not self.note.startswith("refuses")


@dataclass(frozen=True)
class Record:
    """What the JSON file holds."""

    created: str
    command: str
    machine: dict[str, str]
    limits: dict[str, int]
    method: Method
    seed: int
    """The seed that shuffles the order of the turns."""
    eviction_bytes: int
    entries: list[Entry] = field(default_factory=list)
    summaries: list[Summary] = field(default_factory=list)

    @property
    def row_counts(self) -> list[int]:
        return sorted({entry.rows for entry in self.entries})


@dataclass(frozen=True)
class Run:
    record: Record
    samples: list[Sample] = field(default_factory=list)

    def extended(self, entries: list[Entry], more: list[Sample]) -> "Run":
        every = self.samples + more
        record = replace(self.record, entries=self.record.entries + entries, summaries=samples.summarise(every))
        return Run(record, every)


FORMAT = store.Format("softfuse-study", 1, "study run", Record, "rows")
SHIPPED = (store.SHIPPED / "study-1", store.SHIPPED / "study-2")


def save(run: Run, folder: Path) -> None:
    store.write_new(folder, {store.RUN_FILE: FORMAT.dump(run.record), SAMPLES_FILE: samples.to_csv(run.samples)})


def load(path: Path) -> Run:
    file = store.run_file(path)
    record, table = FORMAT.load(file), file.with_name(SAMPLES_FILE)
    if not 0 < len(record.row_counts) <= MAX_ROW_COUNTS or len({e.variant for e in record.entries}) > MAX_VARIANTS:
        raise ValueError(f"{file} is damaged: it must have 1 to {MAX_ROW_COUNTS} row counts, of a few variants")
    content = store.read(table)
    try:
        found = samples.from_csv(content)
    except ValueError as error:
        raise ValueError(f"{table} is damaged: {error}") from error
    again = samples.summarise(found)
    if len(again) != len(record.summaries) or not all(map(Summary.agrees_with, again, record.summaries)):
        raise ValueError(f"{table} is damaged: its samples do not give the summaries in {file.name}")
    keys = sorted((entry.rows, entry.variant) for entry in record.entries)
    if keys != [(rows, name) for rows in record.row_counts for name in sorted({name for _, name in keys})]:
        raise ValueError(f"{file} is damaged: it must have one entry for each variant at each row count")
    counts = {(s.rows, s.variant, s.launch, s.clock): s.count for s in again}
    if counts != _expected_counts(record) or not {(s.rows, s.variant) for s in found} <= set(keys):
        raise ValueError(f"{file} is damaged: its entries and method do not match the samples in {table.name}")
    return Run(record, found)


def _expected_counts(record: Record) -> dict[tuple[int, str, str, str], int]:
    """The number of samples that each summary should have.

    A variant with a note has no samples, and one that launches nothing has none for graph replay.
    """
    rounds = dict.fromkeys(WARM_CLOCKS, record.method.rounds) | {"evicted": record.method.eviction_rounds}
    return {
        (entry.rows, entry.variant, launch, clock): count
        for entry in record.entries
        if entry.note is None
        for launch in (("ordinary",) if entry.bytes == 0 else LAUNCHES)
        for clock, count in rounds.items()
    }

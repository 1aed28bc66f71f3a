"""A run of the ladder, and its folder. docs/lab.md describes the format."""

from dataclasses import dataclass, field
from pathlib import Path

from softfuse.lab import store
from softfuse.lab.bench.cases import MAX_VALUES, Case
from softfuse.lab.ladder import rungs

MAX_CLIMBS = 64


@dataclass(frozen=True)
class Counters:
    """Bytes moved, as measured by Nsight Compute from cold caches."""

    dram_read: int
    dram_written: int
    l2_read: int
    """The bytes that the SMs read from the L2 cache after missing in L1."""

    def __post_init__(self) -> None:
        store.check_not_negative("a counter", self.dram_read, self.dram_written, self.l2_read)


@dataclass(frozen=True)
class Step:
    """One rung on one matrix."""

    rung: str
    bytes: int
    """The memory traffic that the model predicts."""
    microseconds: float | None = None
    """None if the rung was not timed; `note` says why."""
    error: float | None = None
    note: str | None = None
    counters: Counters | None = None

    def __post_init__(self) -> None:
        store.check_time("microseconds", self.microseconds)
        store.check_not_negative("an error", self.error)
        if self.bytes < 1:
            raise ValueError(f"bytes must be positive, not {self.bytes}")

    @property
    def broken(self) -> bool:
        return self.microseconds is None and not str(self.note).startswith("refuses")


@dataclass(frozen=True)
class Climb:
    """Every rung on one matrix."""

    rows: int
    width: int
    copy_microseconds: float
    steps: list[Step]

    def __post_init__(self) -> None:
        store.check_time("copy_microseconds", self.copy_microseconds)
        if min(self.rows, self.width) < 1 or not 0 < len(self.steps) <= 32:
            raise ValueError("a climb must have positive sizes, and 1 to 32 steps")
        if self.rows * self.width > MAX_VALUES:
            raise ValueError("a climb has more values than any memory holds")
        if any((step.microseconds is None) == (step.note is None) for step in self.steps):
            raise ValueError("a step must have either a time or a note")

    @property
    def copy_gb_per_s(self) -> float:
        return Case("softmax", (self.rows, self.width), "float32").least_bytes / self.copy_microseconds / 1000

    def share_of_copy(self, step: Step) -> float | None:
        """The copy's time over the step's."""
        return self.copy_microseconds / step.microseconds if step.microseconds else None


@dataclass(frozen=True)
class TreeCheck:
    """The results of the two tree kernels on a difficult input. An error of None stands for a NaN or an infinity."""

    input: str
    difference: float | None
    """The largest relative difference between the two kernels' results."""
    two_trees_error: float | None
    one_tree_error: float | None

    def __post_init__(self) -> None:
        store.check_not_negative("an error", self.difference, self.two_trees_error, self.one_tree_error)


@dataclass(frozen=True)
class ShiftCheck:
    """Softmax of logits + shift, which in exact arithmetic does not depend on the shift."""

    shift: float
    nan_share: float
    """The fraction of the results that are NaN when the maximum is not subtracted."""
    zero_share: float
    error_without: float | None
    error_with: float | None

    def __post_init__(self) -> None:
        store.check_not_negative("an error", self.error_without, self.error_with)
        if not (0 <= self.nan_share <= 1 and 0 <= self.zero_share <= 1):
            raise ValueError("a share must be from 0 to 1")


@dataclass
class Run:
    created: str
    command: str
    machine: dict[str, str]
    matmul_gflops: float
    """The roofline's compute ceiling, measured with a float32 matmul without tensor cores."""
    trees: list[TreeCheck]
    shifts: list[ShiftCheck]
    climbs: list[Climb] = field(default_factory=list)
    """One climb for each width of the sweep. The first is the one in the report's main table."""

    @property
    def by_width(self) -> list[Climb]:
        return sorted(self.climbs, key=lambda climb: climb.width)


FORMAT = store.Format("softfuse-ladder", 1, "ladder run", Run, "rows")
SHIPPED = store.SHIPPED / "ladder"


def save(run: Run, folder: Path) -> None:
    store.write_new(folder, {store.RUN_FILE: FORMAT.dump(run)})


def load(path: Path) -> Run:
    run = FORMAT.load(store.run_file(path))
    if not 0 < len(run.climbs) <= MAX_CLIMBS or len({tuple(step.rung for step in c.steps) for c in run.climbs}) > 1:
        raise ValueError(f"{path} is damaged: it must have 1 to {MAX_CLIMBS} climbs, all of the same rungs")
    if run.climbs[0].steps[0].rung != (chain := rungs.RUNGS[0].name):
        raise ValueError(f"{path} is damaged: its first rung must be {chain}, the baseline of the speed-ups")
    if run.matmul_gflops < 1e-3:
        raise ValueError(f"{path} is damaged: matmul_gflops cannot be {run.matmul_gflops}")
    return run

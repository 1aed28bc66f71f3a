"""A benchmark run, and its file. docs/benchmark.md describes the format."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from softfuse.lab import store
from softfuse.lab.bench.cases import Case

HEAD_YARDSTICKS = ("products", "none_ignored")
YARDSTICKS = ("copy", "softfuse.softmax", "torch.softmax", "unpenalised", *HEAD_YARDSTICKS)
"""Measurements that are shown for scale. They are not peers, as they do different work from the contenders."""
OWN = ("softfuse", "chunked")
"""The contenders that are softfuse itself. The second is the path that its LM head takes without the fused kernels."""
ALTERNATIVES = ("triton", "dense", "apart", "unquantized")
"""Other ways to get a case's attention from softfuse. They have its error limit, and never count as the best peer."""
TIE_RATIO = 0.97
"""A speed ratio below this counts as a loss to the peer, rather than as noise."""


@dataclass(frozen=True)
class Measurement:
    microseconds: float | None = None
    """None if the contender was not timed; `note` says why."""
    error: float | None = None
    """The relative error against float64. In a case with a backward pass, it is the gradient's error."""
    extra_bytes: int | None = None
    """Peak GPU memory, not counting the inputs or the results."""
    note: str | None = None
    peak_bytes: int | None = None
    """Peak GPU memory, counting the results but not the inputs."""
    sustained_microseconds: float | None = None
    """The time when the contenders run back to back, at the GPU's power limit. None without `--sustained`."""
    errors: dict[str, float] | None = None
    """For an LM head, the largest absolute error of each result, and the relative error of each gradient."""

    def __post_init__(self) -> None:
        store.check_time("microseconds", self.microseconds)
        store.check_time("sustained_microseconds", self.sustained_microseconds)
        store.check_not_negative("error, extra_bytes and peak_bytes", self.error, self.extra_bytes, self.peak_bytes)
        store.check_not_negative("errors", *(self.errors or {}).values())


@dataclass(frozen=True)
class Result:
    case: Case
    backend: str
    schedule: str | None
    measurements: dict[str, Measurement]
    """The measurement of each contender and of each of the case's `YARDSTICKS`, by name."""

    def time(self, name: str) -> float | None:
        return self.measurements.get(name, Measurement()).microseconds

    @property
    def sustained(self) -> "Result":
        """The result with its sustained times in place of the usual ones. Contenders without one are left out."""
        times = {name: time for name, each in self.measurements.items() if (time := each.sustained_microseconds)}
        return replace(self, measurements={name: Measurement(time) for name, time in times.items()})

    @property
    def softfuse_failed(self) -> bool:
        """An alternative counts only if its result is wrong, because a forced backend may refuse a case."""
        untimed = {name: each.note or "" for name, each in self.measurements.items() if each.microseconds is None}
        return any(name in OWN or (name in ALTERNATIVES and note.startswith("wrong")) for name, note in untimed.items())

    @property
    def lead(self) -> float | None:
        """softfuse's speed over that of the fastest peer whose result was right."""
        ours, names = self.time("softfuse"), self.measurements.keys() - {*OWN, *ALTERNATIVES, *YARDSTICKS}
        theirs = [time for name in names if (time := self.time(name))]
        return min(theirs) / ours if ours and theirs else None

    @property
    def share_of_copy(self) -> float | None:
        return self.share_of_copy_for("softfuse")

    def share_of_copy_for(self, name: str) -> float | None:
        """A contender's bytes per second over the copy's. Only the bytes that must move are counted."""
        time, copy = self.time(name), self.time("copy")
        return self.case.least_bytes / time / (2 * self.case.tensor_bytes / copy) if time and copy else None


@dataclass
class Run:
    created: str
    command: str
    machine: dict[str, str]
    results: list[Result] = field(default_factory=list)
    overheads: dict[str, float] = field(default_factory=dict)


FORMAT = store.Format(
    "softfuse-bench", 4, "benchmark run", Run, "case", added={"peak_bytes": 2, "sustained_microseconds": 3, "errors": 4}
)


def save(run: Run, path: Path) -> None:
    store.write_new(path, FORMAT.dump(run))


def load(path: Path) -> Run:
    return FORMAT.load(path)

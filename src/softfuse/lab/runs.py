"""A benchmark run, and its file. docs/benchmark.md describes the format."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from softfuse.lab.cases import Case

FORMAT = "softfuse-bench"
VERSION = 1
MAX_FILE_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Measurement:
    microseconds: float | None = None
    """None if the contender was not timed; `note` says why."""
    error: float | None = None
    """Relative to float64; of the gradient, in a case with a backward pass."""
    extra_bytes: int | None = None
    """Peak GPU memory beyond the results."""
    note: str | None = None

    def __post_init__(self) -> None:
        if self.microseconds is not None and not self.microseconds > 0:
            raise ValueError(f"microseconds must be positive, not {self.microseconds}")
        if not all(figure is None or figure >= 0 for figure in (self.error, self.extra_bytes)):
            raise ValueError("error and extra_bytes must not be negative")


@dataclass(frozen=True)
class Result:
    case: Case
    backend: str
    schedule: str | None
    measurements: dict[str, Measurement]
    """By contender, and "copy"."""

    def time(self, name: str) -> float | None:
        return self.measurements.get(name, Measurement()).microseconds

    @property
    def share_of_copy(self) -> float | None:
        """softfuse's bytes per second over the copy's."""
        ours, copy = self.time("softfuse"), self.time("copy")
        return self.case.least_bytes / ours / (2 * self.case.tensor_bytes / copy) if ours and copy else None


@dataclass
class Run:
    created: str
    command: str
    machine: dict[str, str]
    results: list[Result] = field(default_factory=list)
    overheads: dict[str, float] = field(default_factory=dict)


def save(run: Run, path: Path) -> None:
    """Never replaces a file."""
    text = json.dumps({"format": FORMAT, "version": VERSION, **asdict(run)}, allow_nan=False)
    with path.open("x", encoding="utf-8") as file:
        file.write(text.replace('{"case"', '\n{"case"') + "\n")


def load(path: Path) -> Run:
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"{path} is too large to be a benchmark run (the limit is {MAX_FILE_BYTES >> 20} MiB)")
    try:
        data = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from error
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ValueError(f"{path} is not a softfuse benchmark run")
    if data.get("version") != VERSION:
        raise ValueError(f"{path} has format version {data.get('version')!r}, and this softfuse reads {VERSION}")
    try:
        machine = {name: str(value) for name, value in data["machine"].items()}
        overheads = {name: float(value) for name, value in data["overheads"].items()}
        return Run(data["created"], data["command"], machine, [_result(entry) for entry in data["results"]], overheads)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from error


def _result(entry: dict[str, Any]) -> Result:
    case = Case(**entry["case"] | {"shape": tuple(entry["case"]["shape"])})
    measurements = {name: Measurement(**fields) for name, fields in entry["measurements"].items()}
    return Result(case, entry["backend"], entry["schedule"], measurements)

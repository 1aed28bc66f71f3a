"""A run of `softfuse model`, its file and its tables."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from rich.console import RenderableType

from softfuse.lab import store, tables
from softfuse.lab.tables import figure

STOCK = "stock"


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    heads: int
    key_heads: int
    mlp: int
    vocabulary: int
    dtype: Literal["bfloat16", "float32"]

    def __str__(self) -> str:
        return (
            f"Llama with random weights in {self.dtype}: {self.layers} layers, hidden {self.hidden}, {self.heads} "
            f"heads, {self.key_heads} KV heads, MLP {self.mlp}, vocabulary {self.vocabulary:,}"
        )


@dataclass(frozen=True)
class Case:
    step: Literal["training", "decode"]
    batch: int
    tokens: int
    """In each sequence. When decoding, those in the cache."""

    def __str__(self) -> str:
        return f"{self.step} step, {self.batch} × {self.tokens:,} tokens"


@dataclass
class Measurement:
    wall_microseconds: list[float] = field(default_factory=list)
    """One for each round. Empty if the contender was not timed; `note` says why."""
    gpu_microseconds: list[float] = field(default_factory=list)
    peak_bytes: int | None = None
    loss: float | None = None
    error: float | None = None
    """Relative to stock: of the gradients in training, and of the logits in decoding."""
    note: str | None = None

    def __post_init__(self) -> None:
        for time in (*self.wall_microseconds, *self.gpu_microseconds):
            store.check_time("a time", time)
        store.check_not_negative("peak_bytes and error", self.peak_bytes, self.error)


@dataclass(frozen=True)
class Result:
    case: Case
    sdpa: str
    """The backend that torch picks for stock attention."""
    measurements: dict[str, Measurement]


@dataclass
class Run:
    created: str
    command: str
    machine: dict[str, str]
    model: Shape
    results: list[Result] = field(default_factory=list)


FORMAT = store.Format("softfuse-model", 1, "model run", Run, "case")


def save(run: Run, path: Path) -> None:
    store.write_new(path, FORMAT.dump(run))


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
    return cells | {
        "peak GiB": figure(peak, ",.2f"),
        "loss": figure(found.loss, ".5f"),
        "error": figure(found.error, ".1e"),
    }

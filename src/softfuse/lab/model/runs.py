"""A run of `softfuse model`, and its file. docs/model.md describes the format."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from softfuse.lab import store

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
    """Tokens per sequence. When decoding, these are the tokens in the KV cache."""

    def __str__(self) -> str:
        return f"{self.step} step, {self.batch} × {self.tokens:,} tokens"


@dataclass
class Measurement:
    wall_microseconds: list[float] = field(default_factory=list)
    """The step's time in each round. It is empty if the contender was not timed, and `note` says why."""
    gpu_microseconds: list[float] = field(default_factory=list)
    peak_bytes: int | None = None
    loss: float | None = None
    error: float | None = None
    """The relative error against stock: of the gradients in training, and of the logits in decoding."""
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


def load(path: Path) -> Run:
    return FORMAT.load(path)

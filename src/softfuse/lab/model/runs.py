"""A run of `softfuse model`, and its file. docs/model.md describes the format."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from softfuse.lab import store

STOCK = "stock"
UNAVAILABLE = "unavailable: "
"""The start of the note of a peer that cannot run here."""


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
    step: Literal["training", "packed", "generate", "compiled", "decode"]
    """A "decode" step is one token's forward pass and sampling. Only runs of format version 1 have it."""
    batch: int
    tokens: int
    """Tokens per sequence. For `generate` they are the prompt, and in a decode step they are in the KV cache."""
    new_tokens: int = 0
    """The tokens that `generate` adds to each sequence."""

    def __str__(self) -> str:
        names = {"packed": "packed training step", "generate": "eager generate", "compiled": "compiled generate"}
        new = f" and {self.new_tokens:,} new" if self.new_tokens else ""
        return f"{names.get(self.step, f'{self.step} step')}, {self.batch} × {self.tokens:,} tokens{new}"


@dataclass
class Measurement:
    wall_microseconds: list[float] = field(default_factory=list)
    """Each round's time for a step, or for a new token. If it is empty, `note` says why."""
    gpu_microseconds: list[float] = field(default_factory=list)
    """The times of a decode step in a CUDA graph. Only runs of format version 1 have any."""
    peak_bytes: int | None = None
    loss: float | None = None
    error: float | None = None
    """The relative error against stock: of the gradients in training, and of the logits in generation."""
    note: str | None = None

    def __post_init__(self) -> None:
        for time in (*self.wall_microseconds, *self.gpu_microseconds):
            store.check_time("a time", time)
        store.check_not_negative("peak_bytes and error", self.peak_bytes, self.error)

    @property
    def has_failed(self) -> bool:
        return not self.wall_microseconds and not (self.note or "").startswith(UNAVAILABLE)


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


FORMAT = store.Format("softfuse-model", 2, "model run", Run, "case", added={"new_tokens": 2})


def save(run: Run, path: Path) -> None:
    store.write_new(path, FORMAT.dump(run))


def load(path: Path) -> Run:
    return FORMAT.load(path)

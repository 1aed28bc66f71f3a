"""The traffic model: what counting bytes predicts for each rung. It needs no GPU."""

from dataclasses import dataclass

import torch

from softfuse.lab.ladder.rungs import RUNGS, library

FLOPS_PER_VALUE = 4
"""Subtract, exponentiate, add and divide. Comparisons, and work that a rung repeats, are not counted."""
LIBRARY_NOTE = (
    "reads a row twice, and so moves 1.5 times these bytes, if the row is too long to stay on chip: "
    "over about 3.4 MiB on Hopper and sm_100, 1 MiB on sm_120, or 128 KiB without clusters"
)


@dataclass(frozen=True)
class Prediction:
    name: str
    bytes: int
    bytes_read: int
    bytes_written: int
    flops: int
    flops_per_byte: float
    speedup_ceiling: float
    """The speed-up over the first rung, if both moved their bytes at the same rate."""
    least_microseconds: float
    fits: bool
    """Whether the rung takes rows of this width."""
    note: str | None
    """A caveat that says when the rung's byte count stops being true."""


def predict(rows: int, width: int, dtype: torch.dtype, gb_per_s: float) -> list[Prediction]:
    flops, chain = FLOPS_PER_VALUE * rows * width, RUNGS[0].traffic(rows, width, dtype).total
    row_bytes = width * dtype.itemsize
    size = f"{row_bytes / 2**20:,.1f} MiB" if row_bytes >= 2**20 else f"{row_bytes:,} bytes"
    return [
        Prediction(
            name=rung.name,
            bytes=moved.total,
            bytes_read=moved.read,
            bytes_written=moved.written,
            flops=flops,
            flops_per_byte=flops / moved.total,
            speedup_ceiling=chain / moved.total,
            least_microseconds=moved.total / gb_per_s / 1000,
            fits=rung.takes(width),
            note=f"{LIBRARY_NOTE}; these rows are {size}" if rung.function is library else None,
        )
        for rung in RUNGS
        for moved in [rung.traffic(rows, width, dtype)]
    ]

"""What counting bytes predicts for each rung. It needs no GPU."""

from dataclasses import dataclass

import torch

from softfuse.lab.ladder.rungs import RUNGS

FLOPS_PER_VALUE = 4
"""Subtract, exponentiate, add and divide. A comparison is no FLOP, and work that a rung repeats earns nothing."""


@dataclass(frozen=True)
class Prediction:
    name: str
    bytes: int
    bytes_read: int
    bytes_written: int
    flops: int
    flops_per_byte: float
    speedup_ceiling: float
    """Over the first rung, if both moved their bytes at the same rate."""
    least_microseconds: float
    fits: bool
    """Whether the rung takes rows of this width."""


def predict(rows: int, width: int, dtype: torch.dtype, gb_per_s: float) -> list[Prediction]:
    flops, chain = FLOPS_PER_VALUE * rows * width, RUNGS[0].traffic(rows, width, dtype).total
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
        )
        for rung in RUNGS
        for moved in [rung.traffic(rows, width, dtype)]
    ]

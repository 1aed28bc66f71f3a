"""Is it better to keep tiles on chip and synchronise, or to relaunch and read again? See docs/study.md."""

from softfuse.lab.study.tiled import (
    DoesNotFit,
    Ready,
    Tiling,
    local1,
    local2,
    local3,
    nine_kernels,
    retained_grid_barrier,
    retained_row_barrier,
)
from softfuse.lab.study.variants import VARIANTS, rms_then_cudnn

__all__ = [
    "VARIANTS",
    "DoesNotFit",
    "Ready",
    "Tiling",
    "local1",
    "local2",
    "local3",
    "nine_kernels",
    "retained_grid_barrier",
    "retained_row_barrier",
    "rms_then_cudnn",
]

"""Checks and times the rungs. Also runs two demonstrations: one reduction tree against two, and unsafe softmax."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

import softfuse
from softfuse.lab import accuracy, timing, verify
from softfuse.lab.ladder import rungs
from softfuse.lab.ladder.runs import Climb, Counters, ShiftCheck, Step, TreeCheck

WIDTHS = (128, 512, 1024, 4096, 16384, 32768, 65536, 131072, 262144)
MATMUL_SIDE = 4096
LONG_ROW = 2**20
SHIFTS = (0.0, 80.0, 100.0, -90.0, -120.0)
"""Constants to add to the logits. In float32, exp overflows above 88.7, and the fast exp gives zero below -87.3."""


def climb(rows: int, width: int, device: torch.device, counters: Mapping[str, Counters] | None = None) -> Climb:
    x = verify.logits((rows, width), torch.Generator(device).manual_seed(0))
    steps = [replace(_step(rung, x), counters=(counters or {}).get(rung.name)) for rung in rungs.RUNGS]
    return Climb(rows, width, timing.copy_time(x), steps)


def _step(rung: rungs.Rung, x: Tensor) -> Step:
    rows, width = x.shape
    step = Step(rung.name, rung.traffic(rows, width).total)
    try:
        if rung.function is rungs.library:  # It reads very long rows twice, so ask `explain` for its traffic.
            explanation = softfuse.explain("softmax", x)
            step = replace(step, bytes=explanation.bytes_read + explanation.bytes_written)
        (result,), *_ = verify.run_with_peak_memory(lambda: (rung.function(x),), x)
        error = verify.matrix_error("softmax", x, result)
        del result
        # The second term allows for the rounding error of one thread summing a whole row sequentially.
        if error > verify.FLOAT32_LIMIT + min(width * 2.0**-24, 0.05):
            return replace(step, error=verify.finite(error), note=verify.wrong(error))
        return replace(step, error=error, microseconds=timing.device_time(lambda: rung.function(x), x.device))
    except rungs.TooWide as refusal:
        return replace(step, note=f"refuses: {str(refusal).partition(': ')[2]}")
    except Exception as failure:  # For example, Triton may be missing. Note it, and measure the other rungs.
        return replace(step, note=verify.failed(failure))


def matmul_gflops(device: torch.device) -> float:
    a = torch.randn(MATMUL_SIDE, MATMUL_SIDE, device=device)
    return 2 * MATMUL_SIDE**3 / timing.device_time(lambda: a @ a, device) / 1000


def awkward_inputs(device: torch.device) -> dict[str, Tensor]:
    generator = torch.Generator(device).manual_seed(0)
    tied, tiny, negative = verify.logits((3, 8, 4099), generator)
    tied[:, ::37] = tied.max() + 1
    tiny.mul_(1e-6)[:, 1234] = 60.0
    return {
        "tied maxima": tied,
        "one huge value among tiny ones": tiny,
        "all negative, near -10,000": negative - 10_000,
        f"long rows, of {LONG_ROW:,}": verify.logits((2, LONG_ROW), generator),
    }


def compare_trees(device: torch.device) -> list[TreeCheck]:
    checks = []
    for label, x in awkward_inputs(device).items():
        two, one = rungs.block_two_trees(x), rungs.block_one_tree(x)
        errors = (accuracy.error("softmax", one, two.double()), _error(x, two), _error(x, one))
        checks.append(TreeCheck(label, *map(verify.finite, errors)))
    return checks


def drop_the_maximum(device: torch.device) -> list[ShiftCheck]:
    logits = verify.logits((8, 4096), torch.Generator(device).manual_seed(0))
    checks = []
    for shift in SHIFTS:
        x = logits + shift
        bare = rungs.without_maximum(x)
        shares = (float(found.double().mean()) for found in (bare.isnan(), bare == 0))
        errors = (_error(x, bare), _error(x, rungs.warp_per_row(x)))
        checks.append(ShiftCheck(shift, *shares, *map(verify.finite, errors)))
    return checks


def _error(x: Tensor, result: Tensor) -> float:
    return verify.matrix_error("softmax", x, result)

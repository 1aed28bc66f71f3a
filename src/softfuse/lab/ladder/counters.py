"""The measured memory traffic of each rung, from Nsight Compute, which profiles this module run as a script."""

import csv
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from softfuse.core import private
from softfuse.lab import verify
from softfuse.lab.ladder.rungs import RUNGS, Rung
from softfuse.lab.ladder.runs import Counters

Shape = tuple[int, int]

METRICS = {"dram__bytes_read.sum": 1, "dram__bytes_write.sum": 1, "lts__t_sectors_srcunit_tex_op_read.sum": 32}
"""The metrics, in the order of the fields of `Counters`, each mapped to its unit in bytes."""
MARKER = "spin_kernel"
"""The kernel of `private.spin_gpu`. It is launched before each rung, to separate the rungs in the profile."""


def measure(shapes: Sequence[Shape], device: torch.device) -> dict[Shape, dict[str, Counters]]:
    """The counters of each shape and rung. Nsight Compute is told not to lock the GPU's clocks."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "counters.csv")
        options = (
            "--clock-control none --cache-control all --profile-from-start off --csv --page raw --print-units base"
        )
        profiled = [sys.executable, "-m", __name__, str(device), *(f"{rows}x{width}" for rows, width in shapes)]
        command = ["ncu", *options.split(), "--metrics", ",".join(METRICS), "--log-file", str(log), *profiled]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        lines = log.read_text(errors="replace").splitlines() if log.exists() else []
    complaints = [line for line in lines if line.startswith("==ERROR==")]
    if done.returncode or complaints:
        cause = [*complaints[:1], *done.stderr.splitlines()[-1:], f"exit status {done.returncode}"][0]
        raise RuntimeError(f"ncu failed: {cause}")
    try:
        return _parse(lines, shapes)
    except (KeyError, ValueError) as error:
        raise RuntimeError(f"ncu gave no count: {error}") from error


def _parse(lines: Sequence[str], shapes: Sequence[Shape]) -> dict[Shape, dict[str, Counters]]:
    totals: list[list[int]] = []
    for kernel in csv.DictReader(line for line in lines if line.startswith('"')):
        if MARKER in kernel["Kernel Name"]:
            totals.append([0] * len(METRICS))
        elif totals:
            for number, (metric, unit) in enumerate(METRICS.items()):
                totals[-1][number] += round(float(kernel[metric].replace(",", ""))) * unit
    turns = [(shape, rung) for shape in shapes for rung in _rungs_for(shape[1])]
    if len(totals) != len(turns):
        raise RuntimeError(f"ncu saw {len(totals)} of {len(turns)} calls")
    found: dict[Shape, dict[str, Counters]] = {shape: {} for shape in shapes}
    for (shape, rung), total in zip(turns, totals, strict=True):
        found[shape][rung.name] = Counters(*total)
    return found


def _rungs_for(width: int) -> Iterator[Rung]:
    return (rung for rung in RUNGS if rung.takes(width))


def _profiled(device: str, *shapes: str) -> None:
    torch.cuda.set_device(device)
    for shape in shapes:
        x = verify.logits(tuple(map(int, shape.split("x"))), torch.Generator(device).manual_seed(0))
        for rung in _rungs_for(x.shape[1]):
            rung.function(x)
            with torch.cuda.profiler.profile():
                private.spin_gpu(1)
                rung.function(x)


if __name__ == "__main__":
    _profiled(*sys.argv[1:])

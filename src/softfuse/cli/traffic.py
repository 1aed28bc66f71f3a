"""`softfuse traffic`."""

import argparse
import contextlib
import json
from dataclasses import asdict

import torch
from rich.console import Console

from softfuse.cli import options as shared
from softfuse.cli.options import whole_number
from softfuse.lab import info, timing
from softfuse.lab.bench import cases
from softfuse.lab.ladder import model, report, runs

SUMMARY = "count the bytes that each rung of the ladder moves; needs no GPU"
MAX_SIZE = 2**40
MIN_BANDWIDTH, MAX_BANDWIDTH = 1e-3, 1e9
CPU_VALUES = 2**25
"""The size of the copy that measures a CPU's bandwidth. It is more than the CPU's caches hold."""


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--rows", type=whole_number(MAX_SIZE), required=True, metavar="M")
    add("--cols", type=whole_number(MAX_SIZE), required=True, metavar="N")
    add("--dtype", choices=list(cases.DTYPES), default="float32", help="default: float32")
    choices = "a number, or `measure` to time a copy here; default: the copy in the shipped ladder run"
    add("--bandwidth", type=_bandwidth, metavar="GB/s", help=choices)
    add("--json", action="store_true", help="print JSON, with bytes as exact integers")


def _bandwidth(text: str) -> float | str:
    with contextlib.suppress(ValueError):
        if text == "measure" or MIN_BANDWIDTH <= float(text) <= MAX_BANDWIDTH:
            return text if text == "measure" else float(text)
    raise argparse.ArgumentTypeError(f"{text!r:.40} is neither `measure` nor GB/s from {MIN_BANDWIDTH} to 1e9")


def run(options: argparse.Namespace, console: Console) -> int:
    gb_per_s, origin = _find_bandwidth(options.bandwidth)
    found = model.predict(options.rows, options.cols, cases.DTYPES[options.dtype], gb_per_s)
    if options.json:
        asked = {"rows": options.rows, "cols": options.cols, "dtype": options.dtype}
        bandwidth = {"bandwidth_gb_per_s": gb_per_s, "bandwidth_from": origin}
        print(json.dumps(asked | bandwidth | {"rungs": [asdict(one) for one in found]}, indent=2))
    else:
        title = f"softmax of {options.rows} × {options.cols} {options.dtype}, at {gb_per_s:,.5g} GB/s ({origin})"
        notes = (f"{one.name} {one.note}." for one in found if one.note)
        console.print(title, report.predictions(found), "No cache is modelled.", *notes, sep="\n")
    return 0


def _find_bandwidth(asked: float | str | None) -> tuple[float, str]:
    if isinstance(asked, float):
        return asked, "given"
    if asked is None:
        shipped = runs.load(runs.SHIPPED)
        return shipped.climbs[0].copy_gb_per_s, f"a copy on {shipped.machine['device']}, from the shipped run"
    device = shared.device(None)
    values = cases.GPU_VALUES if device.type == "cuda" else CPU_VALUES
    x = torch.randn(cases.values_that_fit(values, shared.free_bytes(device) // 4), device=device)
    y = torch.empty_like(x)  # On a CPU, a new output would be timed with its page faults.
    microseconds = timing.device_time(lambda: torch.neg(x, out=y), device)
    return (x.nbytes + y.nbytes) / microseconds / 1000, f"a copy on {info.machine(device)['device']}, just now"

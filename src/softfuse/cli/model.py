"""`softfuse model`."""

import argparse
import importlib
from dataclasses import replace
from functools import partial

import torch
from rich.console import Console

from softfuse.cli import options as shared
from softfuse.cli.measuring import Measuring
from softfuse.cli.options import UsageError, whole_number
from softfuse.lab.model import measure, report, runs, steps
from softfuse.lab.model.runs import Case

SUMMARY = "time a training step and a decode step of a Llama, stock against softfuse"
TRAINING_BATCH = 4
DECODE_BATCHES = (1, 32)
TOKENS = {"cuda": 2048, "cpu": 16}


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--layers", type=whole_number(256), help="default: 16, or 2 on a CPU")
    add("--batch", type=whole_number(4096), help=f"sequences in a training step; default: {TRAINING_BATCH}")
    add("--tokens", type=whole_number(2**17, 2), help="sequence and KV cache length; default: 2048, or 16 on a CPU")
    add("--device", help="cpu, cuda or cuda:N; default: the GPU if there is one")
    add("--output", type=shared.path, metavar="FILE", help="a new file; default: softfuse-model-<time>.json")
    add("--show", type=shared.path, metavar="FILE", help="print a saved run, and measure nothing")


def run(options: argparse.Namespace, console: Console) -> int:
    if options.show:
        shared.refuse_beside_show(options, "layers", "batch", "tokens", "device", "output")
        with shared.as_usage_error():
            saved = runs.load(options.show)
        console.print(*report.render(saved), sep="\n")
        return 0
    device = shared.device(options.device)
    shape, tokens = steps.SHAPES[device.type], options.tokens or TOKENS[device.type]
    shape = replace(shape, layers=options.layers or shape.layers)
    cases = [Case("training", options.batch or TRAINING_BATCH, tokens)]
    cases += [Case("decode", batch, tokens) for batch in DECODE_BATCHES]
    for case in cases:
        shared.check_room(f"with {shape.layers} layers, a {case},", steps.needed_bytes(shape, case), device)
    measuring = Measuring(options, device, cases, ".json")
    found = runs.Run(*measuring.header, shape)
    found.machine["transformers"] = _transformers_version()
    with measuring.saving_on_exit(console, "cases", partial(runs.save, found), partial(report.render, found)):
        model, decoded = steps.build(shape, device), []
        for case in measuring.each(str):
            if case.step == "training":
                found.results.append(measure.eager(steps.Training(model, case)))
                # Otherwise the first graph capture would free this memory, which would slow the replays after it.
                torch.cuda.empty_cache()
            else:
                step = steps.Decode(model, case)
                found.results.append(measure.eager(step))
                decoded.append((step, found.results[-1]))
        if device.type == "cuda":
            for step, result in decoded:
                measure.add_gpu_times(step, result)
    return int(any(not each.wall_microseconds for result in found.results for each in result.measurements.values()))


def _transformers_version() -> str:
    advice = "this command needs transformers 5 (pip install 'transformers>=5,<6')"
    try:
        version = str(importlib.import_module("transformers").__version__)
    except ImportError as error:
        raise UsageError(f"{advice}: {error}") from error
    if not version.startswith("5."):
        raise UsageError(f"{advice}, not {version}")
    return version

"""`softfuse model`."""

import argparse
import contextlib
import importlib.metadata
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from rich.console import Console

from softfuse.cli import options as shared
from softfuse.cli.measuring import Measuring
from softfuse.cli.options import UsageError, whole_number
from softfuse.lab.model import contenders, measure, report, runs, steps
from softfuse.lab.model.runs import Case


class Sizes(NamedTuple):
    """The default numbers of tokens."""

    tokens: int
    long_row: int
    prompt: int
    new_tokens: int


SUMMARY = "time training steps and generate() on a Llama, stock against softfuse"
TRAINING_BATCH = 4
GENERATE_BATCHES = (1, 32)
SIZES = {"cuda": Sizes(2048, 16384, 512, 64), "cpu": Sizes(16, 24, 16, 2)}


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--steps", nargs="+", choices=list(measure.STEPS), help="default: all, except compiled on a CPU")
    add("--layers", type=whole_number(256), help="default: 16, or 2 on a CPU")
    add("--batch", type=whole_number(4096), help=f"sequences in a training step; default: {TRAINING_BATCH}")
    add("--tokens", type=whole_number(2**17, 2), help="sequence and prompt length; on a GPU, 2048 and 512")
    add("--device", help="cpu, cuda or cuda:N; default: the GPU if there is one")
    add("--output", type=shared.path, metavar="FILE", help="a new file; default: softfuse-model-<time>.json")
    add("--show", type=shared.path, metavar="FILE", help="print a saved run, and measure nothing")


def run(options: argparse.Namespace, console: Console) -> int:
    if options.show:
        shared.refuse_beside_show(options, "steps", "layers", "batch", "tokens", "device", "output")
        with shared.as_usage_error():
            saved = runs.load(options.show)
        console.print(*report.render(saved), sep="\n")
        return 0
    device = shared.device(options.device)
    shape = contenders.SHAPES[device.type]
    shape = replace(shape, layers=options.layers or shape.layers)
    cases = _cases(options, device)
    # A default run on a small card still measures what fits, and notes the rest.
    for case in cases if options.batch or options.tokens else cases[:1]:
        shared.check_room(f"with {shape.layers} layers, the {case},", steps.needed_bytes(shape, case), device)
    measuring = Measuring(options, device, cases, ".json")
    found = runs.Run(*measuring.header, shape)
    found.machine["transformers"] = _transformers_version()
    if not contenders.why_no_liger(device):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found.machine["liger-kernel"] = importlib.metadata.version("liger-kernel")
    with measuring.saving_on_exit(console, "cases", partial(runs.save, found), partial(report.render, found)):
        model = contenders.build(shape, device)
        for case in measuring.each(str):
            found.results.append(measure.measure(model, case))
    return int(any(each.has_failed for result in found.results for each in result.measurements.values()))


def _cases(options: argparse.Namespace, device: torch.device) -> list[Case]:
    sizes, on_gpu = SIZES[device.type], device.type == "cuda"
    if not on_gpu and "compiled" in (options.steps or ()):
        raise UsageError("--steps compiled needs a GPU, as generate compiles nothing on a CPU")
    batch, tokens = options.batch or TRAINING_BATCH, options.tokens or sizes.tokens
    cases = [Case("training", batch, tokens)]
    if options.batch or options.tokens:
        cases += [Case("packed", 1, batch * tokens)]
    else:
        cases += [Case("training", 1, sizes.long_row), Case("packed", 1, sizes.long_row)]
    prompt = options.tokens or sizes.prompt
    cases += [Case("generate", count, prompt, sizes.new_tokens) for count in GENERATE_BATCHES]
    cases += [Case("compiled", count, prompt, sizes.new_tokens) for count in GENERATE_BATCHES if on_gpu]
    return [case for case in cases if case.step in (options.steps or measure.STEPS)]


def _transformers_version() -> str:
    advice = "this command needs transformers 5 (pip install 'transformers>=5,<6')"
    try:
        version = str(importlib.import_module("transformers").__version__)
    except ImportError as error:
        raise UsageError(f"{advice}: {error}") from error
    if not version.startswith("5."):
        raise UsageError(f"{advice}, not {version}")
    return version

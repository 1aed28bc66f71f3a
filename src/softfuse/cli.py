"""The `softfuse` command."""

import argparse
import contextlib
import datetime
import os
import re
import shlex
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

import softfuse
from softfuse.lab import bench, cases, info, report, runs
from softfuse.lab.cases import Case
from softfuse.lab.contenders import PEERS, Contender

QUICK_SECONDS = 32
"""With no options, peers that compile slowly start no new case after this long, so the run ends within a minute."""
PIPED_WIDTH = 160


class UsageError(Exception):
    """Something that the user can put right."""


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    parser = _parser()
    options = parser.parse_args(arguments)
    console = Console(highlight=False, markup=False, emoji=False, width=None if sys.stdout.isatty() else PIPED_WIDTH)
    try:
        if options.command == "bench":
            return _show(options.show, console) if options.show else _bench(options, arguments, console)
        if options.command == "info":
            for label, text in info.describe():
                console.print(f"{label:<10} {text}", soft_wrap=True)
        else:
            parser.print_help()
    except (UsageError, OSError) as error:
        print(f"softfuse {options.command}: {error}", file=sys.stderr)
        return 2
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("softfuse", description=softfuse.__doc__)
    parser.add_argument("--version", action="version", version=f"softfuse {softfuse.__version__}")
    commands = parser.add_subparsers(dest="command")
    commands.add_parser("info", help="say which backends work here, and why not")
    summary = "check against float64, then time beside a copy and the peers"
    add = commands.add_parser("bench", help=summary, description=summary).add_argument
    add("--suite", nargs="+", choices=list(cases.suites(cases.GPU_VALUES)), help="default: quick")
    add("--shape", nargs="+", type=_shape, metavar="ROWSxWIDTH", help="your own inputs, such as 64x50257 or 8x21x512")
    add("--op", nargs="+", choices=cases.OPERATIONS, help="narrows a suite; with --shape, the default is softmax")
    add("--dtype", nargs="+", choices=list(cases.DTYPES), help="narrows a suite; with --shape, the default is bfloat16")
    add("--dim", type=int, help="with --shape; default: the last")
    add("--backward", action="store_true", help="time forward and backward together")
    add("--peers", nargs="*", choices=[peer.name for peer in PEERS], help="default: all that are installed")
    add("--overheads", action="store_true", help="also measure host time, and a first call with a cold cache")
    add("--device", help="cpu, cuda or cuda:N; default: the GPU if there is one")
    add("--output", type=Path, metavar="FILE", help="a new file; default: softfuse-bench-<time>.json")
    add("--show", type=Path, metavar="FILE", help="print a saved run, and measure nothing")
    return parser


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9][0-9]{0,17}([x×][1-9][0-9]{0,17}){0,7}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not up to 8 positive sizes joined by x, such as 64x50257")
    return tuple(map(int, re.split("[x×]", text)))


def _show(path: Path, console: Console) -> int:
    try:
        run = runs.load(path)
    except ValueError as error:
        raise UsageError(error) from error
    console.print(*report.render(run), sep="\n")
    return 0


def _bench(options: argparse.Namespace, arguments: Sequence[str], console: Console) -> int:
    device = _device(options.device)
    chosen, peers = _cases(options, device), _peers(options.peers, device)
    if options.overheads and (device.type != "cuda" or info.trial("cuda", device) != "works"):
        raise UsageError("--overheads needs a GPU on which the kernels work; see `softfuse info`")
    now = datetime.datetime.now(datetime.UTC)
    path = _new_file(options.output, now)
    run = runs.Run(now.isoformat(timespec="seconds"), shlex.join(["softfuse", *arguments]), info.machine(device))
    hurried = not (options.suite or options.shape or options.peers)
    deadline = time.monotonic() + QUICK_SECONDS - time.process_time()  # Importing torch counts too.

    columns = (BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    errors = Console(stderr=True)
    progress = Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal)
    task = progress.add_task("", total=len(chosen))

    def excuse(contender: Contender) -> str | None:
        case = chosen[len(run.results)]
        progress.update(task, completed=len(run.results), description=f"{case.title}: {case}: {contender.name}")
        late = hurried and contender.compiles_slowly and time.monotonic() > deadline
        return "out of time; `--suite quick` waits for it" if late else None

    interrupted = False
    try:
        with progress, torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            if options.overheads:
                run.overheads = bench.overheads(device)
            for number, case in enumerate(chosen, 1):
                if progress.disable:
                    print(f"[{number}/{len(chosen)}] {case.title}: {case}", file=sys.stderr)
                run.results.append(bench.measure(case, device, peers, excuse))
    except KeyboardInterrupt:
        interrupted = True
    finally:
        if run.results:
            console.print(*report.render(run), sep="\n")
            runs.save(run, path)
            console.print(f"Saved {len(run.results)} of {len(chosen)} cases to {path}", soft_wrap=True)
    return 130 if interrupted else int(any(result.time("softfuse") is None for result in run.results))


def _device(name: str | None) -> torch.device:
    if name == "cpu" or (name is None and not torch.cuda.is_available()):
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::([0-9]{1,3}))?", name or "cuda")
    if not match:
        raise UsageError(f"--device must be cpu, cuda or cuda:N, not {name!r}")
    index = int(match[1] or 0)
    if index >= torch.cuda.device_count():
        raise UsageError(f"--device {name}: torch finds {torch.cuda.device_count()} GPUs; see `softfuse info`")
    return torch.device("cuda", index)


def _cases(options: argparse.Namespace, device: torch.device) -> list[Case]:
    if options.dim is not None and not options.shape:
        raise UsageError("--dim needs --shape")
    room = _free_bytes(device) // bench.WORKING_COPIES
    values = cases.GPU_VALUES if device.type == "cuda" else cases.CPU_VALUES
    while values > cases.CPU_VALUES and values * 4 > room:
        values //= 2
    chosen = [
        case
        for suite in options.suite or ([] if options.shape else ["quick"])
        for case in cases.suites(values)[suite]
        if case.operation in (options.op or cases.OPERATIONS) and case.dtype in (options.dtype or cases.DTYPES)
    ]
    try:
        chosen += [
            Case(operation, shape, dtype, -1 if options.dim is None else options.dim)
            for operation in options.op or ["softmax"]
            for dtype in options.dtype or ["bfloat16"]
            for shape in options.shape or []
        ]
    except ValueError as error:
        raise UsageError(f"--{error}") from error
    if not chosen:
        raise UsageError("--op and --dtype leave no case of that suite; choose another --suite, or give a --shape")
    for case in chosen:
        if case.tensor_bytes > room:
            raise UsageError(
                f"{case} needs about {case.tensor_bytes * bench.WORKING_COPIES >> 20:,} MiB, more than is free"
            )
    return list(dict.fromkeys(replace(case, backward=case.backward or options.backward) for case in chosen))


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 2**34


def _peers(names: Sequence[str] | None, device: torch.device) -> list[Contender]:
    for peer in PEERS:
        if peer.name in (names or ()) and not peer.runs_on(device):
            raise UsageError(f"--peers {peer.name} needs a GPU, and the {peer.module} module installed")
    return [peer for peer in PEERS if peer.runs_on(device) and (names is None or peer.name in names)]


def _new_file(requested: Path | None, now: datetime.datetime) -> Path:
    """Checked before the run, so that its results are not lost after it."""
    path = requested or Path(f"softfuse-bench-{now:%Y%m%d-%H%M%S}.json")
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        raise UsageError(f"--output {path} exists already, and is left as it is") from None
    except OSError as error:
        raise UsageError(f"--output {path} cannot be written: {error.strerror}") from error
    path.unlink()
    return path

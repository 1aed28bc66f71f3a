"""Compares `attn_implementation="softfuse"` with eager attention on tiny models of every type in transformers.

    python tests/hf/sweep.py [model types] [--apply] [--jobs N] [--device cuda] [--output results.jsonl [--resume]]

With --apply, it compares the loss, gradients and samples under `softfuse.hf.apply` with the stock model's instead.
The exit status is 1 if any result is wrong, or if softfuse fails without a clear refusal where eager attention runs.
"""

import argparse
import collections
import contextlib
import gc
import json
import multiprocessing
import os
import resource
import signal
import sys
import warnings
from multiprocessing.connection import wait
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
import transformers
from hf import applied, verdicts
from hf.models import model_types, tasks_of
from hf.verdicts import AGREES, CRASHED, LIKE_SDPA, NOT_RUN, REFUSED, WRONG, Result

MEMORY = 4 << 30
"""The most bytes by which one model may grow its worker's address space."""


def _work(pipe, results_of, device, seconds):
    """Reads model types from the pipe. For each, it sends every step as it starts, every result, and finally None."""
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "softfuse falls back")  # A failing kernel must not pass by falling back.
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)

    def announce(*step):
        # A GPU fault corrupts the CUDA context. Exiting here blames the step that caused it, and not the next one.
        try:
            torch.ones(1, device=device).item()
        except RuntimeError:
            os._exit(1)
        pipe.send(step)

    while kind := pipe.recv():
        signal.alarm(seconds)  # SIGALRM has no handler, so it kills even a call that never returns to Python.
        if device == "cpu" and (sizes := Path("/proc/self/statm")).exists():  # CUDA reserves far more than it uses.
            limit = int(sizes.read_text().split()[0]) * resource.getpagesize() + MEMORY
            resource.setrlimit(resource.RLIMIT_AS, (limit, resource.getrlimit(resource.RLIMIT_AS)[1]))
        for result in results_of(kind, device, announce):
            pipe.send(result)
        announce("", "end", "eager")
        signal.alarm(0)
        pipe.send(None)
        gc.collect()
        gc.freeze()
    gc.unfreeze()  # Otherwise Triton reports its own objects as leaked.


def in_workers(kinds, results_of, jobs, device, seconds):
    """Yields each type with its results. If a worker dies, its current step is blamed, and a new worker starts."""
    context, waiting, idle, running = multiprocessing.get_context("spawn"), collections.deque(kinds), [], {}
    while waiting or running:
        while waiting and len(running) < jobs:
            if not idle:
                ours, theirs = context.Pipe()
                arguments = (theirs, results_of, device, seconds)
                idle.append((ours, context.Process(target=_work, args=arguments, daemon=True)))
                idle[0][1].start()
                theirs.close()
            (pipe, process), kind = idle.pop(), waiting.popleft()
            pipe.send(kind)
            running[pipe] = kind, process, [], [("", "build", "eager")]
        for pipe in wait(running):
            kind, process, results, steps = running[pipe]
            try:
                message = pipe.recv()
            except (EOFError, ConnectionError):
                process.join()
                task, scenario, implementation = steps[-1]
                why = "ran out of time" if process.exitcode == -signal.SIGALRM else f"died ({process.exitcode})"
                results.append(Result(task, scenario, NOT_RUN if implementation == "eager" else CRASHED, why))
            else:
                if message is not None:
                    (results if isinstance(message, Result) else steps).append(message)
                    continue
                idle.append((pipe, process))
            del running[pipe]
            yield kind, results
    for pipe, process in idle:
        pipe.send(None)
        process.join()


def _show(kind, results, shown):
    """Scenarios with the same message share a line."""
    lines = collections.defaultdict(list)
    for result in results:
        if result.verdict in shown:
            lines[result.verdict, result.task, result.detail].append(result.scenario)
    for (verdict, task, detail), scenarios in lines.items():
        print(f"{verdict:9} {kind} ({task}) [{', '.join(scenarios)}]: {detail}", flush=True)


def _saved(file, setup):
    """Reads each type's latest results, which must match `setup`. An interrupted run may have left half a line."""
    found = {}
    for line in file.read_text().splitlines() if file.exists() else ():
        with contextlib.suppress(json.JSONDecodeError):
            record = json.loads(line)
            if record["setup"] != setup:
                raise SystemExit(f"{file} holds the results of {record['setup']}, not of {setup}")
            found[record["type"]] = [Result(**result) for result in record["results"]]
    return found


def _summarize(found, setup, judge):
    kinds = collections.defaultdict(list)
    for kind, results in sorted(found.items()):
        kinds[judge.outcome(results)].append(kind)
    dense = [kind for kind, results in sorted(found.items()) if any(result.dense for result in results)]
    totals = collections.Counter(result.verdict for results in found.values() for result in results)
    print(f"\n{len(found)} model types, with {setup}:")
    for name in judge.OUTCOMES:
        print(f"{len(kinds[name]):5} {name}", "" if name == judge.OUTCOMES[0] else " ".join(kinds[name]), sep="  ")
    if judge is verdicts:
        print(f"Of all those, {len(dense)} had a dense mask in a plainly causal call:", *dense)
    else:
        attended = sum(any(result.reached for result in results) for results in found.values())
        print(f"Of all those, {attended} gave some of their attention to softfuse.")
    print("Scenarios:", ", ".join(f"{count} {verdict}" for verdict, count in totals.most_common()))
    return totals


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", help="all of them by default")
    parser.add_argument("--apply", action="store_true", help="check softfuse.hf.apply, on the types with an LM head")
    parser.add_argument("--jobs", type=int, default=1, help="models at a time, each on one thread")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--output", type=Path, help="gets a line of JSON for each type")
    parser.add_argument(
        "--resume", action="store_true", help="keep what --output holds, and run the named types or the missing ones"
    )
    parser.add_argument("--seconds", type=int, default=300, help="the time limit of each type")
    parser.add_argument("--verbose", action="store_true", help="also show what agrees, and what was not run")
    options = parser.parse_args(arguments)
    if unknown := set(options.types) - set(model_types()):
        parser.error(f"transformers {transformers.__version__} has no {', '.join(sorted(unknown))}")
    if options.jobs < 1 or options.seconds < 1:
        parser.error("--jobs and --seconds must be positive")
    if options.resume and not options.output:
        parser.error("--resume needs --output")
    try:
        torch.ones(1, device=options.device)
    except (RuntimeError, AssertionError) as error:
        parser.error(f"--device {options.device}: {error}")

    os.environ["HF_HUB_OFFLINE"] = "1"  # For the workers: some default configs name a checkpoint.
    setup = f"transformers {transformers.__version__} and torch {torch.__version__} on {options.device}"
    judge, setup = (applied, f"apply, {setup}") if options.apply else (verdicts, setup)
    found = _saved(options.output, setup) if options.resume else {}
    kinds = options.types or [kind for kind in model_types() if kind not in found]
    kinds = [kind for kind in kinds if not options.apply or tasks_of(kind) != ["base"]]
    shown = (WRONG, CRASHED, REFUSED, LIKE_SDPA, *((AGREES, NOT_RUN) if options.verbose else ()))
    with open(options.output or os.devnull, "a" if options.resume else "w") as file:
        if options.resume:
            print(file=file)  # This terminates any half-written line.
        for kind, results in in_workers(kinds, judge.results_of, options.jobs, options.device, options.seconds):
            _show(kind, results, shown)
            found[kind] = results
            record = {"type": kind, "setup": setup, "outcome": judge.outcome(results)}
            print(json.dumps(record | {"results": [result._asdict() for result in results]}), file=file, flush=True)
    totals = _summarize(found, setup, judge)
    return int(bool(totals[WRONG] or totals[CRASHED]))


if __name__ == "__main__":
    sys.exit(main())

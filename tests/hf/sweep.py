"""Compares `attn_implementation="softfuse"` with eager attention on tiny models of every type in transformers.

    python tests/hf/sweep.py [model types] [--jobs N] [--device cuda] [--output results.jsonl]

The exit status is 1 if any result is wrong, or if softfuse fails without a clear refusal where eager attention runs.
"""

import argparse
import collections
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
from hf.models import model_types
from hf.verdicts import AGREES, CRASHED, NOT_RUN, REFUSED, WRONG, Result, outcome, results_of

OUTCOMES = ("agree", "refused in some", "refused in all", "wrong", "crashed", "no attention", "could not be built")
DENSE = "had a dense mask in a plainly causal call"
MEMORY = 4 << 30
"""The address space that one model may add to that of its process."""


def _work(pipe, device, seconds):
    """Takes model types from the pipe. For each it sends the steps as they start, the results, and then None."""
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    while kind := pipe.recv():
        signal.alarm(seconds)  # It has no handler, so it also ends a call that never returns to Python.
        if device == "cpu" and (sizes := Path("/proc/self/statm")).exists():  # CUDA reserves far more than it uses.
            limit = int(sizes.read_text().split()[0]) * resource.getpagesize() + MEMORY
            resource.setrlimit(resource.RLIMIT_AS, (limit, resource.getrlimit(resource.RLIMIT_AS)[1]))
        for result in results_of(kind, device, announce=lambda *step: pipe.send(step)):
            pipe.send(result)
        torch.ones(1, device=device).item()  # After a failed assertion on a GPU, this ends the process.
        signal.alarm(0)
        pipe.send(None)
        gc.collect()
        gc.freeze()


def in_workers(kinds, jobs, device, seconds):
    """Yields each type with its results. A worker's death counts against what it was running, and it is replaced."""
    context, waiting, idle, running = multiprocessing.get_context("spawn"), collections.deque(kinds), [], {}
    while waiting or running:
        while waiting and len(running) < jobs:
            if not idle:
                ours, theirs = context.Pipe()
                idle.append((ours, context.Process(target=_work, args=(theirs, device, seconds), daemon=True)))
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


def _show(kind, results, verdicts):
    """Scenarios with the same message share a line."""
    lines = collections.defaultdict(list)
    for result in results:
        if result.verdict in verdicts:
            lines[result.verdict, result.task, result.detail].append(result.scenario)
    for (verdict, task, detail), scenarios in lines.items():
        print(f"{verdict:8} {kind} ({task}) [{', '.join(scenarios)}]: {detail}", flush=True)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", help="all of them by default")
    parser.add_argument("--jobs", type=int, default=1, help="models at a time, each on one thread")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--output", type=Path, default=Path(os.devnull), help="gets a line of JSON for each type")
    parser.add_argument("--seconds", type=int, default=120, help="the time limit of each type")
    parser.add_argument("--verbose", action="store_true", help="also show what agrees, and what was not run")
    options = parser.parse_args(arguments)
    if unknown := set(options.types) - set(model_types()):
        parser.error(f"transformers {transformers.__version__} has no {', '.join(sorted(unknown))}")
    if options.jobs < 1 or options.seconds < 1:
        parser.error("--jobs and --seconds must be positive")

    os.environ["HF_HUB_OFFLINE"] = "1"  # For the workers: some default configs name a checkpoint.
    kinds, totals = collections.defaultdict(list), collections.Counter()
    shown = (WRONG, CRASHED, REFUSED, *((AGREES, NOT_RUN) if options.verbose else ()))
    with options.output.open("w") as file:
        for kind, results in in_workers(options.types or model_types(), options.jobs, options.device, options.seconds):
            _show(kind, results, shown)
            kinds[outcome(results)].append(kind)
            if any(result.dense for result in results):
                kinds[DENSE].append(kind)
            totals.update(result.verdict for result in results)
            record = {"type": kind, "outcome": outcome(results)}
            print(json.dumps(record | {"results": [result._asdict() for result in results]}), file=file, flush=True)

    print(f"\nModel types of transformers {transformers.__version__}:")
    for name in OUTCOMES:
        print(f"{len(kinds[name]):5} {name}", "" if name == "agree" else " ".join(sorted(kinds[name])), sep="  ")
    print(f"Of all those, {len(kinds[DENSE])} {DENSE}:", *sorted(kinds[DENSE]))
    print("Scenarios:", ", ".join(f"{count} {verdict}" for verdict, count in totals.most_common()))
    return int(bool(totals[WRONG] or totals[CRASHED]))


if __name__ == "__main__":
    sys.exit(main())

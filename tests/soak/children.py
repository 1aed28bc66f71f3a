"""Child processes for the soak tests, so that a hang or a GPU fault fails only its own test."""

import contextlib
import faulthandler
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

import softfuse

STALL_SECONDS = 90
DEADLINE_SECONDS = 600
REPORT = "report: "


def best_device():
    has_gpu = torch.cuda.is_available() and not torch.version.hip and torch.cuda.get_device_capability() >= (8, 0)
    return "cuda" if has_gpu else "cpu"


def progress(seconds=STALL_SECONDS):
    """Unless this is called again in time, the process prints the stack of each thread and exits."""
    faulthandler.dump_traceback_later(seconds, exit=True)


def say(line):
    print(line, flush=True)


def report(**facts):
    say(REPORT + json.dumps(facts))


class Child:
    def __init__(self, process, log):
        self.process, self.log = process, log

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def wait_until(self, condition):
        deadline = time.monotonic() + DEADLINE_SECONDS
        while not condition():
            assert self.process.poll() is None or condition(), f"{self.log.name} ended early:\n{self.output}"
            assert time.monotonic() < deadline, f"{self.log.name} hangs:\n{self.output}"
            time.sleep(0.05)

    def wait_for(self, line):
        self.wait_until(lambda: line in self.output.splitlines())

    def release(self):
        self.process.stdin.close()

    def finish(self):
        """Waits for the process to exit successfully, and returns its report."""
        self.wait_until(lambda: self.process.poll() is not None)
        assert self.process.returncode == 0, f"{self.log.name} exits with {self.process.returncode}:\n{self.output}"
        return json.loads(self.output.partition(REPORT)[2].partition("\n")[0])


@contextlib.contextmanager
def started(log, module, *arguments, under=(), **variables):
    """Runs a module of this folder in a new process group, which is killed on exit if the module is still running."""
    paths = (Path(__file__).parents[1], Path(softfuse.__file__).parents[1], os.environ.get("PYTHONPATH"))
    variables = {"PYTHONPATH": os.pathsep.join(str(path) for path in paths if path), **variables}
    with log.open("w") as file:
        process = subprocess.Popen(
            [*under, sys.executable, "-m", f"soak.{module}", *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=file,
            stderr=file,
            env=os.environ | variables,
            start_new_session=True,
        )
    try:
        yield Child(process, log)
    finally:
        process.stdin.close()
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait(STALL_SECONDS)

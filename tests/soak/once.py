"""A process that makes each of the named calls once, checks it, and reports what ran."""

import argparse
import contextlib
import hashlib
import resource
import signal
import sys
import time
from unittest import mock

import torch
from soak.catalogue import Call
from soak.children import DEADLINE_SECONDS, progress, report, say
from support import bits

from softfuse.core import cache
from softfuse.cuda.attention import backend as attention
from softfuse.cuda.lm_head import source as head
from softfuse.cuda.rows import backend, source
from softfuse.triton import program

TORN_BYTES = 200


@contextlib.contextmanager
def recording():
    """Records the names of the GPU kernels that are prepared, and the holder of each row kernel."""
    seen = {"kernels": [], "holders": []}
    launches_of, compile_launch = backend.launches_of, program.compile_launch

    def row_launches(plan):
        seen["kernels"] += source.entry_points(plan.kernel)
        seen["holders"].append(plan.kernel.schedule.hold)
        return launches_of(plan)

    def hopper_launches(plan, launches_of=attention.launches_of):
        seen["kernels"] += [launch.entry for launch in launches_of(plan)]
        return launches_of(plan)

    def head_entry_point(name, entry_point=head.entry_point):
        seen["kernels"].append(entry_point(name))
        return entry_point(name)

    def compiled(launch, arguments):
        seen["kernels"].append(launch.kernel.fn.__name__)
        return compile_launch(launch, arguments)

    with (
        mock.patch.object(backend, "launches_of", row_launches),
        mock.patch.object(attention, "launches_of", hopper_launches),
        mock.patch.object(head, "entry_point", head_entry_point),
        mock.patch.object(program, "compile_launch", compiled),
    ):
        yield seen


def write_and_stall(key, payload, write=cache.write):
    """Stalls partway through a cache write. A file size limit interrupts the real write, however it is done."""

    def stall(*_):
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        progress(DEADLINE_SECONDS)
        say("stalled")
        time.sleep(DEADLINE_SECONDS)

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, stall)
    resource.setrlimit(resource.RLIMIT_FSIZE, (TORN_BYTES, limits[1]))
    write(key, payload)


def digest(results):
    return hashlib.sha256(b"".join(bits(x.cpu()).numpy().tobytes() for x in results)).hexdigest()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", type=torch.device)
    parser.add_argument("labels", nargs="+")
    parser.add_argument("--wait", action="store_true", help="wait for standard input to close before the first call")
    parser.add_argument("--stall", action="store_true", help="stall partway through the first kernel cache write")
    options = parser.parse_args()
    torch.set_num_threads(1)
    calls = [Call(label, options.device) for label in options.labels]
    if options.wait:
        say("ready")
        sys.stdin.read()
    digests, write = {}, write_and_stall if options.stall else cache.write
    with recording() as seen, mock.patch.object(cache, "write", side_effect=write) as writes:
        for call in calls:
            progress(DEADLINE_SECONDS // 2)
            start = time.monotonic()
            digests[call.label] = digest(call.checked())
            say(f"{call.label}: {time.monotonic() - start:.1f} s")
    report(digests=digests, written=[each.args[0] for each in writes.call_args_list], **seen)


if __name__ == "__main__":
    main()

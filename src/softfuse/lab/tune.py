"""Times every plausible schedule of a kernel, for whoever maintains cuda/rows/tuning.py. It needs a GPU.

    python -m softfuse.lab.tune softmax,softmax_backward bfloat16,float32 4096 50257 64x131072 8192x8192:0 > sweep.jsonl

A bare width gets enough rows for 2^27 values, and a suffix such as `:0` sets the dim. Each line of output is the JSON
for one input, with the fastest schedule first.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import sys
from collections.abc import Iterator
from dataclasses import astuple
from functools import partial

import torch

from softfuse.core.backend import Settings
from softfuse.core.errors import Unsupported
from softfuse.core.operations import OPERATIONS
from softfuse.cuda.rows import backend
from softfuse.cuda.rows.plan import Plan
from softfuse.cuda.rows.schedule import Device, Schedule
from softfuse.cuda.rows.source import source
from softfuse.cuda.rows.tuning import SHORT_STEP, divide_up
from softfuse.cuda.runtime import nvrtc, runtime_of
from softfuse.lab import program, timing
from softfuse.lab.bench.cases import DTYPES, GPU_VALUES
from softfuse.lab.jobs import VARIANTS, Job

CLUSTERS = (1, 2, 4, 8, 16)


def _row_schedules(job: Job) -> Iterator[partial[Schedule]]:
    operation = job.operation
    vectors = job.shape[job.dim] * job.dtype.itemsize // 16
    for lanes in (1, 2, 4, 8, 16, 32):
        per_thread = divide_up(job.shape[job.dim], lanes * SHORT_STEP) * SHORT_STEP
        fits_shared_memory = per_thread * operation.operands * job.dtype.itemsize <= 288
        if 8 <= per_thread <= 36 and fits_shared_memory:
            yield partial(Schedule, lanes, per_thread, vector=False)
    if not operation.rounds and vectors > 1024:
        for lanes, chunks in itertools.product((128, 256, 512), (1, 2, 4, 8)):
            yield partial(Schedule, lanes, chunks, hold="stream", split=True)
        return
    for lanes, cluster in itertools.product((2, 4, 8, 16, 32, 64, 128, 256, 512, 1024), CLUSTERS):
        per_thread = divide_up(vectors, lanes * cluster)
        held = per_thread * operation.row_inputs
        if cluster > 1 and (lanes < 128 or held < 4):
            continue
        if held <= 16 and lanes <= vectors and (held > 1 or vectors <= 64):
            yield partial(Schedule, lanes, per_thread, cluster)
        if lanes >= 128 and 4 <= held <= 72:
            for chunks in {4 // operation.row_inputs, 4}:
                yield partial(Schedule, lanes, chunks, cluster, "shared")
                if per_thread > chunks:
                    yield partial(Schedule, lanes, chunks, cluster, "both")
        if lanes >= 64 and per_thread >= 8 and (operation.per_row_output or (cluster >= 8 and lanes >= 512)):
            yield partial(Schedule, lanes, 4, cluster, "stream")
    if vectors >= 8192:
        yield partial(Schedule, 256, 4, hold="stream", split=True)
        yield partial(Schedule, 256, 4, split=True)


def _column_schedules(job: Job) -> Iterator[partial[Schedule]]:
    chunks = job.shape[job.dim] * job.dtype.itemsize // 16
    inputs = job.operation.row_inputs
    for columns, lanes, cluster in itertools.product((16, 32), (1, 2, 4, 8, 16, 32, 64), CLUSTERS):
        per_thread = divide_up(chunks, lanes * cluster)
        held = per_thread * inputs
        if 2 <= held <= 16 and (cluster == 1 or (lanes * columns >= 128 and held >= 4)):
            yield partial(Schedule, lanes, per_thread, cluster, columns=columns)
        if per_thread >= 16 and columns == 32 and lanes >= 8 and cluster >= 4:
            yield partial(Schedule, lanes, 4, cluster, "stream", columns=columns)
    if chunks > 128:
        yield partial(Schedule, 8, 4, hold="stream", split=True, columns=32)


def candidates(job: Job, device: Device) -> list[Plan]:
    """The plans to try. The one that the tuning rules choose comes first."""
    plans = [job.plan(device)]
    for make in _row_schedules(job) if job.dim == len(job.shape) - 1 else _column_schedules(job):
        with contextlib.suppress(ValueError, Unsupported):
            plans.append(job.plan(device, make()))
    return list(dict.fromkeys(plans))


def sweep(job: Job, plans: list[Plan]) -> dict[str, object]:
    call, tensors = job.operands("cuda")
    for role, tensor in tensors.items():
        tensor.normal_(0, 3) if tensor.is_floating_point() else tensor.random_(
            2 if role == "mask" else job.shape[job.dim]
        )
    if call.name in ("softmax_backward", "log_softmax_backward"):
        tensors["input"] = getattr(torch, call.name.removesuffix("_backward"))(tensors["input"], job.dim)
    if "record" in tensors:
        tensors["record"].abs_().add_(8)
    input, out = tensors["input"], tensors["output"]
    short = input.nbytes < 2**27
    clock = partial(timing.device_time, device=out.device) if short else partial(timing.event_time, repeats=9)
    times, expected = {}, None
    for candidate in plans:
        schedule = candidate.kernel.schedule
        with contextlib.suppress(Unsupported):
            prepared = backend.prepare(call, tensors, Settings(schedule=schedule))
            launch = program.library_launch(prepared, call, tensors)
            out.fill_(torch.nan)
            launch()
            sample = out.flatten()[::61].double()
            expected = sample if expected is None else expected
            if not (sample - expected).norm() <= 0.01 * expected.norm():
                raise RuntimeError(f"{job} gives another result with {schedule}")
            times[schedule] = round(clock(launch), 2)
    return {
        "job": [job.name, str(job.dtype), job.shape, job.dim],
        "copy": round(clock(partial(torch.neg, input)), 2),
        "tuned": times[plans[0].kernel.schedule],
        "schedules": [[time, *astuple(schedule)] for schedule, time in sorted(times.items(), key=lambda item: item[1])],
    }


def _shape_and_dim(text: str) -> tuple[tuple[int, ...], int]:
    sizes, _, dim = text.partition(":")
    shape = tuple(map(int, sizes.split("x")))
    shape = shape if len(shape) > 1 else (GPU_VALUES // shape[0], shape[0])
    return shape, int(dim or -1) % len(shape)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernels", help=f"some of {','.join(OPERATIONS)}, each with any of +{' +'.join(VARIANTS)}")
    parser.add_argument("dtypes", help=f"some of {','.join(DTYPES)}")
    parser.add_argument("inputs", nargs="+", type=_shape_and_dim)
    options = parser.parse_args()
    names, dtypes = options.kernels.split(","), options.dtypes.split(",")
    stems, variants = {name.split("+")[0] for name in names}, {v for name in names for v in name.split("+")[1:]}
    if unknown := (stems - set(OPERATIONS)) | (variants - set(VARIANTS)) | (set(dtypes) - set(DTYPES)):
        parser.error(f"no such kernel or dtype: {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("tuning needs a GPU")

    device = runtime_of(torch.device("cuda", torch.cuda.current_device())).device
    jobs = [Job(name, DTYPES[dtype], *geometry) for name in names for dtype in dtypes for geometry in options.inputs]
    plans = {job: candidates(job, device) for job in jobs}
    kernels = {source(candidate.kernel) for group in plans.values() for candidate in group}
    print(f"compiling {len(kernels)} kernels for {device.name}", file=sys.stderr)
    with multiprocessing.get_context("spawn").Pool() as pool:
        pool.map(partial(nvrtc.cubin, architecture=device.architecture), kernels, chunksize=4)
    for job, group in plans.items():
        print(json.dumps(sweep(job, group)), flush=True)


if __name__ == "__main__":
    main()

"""The variants that the study compares: its own kernels, the peers, the library, and two controls."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor

import softfuse
from softfuse.core import traffic
from softfuse.core.backend import Settings
from softfuse.core.call import Call, Options
from softfuse.cuda.rows import backend
from softfuse.cuda.runtime import RUNTIMES
from softfuse.lab import program, timing
from softfuse.lab.bench import contenders
from softfuse.lab.bench.cases import Case
from softfuse.lab.bench.contenders import EPS
from softfuse.lab.checks import check_matrix
from softfuse.lab.study import cudnn, tiled
from softfuse.lab.study.tiled import DEFAULT, Ready, Tiling

Family = Literal["baseline", "local", "retained", "peer", "library", "wrapper", "control"]


def rms_then_cudnn(x: Tensor, tiling: Tiling = DEFAULT) -> Ready:
    """Two of our kernels write x / rms(x), and cuDNN takes its softmax."""
    scale = tiled.rms_scaled(x, tiling)
    y, seconds = timing.timed(partial(torch.empty_like, x), x.device)
    softmax = cudnn.bind_softmax(scale(), y)

    def call() -> Tensor:
        scale.call()
        softmax()
        return y

    return Ready(call, None, scale.compile_seconds, (scale.allocate_seconds or 0.0) + seconds)


def torch_compile(x: Tensor) -> Ready:
    """`rms_norm` and `softmax`, compiled together for this shape."""
    call = partial(contenders.compiled(Case("rms_softmax", tuple(x.shape), "float32")), x)
    return Ready(call, compile_seconds=timing.timed(call, x.device)[1])


def library(x: Tensor) -> Ready:
    """The library's kernel, launched on preallocated buffers, as the study's own kernels are."""
    check_matrix("library", x, RUNTIMES)
    y, allocate_seconds = timing.timed(partial(torch.empty_like, x), x.device)
    job, tensors = Call("rms_softmax", 1, x.dtype, Options(eps=EPS)), {"input": x, "output": y}
    prepared, seconds = timing.timed(partial(backend.prepare, job, tensors, Settings()), x.device)
    launch = program.library_launch(prepared, job, tensors)

    def call() -> Tensor:
        launch()
        return y

    return Ready(call, traffic.of_call(job, tensors, prepared.plan.passes).total, seconds, allocate_seconds)


def library_call(x: Tensor) -> Ready:
    """The public `softfuse.rms_softmax`, which checks and allocates on each call, as `torch.compile` does."""
    with softfuse.use_backend("cuda"):
        found = softfuse.explain("rms_softmax", x, eps=EPS)
    return Ready(partial(softfuse.rms_softmax, x, eps=EPS), found.bytes_read + found.bytes_written)


def copy(x: Tensor) -> Ready:
    """A control: one read and one write, with no reduction."""
    y, seconds = timing.timed(partial(torch.empty_like, x), x.device)
    return Ready(partial(torch.neg, x, out=y), tiled.bytes_moved(x, 1), allocate_seconds=seconds)


def empty(x: Tensor) -> Ready:
    """A control that launches nothing, and so shows the overhead of each way of timing."""
    return Ready(lambda: x, 0)


@dataclass(frozen=True)
class Variant:
    make: Callable[..., Ready]
    """Prepares the variant. It takes the input, and also a `Tiling` if the variant is `tiled`."""
    family: Family
    tiled: bool = True

    @property
    def name(self) -> str:
        return self.make.__name__


VARIANTS = (
    Variant(tiled.nine_kernels, "baseline"),
    Variant(tiled.local3, "local"),
    Variant(tiled.local2, "local"),
    Variant(tiled.local1, "local"),
    Variant(tiled.retained_grid_barrier, "retained"),
    Variant(tiled.retained_row_barrier, "retained"),
    Variant(rms_then_cudnn, "peer"),
    Variant(torch_compile, "peer", tiled=False),
    Variant(library, "library", tiled=False),
    Variant(library_call, "wrapper", tiled=False),
    Variant(copy, "control", tiled=False),
    Variant(empty, "control", tiled=False),
)

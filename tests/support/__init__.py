"""Inputs, and comparisons with float64, that the tests share."""

import contextlib
import os
import re
from functools import partial
from unittest import mock

import numpy
import pytest
import torch
from emulator import AMPERE, HOPPER

import softfuse
from softfuse.cpu import arrays
from softfuse.cuda import runtime
from softfuse.cuda.rows import tuning
from softfuse.cuda.rows.schedule import Device, Schedule
from softfuse.cuda.runtime import nvrtc
from softfuse.dispatch import replay
from softfuse.dispatch.settings import use_schedule
from softfuse.lab import accuracy, program
from softfuse.triton import backend as triton_backend

NAMES = ("softmax", "log_softmax", "logsumexp", "rms_softmax")
DTYPES = (torch.float16, torch.bfloat16, torch.float32)
TUNED_COMPILER = "13.0"
"""The NVRTC version whose register allocation the kernels are tuned to fit."""
REGISTER = r"%(?:r|rd|rs|f|fd|p)\d+"
"""In PTX."""
THOROUGH = bool(os.environ.get("SOFTFUSE_THOROUGH"))
thorough = partial(pytest.param, marks=pytest.mark.thorough)
INF, NAN = float("inf"), float("nan")

# A card of each architecture that the kernels are compiled for, with its own limits.
CARDS = {
    card.architecture: card
    for card in (
        AMPERE,
        Device("RTX 4090", (8, 9), 101_376, 1, 72 * 2**20, 1e12, 128 * 1536),
        HOPPER,
        Device("B200", (10, 0), 232_448, 16, 126 * 2**20, 8e12, 148 * 2048),
        Device("RTX 5090", (12, 0), 101_376, 8, 96 * 2**20, 1.8e12, 170 * 1536),
    )
}

# A small instance of each kind of schedule, and a width that only partly fills its last threads or blocks.
SCHEDULES = {
    "scalar": (Schedule(4, 8, vector=False), 29),
    "warp": (Schedule(8, 4), 107),
    "block": (Schedule(96, 3), 1003),
    "cluster": (Schedule(64, 2, cluster=4), 1501),
    "shared": (Schedule(64, 2, hold="shared"), 2501),
    "shared-cluster": (Schedule(64, 2, cluster=3, hold="shared"), 5003),
    "both": (Schedule(64, 2, cluster=2, hold="both"), 5003),
    "stream-cluster": (Schedule(64, 2, cluster=2, hold="stream"), 5003),
    "split": (Schedule(64, 2, hold="stream", split=True), 9001),
    "column": (Schedule(4, 8, columns=32, vector=False), 29),
    "column-cluster": (Schedule(8, 2, cluster=4, columns=8), 203),
    "column-split": (Schedule(2, 2, hold="stream", split=True, columns=32), 701),
}


def forget():
    """Empties every cache of prepared calls and open devices."""
    for module in (replay, runtime, arrays, triton_backend):
        module.forget()
    program.load.cache_clear()


def short(value):
    """The value as text without "torch.", for the ids of parametrised tests."""
    return str(value).removeprefix("torch.")


def logits(*shape, dtype=torch.float32, device="cpu"):
    """Random logits far from zero, so that padding with zeros or a missed maximum gives a wrong result."""
    return (3 * torch.randn(shape) - 20).to(device, dtype)


def tolerance(dtype, name="softmax"):
    """The relative error allowed in a result.

    In 16 bits it is one rounding. In float32, `x - max` rounds too, and the exponential magnifies that by up to 32.
    """
    if dtype == torch.float64:
        return 1e-13
    if dtype == torch.float32:
        # logsumexp adds two terms near 16, which may cancel.
        return {"log_softmax": 5e-7, "logsumexp": 2e-6}.get(name, 4e-6)
    return 0.51 * torch.finfo(dtype).eps


def assert_right(name, result, x, dim=-1, eps=1e-5):
    error = accuracy.error(name, result, accuracy.formula(name, x.detach(), dim, eps))
    assert error <= tolerance(result.dtype, name), f"{name} of {tuple(x.shape)}: relative error {error:.3g}"


def assert_right_gradient(name, x, dim=-1, upstream=None, **options):
    """Runs the operation, and checks both its result and its gradient."""
    x = x.detach().requires_grad_()
    result = getattr(softfuse, name)(x, dim, **options)
    assert_right(name, result, x, dim)
    upstream = torch.randn(result.shape).to(result) if upstream is None else upstream
    assert_gradient(name, torch.autograd.grad(result, x, upstream)[0], x, result, upstream, dim)


def assert_gradient(name, grad, x, result, upstream, dim=-1):
    assert grad.dtype == x.dtype

    # As in torch, the gradients of softmax and log_softmax start from the rounded result, so the oracle does too.
    y, dy = result.detach().double(), upstream.double()
    if name == "softmax":
        exact = y * (dy - (y * dy).sum(dim, keepdim=True) / y.sum(dim, keepdim=True))
    elif name == "log_softmax":
        exact = dy - y.exp() * dy.sum(dim, keepdim=True)
    else:
        exact = accuracy.gradient(name, x, upstream, dim)
    error = accuracy.gradient_error(grad, exact, dim)
    allowed = tolerance(x.dtype) + 1e-4 * (x.dtype != torch.float64)
    assert error <= allowed, f"gradient of {name} of {tuple(x.shape)}: relative error {error:.3g}"


def transformed(x, dim=-1, scale=1.0, softcap=None, temperature=1.0):
    z = x.double() * scale
    z = z if softcap is None else softcap * torch.tanh(z / softcap)
    return z / (temperature.double().unsqueeze(dim) if torch.is_tensor(temperature) else temperature)


def kept(x, dim=-1, mask=None, is_causal=False, align="top_left", lengths=None):
    keep = torch.ones_like(x, dtype=torch.bool)
    if is_causal:
        keep = keep.tril(x.shape[-1] - x.shape[-2] if align == "bottom_right" else 0)
    if mask is not None:
        keep = keep & (mask if mask.dtype == torch.bool else mask != -INF)
    if lengths is not None:
        within = torch.arange(x.shape[dim], device=x.device) < lengths[..., None]
        keep = (keep.movedim(dim, -1) & within).movedim(-1, dim)
    return keep


def exact_masked(name, x, dim=-1, scale=1.0, softcap=None, temperature=1.0, mask=None, **masking):
    """The float64 formula. A masked-out entry's result is a constant."""
    keep = kept(x, dim, mask, **masking)
    z = transformed(x.where(keep, 0.0), dim, scale, softcap, temperature)
    if mask is not None and mask.is_floating_point():
        z = z + mask.double().where(keep, 0.0)
    y = accuracy.masked(name, z, keep, dim)
    return y.where(keep, y.detach())


def exact_loss(x, target, weight=None, *, softcap=None, z_loss=0.0, reduction="mean", ignore_index=-100, **options):
    """Torch's own loss in float64, and the z-loss."""
    z, weight = transformed(x, softcap=softcap), None if weight is None else weight.double()
    dim, soft = min(x.dim() - 1, 1), target.is_floating_point()
    target = target.double() if soft else target.long()
    losses = torch.nn.functional.cross_entropy(
        z, target, weight, ignore_index=ignore_index, reduction="none", **options
    )
    counts = torch.ones_like(losses) if soft else (target != ignore_index).double()
    if z_loss:
        losses = losses + z_loss * counts * accuracy.formula("logsumexp", z, dim).square()
    if weight is not None and not soft:
        counts = counts * weight[target.clamp(0, len(weight) - 1)]
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / counts.sum()}[reduction]


def exact_logprobs(x, tokens, **options):
    return accuracy.token_logprobs(transformed(x, **options), tokens)


def assert_matches(function, oracle, x, *args, slack=1.0, dim=-1, **options):
    """Checks a loss or log-probabilities against `oracle`, and the gradient under a different weight for each row."""
    leaf, double = x.detach().requires_grad_(), x.detach().double().requires_grad_()
    ours, exact = function(leaf, *args, **options), oracle(double, *args, **options)
    ours, exact = (each if isinstance(each, tuple) else (each,) for each in (ours, exact))
    for result, truth in zip(ours, exact, strict=True):
        assert result.dtype == torch.promote_types(x.dtype, torch.float32)
        assert accuracy.error("log_softmax", result, truth.detach()) <= slack * tolerance(result.dtype)
    upstream = [torch.rand(result.shape).add(0.5).to(result) for result in ours]
    (grad,) = torch.autograd.grad(ours, leaf, upstream)
    (truth,) = torch.autograd.grad(exact, double, [each.double() for each in upstream])
    assert grad.dtype == x.dtype
    assert accuracy.gradient_error(grad, truth, dim) <= tolerance(x.dtype) + slack * 1e-5 * (x.dtype != torch.float64)
    return grad


def needs_triton():
    triton = pytest.importorskip("triton")
    if triton.knobs.runtime.interpret and release(triton.__version__) < (3, 7) and release(numpy.__version__) >= (2, 4):
        pytest.skip("the interpreter of Triton 3.6 needs NumPy below 2.4")


def release(version):
    return tuple(map(int, version.split(".")[:2]))


def compiled_afresh(source, architecture):
    """The machine code and the log. It asserts that the compiler has left no operand undefined.

    If a driver is present, newer versions of NVRTC keep their own cache, and log nothing on a hit.
    """
    options = source.options + ("--no-cache",) * (release(nvrtc.version()) >= (12, 9))
    cubin, log, ptx = nvrtc.compile(source._replace(options=options), architecture)
    assert not (found := undefined_operands(ptx.decode())), found
    return cubin, log


def undefined_operands(ptx):
    """The instructions that read a register which nothing writes. The emulator, with its other compiler, cannot tell.

    Moves and plain stores are exempt: they may carry a variable that has no value yet, or a struct's padding.
    """
    found = []
    for function in re.split(r"\.(?:entry|func)\b", re.sub(r"//.*", "", ptx)):
        written, reads = set(), []
        for match in re.finditer(r"\b([a-z][\w.:]*)\s+(\{[^{};]*\}|[^,;\s]+)([^;]*);", function):
            name, first, rest = match.groups()
            written.update(() if first.startswith("[") else re.findall(REGISTER, first))
            reads += [] if name.startswith(("mov.", "st.")) else [(match[0], re.findall(REGISTER, first + rest))]
        found += [instruction for instruction, registers in reads if not written.issuperset(registers)]
    return found


def assert_compiles_cleanly(source, architecture, kernels, dynamic_bytes=0, may_spill=0):
    """Asserts that no kernel spills over `may_spill` bytes, exceeds the card's shared memory, or calls the driver."""
    cubin, log = compiled_afresh(source, architecture)
    spills = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", log)
    assert len(spills) == kernels, log
    assert max(int(size) for sizes in spills for size in sizes) <= may_spill, f"{source.text}\n{log}"
    assert "warning" not in log
    assert re.findall(rb"__cuda_syscall\w*", cubin) == []
    static_bytes = max(map(int, re.findall(r"(\d+) bytes smem", log)), default=0)
    assert static_bytes + dynamic_bytes <= CARDS[architecture].shared_bytes


@contextlib.contextmanager
def forced(label, device):
    """Forces one of SCHEDULES, and yields the width that goes with it."""
    schedule, width = SCHEDULES[label]
    limits = runtime.runtime_of(device).device
    if schedule.cluster > limits.max_cluster or (schedule.uses_shared and not limits.has_bulk_copy):
        pytest.skip(f"{limits.name} cannot run this schedule")
    with use_schedule(schedule):
        yield width


@contextlib.contextmanager
def retuned(name, rule):
    """Patches a function of cuda/rows/tuning.py, and clears the cached plans before and after."""

    with mock.patch.object(tuning, name, rule):
        forget()
        yield
    forget()


@contextlib.contextmanager
def as_in_a_large_batch():
    """Plans short rows as in a large batch: with few lanes for each row, and 64-bit offsets."""
    with retuned("for_few_rows", lambda row, schedule, *_: schedule), retuned("is_small", lambda *_: False):
        yield


def rows_for(label, rows, width, dtype, device):
    """Logits of shape (rows, width), transposed in memory if the schedule is a column schedule."""
    if label.startswith("column"):
        return logits(width, rows, dtype=dtype, device=device).t()
    return logits(rows, width, dtype=dtype, device=device)


def bits(tensor):
    return tensor.detach().contiguous().view(torch.int16 if tensor.itemsize == 2 else torch.int32)

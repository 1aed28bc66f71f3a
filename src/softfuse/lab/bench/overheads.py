"""What `softfuse bench --overheads` measures: the host time of small eager calls, and the latency of a first call."""

import contextlib
import itertools
import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import softfuse
from softfuse.lab import timing
from softfuse.lab.bench.suites import TINY

GPU_SHAPE = (8, 1024)
ATTENTION_SHAPE = (1, 4, 128, 64)
ATTENTION_BACKENDS = ("cuda", "triton")
CACHE_LENGTHS = range(129, 385)
WARM_UP_CALLS = 5
SLOW_CALLS = 50
"""Calls per round on a GPU, for the cases in which a call can take 100 µs or more."""

Pair = tuple[timing.Call, timing.Call]
"""A softfuse call, and the torch calls that it replaces."""


def _logits(device: torch.device) -> Tensor:
    """A tensor so small that the time of its arithmetic is negligible."""
    return torch.randn(GPU_SHAPE if device.type == "cuda" else TINY, device=device)


def _logits_and_target(device: torch.device) -> tuple[Tensor, Tensor]:
    x = _logits(device)
    return x, torch.randint(x.shape[-1], x.shape[:-1], device=device)


def _heads(device: torch.device, tokens: int | None = None) -> Tensor:
    batch, heads, default_tokens, dim = ATTENTION_SHAPE
    return torch.randn((batch, heads, tokens or default_tokens, dim), device=device, dtype=torch.bfloat16)


def _softmax(device: torch.device) -> Pair:
    x = _logits(device)
    return lambda: softfuse.softmax(x, -1), lambda: torch.softmax(x, -1)


def _softmax_backward(device: torch.device) -> Pair:
    x, upstream = _logits(device).requires_grad_(), _logits(device)
    return (
        lambda: torch.autograd.grad(softfuse.softmax(x, -1), x, upstream),
        lambda: torch.autograd.grad(torch.softmax(x, -1), x, upstream),
    )


def _softmax_out(device: torch.device) -> Pair:
    x, out = _logits(device), _logits(device)
    return lambda: softfuse.softmax(x, -1, out=out), lambda: torch.softmax(x, -1, out=out)


def _softmax_mask(device: torch.device) -> Pair:
    x = _logits(device)
    mask = torch.rand_like(x) < 0.75
    mask[:, 0] = True  # For a row that is all masked out, torch gives NaN and softfuse zeros.
    inverted = ~mask
    return lambda: softfuse.softmax(x, -1, mask=mask), lambda: torch.softmax(x.masked_fill(inverted, -math.inf), -1)


def _softmax_new_temperature(device: torch.device) -> Pair:
    x = _logits(device)
    ours, theirs = (itertools.count(0.7, 1e-6) for _ in range(2))
    return lambda: softfuse.softmax(x, -1, temperature=next(ours)), lambda: torch.softmax(x / next(theirs), -1)


def _cross_entropy(device: torch.device) -> Pair:
    x, target = _logits_and_target(device)
    return lambda: softfuse.cross_entropy(x, target), lambda: functional.cross_entropy(x, target)


def _cross_entropy_backward(device: torch.device) -> Pair:
    x, target = _logits_and_target(device)
    upstream = x.new_ones(())
    x.requires_grad_()
    return (
        lambda: torch.autograd.grad(softfuse.cross_entropy(x, target), x, upstream),
        lambda: torch.autograd.grad(functional.cross_entropy(x, target), x, upstream),
    )


def _causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Pair:
    return (
        lambda: softfuse.attention(q, k, v, is_causal=True),
        lambda: functional.scaled_dot_product_attention(q, k, v, is_causal=True),
    )


def _attention(device: torch.device) -> Pair:
    return _causal_attention(_heads(device), _heads(device), _heads(device))


def _attention_backward(device: torch.device) -> Pair:
    q, k, v = (_heads(device).requires_grad_() for _ in range(3))
    upstream, sdpa = _heads(device), functional.scaled_dot_product_attention
    return (
        lambda: torch.autograd.grad(softfuse.attention(q, k, v, is_causal=True), (q, k, v), upstream),
        lambda: torch.autograd.grad(sdpa(q, k, v, is_causal=True), (q, k, v), upstream),
    )


def _attention_one_tensor(device: torch.device) -> Pair:
    x = _heads(device)
    return _causal_attention(x, x, x)


def _attention_growing_cache(device: torch.device) -> Pair:
    q, keys, values = _heads(device, 1), _heads(device, CACHE_LENGTHS[-1]), _heads(device, CACHE_LENGTHS[-1])
    slices = [(keys[:, :, :length], values[:, :, :length]) for length in CACHE_LENGTHS]
    ours, theirs = itertools.cycle(slices), itertools.cycle(slices)
    return lambda: softfuse.attention(q, *next(ours)), lambda: functional.scaled_dot_product_attention(q, *next(theirs))


class HostCase(NamedTuple):
    name: str
    title: str
    build: Callable[[torch.device], Pair]
    calls_per_round: int = timing.HOST_CALLS
    warm_up_calls: int = WARM_UP_CALLS

    @property
    def keys(self) -> tuple[str, str]:
        """The keys of softfuse's time and of torch's in a saved run. Those of plain softmax do not name the case."""
        key = "host_microseconds" if self.name == "softmax" else f"{self.name}_host_microseconds"
        return key, f"torch_{key}"


ROW_CASES = (
    HostCase("softmax", "softmax", _softmax),
    HostCase("softmax_backward", "softmax and backward", _softmax_backward, SLOW_CALLS),
    HostCase("softmax_out", "softmax with out=", _softmax_out),
    HostCase("softmax_mask", "softmax with a boolean mask", _softmax_mask),
    HostCase("softmax_new_temperature", "softmax with a new temperature", _softmax_new_temperature, SLOW_CALLS),
    HostCase("cross_entropy", "cross_entropy", _cross_entropy),
    HostCase("cross_entropy_backward", "cross_entropy and backward", _cross_entropy_backward, SLOW_CALLS),
)
ATTENTION_CASES = (
    HostCase("attention", "attention", _attention),
    HostCase("attention_backward", "attention and backward", _attention_backward, SLOW_CALLS),
    HostCase("attention_one_tensor", "attention with one tensor as q, k and v", _attention_one_tensor, SLOW_CALLS),
    HostCase(
        "attention_growing_cache",
        "attention over a growing KV cache",
        _attention_growing_cache,
        SLOW_CALLS,
        warm_up_calls=len(CACHE_LENGTHS),
    ),
)
CASES = ROW_CASES + ATTENTION_CASES


class FirstCall(NamedTuple):
    key: str
    """The key of its seconds in a saved run."""
    title: str
    backward: bool


FIRST_ATTENTION_CALLS = (
    FirstCall("attention_first_call_seconds", "attention", False),
    FirstCall("attention_backward_first_call_seconds", "attention and backward", True),
)


def measure(device: torch.device) -> dict[str, float]:
    """The `overheads` field of a saved run."""
    times = host_times(device)
    cold, cached = timing.first_call_seconds(device)
    return times | {"first_call_seconds": cold, "cached_first_call_seconds": cached} | first_attention_times(device)


def host_times(device: torch.device) -> dict[str, float]:
    """Microseconds per call, under each case's `keys`. A case of attention is left out if no kernel serves it."""
    times: dict[str, float] = {}
    for case in ROW_CASES:
        times |= _time_case(case, device, backend=device.type)
    for case in ATTENTION_CASES if _attention_backend(device) else ():
        # No backend is forced, because the default one may differ from case to case, and from pass to pass.
        if _has_kernels(case, device):
            times |= _time_case(case, device, backend=None)
    return times


def first_attention_times(device: torch.device) -> dict[str, float]:
    """Seconds, under each key of `FIRST_ATTENTION_CALLS`. On Hopper the calls must do without a C compiler."""
    times: dict[str, float] = {}
    if backend := _attention_backend(device):
        is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
        for key, title, backward in FIRST_ATTENTION_CALLS:
            try:
                times[key] = timing.first_attention_seconds(device, backend, backward, c_compiler=not is_hopper)
            except ChildProcessError as error:
                warnings.warn(f"the first call of {title} failed, and is left out: {error}", RuntimeWarning, 2)
    return times


def _attention_backend(device: torch.device) -> str | None:
    """The backend that serves plain causal attention by default, or None if the reference does."""
    backend = softfuse.explain(softfuse.attention, *(_heads(device) for _ in range(3)), is_causal=True).backend
    return backend if backend in ATTENTION_BACKENDS else None


def _has_kernels(case: HostCase, device: torch.device) -> bool:
    """Whether some backend serves the whole case when it is forced. By default the reference is then never reached."""
    ours, _ = case.build(device)
    reasons = []
    for backend in ATTENTION_BACKENDS:
        try:
            with softfuse.use_backend(backend):
                ours()
            return True
        except RuntimeError as error:
            reasons.append(str(error))
    warnings.warn(f"the host time of {case.title} is left out: {'; '.join(reasons)}", RuntimeWarning, 2)
    return False


def _time_case(case: HostCase, device: torch.device, backend: str | None) -> dict[str, float]:
    """With a `backend`, a fallback raises, and is never timed."""
    calls = dict(zip(case.keys, case.build(device), strict=True))
    on_gpu = device.type == "cuda"
    clock = partial(timing.host_times, calls_per_round=case.calls_per_round) if on_gpu else timing.wall_times
    with softfuse.use_backend(backend) if backend else contextlib.nullcontext():
        for call in calls.values():
            for _ in range(case.warm_up_calls):
                call()
        return clock(calls)

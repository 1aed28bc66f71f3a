"""Choosing a backend, falling back, and what `explain` and the warnings report."""

import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from support import NAMES, assert_right, assert_right_gradient, logits

import softfuse
from softfuse.core.errors import Unavailable, Unsupported
from softfuse.cpu import backend as cpu_backend
from softfuse.cuda.runtime import RUNTIMES, nvrtc
from softfuse.dispatch import backends


@pytest.mark.parametrize("name", NAMES)
def test_kernels_serve_by_default_and_on_repeated_calls(kernel_device, launches, name):
    x = logits(3, 64, device=kernel_device)
    assert softfuse.explain(getattr(softfuse, name), x).backend == "cuda"
    for _ in range(3):
        assert_right_gradient(name, x.normal_())
    assert launches == [name, f"{name}_backward"] * 3


def test_a_repeated_call_is_distinguished_from_similar_calls(any_kernels):
    pool = logits(2 * 64 * 64, device=any_kernels)
    square = pool[: 64 * 64].view(64, 64)
    variants = [square, square.t(), pool[1 : 64 * 64 + 1].view(64, 64), pool.view(64, 128)[:, :64], square.half()]
    for x in variants * 2:
        for dim in (0, 1):
            assert_right("softmax", softfuse.softmax(x, dim), x, dim)
        assert softfuse.softmax(x, 1, torch.float32).dtype == torch.float32
        assert [softfuse.logsumexp(x, 1, keepdim).shape for keepdim in (False, True)] == [(64,), (64, 1)]
    for _ in range(2):
        leaf = square.clone().requires_grad_()
        with torch.no_grad():
            assert not softfuse.softmax(leaf).requires_grad
        assert softfuse.softmax(leaf).requires_grad


def test_explain_prints_the_schedule_and_the_bytes(emulate):
    emulate()
    explanation = softfuse.explain(softfuse.softmax, logits(4, 50257).bfloat16(), dtype=torch.float32)
    assert (explanation.backend, explanation.schedule, explanation.reason) == ("cuda", "cluster", None)
    assert "402,056 read, 804,112 written" in str(explanation)
    assert "threads per row" in str(explanation)
    assert not explanation.copies_input


def test_explain_reports_a_copy(kernel_device):
    x = logits(3, 8, 8, device=kernel_device)
    assert softfuse.explain(softfuse.softmax, x, dtype=torch.float16).copies_input
    assert softfuse.explain(softfuse.logsumexp, x, (0, 2)).copies_input
    assert not softfuse.explain(softfuse.logsumexp, x, (0, 1)).copies_input


def test_explain_gives_the_reason_for_a_fallback(kernel_device):
    x = logits(3, 64, device=kernel_device)
    explanation = softfuse.explain(softfuse.softmax, x.double())
    assert (explanation.backend, explanation.schedule) == ("reference", None)
    assert "float64" in str(explanation)
    with softfuse.use_backend("reference"):
        assert "use_backend" in softfuse.explain("softmax", x).reason


def test_explain_raises_what_the_call_would_and_writes_nothing(device):
    x = logits(3, 64, device=device)
    out = torch.zeros_like(x)
    softfuse.explain(softfuse.softmax, x, out=out)
    assert not out.any()
    with pytest.raises(IndexError, match="dim 2"):
        softfuse.explain(softfuse.softmax, x, 2)
    with pytest.raises(ValueError, match="op must be"):
        softfuse.explain(torch.softmax, x, 1)


def test_cpu_tensors_use_the_cpu_backend(launches):
    assert softfuse.explain(softfuse.softmax, logits(3, 64)).backend == "cpu"
    assert_right_gradient("softmax", logits(3, 64))
    assert launches == ["softmax", "softmax_backward"]
    with softfuse.use_backend("cuda"), pytest.raises(RuntimeError, match=r"forced.*cpu tensors"):
        softfuse.softmax(logits(3, 64))


@pytest.mark.parametrize(("backend", "dtype"), [("cuda", torch.float64), ("triton", torch.float32)])
def test_a_forced_backend_that_cannot_serve_raises(kernel_device, backend, dtype):
    x = logits(3, 64, dtype=dtype, device=kernel_device)
    softfuse.softmax(x)
    out = torch.zeros_like(x)
    for options in ({}, {"out": out}):
        with softfuse.use_backend(backend), pytest.raises(RuntimeError, match=f"'{backend}' backend was forced"):
            softfuse.softmax(x, **options)
    assert not out.any()


def test_an_unknown_backend():
    with pytest.raises(ValueError, match=r"name must be one of .* not 'gpu'"):
        softfuse.use_backend("gpu")


def test_settings_nest_unwind_and_stay_in_their_thread(kernel_device):
    def backend():
        return softfuse.explain(softfuse.softmax, logits(3, 64, device=kernel_device)).backend

    with softfuse.use_backend("reference"), softfuse.batch_invariant():
        with pytest.raises(KeyError), softfuse.use_backend("cuda"):
            raise KeyError
        assert backend() == "reference"
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(backend).result() == "cuda"
    assert backend() == "cuda"


@pytest.mark.parametrize("stage", ["opening the device", "compiling"])
def test_a_broken_compiler_falls_back_with_one_warning(emulate, monkeypatch, stage):
    def fail(*arguments):
        raise Unavailable("the NVRTC compiler cannot be loaded")

    emulator = emulate()
    monkeypatch.setattr(backends, "_reported", set())
    if stage == "compiling":
        monkeypatch.setattr(emulator, "load", fail)
    else:
        monkeypatch.setitem(RUNTIMES, "cpu", fail)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for name in NAMES:
            assert_right_gradient(name, logits(3, 64))
    assert ["NVRTC" in str(warning.message) for warning in caught] == [True]
    with softfuse.use_backend("cuda"), pytest.raises(RuntimeError, match="NVRTC"):
        softfuse.softmax(logits(3, 64))


@pytest.mark.gpu
def test_a_gpu_without_the_compiler_library(kernel_device, monkeypatch):
    monkeypatch.setattr(backends, "_reported", set())
    monkeypatch.setattr(nvrtc, "_nvrtc", nvrtc._nvrtc.__wrapped__)
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    x = logits(3, 64, device=kernel_device)
    with pytest.warns(RuntimeWarning, match="cuda-bindings"):
        assert_right("softmax", softfuse.softmax(x), x)


def test_each_backend_that_is_passed_over_gives_its_reason():
    served = softfuse.explain("softmax", logits(3, 64))
    assert (served.backend, served.refusals) == ("cpu", (("cuda", "the cuda backend has no kernels for cpu tensors"),))
    assert "not cuda  the cuda backend has no kernels for cpu tensors" in str(served)
    refused = softfuse.explain("sample", logits(3, 64).double())
    assert (refused.backend, refused.reason) == ("reference", "there are no kernels for torch.float64")
    assert refused.refusals == (*served.refusals, ("cpu", refused.reason))


def test_the_next_backend_serves_when_one_cannot_compile(emulate, monkeypatch, launches):
    emulator = emulate()
    monkeypatch.setattr(cpu_backend, "serves", lambda device_type, forced: True)
    monkeypatch.setattr(emulator, "load", mock.Mock(side_effect=Unsupported("no such kernel")))
    explanation = softfuse.explain("softmax", logits(3, 64))
    assert (explanation.backend, explanation.refusals) == ("cpu", (("cuda", "no such kernel"),))
    assert_right_gradient("softmax", logits(3, 64))
    assert launches == ["softmax", "softmax_backward"]


def test_importing_loads_no_compiler_and_no_lab():
    script = (
        "import sys, torch; before = set(sys.modules); import softfuse;"
        f"softfuse.softmax(torch.ones(2, device={'cuda' if torch.cuda.is_available() else 'meta'!r}));"
        "print(*set(sys.modules) - before)"
    )
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "softfuse" in loaded
    unwanted = ("numba", "llvmlite", "triton", "softfuse.lab", "rich")
    assert not [
        name
        for name in loaded
        if name.startswith(unwanted + ("cuda", "torch._dynamo") * (not torch.cuda.is_available()))
    ]

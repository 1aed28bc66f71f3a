"""Attention where Triton is missing, or cannot compile a kernel."""

import math
import subprocess
import sys
import warnings

import pytest
import torch
from support.attention import assert_attends, assert_close, exact_paged, inputs, paged

import softfuse
from softfuse.core.backend import Settings
from softfuse.dispatch import backends
from softfuse.dispatch.settings import current
from softfuse.triton import backend, program


def test_a_missing_triton_warns_once_and_the_formula_serves(monkeypatch):
    tensors = inputs("cpu", 4, 4)
    expected = softfuse.attention(*tensors)
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(backend, "_open", backend._describe)
    monkeypatch.setattr(backend, "serves", lambda device_type, forced: True)
    with pytest.warns(RuntimeWarning, match="Triton cannot be loaded") as caught:
        assert all(torch.equal(softfuse.attention(*tensors), expected) for _ in range(2))
    assert len(caught) == 1


def test_the_formula_needs_no_compiler():
    code = (
        "import sys, torch, softfuse; x = torch.ones(2, 2); softfuse.attention(x, x, x); print('triton' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "False\n"


@pytest.fixture
def failing(triton_device, monkeypatch):
    """Triton is chosen but not forced, and its compiler fails from a given launch on."""
    monkeypatch.setattr(backend, "serves", lambda device_type, forced: True)
    monkeypatch.setattr("softfuse.cuda.attention.backend.serves", lambda device_type, forced: False)
    current.settings = Settings()  # The `use_backend` block of `triton_device` restores the settings.
    monkeypatch.setattr(backends, "_reported", set())
    attempts, run = [], program.compile_launch

    def fail_after(successes, failures=math.inf):
        def compile_launch(launch, arguments):
            attempts.append(launch)
            if successes < len(attempts) <= successes + failures:
                raise RuntimeError("PassManager::run failed")
            return run(launch, arguments)

        monkeypatch.setattr(program, "compile_launch", compile_launch)
        return attempts

    return fail_after


@pytest.mark.parametrize("successes", [0, 1], ids=["forward", "backward"])
def test_a_failed_compilation_warns_once_and_the_formula_serves(triton_device, failing, successes):
    attempts = failing(successes)
    with pytest.warns(RuntimeWarning, match="PassManager::run failed") as caught:
        assert_attends(*inputs(triton_device, 5, 9), is_causal=True)
    assert len(caught) == 1
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        assert_attends(*inputs(triton_device, 5, 9), is_causal=True)
    assert len(attempts) == 2  # The forward kernel, and the first backward one.
    with softfuse.use_backend("triton"), pytest.raises(RuntimeError, match="PassManager::run failed"):
        assert_attends(*inputs(triton_device, 5, 20))


@pytest.mark.parametrize("variant", ["plain", "causal", "softcap", "additive", "sinks", "negative scale"])
@pytest.mark.filterwarnings("ignore:softfuse falls back")
def test_the_kernels_backward_pass_can_follow_the_references_forward_pass(
    triton_device, failing, triton_launches, variant
):
    failing(0, failures=1)
    options = {
        "causal": {"is_causal": True, "align": "bottom_right"},  # The first queries keep no key.
        "softcap": {"softcap": 2.0},
        "additive": {"attn_mask": torch.randn(12, 9, device=triton_device)},
        "sinks": {"sinks": torch.tensor([9.0, -1.0], device=triton_device)},
        "negative scale": {"scale": -0.3},
    }.get(variant, {})
    assert_attends(*inputs(triton_device, 12, 9, heads=(2, 1)), **options)
    names = [launch.kernel.fn.__name__ for launch in triton_launches]
    assert names == ["softfuse_attention_queries", "softfuse_attention_keys"]


def test_a_second_kernel_that_fails_to_compile_does_not_lose_a_query_that_is_also_out(triton_device, failing):
    attempts, arguments = failing(1), paged(triton_device, [3, 2000])
    truth = exact_paged(*arguments)
    with pytest.warns(RuntimeWarning, match="PassManager::run failed"):
        assert_close(softfuse.paged_attention(*arguments, return_lse=True, out=arguments[0]), truth)
    assert len(attempts) == 2

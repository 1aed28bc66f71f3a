"""Attention where Triton is missing, or cannot compile a kernel."""

import subprocess
import sys
import warnings

import pytest
import torch
from support.attention import assert_attends, assert_close, exact_paged, inputs, paged

import softfuse
from softfuse.dispatch import backends
from softfuse.dispatch.settings import Settings, current
from softfuse.triton import backend as engine
from softfuse.triton import program


def test_a_missing_triton_warns_once_and_the_formula_serves(monkeypatch):
    tensors = inputs("cpu", 4, 4)
    expected = softfuse.attention(*tensors)
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(engine, "_open", engine._describe)
    monkeypatch.setattr(engine, "objection", lambda *args: None)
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
    monkeypatch.setattr(engine, "objection", lambda *args: None)
    current.settings = Settings()  # The `use_backend` block of `triton_device` restores the settings.
    monkeypatch.setattr(backends, "_reported", set())
    attempts, run = [], program.first_run

    def fail_after(successes):
        def first_run(launch):
            attempts.append(launch)
            if len(attempts) > successes:
                raise RuntimeError("PassManager::run failed")
            return run(launch)

        monkeypatch.setattr(program, "first_run", first_run)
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
    assert len(attempts) == successes + 1
    with softfuse.use_backend("triton"), pytest.raises(RuntimeError, match="PassManager::run failed"):
        softfuse.attention(*inputs(triton_device, 5, 9), enable_gqa=True)


def test_a_failure_between_two_launches_does_not_lose_a_query_that_is_also_out(triton_device, failing):
    attempts, arguments = failing(1), paged(triton_device, [3, 2000])
    truth = exact_paged(*arguments)
    with pytest.warns(RuntimeWarning, match="PassManager::run failed"):
        assert_close(softfuse.paged_attention(*arguments, return_lse=True, out=arguments[0]), truth)
    assert len(attempts) == 2

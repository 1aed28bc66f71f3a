import subprocess
from pathlib import Path

import pytest
import torch
from support import needs_triton

import softfuse
from softfuse.dispatch.settings import current
from softfuse.lab import timing
from softfuse.lab.bench import overheads

CPU = torch.device("cpu")


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def assert_both_sides_agree(case, device, **tolerances):
    ours, theirs = case.build(device)
    for _ in range(3):  # Some cases change their arguments from call to call.
        found = ours()
        found = found.clone() if isinstance(found, torch.Tensor) else found  # With out=, both write to one tensor.
        torch.testing.assert_close(found, theirs(), **tolerances)


@each(overheads.ROW_CASES)
def test_both_sides_of_a_row_case_compute_the_same_values(case, any_kernels):
    assert_both_sides_agree(case, any_kernels)


@each(overheads.ATTENTION_CASES)
def test_both_sides_of_an_attention_case_compute_the_same_values(case, triton_device):
    assert_both_sides_agree(case, triton_device, atol=0.05, rtol=0.05)


def test_no_temperature_repeats(monkeypatch):
    seen = []
    monkeypatch.setattr(softfuse, "softmax", lambda x, dim, temperature: seen.append(temperature))
    ours, _ = overheads._softmax_new_temperature(CPU)
    for _ in range(5000):
        ours()
    assert len(torch.tensor(seen, dtype=torch.float32).unique()) == 5000


def test_the_cache_grows_by_a_token_a_call_and_every_length_is_warmed_up(monkeypatch):
    seen = []
    monkeypatch.setattr(softfuse, "attention", lambda q, k, v: seen.append(k.shape[-2]))
    monkeypatch.setattr(timing, "wall_times", lambda calls: [call() for call in calls.values()])
    overheads._time_case(overheads.ATTENTION_CASES[-1], CPU, "triton")
    assert seen == [*overheads.CACHE_LENGTHS, overheads.CACHE_LENGTHS[0]]


def test_a_cpu_times_its_own_kernels_and_no_attention(launches):
    with softfuse.use_backend("reference"):
        times = overheads.host_times(CPU)
    assert {"softmax", "cross_entropy"} <= set(launches)
    assert list(times) == [key for case in overheads.ROW_CASES for key in case.keys]
    assert {"host_microseconds", "torch_host_microseconds", "torch_softmax_out_host_microseconds"} <= times.keys()
    assert min(times.values()) > 0


def test_attention_is_timed_unforced_and_only_where_a_backend_has_kernels(monkeypatch):
    timed_with = []

    def served_by(backend):
        def ours():
            if current.settings.backend not in (None, backend):
                raise RuntimeError(f"{current.settings.backend} refuses")

        return overheads.HostCase(backend, f"the {backend} case", lambda device: (ours, lambda: None))

    def wall_times(calls):
        timed_with.append(current.settings.backend)
        return dict.fromkeys(calls, 1.0)

    cuda, triton, _ = every = [served_by(backend) for backend in ("cuda", "triton", "reference")]
    monkeypatch.setattr(overheads, "ROW_CASES", ())
    monkeypatch.setattr(overheads, "ATTENTION_CASES", every)
    monkeypatch.setattr(overheads, "_attention_backend", lambda device: "cuda")
    monkeypatch.setattr(timing, "wall_times", wall_times)
    with pytest.warns(RuntimeWarning, match="the reference case is left out: cuda refuses; triton refuses"):
        assert list(overheads.host_times(CPU)) == [*cuda.keys, *triton.keys]
    assert timed_with == [None, None]


def test_the_backend_of_attention_is_the_one_that_explain_names(triton_device):
    assert overheads._attention_backend(triton_device) == "triton"
    with softfuse.use_backend("reference"):
        assert overheads._attention_backend(triton_device) is None
        assert overheads.first_attention_times(triton_device) == {}


@pytest.mark.parametrize("major", [8, 9])
def test_on_hopper_the_first_attention_has_no_c_compiler(monkeypatch, major):
    def run(command, env, **options):
        assert Path(env["CC"]).exists() == (major != 9)
        assert not any(any(Path(env[name]).iterdir()) for name in ("SOFTFUSE_CACHE_DIR", "TRITON_CACHE_DIR"))
        if command[-2:] == ["cuda", "False"]:
            return subprocess.CompletedProcess(command, 0, "1.5\n", "")
        return subprocess.CompletedProcess(command, 1, "", "Traceback\nRuntimeError: no kernel\n")

    monkeypatch.setenv("CC", __file__)
    monkeypatch.setattr(subprocess, "run", run)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 0))
    monkeypatch.setattr(overheads, "_attention_backend", lambda device: "cuda")
    with pytest.warns(RuntimeWarning, match="and backward failed, and is left out: RuntimeError: no kernel"):
        assert overheads.first_attention_times(torch.device("cuda", 0)) == {"attention_first_call_seconds": 1.5}


@pytest.mark.gpu
def test_a_gpu_times_every_case(kernel_device, monkeypatch):
    needs_triton()
    monkeypatch.setattr(timing, "HOST_ROUNDS", 1)
    times = overheads.host_times(kernel_device)
    assert list(times) == [key for case in overheads.CASES for key in case.keys]
    assert min(times.values()) > 0

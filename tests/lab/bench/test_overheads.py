import pytest
import torch

import softfuse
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


@pytest.mark.gpu
def test_a_gpu_times_every_case(triton_device, monkeypatch):
    monkeypatch.setattr(timing, "HOST_ROUNDS", 1)
    times = overheads.host_times(triton_device)
    assert list(times) == [key for case in overheads.CASES for key in case.keys]
    assert min(times.values()) > 0

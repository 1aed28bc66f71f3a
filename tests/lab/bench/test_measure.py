import pytest
import torch

import softfuse
from softfuse.lab import timing, verify
from softfuse.lab.bench import attention, fused, measure, sampling
from softfuse.lab.bench.cases import ATTENTION, FUSED, PREFILL, ROW_OPERATIONS, SAMPLING, Case
from softfuse.lab.bench.contenders import PEERS, Contender
from softfuse.lab.bench.runs import Measurement, Result

CPU = torch.device("cpu")


def measured(case, device, *peers):
    return measure.measure(case, torch.device(device), peers, lambda contender: None)


@pytest.mark.parametrize("operation", ROW_OPERATIONS)
@pytest.mark.parametrize(("dim", "backward"), [(-1, True), (1, False)])
def test_softfuse_and_torch_are_checked_and_timed(device, operation, dim, backward):
    result = measured(Case(operation, (2, 21, 64), "float32", dim, backward), device, PEERS[0])
    assert result.backend == "cuda"
    assert result.time("copy") > 0
    for name in ("softfuse", "torch"):
        assert result.time(name) > 0
        assert 0 < result.measurements[name].error < 1e-5


def last_value_doubled(x):
    y = torch.softmax(x, -1)
    y[-1, -1] *= 2
    return y


@pytest.mark.parametrize(
    ("function", "backward", "note"),
    [
        (last_value_doubled, False, "wrong: relative error 1"),
        (lambda x: x * torch.nan, False, "wrong: NaN or infinity"),
        (lambda x: torch.softmax(x.detach(), -1) + 0 * x, True, "wrong: relative error 1"),
        (lambda x: 1 / 0, False, "failed: ZeroDivisionError division by zero"),
    ],
)
def test_a_wrong_peer_is_reported_and_not_timed(monkeypatch, function, backward, note):
    monkeypatch.setattr(verify, "SLAB_VALUES", 128)
    result = measured(
        Case("softmax", (9, 64), "float32", backward=backward), "cpu", Contender("peer", lambda _: function)
    )
    assert (result.time("peer"), result.measurements["peer"].note) == (None, note)


@pytest.mark.parametrize(
    ("operation", "backward", "share"),
    [("softmax", False, 0.5), ("softmax", True, 1.25), ("logsumexp", False, 9 / 32), ("logsumexp", True, 26 / 32)],
)
def test_share_of_copy_counts_the_bytes_of_each_pass(operation, backward, share):
    times = {"copy": Measurement(10.0), "softfuse": Measurement(20.0)}
    result = Result(Case(operation, (4, 8), "float32", backward=backward), "cuda", None, times)
    assert result.share_of_copy == pytest.approx(share)


@pytest.mark.parametrize("operation", ROW_OPERATIONS)
def test_explain_and_the_benchmark_count_the_same_bytes(any_backend, operation):
    explanation = softfuse.explain(operation, torch.ones(3, 50, 7, dtype=torch.float16, device=any_backend), 1)
    expected = 2 * 21 * (50 + (1 if operation == "logsumexp" else 50))
    assert explanation.bytes_read + explanation.bytes_written == expected
    assert Case(operation, (3, 50, 7), "float16", 1).least_bytes == expected


@pytest.mark.parametrize("operation", FUSED)
def test_fused_cases_are_checked_and_timed_with_their_memory(device, monkeypatch, operation):
    monkeypatch.setattr(verify, "SLAB_VALUES", 1000)
    for backward in (False, True):
        result = measured(Case(operation, (2, 3, 21, 64), "float32", backward=backward), device, PEERS[0])
        assert result.backend == "cuda"
        for name in ("softfuse", "torch"):
            assert result.time(name) > 0
            assert 0 <= result.measurements[name].error < 1e-5
            assert (result.measurements[name].peak_bytes is not None) == (device.type == "cuda")


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("operation", FUSED)
def test_a_wrong_fused_peer_is_not_timed(operation, backward):
    def off(x, *more):
        # With a backward pass, only the gradient is wrong.
        return fused.IN_TORCH[operation](1.1 * x - 0.1 * x.detach() * backward, *more)

    result = measured(Case(operation, (9, 64), "float32", backward=backward), "cpu", Contender("peer", lambda _: off))
    assert result.measurements["peer"].note.startswith("wrong")


@pytest.mark.parametrize(
    ("operation", "backward", "values"),
    [
        ("causal_softmax", False, 6 * (36 + 64)),
        ("additive_masked_softmax", False, 6 * 128 + 2 * 64),
        ("token_logprobs", False, 48 * (8 + 2 + 4)),
        ("cross_entropy", True, 48 * (3 * 8 + 2 * 2 + 3 * 6)),
    ],
)
def test_the_bytes_of_fused_cases(operation, backward, values):
    assert Case(operation, (2, 3, 8, 8), "float32", backward=backward).least_bytes == 4 * values


@pytest.mark.parametrize(("operation", "backward"), [(name, name in PREFILL[2:]) for name in ATTENTION])
def test_attention_is_checked_and_timed(triton_device, monkeypatch, operation, backward):
    monkeypatch.setitem(attention.SLAB_SCORES, triton_device.type, 200)
    monkeypatch.setattr(attention, "WINDOW", 7)
    if triton_device.type == "cpu":
        monkeypatch.setattr(timing, "wall_times", lambda calls: dict.fromkeys(calls, 1.0))
    peers = [peer for peer in PEERS if peer.name in ("torch", "compile", "flash") and peer.runs_on(triton_device)]
    result = measured(Case(operation, (2, 4, 24, 16), "bfloat16", backward=backward), triton_device, *peers)
    assert result.backend == "triton"
    assert ("copy" in result.measurements) == (operation not in PREFILL)
    for name in result.measurements.keys() - {"copy"}:
        assert result.time(name) > 0
        assert 0 < result.measurements[name].error < 0.01
    assert "compile" not in result.measurements


def test_one_wrong_gradient_of_attention_is_not_timed():
    def off(given, upstream):
        results = attention.by_torch(None, given, upstream)
        results[2][1, 3, 5] = 0
        return results

    case = Case("causal_attention", (2, 4, 24, 16), "float32", backward=True)
    assert measured(case, "cpu", Contender("peer", lambda _: off)).measurements["peer"].note.startswith("wrong")


@pytest.mark.parametrize(
    ("operation", "sustained", "paces"),
    [
        ("causal_attention", False, [timing.BURSTS]),
        ("causal_attention", True, [timing.BURSTS, timing.SUSTAINED]),
        ("paged_attention", False, [timing.BRIEF]),
        ("softmax", True, [timing.BRIEF, timing.SUSTAINED]),
    ],
)
def test_prefill_alone_is_timed_in_bursts(monkeypatch, operation, sustained, paces):
    def paced_times(calls, device, paces, guard):
        return [dict.fromkeys(calls, float(pace.rounds)) for pace in paces]

    monkeypatch.setattr(timing, "paced_times", paced_times)
    with softfuse.use_backend("reference"):
        result = measure.measure(Case(operation, (1, 4, 8, 8), "float32"), CPU, PEERS[:1], lambda _: None, sustained)
    for measurement in result.measurements.values():
        times = [measurement.microseconds, measurement.sustained_microseconds]
        assert times == [*(pace.rounds for pace in paces), None][:2]


def test_the_work_of_attention_cases():
    assert Case("causal_attention", (4, 16, 4096, 128), "bfloat16").flops == 2**38
    assert Case("attention", (4, 16, 4096, 128), "bfloat16", backward=True).flops == 7 * 2**38
    for operation in ("paged_attention", "uneven_paged_attention"):
        case = Case(operation, (64, 32, 4096, 128), "bfloat16")
        assert case.least_bytes == sum(case.lengths) * 8 * 128 * 2 * 2 == 2**30


@pytest.mark.parametrize("operation", SAMPLING)
def test_sampling_is_checked_and_timed(device, monkeypatch, operation):
    if device.type == "cpu":
        monkeypatch.setattr(timing, "wall_times", lambda calls: dict.fromkeys(calls, 1.0))
    peers = [peer for peer in PEERS if peer.name in ("torch", "topk")]
    uniform = Contender("uniform", lambda case: lambda x, given: sampling.by_torch(case, 0 * x, given))
    result = measured(Case(operation, (3, 500), "float32"), device, *peers, uniform)
    assert result.backend == "cuda"
    assert result.measurements.pop("uniform").note.startswith("wrong")
    assert all(measurement.microseconds for measurement in result.measurements.values())
    assert ("topk" in result.measurements) == ("top_k" in SAMPLING[operation])

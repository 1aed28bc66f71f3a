import contextlib
import random
import time
from types import SimpleNamespace

import pytest
import torch

from softfuse.lab import timing


def test_the_cpu_clock_counts_microseconds():
    assert 5_000 <= timing.device_time(lambda: time.sleep(0.005), torch.device("cpu")) < 500_000


def test_each_item_has_one_turn_a_round_in_an_order_that_the_seed_fixes():
    turns = list(timing.shuffled_rounds("abcdef", 4, random.Random(1)))
    assert turns == list(timing.shuffled_rounds("abcdef", 4, random.Random(1)))
    assert [(number, turn) for number, turn, _ in turns] == [(n, t) for n in range(4) for t in range(6)]
    orders = ["".join(item for number, _, item in turns if number == n) for n in range(4)]
    assert len(set(orders)) == 4
    assert {"".join(sorted(order)) for order in orders} == {"abcdef"}


@pytest.fixture
def pretend_gpu(monkeypatch):
    """A GPU on which a call takes the microseconds that it returns. The log has each capture, rest and turn."""
    log = []

    def captured(call, times=1, pool=None):
        log.append(("capture", times))
        return SimpleNamespace(replay=lambda: times * call(), pool=lambda: None)

    def event_time(replay, repeats):
        log.append(("turn", (repeats + 1) * replay()))
        return replay()

    monkeypatch.setattr(timing, "captured", captured)
    monkeypatch.setattr(timing, "event_time", event_time)
    monkeypatch.setattr(timing, "side_stream", contextlib.nullcontext)
    monkeypatch.setattr(timing, "_empty_cache", lambda device: 0.0)
    monkeypatch.setattr(timing, "time", SimpleNamespace(sleep=lambda seconds: log.append(("rest", seconds))))
    return log


def test_bursts_rest_and_sustained_turns_do_not_and_both_replay_the_same_graphs(pretend_gpu):
    calls = {"short": lambda: 100, "long": lambda: 5000}
    times = timing.paced_times(calls, torch.device("cuda"), [timing.BURSTS, timing.SUSTAINED])
    assert times == [{"short": 100, "long": 5000}] * 2
    assert [count for kind, count in pretend_gpu if kind == "capture"] == [1, 20, 1, 1]
    bursts, sustained = pretend_gpu[-26:-6], pretend_gpu[-6:]
    assert bursts[::2] == [("rest", 0.02)] * 10
    assert sorted(bursts[1::2]) == [("turn", 15_000)] * 5 + [("turn", 16_000)] * 5
    assert sustained == [("turn", 120_000)] * 6


def test_a_brief_turn_is_two_replays_with_no_rest(pretend_gpu):
    assert timing.device_time(lambda: 100, torch.device("cuda")) == 100
    assert pretend_gpu[-10:] == [("rest", 0.0)] + [("turn", 4000)] * 9


def test_the_first_attention_runs_in_a_new_process_on_the_given_backend():
    assert 0 < timing.first_attention_seconds(torch.device("cpu"), "reference", True, c_compiler=False) < 120
    with pytest.raises(ChildProcessError, match="the 'cpu' backend was forced"):
        timing.first_attention_seconds(torch.device("cpu"), "cpu", False, c_compiler=True)


@pytest.mark.gpu
def test_the_event_clock_excludes_host_time_and_earlier_work():
    x = torch.zeros(8, device="cuda")

    def slow_host():
        time.sleep(0.02)
        x.add_(1)

    def slow_gpu():
        torch.cuda._sleep(50_000_000)

    slow_host()
    assert min(timing.event_interval(slow_host, 2, before=slow_gpu) for _ in range(5)) < 10_000
    assert timing.event_interval(slow_gpu, 2, before=slow_host) > 15_000
    assert timing.host_interval(slow_host, 2)[0] > 20_000
    returned, done = timing.host_interval(slow_gpu, 2)
    assert returned < 10_000 < done
    with pytest.raises(RuntimeError, match="do not run ahead"):
        timing.event_interval(torch.cuda.synchronize, 1, before=slow_host)

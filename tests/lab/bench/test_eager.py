"""Timing in turns without CUDA graphs, on a pretend GPU where a call takes the microseconds that it returns."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from softfuse.lab import timing
from softfuse.lab.bench import eager

GPU = torch.device("cuda")
THREE_BURSTS = eager.BURSTS._replace(rounds=3)


@pytest.fixture
def log(monkeypatch):
    """Each single call, rest and burst, with its length."""
    entries = []

    def timed(call, device):
        entries.append(("single", time := call()))
        return None, time / 1e6

    def event_time(call, repeats):
        entries.append(("burst", (repeats + 1) * (time := call())))
        return time

    monkeypatch.setattr(timing, "timed", timed)
    monkeypatch.setattr(timing, "event_time", event_time)
    monkeypatch.setattr(eager, "time", SimpleNamespace(sleep=lambda seconds: entries.append(("rest", seconds))))
    return entries


def test_every_call_gets_the_same_rests_and_turns_at_each_pace(log):
    times = eager.paced_times({"short": lambda: 1000, "long": lambda: 70_000}, GPU, [THREE_BURSTS, timing.SUSTAINED])
    assert times == [{"short": 1000, "long": 70_000}] * 2
    bursts, sustained = log[2:14], log[14:]
    assert bursts[::2] == [("rest", 0.02)] * 6
    assert sorted(bursts[1::2]) == [("burst", 30_000)] * 3 + [("burst", 140_000)] * 3
    assert sorted(sustained) == [("burst", 120_000)] * 3 + [("burst", 140_000)] * 3 + [("rest", 0)] * 6


def test_calls_that_are_all_long_run_once_in_a_turn(log):
    times = eager.paced_times({"a": lambda: 125_000, "b": lambda: 250_000}, GPU, [eager.BURSTS, timing.SUSTAINED])
    assert times == [{"a": 125_000, "b": 250_000}] * 2
    assert [kind for kind, _ in log] == ["single"] * 6


def test_disturbed_turns_are_outvoted(log):
    disturbed = iter([1000, 2000, 1000, 2000, 1000, 1000, 1000, 1000])
    (times,) = eager.paced_times({"a": lambda: next(disturbed), "b": lambda: 500}, GPU, [THREE_BURSTS])
    assert times == {"a": 1000, "b": 500}
    assert [kind for kind, _ in log].count("burst") == 14


@pytest.mark.parametrize("good_turns", [0, 2, 5])
def test_a_call_that_fails_in_any_turn_is_left_out(log, good_turns):
    left = [1000] * good_turns
    calls, paces = {"failing": left.pop, "b": lambda: 500}, [THREE_BURSTS, timing.SUSTAINED]
    assert eager.paced_times(calls, GPU, paces, lambda name: contextlib.suppress(IndexError)) == [{"b": 500}] * 2

import random
import time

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

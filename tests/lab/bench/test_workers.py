"""The lock with which the workers of `bench --jobs` share the GPU."""

import itertools
import multiprocessing
import threading
import weakref
from functools import partial
from unittest import mock

import pytest
import torch

from softfuse.lab import timing
from softfuse.lab.bench import attention, cases, lm_head, suites, workers
from softfuse.lab.bench.cases import Case
from softfuse.lab.bench.contenders import PEERS, Contender


@pytest.fixture
def lock(monkeypatch):
    shared = {"_gpu_lock": threading.Lock(), "_rehearsing": multiprocessing.Value("i"), "_device": torch.device("cpu")}
    for name, value in shared.items():
        monkeypatch.setattr(workers, name, value, raising=False)
    return shared["_gpu_lock"]


def test_no_worker_times_while_another_rehearses_an_lm_head(monkeypatch, lock):
    events, timer = [], threading.Thread(target=lambda: (workers._acquire_gpu(), events.append("timing")))

    def rehearse(peers, case):
        timer.start()
        timer.join(4 * workers.POLL_SECONDS)
        events.append("rehearsed")

    monkeypatch.setattr(workers, "_rehearsed", rehearse)
    workers._all_rehearsed([], ["case"])
    timer.join()
    assert events == ["rehearsed", "timing"]


def test_a_late_worker_rehearses_while_another_waits_to_time(monkeypatch, lock):
    monkeypatch.setattr(workers, "_rehearsed", lambda peers, case: [])
    workers._rehearsing.value = 1
    timer = threading.Thread(target=lambda: (workers._acquire_gpu(), lock.release()))
    late = threading.Thread(target=workers._all_rehearsed, args=([], ["case"]))
    timer.start()
    timer.join(workers.POLL_SECONDS)
    late.start()
    late.join(5)
    waiting = (timer.is_alive(), late.is_alive())
    workers._rehearsing.value = 0
    timer.join()
    late.join()
    assert waiting == (True, False)


@pytest.mark.parametrize("operation", [cases.PACKED, "paged_attention"])
def test_packed_and_paged_cases_all_compile_before_any_is_timed(monkeypatch, lock, operation):
    runs = []

    def run(given, upstream):
        runs.append((lock.locked(), workers._rehearsing.value))
        return attention.by_softfuse(given, upstream)

    monkeypatch.setattr(workers, "PEERS", [Contender("peer", lambda case: run)])
    group = [Case(operation, (batch, 4, 8, 8), "float32") for batch in (1, 2)]
    assert all(result.time("peer") for result in workers._measure_group(group, ["peer"], False))
    assert runs[:2] == [(False, 1)] * 2
    assert set(runs[2:]) == {(True, 0)}


def test_the_serving_and_decode_suites_have_work_for_ten_workers():
    named = suites.by_name(cases.GPU_VALUES)
    groups = itertools.groupby([*named["serving"], *named["decode"]], workers._kernels)
    assert [len(list(group)) for _, group in groups] == [2, 2, *[1] * 6, 4, 1]


def test_a_worker_holds_the_lock_again_when_freeing_memory_fails(monkeypatch, lock):
    monkeypatch.setattr(
        timing, "release_cached_memory", mock.Mock(side_effect=RuntimeError("an earlier kernel failed"))
    )
    with lock:
        with pytest.raises(RuntimeError, match="an earlier kernel failed"):
            workers._compiling_unlocked(PEERS[0]).build(Case("softmax", (2, 8), "float32"))
        assert lock.locked()


def test_prefill_compiles_without_the_lock_and_a_failure_concerns_one_case(monkeypatch, lock):
    runs = []
    short, long = (Case("causal_attention", (1, 2, tokens, 8), "float32", backward=True) for tokens in (4, 8))

    def build(case):
        def run(given, upstream):
            runs.append((given.tensors[0].shape, upstream.shape, lock.locked()))
            if case == short:
                raise RuntimeError("no plan for this shape")
            return PEERS[0].build(case)(given, upstream)

        return run

    monkeypatch.setattr(workers, "PEERS", [Contender("peer", build)])
    failed, timed = (result.measurements["peer"] for result in workers._measure_group([short, long], ["peer"], True))
    assert runs[:2] == [(short.shape, short.shape, False), (long.shape, long.shape, False)]
    assert set(runs[2:]) == {(long.shape, long.shape, True)}
    assert failed.note == "failed: RuntimeError no plan for this shape"
    assert timed.sustained_microseconds > 0
    assert not lock.locked()


def test_all_head_cases_rehearse_before_any_is_measured_but_not_with_all_the_logits(monkeypatch, lock):
    runs = []

    def build(name, case):
        return lambda x, *rest: runs.append((name, len(x), lock.locked())) or PEERS[0].build(case)(x, *rest)

    peers = [Contender(name, partial(build, name), holds_logits=name == "stock") for name in ("stock", "peer")]
    monkeypatch.setattr(workers, "PEERS", peers)
    group = [Case("linear_cross_entropy", (tokens, 8, 50), "float32", backward=True) for tokens in (4, 8)]
    results = workers._measure_group(group, ["stock", "peer"], False)
    assert runs[:2] == [("peer", 4, False), ("peer", 8, False)]
    assert all(locked for _, _, locked in runs[2:])
    assert all(result.time("stock") and result.time("peer") for result in results)


def test_a_worker_holds_no_tensor_of_a_head_case_once_it_releases_the_gpu(monkeypatch, lock):
    """A peer that does not offer the case raises a kept error, whose traceback reaches the case's tensors."""
    heads, alive, make = [], [], lm_head.inputs

    def watched(*arguments, **options):
        given = make(*arguments, **options)
        heads.append(weakref.ref(given.weight))
        return given

    monkeypatch.setattr(lm_head, "inputs", watched)
    monkeypatch.setattr(timing, "release_cached_memory", lambda _: alive.append(sum(h() is not None for h in heads)))
    group = [Case("linear_cross_entropy", (tokens, 8, 50), "float32", backward=True) for tokens in (4, 8)]
    workers._measure_group(group, ["torch", "topk"], False)
    assert heads
    assert alive[-2:] == [0, 0]


def test_the_head_suite_has_work_for_seven_workers():
    head = suites.by_name(cases.GPU_VALUES)["head"]
    assert [len(list(group)) for _, group in itertools.groupby(head, workers._kernels)] == [5, 3, 5, 3, 4, 3, 1]


def test_one_worker_gets_all_the_hopper_cases_that_share_kernels():
    hopper = suites.by_name(cases.GPU_VALUES)["hopper"]
    assert [len(list(group)) for _, group in itertools.groupby(hopper, workers._kernels)] == [4, 4, 3, 3, *[1] * 5] * 2

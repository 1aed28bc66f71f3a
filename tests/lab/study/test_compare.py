from dataclasses import replace

import pytest

from softfuse.lab.study import runs
from softfuse.lab.study.compare import HYPOTHESIS, Comparison, Figure
from softfuse.lab.study.samples import Sample

FAMILIES = {"local3": "local", "local1": "local", "kept": "retained", "library": "library", "copy": "control"}


def record(created, rounds=3, **times):
    start = runs.Run(runs.Record(created, "softfuse study", {}, {}, runs.Method(rounds=rounds), 0, 0))
    samples = [
        Sample("warm", 1, name, None, None, "graph", number, 0, time, 1.0, 1.0, 1.0)
        for name, series in times.items()
        for number, time in enumerate(series)
    ]
    pilot = Sample("pilot", 1, "local3", 1024, 128, "graph", 0, 0, 1e6)
    return start.extended([runs.Entry(1, name, FAMILIES[name]) for name in times], [pilot, *samples]).record


def test_one_run_gives_its_percentiles_without_the_pilot():
    comparison = Comparison([record("a", local3=range(11))])
    assert comparison.figure(1, "local3", "graph", "event") == Figure(5, 1, 9)
    assert comparison.figure(1, "local3", "ordinary", "event") is None


def test_several_runs_give_the_mean_of_their_medians_and_are_not_pooled():
    comparison = Comparison([record("a", local3=[1, 2, 3]), record("b", local3=[4, 10, 11])])
    assert comparison.figure(1, "local3", "graph", "event") == Figure(6, 2, 10)  # Pooled, the median would be 3.5.


def test_each_run_compares_its_own_best_variants():
    first = record("a", local3=[10], local1=[20], kept=[8], library=[4], copy=[1])
    second = record("b", local3=[20], local1=[9], kept=[8], library=[10], copy=[1])
    comparison = Comparison([first, second])
    (contest,) = comparison.hypothesis()
    assert (contest.theirs, contest.ratios, contest.times_met(HYPOTHESIS)) == ("local3 / local1", [1.25, 1.12], 1)
    (contest,) = comparison.library_against_the_rest()
    assert (contest.theirs, contest.ratios) == ("kept", [2.0, 0.8])


def test_runs_by_different_methods_are_not_compared():
    with pytest.raises(ValueError, match="run 2 differs from run 1"):
        Comparison([record("a", local3=[1]), record("b", rounds=4, local3=[1])])


def test_the_refusal_names_what_differs():
    first = record("a", local3=[1])
    with pytest.raises(ValueError, match=r"in its eviction_rounds \(3, not 15\)$"):
        Comparison([first, replace(first, method=replace(first.method, eviction_rounds=3))])
    with pytest.raises(ValueError, match=r"in its row counts \(\[2\], not \[1\]\)$"):
        Comparison([first, replace(first, entries=[runs.Entry(2, "local3", "local")])])

"""Ctrl-C while a compiler is imported, or compiles."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from softfuse.core import loading
from softfuse.core.errors import Unavailable


@pytest.fixture(autouse=True)
def _as_in_a_terminal(monkeypatch):
    monkeypatch.setattr(loading, "_interrupted", set())
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def load(*steps, library="Compiler"):
    with loading.loading(library, "install it"):
        for step in steps:
            step()


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def raising(error):
    def step():
        raise error

    return step


def complaint(**options):
    with pytest.raises(Unavailable) as caught:
        load(raising(ImportError("no module\nand more lines")), **options)
    return str(caught.value)


def test_ctrl_c_waits_for_the_end():
    finished = []
    with pytest.raises(KeyboardInterrupt):
        load(ctrl_c, lambda: finished.append(True))
    assert finished
    assert complaint() == "Compiler cannot be loaded (ImportError: no module); install it"


@pytest.mark.parametrize("steps", [(ctrl_c, ctrl_c), (raising(KeyboardInterrupt),)], ids=["twice", "not by a signal"])
def test_a_load_that_is_cut_short_is_blamed_for_later_failures(steps):
    finished = []
    with pytest.raises(KeyboardInterrupt):
        load(*steps, lambda: finished.append(True))
    assert not finished
    assert "was interrupted earlier" in complaint()
    assert complaint().endswith("restart Python")
    assert complaint(library="Another").endswith("install it")


def test_another_thread_loads_too():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(complaint).result().endswith("install it")

"""Threads, forks and the kernel cache."""

import os
import shutil
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from support import NAMES, assert_right, assert_right_gradient, logits, thorough

import softfuse
from softfuse.cpu import routines
from softfuse.dispatch import backends, settings

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="needs fork")


def in_a_new_process(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.fixture
def cold(monkeypatch, tmp_path):
    """Starts from an empty kernel cache, and returns a list that collects the names of the routines compiled."""
    compiled, compile = [], routines._compile
    monkeypatch.setenv("SOFTFUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(routines, "_loaded", {})
    monkeypatch.setattr(routines, "_compile", lambda name, dtype: compiled.append(name) or compile(name, dtype))
    return compiled


def test_many_threads_each_get_their_solo_result():
    torch.set_num_threads(2)
    inputs = [logits(*shape) for shape in ((1, 131072), (1, 131072), (64, 1003), (3, 7), (300, 300))]
    solo, start = [softfuse.softmax(x) for x in inputs], threading.Barrier(len(inputs))

    def agrees(x, expected):
        start.wait()
        with softfuse.use_backend("cpu"):
            return all(torch.equal(softfuse.softmax(x), expected) for _ in range(40))

    with ThreadPoolExecutor(len(inputs)) as pool:
        assert all(pool.map(agrees, inputs, solo))


@needs_fork
def test_forked_children_neither_hang_nor_differ():
    """The parent has used its thread pool, and is mid-call during the forks. torch's own softmax would hang here."""
    softfuse.softmax(logits(2, 64))
    script = """
import atexit, os, signal, sys, threading, numpy, torch
torch.set_num_threads(2)
x = torch.randn(1, 131072)
x.exp()

def in_child(check):
    if (pid := os.fork()) == 0:
        signal.alarm(60)
        os._exit(0 if check() else 1)
    print(os.waitpid(pid, 0)[1])

def imports_late():
    import softfuse
    return abs(softfuse.softmax(x).numpy().sum() - 1) < 1e-5

in_child(imports_late)
import softfuse
expected = softfuse.softmax(x).numpy()

def agrees(item=None):
    with softfuse.use_backend("cpu"):
        return all(numpy.array_equal(softfuse.softmax(x).numpy(), expected) for _ in range(3))

threading.Thread(target=lambda: all(iter(agrees, None)), daemon=True).start()
for _ in range(3):
    in_child(agrees)
loader = torch.utils.data.DataLoader(range(4), num_workers=2, collate_fn=agrees, multiprocessing_context="fork")
print(*loader, "numba" in sys.modules, flush=True)
if os.fork() == 0:
    atexit.register(lambda: print(agrees(), flush=True) or os._exit(0))
else:
    os._exit(os.wait()[1])
"""
    assert in_a_new_process(script) == ["0"] * 4 + ["True"] * 4 + ["False", "True"]


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_waits_for_a_compilation(cold, monkeypatch):
    started, compile = threading.Event(), routines._compile
    monkeypatch.setattr(routines, "_compile", lambda *arguments: started.set() or compile(*arguments))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(routines.address, "row_scales", "float32")
        started.wait()
        if (pid := os.fork()) == 0:
            os._exit(0 if routines._loaded and routines._lock.acquire(timeout=5) else 1)
    assert os.waitpid(pid, 0)[1] == 0


def test_only_what_is_called_is_loaded(monkeypatch):
    monkeypatch.setattr(routines, "_loaded", {})
    for width in (3, 64, 197, 50257):
        softfuse.softmax(logits(2, width))
    general = {"drive", "softmax", "read float32", "write float32"}
    assert {name for name, _ in routines._loaded} == {*general, "softmax direct float32"}


def test_the_cache_is_used_and_mends_itself(cold, tmp_path, monkeypatch):
    def load():
        routines._loaded.clear()
        assert routines.address("row_scales", "float32")
        return len(cold)

    assert [load(), load()] == [1, 1]
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert [load(), load()] == [2, 2]
    monkeypatch.setattr(routines, "_sources", lambda: "another release")
    assert load() == 3


def test_a_read_only_install(tmp_path):
    """Imports softfuse from a zip archive, which not even root can write into."""
    softfuse.softmax(logits(2, 64))
    archive = shutil.make_archive(tmp_path / "install", "zip", Path(softfuse.__file__).parents[1], "softfuse")
    script = f"""
import sys; sys.path.insert(0, {archive!r})
import softfuse, torch
with softfuse.use_backend("cpu"):
    print(".zip" in softfuse.__file__, softfuse.softmax(torch.zeros(2, 64))[0, 0].item())
"""
    assert in_a_new_process(script) == ["True", str(1 / 64)]


def test_a_cache_that_cannot_be_written(cold, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SOFTFUSE_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.warns(RuntimeWarning, match="cannot write its kernel cache"):
        assert routines.address("row_scales", "float32")


def test_without_numba_the_reference_serves_with_one_warning(cold, monkeypatch):
    monkeypatch.setattr(backends, "_reported", set())
    monkeypatch.setitem(sys.modules, "softfuse.cpu.kernels.build", None)
    with pytest.raises(RuntimeError, match="forced, but Numba cannot compile"):
        softfuse.softmax(logits(3, 64))
    monkeypatch.setattr(settings.current, "settings", settings.Settings())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for name in NAMES:
            assert_right_gradient(name, logits(3, 64))
        assert softfuse.numpy.softmax(np.zeros(4)).tolist() == [0.25] * 4
    assert ["Numba" in str(warning.message) for warning in caught] == [True]


INTERRUPTING = """
import os, signal, sys, tempfile
from softfuse.cpu import routines

def interrupt(event, arguments):
    if event == "import" and arguments[0] == module and not done:
        done.append(module)
        signal.raise_signal(signal.SIGINT)

module, done = {module!r}, []
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores SIGINT.
sys.addaudithook(interrupt)
with tempfile.TemporaryDirectory() as os.environ["SOFTFUSE_CACHE_DIR"]:
    for _ in range(2):
        try:
            print(bool(routines.address("row_scales", "float32")))
        except KeyboardInterrupt:
            print("interrupted")
        except RuntimeError as error:
            print(error)
"""


@pytest.mark.parametrize(
    "module",
    [
        "numba.core.typing.templates",
        thorough("numba.cpython.numbers"),  # Numba imports this module during its first compilation.
        thorough("llvmlite.binding.targets"),
    ],
)
def test_the_call_after_ctrl_c_gets_a_kernel(module):
    assert in_a_new_process(INTERRUPTING.format(module=module)) == ["interrupted", "True"]


def test_a_processor_without_float16_instructions(monkeypatch):
    monkeypatch.setattr(routines, "converts_float16", lambda: False)
    monkeypatch.setattr(settings.current, "settings", settings.Settings())
    x = logits(3, 64, dtype=torch.float16)
    assert "float16" in softfuse.explain("softmax", x).reason
    assert_right("softmax", softfuse.softmax(x), x)

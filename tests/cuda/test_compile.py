"""The real compiler, which needs no GPU, and the disk cache."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from emulator import AMPERE, HOPPER
from support import SCHEDULES, THOROUGH, assert_no_spills

from softfuse.common import cache
from softfuse.common.errors import Unavailable
from softfuse.cuda import compile
from softfuse.cuda.schedule import Device
from softfuse.cuda.source import headers, source
from softfuse.lab import cases
from softfuse.lab.jobs import Job

pytest.importorskip("cuda.bindings", reason="NVRTC is not offered on this platform")

DEVICES = {
    "sm_80": AMPERE,
    "sm_90": HOPPER,
    "sm_100": Device("B200", (10, 0), 232_448, 16, 126 * 2**20, 8e12, 148 * 2048),
}
KERNEL = Job("softmax", torch.float32, (2, 64), 1).plan(AMPERE).kernel


def assert_compiles_cleanly(kernel, architecture):
    assert_no_spills(source(kernel), headers(), architecture, len(kernel.launches))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SOFTFUSE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compilations(monkeypatch):
    done, real = [], compile.compile_kernel
    monkeypatch.setattr(compile, "compile_kernel", lambda *arguments: done.append(arguments) or real(*arguments))
    return done


@pytest.mark.parametrize("width", [33, 77, 250, 1001])
def test_short_causal_rows_do_not_spill(width):
    assert_compiles_cleanly(Job("softmax+causal", torch.float16, (10000, width), 1).plan(HOPPER).kernel, "sm_90")


@pytest.mark.parametrize("rows", [32, 10**6])
@pytest.mark.parametrize("name", ["cross_entropy", "cross_entropy_backward", "log_softmax", "softmax_backward"])
def test_few_classes_do_not_spill(name, rows):
    assert_compiles_cleanly(Job(name, torch.bfloat16, (rows, 33), 1).plan(HOPPER).kernel, "sm_90")


@pytest.mark.parametrize("architecture", ["sm_90", "sm_100"])
def test_trailing_writers_do_not_spill(architecture):
    kernel = Job("softmax", torch.float16, (128, 2**21 + 1), 1).plan(DEVICES[architecture]).kernel
    assert kernel.trail
    assert_compiles_cleanly(kernel, architecture)


@pytest.mark.parametrize("operation", [*cases.ROW_OPERATIONS, *cases.FUSED, "sample", "top_p"])
@pytest.mark.parametrize("architecture", DEVICES)
def test_no_benchmarked_plan_spills(architecture, operation):
    jobs = [job for case in cases.suites(cases.GPU_VALUES)["all"] if case.operation == operation for job in case.jobs]
    assert jobs
    kernels = list(dict.fromkeys(job.plan(DEVICES[architecture]).kernel for job in jobs))
    for kernel in kernels[:: 1 if THOROUGH else 4 if architecture == "sm_90" else 11]:
        assert_compiles_cleanly(kernel, architecture)


@pytest.mark.parametrize("label", SCHEDULES)
def test_every_schedule_compiles_in_float16(label):
    schedule, width = SCHEDULES[label]
    shape, dim = ((width, 38), 0) if schedule.columns > 1 else ((38, width), 1)
    assert_compiles_cleanly(Job("softmax", torch.float16, shape, dim).plan(HOPPER, schedule).kernel, "sm_90")


def test_the_cache_is_keyed_on_all_that_shapes_the_code(compilations, monkeypatch):
    first = compile.cubin(KERNEL, "sm_90")
    assert first.startswith(b"\x7fELF")
    assert compile.cubin(KERNEL, "sm_90") == first
    assert len(compilations) == 1

    compile.cubin(KERNEL, "sm_80")
    compile.cubin(Job("softmax", torch.float16, (2, 64), 1).plan(HOPPER).kernel, "sm_90")
    edited = compile.headers() | {"bits.cuh": compile.headers()["bits.cuh"] + "\n"}
    for name, value in (("version", lambda: "0.0"), ("OPTIONS", (*compile.OPTIONS, "-w")), ("headers", lambda: edited)):
        monkeypatch.setattr(compile, name, value)
        compile.cubin(KERNEL, "sm_90")
    assert len(compilations) == 6


@pytest.mark.parametrize(
    "damage",
    [lambda old, other: b"", lambda old, other: old[:-9], lambda old, other: old[:-1] + b"?", lambda old, other: other],
    ids=["empty", "cut short", "one byte changed", "another kernel's entry"],
)
def test_a_damaged_entry_is_compiled_again_and_mended(folder, compilations, damage):
    good = compile.cubin(KERNEL, "sm_90")
    (entry,) = folder.iterdir()
    cache.write("other", b"\x7fELF of another kernel")
    entry.write_bytes(damage(entry.read_bytes(), (folder / "other.kernel").read_bytes()))
    assert compile.cubin(KERNEL, "sm_90") == compile.cubin(KERNEL, "sm_90") == good
    assert len(compilations) == 2


def test_a_cache_that_cannot_be_written_warns_once(folder):
    folder.write_text("a file, where the folder should be")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        codes = [compile.cubin(KERNEL, architecture) for architecture in ("sm_80", "sm_90")]
    assert all(code.startswith(b"\x7fELF") for code in codes)
    assert ["SOFTFUSE_CACHE_DIR" in str(warning.message) for warning in caught] == [True]
    assert folder.read_text() == "a file, where the folder should be"


def test_readers_never_see_half_an_entry(folder):
    payload = bytes(range(256)) * 4096
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: cache.write("key", payload) or cache.read("key"), range(40))) == {payload}
    assert [path.name for path in folder.iterdir()] == ["key.kernel"]


def test_an_architecture_that_the_compiler_does_not_know():
    with pytest.raises(Unavailable, match="cannot compile for sm_999"):
        compile.cubin(KERNEL, "sm_999")

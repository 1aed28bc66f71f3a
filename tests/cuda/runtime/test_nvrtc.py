"""The real compiler, which needs no GPU; the headers and argument structs that it is given; and the disk cache."""

import re
import struct
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from types import SimpleNamespace

import pytest
import torch
from emulator import AMPERE, HOPPER

from softfuse.core import cache
from softfuse.core.errors import Unavailable
from softfuse.cuda.rows.source import source
from softfuse.cuda.runtime import nvrtc
from softfuse.cuda.runtime import source as sources
from softfuse.cuda.runtime.source import Source
from softfuse.cuda.runtime.structs import Field, Struct
from softfuse.lab.jobs import Job

pytest.importorskip("cuda.bindings", reason="NVRTC is not offered on this platform")

KERNEL = source(Job("softmax", torch.float32, (2, 64), 1).plan(AMPERE).kernel)
BASE_HEADERS = sorted(file.name for file in (resources.files("softfuse.cuda") / "kernels" / "base").iterdir())
STRUCT = """#include "base/bits.cuh"
struct Inner { float low, high; };
struct Outer { u32 count; char* data[2]; Inner range; i64 stride[2][3]; };
"""
FIELDS = [
    Field("count", "u32"),
    Field("data", "char*", (2,)),
    Field("range.low", "float"),
    Field("range.high", "float"),
    Field("stride", "i64", (2, 3)),
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SOFTFUSE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compilations(monkeypatch):
    done, real = [], nvrtc.compile
    monkeypatch.setattr(nvrtc, "compile", lambda *arguments: done.append(arguments) or real(*arguments))
    return done


@pytest.mark.parametrize("header", BASE_HEADERS)
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_a_base_header_compiles_alone(header, architecture):
    alone = Source(f'#include "base/{header}"\n')
    assert all(name.startswith("base/") for name in alone.headers())
    assert "warning" not in nvrtc.compile(alone, architecture).log


def test_a_kernel_needs_only_state_cuh_for_the_merge():
    text = """#include "base/state.cuh"
KERNEL(32, 1) merge(SoftmaxState* states) { states[0] = states[0].merge(states[1]).across(Lanes<1, 32>{}); }
"""
    assert b".text.merge" in nvrtc.compile(Source(text), "sm_90").cubin


def test_the_source_chooses_a_target_that_wgmma_needs():
    text = 'extern "C" __global__ void fence() { asm volatile("wgmma.fence.sync.aligned;"); }'
    assert b".text.fence" in nvrtc.compile(Source(text, target="sm_90a"), "sm_90").cubin
    with pytest.raises(Unavailable, match="wgmma"):
        nvrtc.compile(Source(text), "sm_90")


def test_a_struct_is_packed_as_the_compiler_lays_it_out():
    outer = Struct("Outer", FIELDS)
    nvrtc.compile(Source(STRUCT + outer.checks()), "sm_90")
    packed = outer.packer({"count": 7, "stride": range(6), "range.low": 1.5})({"range.high": -2.0})
    assert packed == struct.pack("=I4x2Q2f6q", 7, 0, 0, 1.5, -2.0, *range(6))
    assert outer.pointers_offset == 8


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("float low, high", "float high, low", "Outer::range.low as float at byte 24"),
        ("u32 count", "float count", "Outer::count as u32"),
        ("[2][3]", "[3][2]", r"Outer::stride as i64\[2\]\[3\]"),
        ("[2][3];", "[2][3]; int more;", "another size of Outer"),
        ("count", "total", 'no member "count"'),
    ],
    ids=["two fields swapped", "another type", "other extents", "one more field", "another name"],
)
def test_a_struct_that_differs_from_its_packer_does_not_compile(old, new, complaint):
    with pytest.raises(Unavailable, match=complaint):
        nvrtc.compile(Source(STRUCT.replace(old, new) + Struct("Outer", FIELDS).checks()), "sm_90")


def test_pointers_must_be_adjacent():
    with pytest.raises(ValueError, match="Apart needs pointer fields, with no other field between them"):
        Struct("Apart", [Field("a", "char*"), Field("n", "i64"), Field("b", "char*")])


def test_the_cache_is_keyed_on_all_that_shapes_the_code(compilations, monkeypatch):
    first = nvrtc.cubin(KERNEL, "sm_90")
    assert first.startswith(b"\x7fELF")
    assert nvrtc.cubin(KERNEL, "sm_90") == first
    assert len(compilations) == 1

    nvrtc.cubin(KERNEL, "sm_80")
    nvrtc.cubin(source(Job("softmax", torch.float16, (2, 64), 1).plan(HOPPER).kernel), "sm_90")
    for change in ({"options": ()}, {"target": "sm_90a"}, {"is_cached": False}):
        nvrtc.cubin(KERNEL._replace(**change), "sm_90")
    for name, value in (("version", lambda: "0.0"), ("OPTIONS", (*nvrtc.OPTIONS, "-w"))):
        monkeypatch.setattr(nvrtc, name, value)
        nvrtc.cubin(KERNEL, "sm_90")
    assert len(compilations) == 8


@pytest.mark.parametrize(("edited", "count"), [("base/bits.cuh", 2), ("sampling/sample.cuh", 1)])
def test_only_the_headers_that_a_kernel_includes_are_in_its_key(compilations, monkeypatch, edited, count):
    nvrtc.cubin(KERNEL, "sm_90")
    read = sources.read_header
    monkeypatch.setattr(sources, "read_header", lambda name, folders: read(name, folders) + "\n" * (name == edited))
    nvrtc.cubin(KERNEL, "sm_90")
    assert len(compilations) == count


@pytest.mark.parametrize(
    "damage",
    [lambda old, other: b"", lambda old, other: old[:-9], lambda old, other: old[:-1] + b"?", lambda old, other: other],
    ids=["empty", "cut short", "one byte changed", "another kernel's entry"],
)
def test_a_damaged_entry_is_compiled_again_and_mended(folder, compilations, damage):
    good = nvrtc.cubin(KERNEL, "sm_90")
    (entry,) = folder.iterdir()
    cache.write("other", b"\x7fELF of another kernel")
    entry.write_bytes(damage(entry.read_bytes(), (folder / "other.kernel").read_bytes()))
    assert nvrtc.cubin(KERNEL, "sm_90") == nvrtc.cubin(KERNEL, "sm_90") == good
    assert len(compilations) == 2


def test_a_cache_that_cannot_be_written_warns_once(folder):
    folder.write_text("a file, where the folder should be")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        codes = [nvrtc.cubin(KERNEL, architecture) for architecture in ("sm_80", "sm_90")]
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
        nvrtc.cubin(KERNEL, "sm_999")


@pytest.mark.parametrize(
    ("card", "chosen"),
    [("sm_103", "sm_100"), ("sm_121", "sm_120"), ("sm_88", "sm_86"), *((a, a) for a in ("sm_87", "sm_90a", "sm_110"))],
)
def test_the_target_is_the_newest_that_the_card_runs(monkeypatch, card, chosen):
    """The list is that of NVRTC 12.8."""
    known = [50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 120]
    monkeypatch.setattr(nvrtc, "_nvrtc", lambda: SimpleNamespace(nvrtcGetSupportedArchs=lambda: (0, known)))
    assert nvrtc.target(card) == chosen


def test_a_card_that_is_newer_than_the_compiler_gets_code():
    assert nvrtc.cubin(KERNEL, "sm_99") == nvrtc.cubin(KERNEL, "sm_90")


@pytest.mark.parametrize(
    ("cuda", "packages"),
    [
        ("12.8", '"cuda-bindings==12.*" nvidia-cuda-nvrtc-cu12'),
        ("13.0", '"cuda-bindings==13.*" "nvidia-cuda-nvrtc==13.*"'),
    ],
)
def test_a_missing_compiler_is_reported_with_what_to_install(monkeypatch, cuda, packages):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.setattr(nvrtc, "_nvrtc", nvrtc._nvrtc.__wrapped__)
    with pytest.raises(Unavailable, match=f"NVRTC.*cuda.bindings.*pip install {re.escape(packages)}"):
        nvrtc.version()


@pytest.mark.parametrize(("variable", "place"), [("SOFTFUSE_CACHE_DIR", "x"), ("XDG_CACHE_HOME", "x/softfuse")])
def test_a_tilde_in_the_cache_folder_is_the_home_folder(tmp_path, monkeypatch, variable, place):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SOFTFUSE_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv(variable, "~/x")
    cache.write("key", b"code")
    assert list(tmp_path.rglob("*.kernel")) == [tmp_path / "home" / place / "key.kernel"]

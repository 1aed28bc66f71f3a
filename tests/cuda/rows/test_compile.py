"""The real compiler, which needs no GPU, and the disk cache."""

import re
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from emulator import AMPERE, HOPPER
from support import CARDS, DTYPES, SCHEDULES, THOROUGH, assert_compiles_cleanly

from softfuse.core import cache
from softfuse.core.call import Call
from softfuse.core.errors import Unavailable
from softfuse.core.layout import lay_out_call
from softfuse.core.operations import OPERATIONS
from softfuse.cuda.rows import plan as planning
from softfuse.cuda.rows.source import headers, source
from softfuse.cuda.runtime import nvrtc as compile
from softfuse.lab import program
from softfuse.lab.bench import cases
from softfuse.lab.jobs import Job

pytest.importorskip("cuda.bindings", reason="NVRTC is not offered on this platform")

KERNEL = Job("softmax", torch.float32, (2, 64), 1).plan(AMPERE).kernel
FAMILIES = [
    *(name for name in OPERATIONS if name != "mean_loss"),
    *("softmax+causal", "softmax+bool", "log_softmax+additive+softcap", "softmax_backward+bool+softcap"),
    *("cross_entropy+smooth+weight", "cross_entropy_backward+smooth+softcap", "sample+filters"),
]
# A shape and a dim for each way in which the planner lays out a row: from staged single values to a split column.
SHAPES = [
    *(((4096, width), 1) for width in (33, 256, 4096, 50257, 131072, 262144)),
    ((64, 2**21 + 1), 1),
    ((4096, 4096), 0),
    ((2**18, 64), 0),
]


def assert_plan_compiles(plan, architecture, may_spill=False):
    text, kernels = source(plan.kernel), len(plan.kernel.launches)
    assert_compiles_cleanly(text, headers(), architecture, kernels, plan.shared_bytes, may_spill)


def distinct_plans(jobs, architecture):
    """For each kernel, the plan that takes the most shared memory."""
    plans = [job.plan(CARDS[architecture]) for job in jobs]
    return list({plan.kernel: plan for plan in sorted(plans, key=lambda plan: plan.shared_bytes)}.values())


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
    assert_plan_compiles(Job("softmax+causal", torch.float16, (10000, width), 1).plan(HOPPER), "sm_90")


@pytest.mark.parametrize("rows", [32, 10**6])
@pytest.mark.parametrize("name", ["cross_entropy", "cross_entropy_backward", "log_softmax", "softmax_backward"])
def test_few_classes_do_not_spill(name, rows):
    assert_plan_compiles(Job(name, torch.bfloat16, (rows, 33), 1).plan(HOPPER), "sm_90")


@pytest.mark.parametrize("architecture", [name for name, card in CARDS.items() if card.has_bulk_copy])
def test_trailing_writers_do_not_spill(architecture):
    plan = Job("softmax", torch.float16, (128, 2**21 + 1), 1).plan(CARDS[architecture])
    assert plan.kernel.trail
    assert_plan_compiles(plan, architecture)


@pytest.mark.parametrize("operation", [*cases.ROW_OPERATIONS, *cases.FUSED, "sample", "top_p"])
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_100"])
def test_no_benchmarked_plan_spills(architecture, operation):
    jobs = [job for case in cases.suites(cases.GPU_VALUES)["all"] if case.operation == operation for job in case.jobs]
    assert jobs
    for plan in distinct_plans(jobs, architecture)[:: 1 if THOROUGH else 4 if architecture == "sm_90" else 11]:
        assert_plan_compiles(plan, architecture)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("architecture", CARDS)
def test_every_family_compiles_for_every_architecture(architecture, family):
    """The sample takes one shape and dtype, which change from family to family and from card to card.

    Spills are allowed, as most of these plans have not been tuned on their card.
    """
    shapes = [(shape, dim) for shape, dim in SHAPES if dim == 1 or not family.startswith("sample")]
    jobs = [Job(family, DTYPES[n % len(DTYPES)], *each) for n, each in enumerate(shapes, FAMILIES.index(family))]
    turn = (FAMILIES.index(family) + 2 * list(CARDS).index(architecture)) % len(jobs)
    for plan in distinct_plans(jobs if THOROUGH else [jobs[turn]], architecture):
        assert_plan_compiles(plan, architecture, may_spill=True)


@pytest.mark.parametrize("architecture", CARDS)
def test_the_mean_of_a_loss_compiles(architecture):
    for rows in (256, 4096, 10**6):
        losses, weights, *_ = torch.empty(rows, 6, device="meta").unbind(1)
        operation, layout = lay_out_call(Call("mean_loss", 0, torch.float32), {"input": losses, "weights": weights})
        assert_plan_compiles(planning.plan(operation, layout, CARDS[architecture]), architecture)


@pytest.mark.parametrize(
    ("architecture", "label"),
    [
        (architecture, label)
        for architecture, card in CARDS.items()
        for label, (schedule, _) in SCHEDULES.items()
        if schedule.cluster <= card.max_cluster and (card.has_bulk_copy or not schedule.uses_shared)
    ],
)
def test_every_schedule_compiles_in_float16(architecture, label):
    schedule, width = SCHEDULES[label]
    shape, dim = ((width, 38), 0) if schedule.columns > 1 else ((38, width), 1)
    assert_plan_compiles(Job("softmax", torch.float16, shape, dim).plan(CARDS[architecture], schedule), architecture)


@pytest.mark.parametrize(
    ("architecture", "name", "kib"),
    [
        *((architecture, "softmax", 128) for architecture in ("sm_80", "sm_89")),
        *((architecture, name, 3472) for architecture in ("sm_90", "sm_100") for name in ("softmax", "sample")),
        ("sm_120", "softmax", 1024),
        ("sm_120", "sample", 712),
    ],
)
def test_the_longest_row_that_is_read_once_is_the_documented_one(architecture, name, kib):
    longest, longer = (Job(name, torch.float32, (64, 256 * k), 1).plan(CARDS[architecture]) for k in (kib, kib + 1))
    assert (longest.passes, longer.passes) == (1, 2)
    assert_plan_compiles(longest, architecture)


def test_the_cache_is_keyed_on_all_that_shapes_the_code(compilations, monkeypatch):
    first = compile.cubin(KERNEL, "sm_90")
    assert first.startswith(b"\x7fELF")
    assert compile.cubin(KERNEL, "sm_90") == first
    assert len(compilations) == 1

    compile.cubin(KERNEL, "sm_80")
    compile.cubin(Job("softmax", torch.float16, (2, 64), 1).plan(HOPPER).kernel, "sm_90")
    edited = compile.headers() | {"base/bits.cuh": compile.headers()["base/bits.cuh"] + "\n"}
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


@pytest.mark.parametrize(
    ("card", "chosen"),
    [("sm_103", "sm_100"), ("sm_121", "sm_120"), ("sm_88", "sm_86"), *((a, a) for a in ("sm_87", "sm_90a", "sm_110"))],
)
def test_the_target_is_the_newest_that_the_card_runs(monkeypatch, card, chosen):
    """The list is that of NVRTC 12.8."""
    known = [50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 120]
    monkeypatch.setattr(compile, "_nvrtc", lambda: SimpleNamespace(nvrtcGetSupportedArchs=lambda: (0, known)))
    assert compile.target(card) == chosen


def test_a_card_that_is_newer_than_the_compiler_gets_code():
    assert compile.cubin(KERNEL, "sm_99") == compile.cubin(KERNEL, "sm_90")
    assert "'sm_90'" in compile.compile_text(program.Source("ladder.cuh", 128).text, program.headers(), "sm_99").log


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
    monkeypatch.setattr(compile, "_nvrtc", compile._nvrtc.__wrapped__)
    with pytest.raises(Unavailable, match=f"NVRTC.*cuda.bindings.*pip install {re.escape(packages)}"):
        compile.version()


@pytest.mark.parametrize(("variable", "place"), [("SOFTFUSE_CACHE_DIR", "x"), ("XDG_CACHE_HOME", "x/softfuse")])
def test_a_tilde_in_the_cache_folder_is_the_home_folder(tmp_path, monkeypatch, variable, place):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SOFTFUSE_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv(variable, "~/x")
    cache.write("key", b"code")
    assert list(tmp_path.rglob("*.kernel")) == [tmp_path / "home" / place / "key.kernel"]

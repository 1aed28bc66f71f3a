"""One suite for two machines: kernels run on the GPU if there is one, and in the emulator if not."""

import gc
import os
import re
import zlib
from dataclasses import replace
from functools import partial

import numpy
import pytest
import torch
from emulator import COMPILER, HOPPER, Emulator
from emulator.triton import mend_interpreter
from support import THOROUGH, forget, needs_triton, thorough

import softfuse
from softfuse.cpu import backend as cpu_backend
from softfuse.cpu.program import Program as CpuProgram
from softfuse.cuda import hopper, runtime
from softfuse.cuda.runtime.driver import Gpu
from softfuse.dispatch import modes
from softfuse.lab import timing
from softfuse.ops import checks
from softfuse.ops.checks import transforms
from softfuse.ops.lm_head import chunked
from softfuse.triton import backend as triton_backend
from softfuse.triton import program as triton_program
from softfuse.triton.tuning import Card

HAS_GPU = torch.cuda.is_available() and not torch.version.hip and torch.cuda.get_device_capability() >= (8, 0)
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported.
    os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"  # Spares Inductor a trial build for each instruction set.


def pytest_report_header():
    return f"softfuse kernels run on: {torch.cuda.get_device_name() if HAS_GPU else 'the emulator'}"


def pytest_collection_finish():
    gc.freeze()  # Or every full collection visits all of torch and transformers.


def pytest_sessionfinish():
    gc.unfreeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("thorough") and not (HAS_GPU or THOROUGH):
        pytest.skip("needs a GPU, or SOFTFUSE_THOROUGH=1")


@pytest.fixture(scope="session", autouse=True)
def builds(tmp_path_factory):
    """A folder that this run's workers share. It also keeps the tests out of the user's kernel cache."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "builds"
    folder.mkdir(exist_ok=True)
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SOFTFUSE_CACHE_DIR", str(folder))
        patch.setattr(timing, "WALL_ROUNDS", 1)
        yield folder


@pytest.fixture(autouse=True)
def _clean_slate():
    torch.manual_seed(0)
    yield
    forget()


@pytest.fixture
def _fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def emulate(builds, monkeypatch, request):
    """Makes an emulator the runtime of CPU tensors, and returns it. The test's name is its seed."""
    if not COMPILER:
        pytest.skip("the emulator needs g++")

    def install(device=HOPPER, edit=None):
        emulator = Emulator(builds, device, edit, seed=zlib.crc32(request.node.nodeid.encode()))
        monkeypatch.setitem(runtime.RUNTIMES, "cpu", lambda index: emulator)
        # CPU tensors now stand for a GPU's, which the CPU backend would not take.
        monkeypatch.setattr(cpu_backend, "serves", lambda device_type, forced: forced and device_type == "cpu")
        forget()
        return emulator

    return install


@pytest.fixture
def kernel_device(request):
    """Where tensors go to meet the kernels. The backend is not forced."""
    if HAS_GPU:
        return torch.device("cuda", torch.cuda.current_device())
    request.getfixturevalue("emulate")()
    return torch.device("cpu")


@pytest.fixture
def device(kernel_device):
    """The same, with the CUDA backend forced: any fallback raises."""
    with softfuse.use_backend("cuda"):
        yield kernel_device


def _forcing(request):
    on_cpu = request.param == "cpu" or (request.param == "reference" and not HAS_GPU)
    where = torch.device("cpu") if on_cpu else request.getfixturevalue("kernel_device")
    with softfuse.use_backend(request.param):
        yield where


@pytest.fixture(params=["cuda", "cpu", "reference"])
def any_backend(request):
    """A device, with each backend forced in turn."""
    yield from _forcing(request)


@pytest.fixture(params=["cuda", "cpu"])
def any_kernels(request):
    """The same, without the reference."""
    yield from _forcing(request)


@pytest.fixture(params=["cuda", "reference"])
def served(request):
    """The same, for a call that has no CPU kernel."""
    yield from _forcing(request)


@pytest.fixture
def triton_device(monkeypatch):
    """A device with the Triton backend forced. Without a GPU, Triton's interpreter runs the kernels."""
    needs_triton()
    if not HAS_GPU:
        mend_interpreter(monkeypatch)
    with softfuse.use_backend("triton"), numpy.errstate(all="ignore"):
        yield torch.device("cuda", torch.cuda.current_device()) if HAS_GPU else torch.device("cpu")


@pytest.fixture(params=["triton", "reference"])
def attention_device(request):
    """A device, with each backend that takes every attention call forced in turn."""
    if request.param == "triton":
        yield request.getfixturevalue("triton_device")
    else:
        with softfuse.use_backend("reference"):
            yield torch.device("cuda", torch.cuda.current_device()) if HAS_GPU else torch.device("cpu")


@pytest.fixture
def hopper_device(request):
    """A device with the CUDA backend forced. It seems to have two SMs, so that a block takes many items in turn."""
    where = request.getfixturevalue("device")
    opened = runtime.runtime_of(where)
    if opened.device.capability != (9, 0):
        pytest.skip("needs Hopper")
    opened.device = replace(opened.device, multiprocessors=2)
    return where


@pytest.fixture(params=["cuda", "triton", "reference"])
def unmasked_device(request):
    """Like `attention_device`, with the CUDA backend too: for 16-bit calls that have no `attn_mask`."""
    if request.param == "reference":
        with softfuse.use_backend("reference"):
            yield torch.device("cuda", torch.cuda.current_device()) if HAS_GPU else torch.device("cpu")
    else:
        yield request.getfixturevalue("hopper_device" if request.param == "cuda" else "triton_device")


@pytest.fixture
def fused_device(hopper_device):
    """A Hopper that seems to have two clusters. Without a GPU, new tensors hold NaN, so that reading one shows."""
    opened, before = runtime.runtime_of(hopper_device), torch.are_deterministic_algorithms_enabled()
    opened.device = replace(opened.device, multiprocessors=4)
    torch.use_deterministic_algorithms(before or not HAS_GPU)
    yield hopper_device
    torch.use_deterministic_algorithms(before)


@pytest.fixture(params=["fused", "cpu", "reference", thorough("chunked")])
def head_device(request, monkeypatch):
    """A device, with each way to run the LM head in turn. "chunked" has the CUDA row kernels, as on another GPU."""
    if request.param == "chunked":
        monkeypatch.setattr(hopper, "CAPABILITY", (0, 0))
        yield request.getfixturevalue("device")
    elif request.param == "fused":
        monkeypatch.setattr(chunked.Chunked, "__init__", lambda *_: pytest.fail("the fused kernels did not serve"))
        yield request.getfixturevalue("fused_device")
    else:
        yield from _forcing(request)


@pytest.fixture
def pretend_card(monkeypatch):
    """Plans attention for another GPU."""

    def install(*description, **more):
        monkeypatch.setattr(triton_backend, "_open", lambda device: Card(*description, **more))
        forget()

    return install


@pytest.fixture
def triton_compilations(monkeypatch):
    """(launch, arguments) for each attention kernel that is prepared. The inputs among the arguments are real."""
    seen, compile_launch = [], triton_program.compile_launch
    monkeypatch.setattr(triton_program, "compile_launch", lambda *given: seen.append(given) or compile_launch(*given))
    return seen


@pytest.fixture
def triton_launches(monkeypatch):
    """Each launch of an attention kernel, in order."""
    seen, bind = [], triton_program.Program.bind

    def spy(self, *arguments):
        launch = bind(self, *arguments)
        return lambda *addresses: seen.extend(self.launches) or launch(*addresses)

    monkeypatch.setattr(triton_program.Program, "bind", spy)
    return seen


@pytest.fixture
def values_unseen(monkeypatch):
    """As on a GPU, where no check may look at a tensor's values."""
    for module in (checks, modes, transforms):
        monkeypatch.setattr(module, "can_read_values", lambda tensor: False)


@pytest.fixture(params=["read", "unseen"])
def either_form(request, monkeypatch):
    """The reference of attention in small slabs: as on a CPU, where it reads the boundaries, and as on a GPU."""
    monkeypatch.setattr("softfuse.reference.attention.SLAB_SCORES", 1)
    if request.param == "unseen":
        request.getfixturevalue("values_unseen")


@pytest.fixture
def launches(monkeypatch):
    """The operation of each kernel launch, in order."""
    names = []

    def spy(load):
        def spying_load(self, program):
            bind = load(self, program)
            name = re.sub(r"^softfuse_|_(warp|block|cluster|split|column)(_\d)?$", "", program.launches[0].entry)
            return lambda *arguments: partial(counted, name, bind(*arguments))

        return spying_load

    def counted(name, launch, *arguments):
        names.append(name)
        launch(*arguments)

    def on_cpu(self, *arguments, run=CpuProgram.run):
        counted(self.plan.operation.name, run, self, *arguments)

    for kind in (Gpu, Emulator):
        monkeypatch.setattr(kind, "load", spy(kind.load))
    monkeypatch.setattr(CpuProgram, "run", on_cpu)
    return names

"""One suite for two machines: kernels run on the GPU if there is one, and in the emulator if not."""

import gc
import os
from functools import partial

import numpy
import pytest
import torch
from emulator import COMPILER, HOPPER, Emulator
from emulator.lab import EmulatedProgram
from emulator.triton import mend_interpreter
from support import THOROUGH, needs_triton

import softfuse
from softfuse.cpu import arrays
from softfuse.cpu import backend as cpu_engine
from softfuse.cuda.rows import backend as engine
from softfuse.dispatch import modes
from softfuse.dispatch import replay as shortcut
from softfuse.lab import program, timing
from softfuse.ops import checks
from softfuse.ops.checks import transforms
from softfuse.triton import backend as triton_engine
from softfuse.triton import program as triton_program
from softfuse.triton.program import Program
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
    engine.forget()
    cpu_engine.forget()
    arrays.forget()
    triton_engine.forget()
    shortcut.forget()


@pytest.fixture
def emulate(builds, monkeypatch):
    """Makes an emulator the runtime of CPU tensors, and returns it."""
    if not COMPILER:
        pytest.skip("the emulator needs g++")

    def install(device=HOPPER, edit=None):
        emulator = Emulator(builds, device, edit)
        monkeypatch.setitem(engine.RUNTIMES, "cpu", lambda index: emulator)
        monkeypatch.setitem(program.LOADERS, "cpu", partial(EmulatedProgram, emulator))
        program.load.cache_clear()
        engine.forget()
        shortcut.forget()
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
    """A device, with each backend of attention forced in turn."""
    if request.param == "triton":
        yield request.getfixturevalue("triton_device")
    else:
        with softfuse.use_backend("reference"):
            yield torch.device("cuda", torch.cuda.current_device()) if HAS_GPU else torch.device("cpu")


@pytest.fixture
def pretend_card(monkeypatch):
    """Plans attention for another GPU."""

    def install(*description, **more):
        monkeypatch.setattr(triton_engine, "_open", lambda device: Card(*description, **more))
        shortcut.forget()

    return install


@pytest.fixture
def first_runs(monkeypatch):
    """The attention launches that run for the first time, with real tensors among their arguments."""
    seen, run = [], triton_program.first_run
    monkeypatch.setattr(triton_program, "first_run", lambda launch: seen.append(launch) or run(launch))
    return seen


@pytest.fixture
def triton_launches(monkeypatch):
    """Each launch of an attention kernel, in order."""
    seen, run = [], Program.__call__

    def spy(self, tensors):
        seen.extend(self.launches)
        run(self, tensors)

    monkeypatch.setattr(Program, "__call__", spy)
    return seen


@pytest.fixture
def values_unseen(monkeypatch):
    """As on a GPU, where no check may look at a tensor's values."""
    for module in (checks, modes, transforms):
        monkeypatch.setattr(module, "can_look", lambda tensor: False)


@pytest.fixture
def launches(monkeypatch):
    """The operation of each kernel launch, in order."""
    names = []
    prepare = engine.Prepared.__init__

    def spy(self, plan, run, *rest):
        def counted(*addresses):
            names.append(plan.kernel.operation.name)
            run(*addresses)

        prepare(self, plan, counted, *rest)

    def on_cpu(self, *arguments, run=cpu_engine.Program.__call__):
        names.append(self.plan.operation.name)
        run(self, *arguments)

    monkeypatch.setattr(engine.Prepared, "__init__", spy)
    monkeypatch.setattr(cpu_engine.Program, "__call__", on_cpu)
    return names

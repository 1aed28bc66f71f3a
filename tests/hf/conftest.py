from importlib.util import find_spec

import pytest
import torch

collect_ignore_glob = [] if find_spec("transformers") else ["*.py"]


@pytest.fixture
def eager_in_float64(monkeypatch):
    """Eager attention asks for a float32 softmax, which would round a float64 model's scores and overflow its mask."""
    softmax = torch.nn.functional.softmax

    def unrounded(x, *args, dtype=None, **kwargs):
        return softmax(x, *args, dtype=None if x.dtype == torch.float64 else dtype, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "softmax", unrounded)


@pytest.fixture(autouse=True)
def _exact_convolutions(monkeypatch):
    """On a GPU, the patch embedding would otherwise run in TF32, whose error would hide any error in attention."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def accelerate():
    """The library, without the process-wide state that an earlier test's `Accelerator` has set."""
    library = pytest.importorskip("accelerate")
    library.state.AcceleratorState._reset_state(reset_partial_state=True)
    yield library
    library.state.AcceleratorState._reset_state(reset_partial_state=True)

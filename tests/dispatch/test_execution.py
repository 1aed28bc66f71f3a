"""The generated code around a launch, with a pretended second GPU."""

from contextlib import contextmanager

import pytest
import torch

from softfuse.core import private
from softfuse.core.backend import Prepared
from softfuse.dispatch import execution


@pytest.mark.parametrize(("index", "expected"), [(0, [0]), (1, [0, 1])])
def test_a_launch_runs_with_its_tensors_gpu_as_the_current_one(monkeypatch, index, expected):
    entered, seen = [0], []

    @contextmanager
    def on_device(gpu):
        entered.append(gpu)
        yield
        entered.pop()

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "device", on_device)
    monkeypatch.setattr(private, "current_device", lambda: entered[-1])
    x, roles = torch.empty(3), ("output",)
    run = execution.runner(Prepared(None, roles, None), {"output": x}, roles, torch.device("cuda", index))
    (result,) = run(lambda address: seen.append((address, list(entered))), x)
    assert result is x
    assert (seen, entered) == ([(x.data_ptr(), expected)], [0])

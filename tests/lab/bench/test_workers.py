"""The turns that the processes of `bench --jobs` take on the device."""

import threading
from unittest import mock

import pytest
import torch

from softfuse.lab import timing
from softfuse.lab.bench import workers
from softfuse.lab.bench.cases import Case
from softfuse.lab.bench.contenders import PEERS


def test_a_process_has_its_turn_back_when_freeing_memory_fails(monkeypatch):
    turn = threading.Lock()
    monkeypatch.setattr(workers, "_turn", turn, raising=False)
    monkeypatch.setattr(workers, "_device", torch.device("cpu"), raising=False)
    monkeypatch.setattr(timing, "give_back_memory", mock.Mock(side_effect=RuntimeError("an earlier kernel failed")))
    with turn:
        with pytest.raises(RuntimeError, match="an earlier kernel failed"):
            workers._compiling_out_of_turn(PEERS[0]).build(Case("softmax", (2, 8), "float32"))
        assert turn.locked()

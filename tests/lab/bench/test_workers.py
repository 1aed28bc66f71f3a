"""The lock with which the workers of `bench --jobs` share the GPU."""

import threading
from unittest import mock

import pytest
import torch

from softfuse.lab import timing
from softfuse.lab.bench import workers
from softfuse.lab.bench.cases import Case
from softfuse.lab.bench.contenders import PEERS


def test_a_worker_holds_the_lock_again_when_freeing_memory_fails(monkeypatch):
    lock = threading.Lock()
    monkeypatch.setattr(workers, "_gpu_lock", lock, raising=False)
    monkeypatch.setattr(workers, "_device", torch.device("cpu"), raising=False)
    monkeypatch.setattr(
        timing, "release_cached_memory", mock.Mock(side_effect=RuntimeError("an earlier kernel failed"))
    )
    with lock:
        with pytest.raises(RuntimeError, match="an earlier kernel failed"):
            workers._compiling_unlocked(PEERS[0]).build(Case("softmax", (2, 8), "float32"))
        assert lock.locked()

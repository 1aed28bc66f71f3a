"""Four threads on four streams, beside a running matrix product. Without a GPU, fewer calls to the CPU kernels."""

import pytest
import torch
from soak.catalogue import GROUPS, labels_of
from soak.children import best_device, started

pytestmark = [pytest.mark.soak, pytest.mark.thorough]
MIB = 2**20


def test_every_call_gives_its_solo_bits_and_memory_stays_level(tmp_path):
    device = best_device()
    calls, groups = (100_000, GROUPS) if device == "cuda" else (4_000, ("rows", "logits"))
    with started(tmp_path / "mixing.log", "mixing", device, calls, *labels_of(*groups)) as child:
        found = child.finish()
    kernels, holders = found.pop("kernels"), found.pop("holders")
    print(found)
    assert found["calls"] == calls
    assert found["products"] >= 10
    assert found["wrong"] == {}
    assert found["growth"]["allocated"] <= 0
    assert found["growth"]["reserved"] <= 4 * 22 * MIB  # A segment of each size for each stream.
    assert found["growth"]["resident"] <= 32 * MIB
    assert found["growth"]["objects"] <= 5_000
    if device == "cuda" and torch.cuda.get_device_capability() == (9, 0):
        assert set(holders) == {"registers", "shared", "both", "stream"}
        for kind in ("warp", "block", "cluster", "split", "column"):
            assert any(f"_{kind}" in name for name in kernels), kind

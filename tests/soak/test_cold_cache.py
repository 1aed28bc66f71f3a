"""Processes that race to fill one kernel cache: with CUDA kernels, or without a GPU with CPU kernels."""

import contextlib
import signal

import pytest
from soak.children import best_device, started
from soak.once import TORN_BYTES

from softfuse.core import cache

pytestmark = [pytest.mark.soak, pytest.mark.thorough]
LABELS = {
    "cuda": ["softmax-21", "cross_entropy-50257", "sample-1003"],
    "cpu": ["softmax-21", "logsumexp-128256"],
}


def damage(entries):
    """Truncates one cache entry, flips a bit in a second, and puts another kernel in a third. Returns their keys."""
    short, flipped, swapped, intact = entries[:4]
    short.write_bytes(short.read_bytes()[:TORN_BYTES])
    content = bytearray(flipped.read_bytes())
    content[len(content) // 2] ^= 1
    flipped.write_bytes(content)
    swapped.write_bytes(intact.read_bytes())
    return [entry.stem for entry in (short, flipped, swapped)]


def test_eight_processes_of_which_one_is_killed_while_it_writes(tmp_path, monkeypatch):
    device, folder = best_device(), tmp_path / "cache"
    monkeypatch.setenv("SOFTFUSE_CACHE_DIR", str(folder))
    with contextlib.ExitStack() as stack:

        def start(name, flag):
            return stack.enter_context(started(tmp_path / f"{name}.log", "once", device, *LABELS[device], flag))

        victim, later = start("victim", "--stall"), start("later", "--wait")
        survivors = [start(f"survivor-{i}", "--wait") for i in range(7)]
        for survivor in survivors:
            survivor.wait_for("ready")
        victim.wait_for("stalled")
        (torn,) = folder.iterdir()
        assert torn.stat().st_size == TORN_BYTES
        assert torn.suffix != ".kernel"

        for survivor in survivors:
            survivor.release()
        victim.wait_until(lambda: any(folder.glob("*.kernel")) or survivors[0].process.poll() is not None)
        victim.process.kill()
        assert victim.process.wait(60) == -signal.SIGKILL
        reports = [survivor.finish() for survivor in survivors]

        entries = sorted(folder.glob("*.kernel"))
        assert {entry.stem for entry in entries} == {key for report in reports for key in report["written"]}
        assert set(folder.iterdir()) == {torn, *entries}
        assert all(cache.read(entry.stem) for entry in entries)

        damaged = damage(entries)
        later.release()
        last = later.finish()
    assert sorted(last["written"]) == damaged
    assert all(cache.read(entry.stem) for entry in entries)
    assert [report["digests"] for report in reports] == [last["digests"]] * 7

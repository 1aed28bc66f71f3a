"""The attention kernels through the real compiler, which needs no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import THOROUGH

pytest.importorskip("triton")

SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}
"""Cards of capability 8.6, 8.9 and 12.0 take the tiles of 8.0, and have the least."""
EVERY_VARIANT = [
    f"{dtype}:{dim}:{variant}"
    for dtype, variants in (("bfloat16", ("long", "boolean", "everything")), ("float32", ("plain", "everything")))
    for variant in variants
    for dim in (64, 128, 256)
]
SAMPLE = {80: ["bfloat16:128:plain"], 90: ["bfloat16:128:long"]}


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_the_kernels_compile_and_fit_shared_memory(capability, tmp_path):
    variants = EVERY_VARIANT if THOROUGH else SAMPLE[capability]
    command = [sys.executable, str(Path(__file__).with_name("offline.py")), str(capability), *variants]
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    assert len({kernel["name"] for kernel in kernels}) >= 6
    assert [kernel for kernel in kernels if kernel["shared"] > SHARED_BYTES[capability]] == []
    # The first are the forward and backward kernels of 16-bit values: matrix instructions, fed by asynchronous copies.
    expected = {"wgmma", "cp.async.bulk.tensor"} if capability == 90 else {"mma.sync", "cp.async.cg"}
    assert all(expected <= set(kernel["instructions"]) for kernel in kernels[:3])

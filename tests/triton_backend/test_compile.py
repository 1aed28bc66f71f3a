"""The attention kernels through the real compiler, which needs no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import CARDS, THOROUGH

pytest.importorskip("triton")

TILED = {"softfuse_attention", "softfuse_attention_queries", "softfuse_attention_keys"}
DECODING = {"softfuse_decode", "softfuse_decode_merge"}
UNTILED = {"softfuse_merge_attention", "softfuse_mask_spans"}
# The matrix instructions of each architecture, and the asynchronous copies that feed them.
INSTRUCTIONS = dict.fromkeys(CARDS, ("mma.sync", "cp.async.cg")) | {
    "sm_90": ("wgmma", "cp.async.bulk.tensor"),
    "sm_100": ("tcgen05.mma", "cp.async.cg"),
}
TENSOR_MEMORY_COLUMNS = 512
"""The columns of tensor memory in an SM of sm_100."""
# A variant takes about 15 seconds. All cards but Hopper use the same tile sizes, so the variants are spread over them.
SAMPLE = {
    "sm_80": ["bfloat16:256:plain", "float32:64:boolean"],
    "sm_89": ["float16:128:boolean", "float32:128:plain"],
    "sm_90": ["bfloat16:128:long", "float32:256:boolean"],
    "sm_100": ["bfloat16:128:plain", "float32:128:boolean"],
    "sm_120": ["bfloat16:64:boolean", "float32:256:plain"],
}
EVERY_VARIANT = [
    f"{dtype}:{dim}:{variant}"
    for dtype, variants in (("bfloat16", ("long", "boolean", "everything")), ("float32", ("plain", "everything")))
    for variant in variants
    for dim in (64, 128, 256)
]


@pytest.mark.parametrize("architecture", CARDS)
def test_the_kernels_compile_and_fit_the_card(architecture, tmp_path):
    variants = SAMPLE[architecture] + EVERY_VARIANT * THOROUGH
    command = [sys.executable, Path(__file__).with_name("offline.py"), architecture.removeprefix("sm_"), *variants]
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-4000:]
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    assert {kernel["name"] for kernel in kernels} == TILED | DECODING | UNTILED
    assert [kernel for kernel in kernels if kernel["shared"] > CARDS[architecture].shared_bytes] == []
    assert [kernel for kernel in kernels if kernel["tensor_memory"] > TENSOR_MEMORY_COLUMNS] == []
    assert [kernel for kernel in kernels if kernel["calls_driver"]] == []
    of_16_bits = [kernel for kernel in kernels if kernel["name"] in TILED][: len(TILED)]
    assert all(set(INSTRUCTIONS[architecture]) <= set(kernel["instructions"]) for kernel in of_16_bits), of_16_bits

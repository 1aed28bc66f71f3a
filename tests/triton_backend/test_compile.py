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
RAGGED_SAMPLE = [
    ("sm_80", "bfloat16:64:e4m3"),
    ("sm_89", "float16:256:packed"),
    ("sm_90", "bfloat16:128:e4m3"),
    ("sm_90", "bfloat16:64:capped"),
    ("sm_100", "bfloat16:64:e5m2"),
]
EVERY_RAGGED_VARIANT = [
    f"{dtype}:{dim}:{variant}"
    for dtype, variants in (("bfloat16", ("paged", "e4m3")), ("float32", ("paged", "e5m2")))
    for variant in ("packed", "capped", *variants)
    for dim in (64, 128, 256)
]
RAGGED_CASES = [
    *RAGGED_SAMPLE,
    *(
        pytest.param(architecture, variant, marks=pytest.mark.skipif(not THOROUGH, reason="needs SOFTFUSE_THOROUGH=1"))
        for architecture in CARDS
        for variant in EVERY_RAGGED_VARIANT
        if (architecture, variant) not in RAGGED_SAMPLE
    ),
]


def compiled(architecture, variants, cache):
    """The facts of each kernel, after checking that it fits the card and that a dependent launch is safe."""
    capability = architecture.removeprefix("sm_")
    command = [sys.executable, Path(__file__).with_name("offline.py"), capability, *variants]
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-4000:]
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    assert [kernel for kernel in kernels if kernel["shared"] > CARDS[architecture].shared_bytes] == []
    assert [kernel for kernel in kernels if kernel["tensor_memory"] > TENSOR_MEMORY_COLUMNS] == []
    assert [kernel for kernel in kernels if kernel["calls_driver"]] == []
    for kernel in kernels:
        assert kernel["is_dependent"] == kernel["waits_first"] == (kernel["name"] in DECODING and int(capability) >= 90)
    return kernels


@pytest.mark.parametrize("architecture", CARDS)
def test_the_kernels_compile_and_fit_the_card(architecture, tmp_path):
    kernels = compiled(architecture, SAMPLE[architecture] + EVERY_VARIANT * THOROUGH, tmp_path)
    assert {kernel["name"] for kernel in kernels} == TILED | DECODING | UNTILED
    of_16_bits = [kernel for kernel in kernels if kernel["name"] in TILED][: len(TILED)]
    assert all(set(INSTRUCTIONS[architecture]) <= set(kernel["instructions"]) for kernel in of_16_bits), of_16_bits


@pytest.mark.parametrize(("architecture", "variant"), RAGGED_CASES)
def test_the_ragged_kernels_compile_and_fit_the_card(architecture, variant, tmp_path):
    kernels = compiled(architecture, [variant], tmp_path)
    names = {kernel["name"] for kernel in kernels}
    assert names == (TILED if variant.endswith(("packed", "capped")) else DECODING | {"softfuse_attention"})
    assert {kernel["reads_grid_size"] for kernel in kernels if kernel["name"] in TILED} == {variant.endswith("capped")}
    for kernel in (kernel for kernel in kernels if kernel["name"] != "softfuse_decode_merge"):
        assert ("e4m3x2" in kernel["instructions"]) == (variant.endswith("e4m3") and architecture != "sm_80")
        assert variant.startswith("float32") or "cp.async.cg" in kernel["instructions"], kernel

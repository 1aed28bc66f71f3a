"""The lab's kernels through the real compilers, which need no GPU."""

import os
import subprocess
import sys

import pytest
from support import assert_no_spills, thorough

from softfuse.lab import program
from softfuse.lab.ladder import rungs
from softfuse.lab.study.tiled import BLOCK_SIZES

THREADS = {"ladder.cuh": (rungs.SMALL_BLOCK, rungs.TREE_BLOCK)} | dict.fromkeys(
    ("nine.cuh", "local.cuh", "retained.cuh"), BLOCK_SIZES
)

TRITON = """
import triton
from triton.backends.compiler import GPUTarget
from softfuse.lab.ladder import rungs, triton_kernels as kernels

signature = {"x": "*fp32", "y": "*fp32", "width": "i32", "BLOCK": "constexpr"}
for capability in (80, 90):
    for kernel in (kernels.row_on_chip, kernels.online_over_tiles):
        source = triton.compiler.ASTSource(kernel, signature, {"BLOCK": rungs.TILE})
        print(triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": 8}).asm["cubin"][1:4].decode())
"""


@pytest.mark.parametrize("file", THREADS)
@pytest.mark.parametrize("architecture", [thorough("sm_80"), "sm_90", thorough("sm_100")])
def test_no_cuda_kernel_spills(file, architecture):
    pytest.importorskip("cuda.bindings", reason="NVRTC is not offered on this platform")
    kernels = program.headers()[file].count("\nLAB_KERNEL")
    for threads in THREADS[file]:
        assert_no_spills(program.Source(file, threads).text, program.headers(), architecture, kernels)


def test_the_triton_kernels_compile(tmp_path):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", TRITON], env=environment, capture_output=True, text=True, check=False)
    assert done.stdout.split() == ["ELF"] * 4, done.stderr

"""The lab's kernels through the real compilers, which need no GPU."""

import os
import subprocess
import sys

import pytest
from support import CARDS, THOROUGH, assert_compiles_cleanly

from softfuse.lab import program
from softfuse.lab.ladder import rungs
from softfuse.lab.study.tiled import BLOCK_SIZES

THREADS = {"ladder.cuh": (rungs.SMALL_BLOCK, rungs.TREE_BLOCK)} | dict.fromkeys(
    ("nine.cuh", "local.cuh", "retained.cuh"), BLOCK_SIZES
)

TRITON = """
import sys, triton
from triton.backends.compiler import GPUTarget
from softfuse.lab.ladder import rungs, triton_kernels as kernels

signature = {"x": "*fp32", "y": "*fp32", "width": "i32", "BLOCK": "constexpr"}
for capability in map(int, sys.argv[1:]):
    for kernel in (kernels.row_on_chip, kernels.online_over_tiles):
        source = triton.compiler.ASTSource(kernel, signature, {"BLOCK": rungs.TILE})
        print(triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": 8}).asm["cubin"][1:4].decode())
"""


@pytest.mark.parametrize("file", THREADS)
@pytest.mark.parametrize("architecture", CARDS)
def test_no_cuda_kernel_spills(file, architecture):
    pytest.importorskip("cuda.bindings", reason="NVRTC is not offered on this platform")
    kernels = program.source(file, 128).headers()[f"lab/{file}"].count("\nLAB_KERNEL")
    for threads in THREADS[file] if THOROUGH or architecture == "sm_90" else THREADS[file][-1:]:
        assert_compiles_cleanly(program.source(file, threads), architecture, kernels)


def test_the_triton_kernels_compile(tmp_path):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", TRITON, *(architecture.removeprefix("sm_") for architecture in CARDS)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.stdout.split() == ["ELF"] * 2 * len(CARDS), done.stderr

"""A sharded vocabulary, DTensors, DDP and FSDP2, on real processes that talk through gloo over loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from emulator import COMPILER
from support import thorough

HERE = Path(__file__).parent
pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")


def run_ranks(commands, **variables):
    paths = [str(HERE.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables |= {"PYTHONPATH": os.pathsep.join(paths), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    ranks = [
        subprocess.Popen([sys.executable, *map(str, command)], env=os.environ | variables, **pipes)
        for command in commands
    ]
    try:
        outputs = [rank.communicate(timeout=240)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0] * len(ranks), "\n".join(outputs)
    return outputs


def run_scenarios(folder, size, suite, device, builds, script="rank.py"):
    commands = [[HERE / script, rank, size, folder / "store", suite, device, builds] for rank in range(size)]
    assert all(output.endswith("all passed\n") for output in run_ranks(commands))


@pytest.mark.parametrize(("backend", "size"), [("cpu", 2), thorough("cpu", 3), thorough("reference", 2)])
def test_on_a_cpu(tmp_path, builds, backend, size):
    run_scenarios(tmp_path, size, backend, "cpu", builds)


@pytest.mark.parametrize("size", [2, thorough(3)])
def test_the_kernels(tmp_path, builds, kernel_device, size):
    run_scenarios(tmp_path, size, "cuda", kernel_device, builds)


@pytest.mark.gpu
def test_nccl_with_one_rank(tmp_path, builds, kernel_device):
    (output,) = run_ranks(
        [[HERE / "rank.py", 0, 1, tmp_path / "store", "nccl", kernel_device, builds]], NCCL_SOCKET_IFNAME="lo"
    )
    assert "all passed" in output


def has_hopper():
    return torch.cuda.is_available() and not torch.version.hip and torch.cuda.get_device_capability() == (9, 0)


@pytest.mark.parametrize("size", [2, thorough(3)])
def test_the_lm_head_on_a_cpu(tmp_path, builds, size):
    run_scenarios(tmp_path, size, "chunked", "cpu", builds, "lm_head_rank.py")


@pytest.mark.parametrize("size", [2, thorough(3)])
def test_the_fused_lm_head(tmp_path, builds, size):
    if not (has_hopper() or COMPILER):
        pytest.skip("needs Hopper, or g++ for the emulator")
    run_scenarios(tmp_path, size, "fused", "cuda:0" if has_hopper() else "cpu", builds, "lm_head_rank.py")


@pytest.mark.gpu
def test_the_chunked_lm_head_on_a_gpu(tmp_path, builds, kernel_device):
    run_scenarios(tmp_path, 2, "chunked", kernel_device, builds, "lm_head_rank.py")


@pytest.mark.gpu
def test_the_lm_head_on_nccl_with_one_rank(tmp_path, builds, kernel_device):
    command = [HERE / "lm_head_rank.py", 0, 1, tmp_path / "store", "nccl", kernel_device, builds]
    (output,) = run_ranks([command], NCCL_SOCKET_IFNAME="lo")
    assert "all passed" in output


def test_apply_with_fsdp_and_ddp(tmp_path, builds):
    pytest.importorskip("transformers")
    run_scenarios(tmp_path, 2, "gloo", "cpu", builds, "apply_rank.py")


@pytest.mark.gpu
def test_apply_on_nccl_with_one_rank(tmp_path, builds, kernel_device):
    pytest.importorskip("transformers")
    command = [HERE / "apply_rank.py", 0, 1, tmp_path / "store", "nccl", kernel_device]
    (output,) = run_ranks([command], NCCL_SOCKET_IFNAME="lo")
    assert "all passed" in output


def test_dtensors(tmp_path):
    outputs = run_ranks([[HERE / "dtensor_rank.py", rank, tmp_path / "store"] for rank in range(2)])
    assert all(output.endswith("all passed\n") for output in outputs)


def test_the_example():
    example = HERE.parents[1] / "examples" / "sharded_vocabulary.py"
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    ]
    (output,) = run_ranks([[*torchrun, "--local-addr=127.0.0.1", example]])
    assert "equal to the unsharded" in output

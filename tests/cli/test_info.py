import re
import subprocess
import sys

import pytest
import torch

from softfuse import cli
from softfuse.core.errors import Unavailable
from softfuse.lab import info


def missing():
    raise Unavailable("the NVRTC compiler cannot be loaded")


def test_info_says_what_works_and_why_not(capsys):
    assert cli.main(["info"]) == 0
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert lines["cpu"].endswith("works")
    assert lines["reference"].startswith("works")
    if torch.cuda.is_available():
        assert lines["cuda:0"].endswith("works") == (torch.cuda.get_device_capability(0) >= (8, 0))
        assert lines["hopper"].endswith("works") == (torch.cuda.get_device_capability(0) == (9, 0))


@pytest.mark.parametrize(("cuda", "reason"), [(None, "a CPU build of torch"), ("13.0", "torch sees only the CPU")])
def test_an_install_without_a_gpu_or_its_compiler_reads_as_healthy(command, monkeypatch, cuda, reason):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(info.nvrtc, "version", missing)
    printed = command("info")
    assert printed.index("works") < printed.index("cuda optional") < printed.index(reason)
    assert not re.search("unavailable|cannot|broken|no CUDA|no GPU", printed)


def test_a_gpu_without_its_compiler_is_reported(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda gpu: "a card")
    monkeypatch.setattr(info, "trial", lambda *arguments, **options: "unavailable")
    monkeypatch.setattr(info.nvrtc, "version", missing)
    lines = dict(info.describe())
    assert (lines["compiler"], "cuda" in lines) == ("the NVRTC compiler cannot be loaded", False)


def test_a_trial_of_attention_runs_the_hopper_kernels(hopper_device):
    assert info.trial("cuda", hopper_device, of_attention=True) == "works"


def test_the_command_starts_without_the_plotting_library_or_the_triton_kernels(monkeypatch):
    monkeypatch.undo()  # Back to the folder that a relative PYTHONPATH starts from.
    code = "import sys, softfuse.cli; print([m for m in sys.modules if 'matplotlib' in m or 'ladder.triton' in m])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"

import subprocess
import sys

import torch

from softfuse import cli
from softfuse.lab import info


def test_info_says_what_works_and_why_not(capsys):
    assert cli.main(["info"]) == 0
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert lines["cpu"].endswith("works")
    assert lines["reference"].startswith("works")
    if torch.cuda.is_available():
        assert lines["cuda:0"].endswith("works") == (torch.cuda.get_device_capability(0) >= (8, 0))
        assert lines["hopper"].endswith("works") == (torch.cuda.get_device_capability(0) == (9, 0))
    else:
        assert lines["cuda"].startswith("unavailable: ")


def test_a_trial_of_attention_runs_the_hopper_kernels(hopper_device):
    assert info.trial("cuda", hopper_device, of_attention=True) == "works"


def test_the_command_starts_without_the_plotting_library_or_the_triton_kernels(monkeypatch):
    monkeypatch.undo()  # Back to the folder that a relative PYTHONPATH starts from.
    code = "import sys, softfuse.cli; print([m for m in sys.modules if 'matplotlib' in m or 'ladder.triton' in m])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"

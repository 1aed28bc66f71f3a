"""Reading Nsight Compute's output, from a stand-in that prints it in the same form."""

import os
import sys

import pytest
import torch

from softfuse.lab.ladder import RUNGS, counters
from softfuse.lab.ladder.runs import Counters

HEAD = [
    "==PROF== Connected to process 1",
    ",".join(f'"{name}"' for name in ("ID", "Kernel Name", *counters.METRICS)),
    '"","","byte","byte","sector"',
]
MARKER = '"0","cuda::spin_kernel(long)","2,816","0","0"'
KERNEL = '"1","void reduce<512, 1>(int)","4,000,000","1,000","100"'


@pytest.fixture
def ncu(tmp_path, monkeypatch):
    def install(lines, status=0):
        script = tmp_path / "ncu"
        script.write_text(
            f"#!{sys.executable}\nimport sys\nwords = sys.argv\n"
            "assert words[words.index('--clock-control') + 1] == 'none'\n"
            f"open(words[words.index('--log-file') + 1], 'w').write({os.linesep.join(lines)!r})\nsys.exit({status})\n"
        )
        script.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    return install


def test_kernels_are_summed_by_rung_and_a_rung_that_refuses_the_width_is_left_out(ncu):
    ncu([*HEAD, MARKER, *[KERNEL] * 5, *[MARKER, KERNEL] * 7])
    (found,) = counters.measure([(4, 50257)], torch.device("cuda")).values()
    assert list(found) == [rung.name for rung in RUNGS if rung.name != "triton_row_on_chip"]
    assert found["unfused_chain"] == Counters(20_000_000, 5000, 16_000)
    assert found["library"] == Counters(4_000_000, 1000, 3200)


@pytest.mark.parametrize(
    ("lines", "status", "complaint"),
    [
        (["==ERROR== ERR_NVGPUCTRPERM"], 0, "ERR_NVGPUCTRPERM"),
        ([], 9, "exit status 9"),
        ([*HEAD, MARKER, KERNEL], 0, "saw 1 of 9"),
        ([*HEAD, MARKER, KERNEL.replace("100", "n/a")], 0, "no count"),
    ],
)
def test_a_profile_that_failed(ncu, lines, status, complaint):
    ncu(lines, status)
    with pytest.raises(RuntimeError, match=complaint):
        counters.measure([(4, 128)], torch.device("cuda"))

"""The emulator is only worth having if it catches bugs, so these tests plant some."""

import pytest
import torch
from support import assert_right, forced, logits

import softfuse
from emulator import Fault

# Each bug is (schedule, header, text to replace, its replacement, pattern of the expected failure).
BUGS = {
    "no block barrier": ("block", "rows/teams.cuh", "sync_block();", "", "relative error"),
    "no wait for the cluster": (
        "cluster",
        "rows/teams.cuh",
        "if (round == 0) cluster_wait();",
        "",
        "before it was set up",
    ),
    "no wait for messages": ("cluster", "rows/teams.cuh", "barrier_wait_for_peers(mailbox.full[round]);", "", "exited"),
    "a wait at too narrow a scope": (
        "cluster",
        "rows/teams.cuh",
        "barrier_wait_for_peers(",
        "barrier_wait(",
        "CTA scope",
    ),
    "a lost message": ("cluster", "rows/teams.cuh", "if (to < CLUSTER)", "if (to < CLUSTER - 1)", "deadlock"),
    "no wait for a copy": ("shared", "rows/holders.cuh", "if (!arrived)", "if (false)", "exited"),
    "a read past the row": ("warp", "rows/memory.cuh", "kept - body : 0", "kept - body + 1 : 0", "outside the"),
    "no head": ("warp", "rows/memory.cuh", "head = HEAD ?", "head = false ?", "misaligned"),
    "no wait for earlier kernels": ("warp", "rows/memory.cuh", "wait_for_earlier_kernels();", "", "earlier kernels"),
    "no wait for the staging buffer": ("scalar", "rows/dense.cuh", "finish_copies(), ", "", "relative error"),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(emulate, bug):
    label, header, old, new, complaint = BUGS[bug]
    emulate(edit={header: (old, new)})
    with forced(label, torch.device("cpu")) as width:
        x = logits(5, width)
        with pytest.raises((Fault, AssertionError), match=complaint):
            assert_right("softmax", softfuse.softmax(x), x)

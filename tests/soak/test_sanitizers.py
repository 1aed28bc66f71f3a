"""compute-sanitizer's memcheck and racecheck, on every family of kernels."""

import contextlib
import os
import re
import shutil

import pytest
from soak.catalogue import GROUPS, labels_of
from soak.children import started

from softfuse.cuda.lm_head.source import LONE_KERNELS, PRODUCTS

pytestmark = [pytest.mark.soak, pytest.mark.gpu]
SANITIZER = shutil.which("compute-sanitizer", path=os.pathsep.join([*os.get_exec_path(), "/usr/local/cuda/bin"]))
WATCHED = "softfuse"
FLAGS = ("--error-exitcode", "1", "--report-api-errors", "no", "--kernel-name", f"kns={WATCHED}")
SUMMARIES = {"memcheck": "ERROR SUMMARY: 0 errors", "racecheck": "RACECHECK SUMMARY: 0 hazards"}


def with_backward(*names):
    return {f"{name}{suffix}" for name in names for suffix in ("", "_backward")}


FAMILIES = {
    "rows": with_backward("softmax", "log_softmax", "logsumexp", "rms_softmax"),
    "logits": with_backward("softmax", "log_softmax", "cross_entropy", "token_logprobs") | {"sample", "mean_loss"},
    "serving": {"sample", "sampling_probs", "top_logprobs"},
    "distilling": with_backward("divergence") | {"divergence_teacher_backward"},
    "prefill": {"attention", "attention_queries", "attention_keys"},
    "decode": {"attention", "mask_spans", "decode", "decode_merge", "merge_attention"},
    "hopper": {f"attention_{name}" for name in ("reset", "plan", "merge", "forward", "dq", "dkv", "dk", "dv")},
    "head": {
        f"head_{name}" for name in ("gather", "merge", "results", "finish_slopes", "scatter", *LONE_KERNELS, *PRODUCTS)
    },
}


def family(kernel):
    return re.sub(r"^softfuse_|_(warp|block|cluster|split|column)(_\d+)?$", "", kernel)


@pytest.mark.skipif(not SANITIZER, reason="needs compute-sanitizer")
@pytest.mark.parametrize("group", GROUPS)
def test_no_bad_access_and_no_race(tmp_path, group):
    labels = labels_of(group)
    with contextlib.ExitStack() as stack:
        children = {}
        # The two tools take the calls in opposite orders, so each finds half of its kernels compiled by the other.
        for tool, order in zip(SUMMARIES, (labels, labels[::-1]), strict=True):
            under, log = (SANITIZER, "--tool", tool, *FLAGS), tmp_path / f"{tool}.log"
            # With torch's caching allocator, an access past one tensor would land in another and go unnoticed.
            child = started(log, "once", "cuda", *order, under=under, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
            children[tool] = stack.enter_context(child)
        for child in children.values():
            child.wait_until(lambda child=child: child.process.poll() is not None)
            print(child.output)
    for tool, child in children.items():
        found = child.finish()
        assert SUMMARIES[tool] in child.output
        assert set(found["digests"]) == set(labels)
        assert all(WATCHED in kernel for kernel in found["kernels"])
        assert set(map(family, found["kernels"])) >= FAMILIES[group]

"""Bugs planted in the tensor-core kernels, which the emulator has to catch."""

from dataclasses import replace

import pytest
import torch
from support.attention import assert_attends, inputs

import softfuse
from emulator import HOPPER, Fault

FORWARD, BACKWARD, PIPELINE = (f"attention/{name}.cuh" for name in ("forward", "backward", "pipeline"))
PRODUCERS = "attention/producers.cuh"
TILE, RING, STAGING = (f"hopper/{name}.cuh" for name in ("tile", "ring", "staging"))
WRONG = "norm_error"

# Each bug is (header, text to replace, its replacement, pattern of the expected failure).
BUGS = {
    "a descriptor without the swizzle": (TILE, "1ull << 62 |", "", "128-byte swizzle"),
    "a descriptor with the wrong stride": (TILE, "u64(SWIZZLE_BYTES / 16)", "u64(0)", WRONG),
    "a descriptor with the wrong panel": (TILE, "descriptor(PANEL_BYTES,", "descriptor(0,", WRONG),
    "a descriptor with the wrong slice": (TILE, "* 2 * CHUNK_BYTES)", "* CHUNK_BYTES)", WRONG),
    "an address without the swizzle": (TILE, " ^ row % SWIZZLE_ROWS", "", WRONG),
    "no wait for the keys": (FORWARD, "shared().qk_ring.wait_until_full(use);", "", "yet to deliver"),
    # Under about one seed in ten, this bug ends in a deadlock instead, because the producer misses a phase.
    "no wait for the queries": (PIPELINE, "shared().own_ring.wait_until_full(own_use);", "", "yet to deliver"),
    "no wait for the scores": (
        FORWARD,
        "wait_for_products<FOLLOWS>",
        "wait_for_products<2>",
        "its wgmma's wait|in use",
    ),
    "no wait for dP": (BACKWARD, "wait_for_products<LATER>(ds);", "", "its wgmma's wait|in use"),
    "no wait for a store": (STAGING, "tma_wait_read<PANELS - BATCH>();", "", "in use"),
    "no wait before the exit": (STAGING, "tma_wait_read<0>();", "", "exited while TMA"),
    "a stage refilled too early": (PRODUCERS, "    ring.wait_until_empty(n);", "", "in use|more arrivals"),
    "a stage released too early": (
        FORWARD,
        "wait_for_products<0>(registers.output, registers.weights);\n    shared().vo_ring.release(use);",
        "shared().vo_ring.release(use);\n    wait_for_products<0>(registers.output, registers.weights);",
        "in use",
    ),
    "a stage never released": (FORWARD, "shared().qk_ring.release(use);", "", "deadlock"),
    "a phase that never flips": (
        RING,
        "return n / STAGES % 2;",
        "return 0;",
        "deadlock|yet to deliver|in use|arrivals",
    ),
    "too many bytes expected": (PRODUCERS, "expect(n, Rows::BYTES", "expect(n, 2 * Rows::BYTES", "deadlock"),
    "no proxy fence": (STAGING, "fence_async_proxy();", "", "no proxy fence"),
    "no wgmma fence": (BACKWARD, "wgmma_fence();", "", "no fence"),
    "no wait for earlier kernels": (PIPELINE, "wait_for_earlier_kernels();", "", "earlier kernels"),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(emulate, bug):
    header, old, new, complaint = BUGS[bug]
    emulate(replace(HOPPER, multiprocessors=1), edit={header: (old, new)})
    with softfuse.use_backend("cuda"), pytest.raises(AssertionError) as caught:
        assert_attends(*inputs("cpu", 300, 500, 128, torch.bfloat16), backward=header == BACKWARD)
    if complaint == WRONG:
        assert WRONG in str(caught.traceback[-1].statement)
    else:
        caught.match(complaint)


def test_a_race_ends_alike_whatever_was_emulated_before(emulate):
    header, old, new, complaint = BUGS["no wait for the scores"]
    operands = inputs("cpu", 300, 500, 128, torch.bfloat16)

    def fault():
        with softfuse.use_backend("cuda"), pytest.raises(Fault, match=complaint) as caught:
            softfuse.attention(*operands)
        return str(caught.value)

    def faults_of_a_new_emulator():
        emulate(replace(HOPPER, multiprocessors=1), edit={header: (old, new)})
        return [fault() for _ in range(40)]

    first = faults_of_a_new_emulator()
    assert len(set(first)) > 1, "the launches of one emulator should differ in their order"
    assert faults_of_a_new_emulator() == first

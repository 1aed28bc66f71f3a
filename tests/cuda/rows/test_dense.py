"""Contiguous rows: short ones are staged through shared memory, and a block prefetches rows for later blocks."""

from dataclasses import replace
from importlib import import_module
from typing import get_args

import pytest
import torch
from emulator import AMPERE, HOPPER
from support import (
    INF,
    NAN,
    as_in_a_large_batch,
    assert_matches,
    assert_right,
    assert_right_gradient,
    bits,
    exact_logprobs,
    exact_loss,
    exact_masked,
    logits,
    short,
    thorough,
)

import softfuse
from softfuse.cuda.rows.plan import Access
from softfuse.lab import accuracy
from softfuse.lab.jobs import Job

SHORT = [(torch.bfloat16, 21), (torch.bfloat16, 129), (torch.float32, 50), thorough(torch.float16, 2)]


@pytest.fixture(autouse=True)
def _many_rows():
    with as_in_a_large_batch():
        yield


def accesses(function, *args, **options):
    return [how for _, how in softfuse.explain(function, *args, **options).plan.kernel.operands]


@pytest.mark.parametrize(("dtype", "width"), SHORT, ids=short)
def test_short_rows_at_any_two_alignments_and_nothing_written_around_out(device, dtype, width):
    for rows, start, out_start in ((1, 0, 7), (1, 3, 0), (129, 1, 1), (257, 5, 2), (256, 0, 0)):
        x = logits(rows * width + start, dtype=dtype, device=device)[start:].view(rows, width)
        canvas = torch.full((rows * width + 32,), 7.0, dtype=dtype, device=device)
        out = canvas[16 + out_start :][: rows * width].view(rows, width)
        assert accesses("softmax", x) == ["staged", "staged"]
        assert_right("softmax", softfuse.softmax(x, out=out), x)
        assert torch.equal(bits(out), bits(softfuse.softmax(x, out=x)))
        out.fill_(7.0)
        assert (canvas == 7).all()


@pytest.mark.parametrize(("dtype", "width"), SHORT, ids=short)
def test_a_short_row_has_the_same_bits_staged_or_not(device, dtype, width):
    padded = logits(70, width + 3, dtype=dtype, device=device)[:, :width]
    padded[5, -1], padded[6, 0], padded[7] = NAN, INF, -INF
    assert accesses("softmax", padded) == ["aligned", "staged"]
    together = softfuse.softmax(padded.contiguous())
    assert_right("softmax", together, padded)
    assert torch.equal(bits(together), bits(softfuse.softmax(padded)))
    assert torch.equal(bits(together[69]), bits(softfuse.softmax(padded[69].clone())))


def test_explain_describes_every_kind_of_access(device):
    assert "reads vectors, through shared memory" in str(softfuse.explain("softmax", logits(9, 21, device=device)))
    assert set(import_module("softfuse.ops.explain")._ACCESS) == set(get_args(Access))


def test_short_rows_with_gradients_tokens_and_masks(device):
    x = logits(2, 77, 77, dtype=torch.bfloat16, device=device)
    assert_right_gradient("log_softmax", x, dtype=torch.float32)
    tokens = torch.randint(77, (154,), device=device)
    assert_matches(softfuse.token_logprobs, exact_logprobs, x.flatten(0, 1), tokens)
    assert_matches(softfuse.cross_entropy, exact_loss, x.flatten(0, 1), tokens.where(tokens > 9, -100))
    masking = {"mask": torch.rand(x.shape, device=device) > 0.2, "is_causal": True}
    assert accesses("softmax", x, **masking) == ["staged"] * 3
    poisoned = x.masked_fill(torch.ones_like(masking["mask"]).triu(1), NAN)
    assert (
        accuracy.error("softmax", softfuse.softmax(poisoned, **masking), exact_masked("softmax", x, **masking)) < 2**-7
    )


def test_short_rows_are_read_once_and_written_once_in_vectors(emulate):
    traffic, x = emulate().traffic, logits(1000, 21, dtype=torch.bfloat16)
    softfuse.softmax(x)
    assert traffic["loaded"] == traffic["stored"] == traffic["vector_loaded"] == traffic["vector_stored"] == x.nbytes


@pytest.mark.parametrize("shape", [(20000, 21), (3000, 128), (70, 20001)])
def test_blocks_prefetch_the_rest_of_the_input_once(emulate, shape):
    """The emulator refuses a prefetch that leaves the tensor."""
    traffic = emulate(replace(HOPPER, l2_bytes=2**18)).traffic
    x = logits(shape[0] * shape[1] + 8, dtype=torch.bfloat16)[8:].view(shape)
    assert_right("softmax", softfuse.softmax(x), x)
    rest = x.nbytes - 2 * softfuse.explain("softmax", x).plan.kernel.read_ahead.reach
    assert 0.98 * rest < traffic["prefetched"] <= rest < x.nbytes
    traffic.clear()
    softfuse.softmax(x[: len(x) // 20])
    assert traffic["prefetched"] == 0 < traffic["loaded"]


def test_the_prefetch_distance_follows_the_l2_cache():
    def reach(device, name="softmax"):
        return Job(name, torch.bfloat16, (8, 131072), 1).plan(device).kernel.read_ahead.reach

    assert reach(HOPPER) * 2 == 6.25 * 2**20
    assert reach(replace(HOPPER, l2_bytes=2**27)) * 2 == 7 * 2**20
    assert 0 < reach(replace(HOPPER, l2_bytes=6 * 2**20)) * 2 < 2**20
    assert reach(replace(HOPPER, bytes_per_second=3.35e12)) == 0
    assert reach(AMPERE) == reach(HOPPER, "logsumexp") == 0

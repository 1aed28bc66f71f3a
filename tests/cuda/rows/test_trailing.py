"""Trailing launches, in which the blocks that write a split row follow the blocks that reduce it."""

import contextlib

import pytest
import torch
from emulator import AMPERE, HOPPER
from support import (
    INF,
    NAN,
    assert_right,
    assert_right_gradient,
    bits,
    exact_masked,
    logits,
    retuned,
    short,
    thorough,
    tolerance,
)

import softfuse
from softfuse.cuda.rows.schedule import Schedule
from softfuse.dispatch.settings import use_schedule
from softfuse.lab import accuracy
from softfuse.lab.jobs import Job

TILED = Schedule(64, 2, split=True)


@contextlib.contextmanager
def trailing_by(blocks):
    """Makes the writers trail by `blocks` blocks.

    At a distance of 1, many writers on a GPU start before their row's state is ready. The emulator shuffles its blocks,
    so there many do at any distance.
    """
    with use_schedule(TILED), retuned("trail", lambda *_: blocks):
        yield


@pytest.mark.parametrize(
    ("name", "dtype"), [("softmax", torch.bfloat16), thorough("log_softmax", torch.float32)], ids=short
)
def test_the_bits_are_those_of_two_launches_even_in_place(device, name, dtype):
    function = getattr(softfuse, name)
    for rows, width in ((1, 3), (1, 5001), (41, 2501), (300 if device.type == "cuda" else 5, 9001)):
        x = logits(rows, width, dtype=dtype, device=device)
        x[1:2, -1], x[2:3, 0], x[3:4], x[4:5, 1:] = NAN, INF, -INF, -INF
        with trailing_by(0):
            assert len(softfuse.explain(name, x).plan.grids) == 2
            expected = function(x)
        assert_right(name, expected, x)
        for blocks in (1, 1000) if device.type == "cuda" else (1,):
            with trailing_by(blocks):
                assert len(softfuse.explain(name, x).plan.grids) == 3
                assert torch.equal(bits(function(x)), bits(expected))
                copy = x.clone()
                assert torch.equal(bits(function(copy, out=copy)), bits(expected))


def test_gradients_and_masked_entries(device):
    x = logits(24, 2500, device=device)
    lengths = torch.randint(2501, (24,), device=device)
    lengths[:2] = torch.tensor([0, 2500])
    with trailing_by(1):
        assert_right_gradient("softmax", x)
        result = softfuse.softmax(x, lengths=lengths, out=torch.full_like(x, NAN))
    assert accuracy.error("softmax", result, exact_masked("softmax", x, lengths=lengths)) <= tolerance(x.dtype)


def test_some_writers_are_in_time_and_the_last_launch_writes_only_the_rest(emulate):
    traffic, x = emulate().traffic, logits(41, 3 * 1024, dtype=torch.bfloat16)
    with trailing_by(1):
        softfuse.softmax(x)
    parts, part_bytes, states = 41 * 3, 2048, 3 * 8
    assert traffic["stored"] == x.nbytes + parts * 3 * 8  # Each part's state twice, and its unwritten flag.
    always = 2 * x.nbytes + parts * (states + TILED.lanes * 8)
    left, unexplained = divmod(traffic["loaded"] - always, part_bytes + states)
    assert unexplained == 0 < left < parts


def test_only_a_batch_that_outgrows_the_cache_trails():
    def kernel(rows, width, device=HOPPER, name="softmax"):
        return Job(name, torch.bfloat16, (rows, width), 1).plan(device).kernel

    assert kernel(32, 2**22).trail > 0 == kernel(1, 2**22).trail
    assert kernel(32, 2**22).schedule == kernel(1, 2**22).schedule
    assert (
        kernel(32, 2**24).trail == kernel(32, 2**22, AMPERE).trail == kernel(32, 2**22, name="rms_softmax").trail == 0
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=short)
def test_a_tuned_batch_has_the_bits_of_its_rows_alone(device, dtype):
    x = logits(24, 2**21, dtype=dtype, device=device)
    if not softfuse.explain("softmax", x).plan.kernel.trail:
        pytest.skip("this GPU's L2 cache is too small")
    alone = torch.stack([softfuse.softmax(row) for row in x])
    assert_right("softmax", alone, x)
    graph, copy = torch.cuda.CUDAGraph(), x.clone()
    with torch.cuda.graph(graph):
        softfuse.softmax(copy, out=copy)
    for _ in range(20):
        # The same scratch memory held other rows' states a moment ago.
        copy.copy_(x.flip(0))
        graph.replay()
        copy.copy_(x)
        graph.replay()
        assert torch.equal(bits(copy), bits(alone))
        assert torch.equal(bits(softfuse.softmax(x.flip(0))), bits(alone.flip(0)))

"""A small batch of short rows has more lanes for each, and the same bits."""

import pytest
import torch
from emulator import HOPPER
from support import INF, NAN, THOROUGH, as_in_a_large_batch, assert_right, bits, logits, short, thorough

import softfuse
from softfuse.lab.jobs import Job


def assert_same_bits(name, x, **options):
    """Returns the result, and whether the two plans differed."""

    def run():
        return getattr(softfuse, name)(x, **options), softfuse.explain(name, x, **options).plan.kernel.schedule

    few, spread = run()
    with as_in_a_large_batch():
        many, packed = run()
    assert torch.equal(bits(few), bits(many)), f"{spread} and {packed} differ at {tuple(x.shape)}"
    return few, spread != packed


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("softmax", torch.float32), thorough("softmax", torch.bfloat16), thorough("log_softmax", torch.float16)],
    ids=short,
)
def test_widths_at_every_phase(device, name, dtype):
    differed = 0
    for width in range(1, 300) if device.type == "cuda" or THOROUGH else (3, 9, 33, 47, 71):
        x = logits(13, width, dtype=dtype, device=device)
        x[0, -1], x[1, 0], x[2], x[3, 1:] = NAN, INF, -INF, -INF
        result, spread = assert_same_bits(name, x)
        assert_right(name, result, x)
        differed += spread
    assert differed >= 5


@pytest.mark.parametrize("width", [thorough(77), thorough(128), 197])
def test_vectors_edges_and_dropped_entries(device, width):
    x = logits(2, 40, width, dtype=torch.bfloat16, device=device)
    drops = {"mask": torch.rand(x.shape, device=device) > 0.2, "is_causal": True, "align": "bottom_right"}
    assert assert_same_bits("softmax", x, scale=0.3, **drops)[1]
    assert assert_same_bits("softmax", logits(400, width, dtype=torch.float16, device=device))[1]


def test_the_edge_joins_the_sum_at_the_same_places(device):
    """A float32 result shows what 16 bits would round away."""
    x, lengths = logits(400, 103, dtype=torch.bfloat16, device=device), torch.randint(60, 104, (400,), device=device)
    assert assert_same_bits("softmax", x, dtype=torch.float32, lengths=lengths)[1]


def test_lanes_are_added_only_while_the_gpu_has_threads_to_spare():
    def lanes(rows, name="softmax"):
        return Job(name, torch.bfloat16, (rows, 33), 1).plan(HOPPER).kernel.schedule.lanes

    assert [lanes(rows) for rows in (1, 4096, 8192, 10**6)] == [32, 32, 1, 1]
    assert lanes(1, "softmax_backward") == lanes(1, "rms_softmax") == 1

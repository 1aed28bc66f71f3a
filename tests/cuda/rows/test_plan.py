"""Planning is a pure function, so it is tested here for GPUs that need not be present."""

import random

import pytest
import torch
from emulator import AMPERE, HOPPER
from support import DTYPES, short

from softfuse.core.errors import Unsupported
from softfuse.core.layout import View, lay_out
from softfuse.core.operations import OPERATIONS
from softfuse.cuda.rows.schedule import Device, Schedule
from softfuse.lab.bench.suites import WIDTHS
from softfuse.lab.jobs import Job

DEVICES = [
    HOPPER,
    AMPERE,
    Device("little shared memory", (12, 0), 101_376, 8),
    Device("clusters refused", (9, 0), 232_448, 1),
]
VARIED = [
    "softmax+causal+bool",
    "softmax+additive",
    "softmax_backward+bool",
    "log_softmax_backward+softcap+additive",
    "cross_entropy+smooth+weight",
    "cross_entropy_backward+smooth+weight",
]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=short)
def test_widths_1_to_5000_share_a_few_dozen_kernels(dtype):
    assert len({Job("softmax", dtype, (width, 64), 0).plan(HOPPER).kernel for width in range(1, 5001)}) <= 48
    batches = [
        {Job("softmax", dtype, (rows, width), 1).plan(HOPPER).kernel for width in range(1, 5001)}
        for rows in (3, 1000, 100_000, 10**7)
    ]
    assert max(map(len, batches)) <= 48
    assert len(set().union(*batches)) <= 72


@pytest.mark.parametrize("device", DEVICES, ids=lambda device: device.name)
def test_every_row_has_a_plan_that_covers_it(device):
    chance = random.Random(0)
    for _ in range(3000):
        width, rows = int(2 ** chance.uniform(0, 26)), int(2 ** chance.uniform(0, 8))
        shape, dim = chance.choice([((rows, width), 1), ((width, rows), 0)])
        plan = Job(chance.choice([*OPERATIONS, *VARIED[1 - dim :]]), chance.choice(DTYPES), shape, dim).plan(device)
        assert (plan.share * plan.parts + 1) * plan.kernel.chunk > width
        assert plan.kernel.schedule.cluster <= device.max_cluster
        assert plan.shared_bytes < device.shared_bytes


@pytest.mark.parametrize("name", [name for name in OPERATIONS if name != "mean_loss"])
def test_a_hopper_reads_every_vocabulary_once_whatever_the_batch(name):
    for dtype in DTYPES:
        for width in WIDTHS:
            plans = [Job(name, dtype, (rows, width), 1).plan(HOPPER) for rows in (1, 7, 10**6)]
            # Sampling cuts every row in the same places, so a batch of odd-width rows is realigned, unlike one row.
            kernels = {plan.kernel.schedule if OPERATIONS[name].samples else plan.kernel for plan in plans}
            spreads = not OPERATIONS[name].rounds and plans[-1].kernel.schedule.lanes < 128
            assert len(kernels) == 1 + (plans[0].kernel.compact or spreads)  # The next test covers these two.
            assert (plans[0].passes, plans[0].scratch_bytes) == (1, 0)


@pytest.mark.parametrize("name", [name for name in OPERATIONS if name != "mean_loss"])
def test_the_batch_changes_a_schedule_only_where_no_sum_depends_on_the_lanes(name):
    """Where the schedule does change, test_few_rows.py checks that the bits do not."""
    for dtype in DTYPES:
        for width in (*range(1, 40), 64, 77, 128, 197, 512, 1024, 2048):
            kernels = [Job(name, dtype, (rows, width), 1).plan(HOPPER).kernel for rows in (2, 1000, 10**7)]
            free = not OPERATIONS[name].rounds or all(kernel.tree_sums for kernel in kernels)
            assert free or len({kernel.schedule for kernel in kernels}) == 1
            assert len({(kernel.tree_sums, kernel.chunk, kernel.head) for kernel in kernels}) == 1


@pytest.mark.parametrize("name", ["logsumexp", "cross_entropy", "token_logprobs"])
def test_a_huge_row_with_nothing_to_write_is_split_and_read_once(name):
    plan = Job(name, torch.bfloat16, (128, 2**20), 1).plan(HOPPER)
    assert (plan.kernel.schedule.kind, plan.passes) == ("split", 1)


def test_batch_dims_merge_only_where_every_operand_allows():
    whole, cut = View(torch.float32, (600, 100, 1)), View(torch.float32, (700, 100, 1))
    assert lay_out(OPERATIONS["softmax"], (4, 6, 100), 2, [whole, whole]).batch == (24,)
    assert lay_out(OPERATIONS["softmax"], (4, 6, 100), 2, [whole, cut]).batch == (6, 4)


@pytest.mark.parametrize(
    ("schedule", "device", "shape", "complaint"),
    [
        (Schedule(32, 2), HOPPER, (2, 260), "does not fit"),
        (Schedule(256, 4, hold="shared"), HOPPER, (2, 60_000), "does not fit"),
        (Schedule(32, 2, cluster=2), AMPERE, (2, 8), "no clusters"),
        (Schedule(32, 2, hold="shared"), AMPERE, (2, 8), "no bulk copy"),
        (Schedule(64, 1), HOPPER, (2**31, 8), "blocks"),
    ],
)
def test_what_cannot_run_is_refused(schedule, device, shape, complaint):
    with pytest.raises(Unsupported, match=complaint):
        Job("softmax", torch.float32, shape, 1).plan(device, schedule)


@pytest.mark.parametrize("fields", [(0, 1), (24, 1), (2048, 1), (16, 1, 2), (64, 1, 1, "shared", True)])
def test_malformed_schedules_are_refused(fields):
    with pytest.raises(ValueError, match="breaks the rule"):
        Schedule(*fields)


def test_a_cluster_of_16_small_blocks_is_used_only_if_few_threads_idle():
    def shape(dtype, width):
        schedule = Job("softmax", dtype, (64, width), 1).plan(HOPPER).kernel.schedule
        return schedule.cluster, schedule.chunks

    assert shape(torch.bfloat16, 128256) == (16, 4)
    assert shape(torch.float32, 50257) == shape(torch.bfloat16, 100352) == (8, 7)

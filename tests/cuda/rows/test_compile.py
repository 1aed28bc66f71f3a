"""The row kernels through the real compiler, which needs no GPU."""

import math

import pytest
import torch
from emulator import HOPPER
from support import CARDS, DTYPES, SCHEDULES, THOROUGH, TUNED_COMPILER, assert_compiles_cleanly

from softfuse.core.call import SAMPLERS, Call
from softfuse.core.layout import lay_out_call
from softfuse.core.operations import OPERATIONS
from softfuse.cuda.rows import plan as planning
from softfuse.cuda.rows.source import source
from softfuse.cuda.runtime import nvrtc
from softfuse.lab.bench import cases, suites
from softfuse.lab.jobs import Job

pytest.importorskip("cuda.bindings", reason="NVRTC is not offered on this platform")

FAMILIES = [
    *(name for name in OPERATIONS if name != "mean_loss"),
    *("softmax+causal", "softmax+bool", "log_softmax+additive+softcap", "softmax_backward+bool+softcap"),
    *("cross_entropy+smooth+weight", "cross_entropy_backward+smooth+softcap", "sample+filters"),
    *("sample+adjusts", "sampling_probs+adjusts", "divergence+mixture+softcap", "divergence_backward+mixture"),
]
# A shape and a dim for each way in which the planner lays out a row: from staged single values to a split column.
SHAPES = [
    *(((4096, width), 1) for width in (33, 256, 4096, 50257, 131072, 262144)),
    ((64, 2**21 + 1), 1),
    ((4096, 4096), 0),
    ((2**18, 64), 0),
]


def assert_plan_compiles(plan, architecture, may_spill=0):
    text, kernels = source(plan.kernel), len(plan.kernel.launches)
    assert_compiles_cleanly(text, architecture, kernels, plan.shared_bytes, may_spill)


def distinct_plans(jobs, architecture):
    """For each kernel, the plan that takes the most shared memory."""
    plans = [job.plan(CARDS[architecture]) for job in jobs]
    return list({plan.kernel: plan for plan in sorted(plans, key=lambda plan: plan.shared_bytes)}.values())


@pytest.mark.parametrize("width", [33, 77, 250, 1001])
def test_short_causal_rows_do_not_spill(width):
    assert_plan_compiles(Job("softmax+causal", torch.float16, (10000, width), 1).plan(HOPPER), "sm_90")


@pytest.mark.parametrize("rows", [32, 10**6])
@pytest.mark.parametrize("name", ["cross_entropy", "cross_entropy_backward", "log_softmax", "softmax_backward"])
def test_few_classes_do_not_spill(name, rows):
    assert_plan_compiles(Job(name, torch.bfloat16, (rows, 33), 1).plan(HOPPER), "sm_90")


@pytest.mark.parametrize("architecture", [name for name, card in CARDS.items() if card.has_bulk_copy])
def test_trailing_writers_do_not_spill(architecture):
    plan = Job("softmax", torch.float16, (128, 2**21 + 1), 1).plan(CARDS[architecture])
    assert plan.kernel.trail
    assert_plan_compiles(plan, architecture)


@pytest.mark.parametrize(
    "operation",
    [*cases.ROW_OPERATIONS, *cases.FUSED, "sample", "top_p", cases.PENALISED, "sampling_probs", "top_5_logprobs"],
)
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_100"])
def test_no_benchmarked_plan_spills(architecture, operation):
    jobs = [job for case in suites.by_name(cases.GPU_VALUES)["all"] if case.operation == operation for job in case.jobs]
    assert jobs
    for plan in distinct_plans(jobs, architecture)[:: 1 if THOROUGH else 4 if architecture == "sm_90" else 11]:
        # The sampler's search just fits its registers, and NVRTC 13.2 spills up to seven of them.
        is_tight = plan.kernel.operation.samples and nvrtc.version() != TUNED_COMPILER
        assert_plan_compiles(plan, architecture, may_spill=32 if is_tight else 0)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("architecture", CARDS)
def test_every_family_compiles_for_every_architecture(architecture, family):
    """A normal run compiles one shape and dtype, which vary with the family and the card. A thorough run compiles all.

    Spills are allowed, as most of these plans have not been tuned on their card.
    """
    shapes = [(shape, dim) for shape, dim in SHAPES if dim == 1 or not family.startswith(SAMPLERS)]
    jobs = [Job(family, DTYPES[n % len(DTYPES)], *each) for n, each in enumerate(shapes, FAMILIES.index(family))]
    chosen = (FAMILIES.index(family) + 2 * list(CARDS).index(architecture)) % len(jobs)
    for plan in distinct_plans(jobs if THOROUGH else [jobs[chosen]], architecture):
        assert_plan_compiles(plan, architecture, may_spill=math.inf)


@pytest.mark.parametrize("architecture", CARDS)
def test_the_mean_of_a_loss_compiles(architecture):
    for rows in (256, 4096, 10**6):
        losses, weights, *_ = torch.empty(rows, 6, device="meta").unbind(1)
        operands = {"input": losses, "weights": weights, "output": torch.empty(2, device="meta")}
        operation, layout = lay_out_call(Call("mean_loss", 0, torch.float32), operands)
        assert_plan_compiles(planning.plan(operation, layout, CARDS[architecture]), architecture)


@pytest.mark.parametrize(
    ("architecture", "label"),
    [
        (architecture, label)
        for architecture, card in CARDS.items()
        for label, (schedule, _) in SCHEDULES.items()
        if schedule.cluster <= card.max_cluster and (card.has_bulk_copy or not schedule.uses_shared)
    ],
)
def test_every_schedule_compiles_in_float16(architecture, label):
    schedule, width = SCHEDULES[label]
    shape, dim = ((width, 38), 0) if schedule.columns > 1 else ((38, width), 1)
    assert_plan_compiles(Job("softmax", torch.float16, shape, dim).plan(CARDS[architecture], schedule), architecture)


@pytest.mark.parametrize(
    ("architecture", "name", "kib"),
    [
        *((architecture, "softmax", 128) for architecture in ("sm_80", "sm_89")),
        *((architecture, name, 3472) for architecture in ("sm_90", "sm_100") for name in ("softmax", "sample")),
        ("sm_120", "softmax", 1024),
        ("sm_120", "sample", 712),
    ],
)
def test_the_longest_row_that_is_read_once_is_the_documented_one(architecture, name, kib):
    longest, longer = (Job(name, torch.float32, (64, 256 * k), 1).plan(CARDS[architecture]) for k in (kib, kib + 1))
    assert (longest.passes, longer.passes) == (1, 2)
    assert_plan_compiles(longest, architecture)

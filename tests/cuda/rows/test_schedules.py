"""Every operation on every schedule, through the public functions."""

import itertools

import pytest
import torch
from support import (
    DTYPES,
    INF,
    NAMES,
    NAN,
    SCHEDULES,
    assert_right,
    assert_right_gradient,
    bits,
    forced,
    logits,
    rows_for,
    short,
)

import softfuse

# Each schedule and each operation meets each dtype, without compiling the whole product.
COMBINATIONS = [
    (label, name, DTYPES[(i + j) % 3])
    for (i, label), (j, name) in itertools.product(enumerate(SCHEDULES), enumerate(NAMES))
]
VECTOR_SCHEDULES = [label for label, (schedule, _) in SCHEDULES.items() if schedule.vector and schedule.columns == 1]


@pytest.mark.parametrize(("label", "name", "dtype"), COMBINATIONS, ids=short)
def test_result_and_gradient(device, launches, label, name, dtype):
    with forced(label, device) as width:
        for rows, narrower in ((38 if width < 1000 else 9, width), (3, width // 3 | 1), (2, 3)):
            # A row of three is scaled down: if one value took all the weight, its gradient would cancel to zero.
            assert_right_gradient(name, rows_for(label, rows, narrower, dtype, device).mul_(0.25 if rows == 2 else 1))
    assert launches == [name, f"{name}_backward"] * 3


@pytest.mark.parametrize(("label", "name", "dtype"), COMBINATIONS, ids=short)
def test_special_values_stay_in_their_row(device, label, name, dtype):
    with forced(label, device) as width:
        places = (0, width // 2, width - 1)
        x = rows_for(label, 15, width, dtype, device)
        for i, (value, place) in enumerate(itertools.product((NAN, INF, -INF), places)):
            x[i, place] = value
        for i, place in enumerate(places):
            x[9 + i] = -INF
            x[9 + i, place] = 1.0
        x[12] = -INF
        x[13] = -INF
        x[13, 1] = NAN
        result = getattr(softfuse, name)(x)
    assert_right(name, result, x)
    assert result[14].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=short)
@pytest.mark.parametrize("label", VECTOR_SCHEDULES)
def test_any_two_alignments_and_nothing_written_around_out(device, label, dtype):
    with forced(label, device) as width:
        for start, out_start in ((0, 1), (1, 0), (3, 6), (5, 5)):
            x = logits(9, width + 9, dtype=dtype, device=device)[:, start : start + width]
            canvas = torch.full((11, width + 10), 7.0, dtype=dtype, device=device)
            out = canvas[1:-1, out_start : out_start + width]
            assert softfuse.softmax(x, out=out) is out
            assert_right("softmax", out, x)
            out.fill_(7.0)
            assert (canvas == 7).all()


@pytest.mark.parametrize("label", VECTOR_SCHEDULES)
def test_an_upstream_gradient_aligned_differently_from_the_result(device, label):
    with forced(label, device) as width:
        upstream = torch.randn(9, width + 1).to(device, torch.float16)[:, 1:]
        assert_right_gradient("softmax", logits(9, width, dtype=torch.float16, device=device), upstream=upstream)


@pytest.mark.parametrize(
    ("label", "name"), list(zip(VECTOR_SCHEDULES, itertools.cycle(["rms_softmax", "log_softmax"])))
)
def test_widening(device, label, name):
    with forced(label, device) as width:
        assert_right_gradient(name, logits(9, width, dtype=torch.bfloat16, device=device), dtype=torch.float32)


@pytest.mark.parametrize(("label", "name", "dtype"), [c for c in COMBINATIONS if c[1] == "rms_softmax"], ids=short)
def test_in_place_and_run_after_run(device, label, name, dtype):
    with forced(label, device) as width:
        x = rows_for(label, 9, width, dtype, device)
        first, second = softfuse.rms_softmax(x), softfuse.rms_softmax(x)
        original = x.clone()
        softfuse.rms_softmax(x, out=x)
    assert torch.equal(bits(first), bits(second))
    assert torch.equal(bits(first), bits(x))
    assert_right(name, x, original)

"""Every rung against float64: on a GPU, or else in the emulator and Triton's interpreter."""

import pytest
import torch
from support import INF, NAN, logits, needs_triton

from softfuse.lab import accuracy, ladder
from softfuse.lab.ladder import measure, rungs

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton", "ignore::DeprecationWarning:triton")

CUDA = [rung for rung in ladder.RUNGS if not rung.name.startswith(("triton", "unfused"))]


@pytest.fixture(params=ladder.RUNGS, ids=lambda rung: rung.name)
def rung(request):
    if request.param.name.startswith("triton"):
        needs_triton()
    return request.param


def error(result, x):
    return accuracy.error("softmax", result, accuracy.formula("softmax", x))


@pytest.mark.parametrize("shape", [(1, 1), (67, 5), (3, 33), (5, 257), (3, 1024), (2, 9001)], ids=str)
def test_a_rung_is_right(kernel_device, rung, shape):
    x = logits(*shape, device=kernel_device)
    before = x.clone()
    assert error(rung.function(x), x) < (3e-5 if rung.name.startswith("thread") else 5e-6)
    assert torch.equal(x, before)


def test_hard_rows(kernel_device, rung):
    x = logits(10, 8200)
    x[:3] = -INF
    x[0, :2] = x[1, 4100:4102] = x[2, -2:] = 0.0
    x[3], x[4], x[5] = torch.finfo(torch.float32).min, -1e7, -INF
    x[6] -= 1e5
    x[7, 5000], x[8, 5000] = NAN, INF
    result = rung.function(x.to(kernel_device)).cpu()
    assert error(result, x) < 3e-5
    assert result[:3].unique().tolist() == [0.0, 0.5]
    assert result.isnan().all(1).tolist() == [row in (5, 7, 8) for row in range(10)]


@pytest.mark.parametrize("rung", CUDA, ids=lambda rung: rung.name)
def test_the_model_counts_the_bytes_that_a_kernel_moves(emulate, rung):
    emulator = emulate()
    rung.function(logits(7, 1000))
    modelled = rung.traffic(7, 1000)
    assert (emulator.traffic["loaded"], emulator.traffic["stored"]) == (modelled.read, modelled.written)


def test_the_model_counts_the_passes_of_the_chain():
    passes = {"read": 0, "written": 0}

    class Counting(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            passes["read"] += sum(isinstance(arg, torch.Tensor) and arg.shape == x.shape for arg in args)
            passes["written"] += result.shape == x.shape
            return result

    x = logits(4, 100)
    with Counting():
        ladder.unfused_chain(x)
    assert passes == {"read": ladder.RUNGS[0].reads, "written": ladder.RUNGS[0].writes}


@pytest.mark.parametrize(
    ("function", "trees"), [(ladder.block_two_trees, 2), (ladder.block_one_tree, 1), (ladder.warp_per_row, 0)]
)
def test_barriers_for_each_row(emulate, function, trees):
    emulator = emulate()
    function(logits(3, 700))
    assert emulator.traffic["block_barriers"] == 3 * trees * rungs.BARRIERS_PER_TREE == 3 * trees * 9


def test_the_two_tree_kernels_agree_within_rounding(kernel_device):
    checks = measure.compare_trees(kernel_device)
    assert len(checks) == 4
    for check in checks:
        assert max(check.difference, check.two_trees_error, check.one_tree_error) < 5e-6, check


def test_without_the_maximum_large_logits_overflow_and_small_ones_vanish(kernel_device):
    found = {check.shift: check for check in measure.drop_the_maximum(kernel_device)}
    assert all(check.error_with < 5e-6 for check in found.values())
    assert found[0].error_without < 5e-6
    assert found[100].nan_share > 0.99
    assert found[-120].nan_share == 1
    assert found[-90].nan_share == 0
    assert found[-90].error_without > 1e-3


def test_a_row_that_does_not_fit_on_chip_is_refused(kernel_device):
    needs_triton()
    x = logits(1, rungs.MAX_ON_CHIP + 1, device=kernel_device)
    with pytest.raises(ladder.TooWide, match=r"32,769 values, does not fit in the registers .* limit is 32,768"):
        ladder.triton_row_on_chip(x)
    assert error(ladder.triton_online_over_tiles(x), x) < 5e-6
    assert error(ladder.triton_row_on_chip(x[:, 1:]), x[:, 1:]) < 5e-6


@pytest.mark.parametrize(
    ("corrupt", "kind", "complaint"),
    [
        (lambda x: x.tolist(), TypeError, "x must be a Tensor"),
        (lambda x: x.half(), TypeError, "x must be float32"),
        (lambda x: x[0], ValueError, "x must be a matrix"),
        (lambda x: x[:0], ValueError, "at least one value"),
        (lambda x: x.t(), ValueError, "x must be contiguous"),
        (lambda x: x.requires_grad_(), ValueError, "x requires a gradient"),
        (lambda x: x.to("meta"), ValueError, "x must be on an NVIDIA GPU"),
    ],
)
def test_bad_input(kernel_device, rung, corrupt, kind, complaint):
    with pytest.raises(kind, match=f"{rung.name}: .*{complaint}"):
        rung.function(corrupt(logits(3, 8, device=kernel_device)))


@pytest.mark.gpu
def test_offsets_past_32_bits_and_more_rows_than_a_short_grid_axis():
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of GPU memory")
    x = torch.empty(2**21 + 3, 1024, device="cuda").normal_()
    for rung in ladder.RUNGS[1:]:
        result = rung.function(x)
        assert error(result[-5:], x[-5:]) < 1e-5, rung.name
        result.fill_(NAN)
        del result
    del x
    torch.cuda.empty_cache()

"""The study's kernels against float64: on a GPU, or else in the emulator."""

import pytest
import torch
from emulator import Fault
from support import INF, NAN, assert_right, bits, logits

from softfuse.lab import occupancy, program, study, timing
from softfuse.lab.study import Tiling, tiled

RETAINED = [study.retained_grid_barrier, study.retained_row_barrier]
OURS = [study.nine_kernels, study.local3, study.local2, study.local1, *RETAINED]
SMALL = Tiling(1024, 128)
each_of_ours = pytest.mark.parametrize("make", OURS)


@each_of_ours
@pytest.mark.parametrize(
    ("shape", "tiling"),
    [((1, 4), SMALL), ((7, 4100), SMALL), ((2, 6000), Tiling(4096, 128)), ((3, 2052), Tiling(2048, 512))],
    ids=["one chunk", "a short last tile", "two batches a thread", "idle threads"],
)
def test_a_variant_is_right_and_follows_its_input(kernel_device, make, shape, tiling):
    x = logits(*shape, device=kernel_device)
    ready = make(x, tiling, eps=0.25)
    for _ in range(3):
        assert_right("rms_softmax", ready(), x, eps=0.25)
        x.copy_(5 * torch.randn(shape))


@pytest.mark.parametrize("make", [study.nine_kernels, study.local3])
def test_more_tiles_than_a_warp_merges_at_once(kernel_device, make):
    x = logits(2, 133 * 8, device=kernel_device)
    assert_right("rms_softmax", make(x, Tiling(8, 128))(), x)


@each_of_ours
def test_hard_rows(kernel_device, make):
    x = logits(7, 3000)
    x[0], x[1], x[2] = 0.0, -1e7, 1e-3
    x[2, 2999], x[3, 1500], x[4, 1500], x[5, 1500] = 1e4, NAN, INF, -INF
    result = make(x.to(kernel_device), SMALL)().cpu()
    assert result.isnan().all(1).tolist() == [row in (3, 4, 5) for row in range(7)]
    assert_right("rms_softmax", result[[0, 1, 6]], x[[0, 1, 6]])
    assert result[2, 2999] == 1


def test_the_preprocessing_for_cudnn(kernel_device):
    x = logits(3, 4100, device=kernel_device)
    assert_right("rms_softmax", torch.softmax(tiled.rms_scaled(x, SMALL)().double(), -1).float(), x)


@each_of_ours
def test_the_bytes_that_a_variant_reports_are_those_it_moves(emulate, make):
    emulator, x = emulate(), logits(2, 16384)
    ready = make(x, Tiling(4096, 128))
    ready()
    statistics = emulator.traffic["loaded"] + emulator.traffic["stored"] - ready.bytes_moved
    assert 0 <= statistics < x.nbytes / 2


@pytest.mark.parametrize(("make", "count"), list(zip(OURS, (9, 3, 2, 1, 3, 3), strict=True)))
def test_launches_in_a_call(emulate, monkeypatch, make, count):
    """The emulated GPU holds 16 of these tiles, which is three rows."""
    emulator, shapes = emulate(), []
    monkeypatch.setattr(emulator, "run", lambda *arguments: shapes.append(arguments[3]))
    make(logits(7, 5000), SMALL)()
    assert len(shapes) == count
    assert all((together == blocks) == (make in RETAINED) for blocks, _, together, *_ in shapes)


@pytest.mark.parametrize("make", RETAINED)
@pytest.mark.parametrize("tile", [4, 2**20])
def test_a_row_whose_tiles_cannot_all_be_resident_is_refused(kernel_device, make, tile):
    with pytest.raises(study.DoesNotFit, match="this GPU holds"):
        make(torch.empty(1, 2**20, device=kernel_device), Tiling(tile, 128))


@pytest.mark.parametrize("make", RETAINED)
@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [("  barrier.wait();", "", "relative error"), ("PHASE - (blocks - 1)", "PHASE - blocks", "deadlock")],
    ids=["no barrier", "a miscount"],
)
def test_the_emulator_catches_a_broken_barrier(emulate, make, old, new, complaint):
    emulate(edit={"lab/retained.cuh": (old, new)})
    x = logits(8, 4096)  # A lucky order of warps can hide a missing barrier in a row or two.
    with pytest.raises((Fault, AssertionError), match=complaint):
        assert_right("rms_softmax", make(x, SMALL)(), x)


@pytest.mark.parametrize(
    ("attempt", "complaint"),
    [
        (lambda x: study.local3(x[:1, :6]), "x must have a multiple of 4 columns"),
        (lambda x: study.local3(x.flatten()[1:9].view(2, 4)), "x must start on a 16-byte boundary"),
        (lambda x: study.local3(x, eps=-1.0), "eps must be zero or positive"),
        (lambda x: study.local3(x, 4096), "tiling must be a Tiling"),
        (lambda x: Tiling(6), "tile must be a multiple of 4"),
        (lambda x: Tiling(1024, 100), "threads must be one of"),
        (lambda x: program.load(x.device, "nine.cuh", 128).bind("kernel", 2**31, (), {}), "a launch has at most"),
    ],
)
def test_bad_input(kernel_device, attempt, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        attempt(logits(2, 8, device=kernel_device))


@pytest.mark.gpu
@pytest.mark.parametrize("make", [*OURS, study.rms_then_cudnn])
def test_a_graph_follows_new_input_when_the_rows_take_several_launches(make):
    x = logits(150, 131072, device="cuda")
    with timing.side_stream(x.device):
        ready = make(x, Tiling(8192, 256))
        result, graph = ready(), timing.captured(ready)
        for _ in range(3):
            x.normal_(0, 3)
            graph.replay()
            assert_right("rms_softmax", result, x)
    kernels = occupancy.kernels_in(graph)
    assert kernels[0].name.startswith("softfuse_")
    assert (kernels[0].threads, kernels[0].registers > 16) == (256, True)
    if make in RETAINED:
        multiprocessors = occupancy.limits(x.device)["multiprocessors"]
        assert len(kernels) > 1
        assert sum(kernel.blocks for kernel in kernels) == 150 * 16
        assert all(kernel.blocks <= kernel.resident_blocks * multiprocessors for kernel in kernels)


@pytest.mark.gpu
@pytest.mark.parametrize("make", RETAINED)
def test_two_streams_each_equal_their_solo_result(make):
    inputs = [logits(16, 131072, device="cuda") for _ in range(2)]
    shifted = [2 + x for x in inputs]
    expected = [[make(v)().clone() for v in pair] for pair in zip(inputs, shifted, strict=True)]
    working = [x.clone() for x in inputs]
    readies, streams = [make(x) for x in working], [torch.cuda.Stream() for _ in range(2)]
    wrong = [torch.zeros((), dtype=torch.bool, device="cuda") for _ in range(2)]
    torch.cuda.synchronize()
    for turn in range(1000):
        for i, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                working[i].copy_((inputs, shifted)[turn % 2][i])
                wrong[i] |= (bits(readies[i]()) != bits(expected[i][turn % 2])).any()
    torch.cuda.synchronize()
    assert [bool(flag) for flag in wrong] == [False, False]

"""The fused kernels' own hazards: tilings, edges, splits, blockings, repairs, and how much work they do."""

from dataclasses import replace

import pytest
import torch
from emulator import HOPPER, Fault
from support import short, thorough
from support.lm_head import assert_right, head, trainable
from torch import bfloat16, float16

import softfuse
from softfuse import linear_cross_entropy as loss
from softfuse import linear_token_logprobs as logprobs
from softfuse.core import blocking
from softfuse.core.blocking import Blocking
from softfuse.core.errors import Unavailable
from softfuse.cuda import runtime
from softfuse.cuda.lm_head import backend, source, tuning
from softfuse.cuda.lm_head.launches import Launches


def products(launches):
    return [name for name in (each.removeprefix("head_") for each in launches) if name in source.PRODUCTS]


@pytest.fixture
def recomputing(monkeypatch):
    """Makes every call keep no slopes, and take the given blocks in its backward pass."""

    def install(*blocks):
        monkeypatch.setattr(backend, "slopes_fit", lambda *_: False)
        monkeypatch.setattr(blocking, "choose", lambda *_: Blocking(*blocks))

    return install


@pytest.mark.parametrize(("features", "width"), [(8, 64), (184, 192), (448, 224), (504, 256), thorough(2304, 256)])
def test_each_width_of_the_gradient_products(fused_device, launches, features, width):
    assert tuning.gradient_tiling(features).block_n == width
    assert_right(loss, *head(70, features, 300, device=fused_device), slack=2)
    assert products(launches) == ["slopes", "input_grad", "weight_grad"]


@pytest.mark.parametrize(("rows", "classes"), [(1, 1), (256, 192), (257, 193), thorough(129, 767), thorough(513, 385)])
def test_the_edges_of_tiles(fused_device, rows, classes):
    x, w, tokens = head(rows, 72, classes, device=fused_device)
    tokens[:classes] = torch.arange(classes - 1, -1, -1)[:rows]  # A token lies at each place in a lane's results.
    assert_right(logprobs, x, w, tokens, frozen=["input", "linear_weight"])
    assert_right(logprobs, x, w, tokens)


@pytest.mark.parametrize(
    ("blocks", "sweeps", "weight"),
    [((600, 768), 1, "weight_grad"), ((256, 768, True), 1, "weight_sums"), ((256, 768), 2, "weight_sums")],
    ids=["one-chunk", "sums-held", "two-sweeps"],
)
def test_each_order_of_blocks(fused_device, recomputing, launches, blocks, sweeps, weight):
    """The second chunk is partly counted, and the third not at all."""
    recomputing(*blocks)
    x, w, target = head(600, 72, 801, device=fused_device, ignored=0.5)
    assert_right(loss, x, w, target, linear_bias=w[:, 1] * 5)
    count = 2 * -(-600 // blocks[0])
    expected = ["states", *["logits_grad"] * sweeps * count, *["input_grad", weight, "bias_sums"] * count]
    assert sorted(products(launches)) == sorted(expected)


def test_a_forward_pass_in_chunks_and_groups_gives_the_same_bits(fused_device, launches, monkeypatch):
    x, w, tokens = head(1100, 72, 400, device=fused_device, ignored=0.2)
    whole = logprobs(*trainable(x, w), tokens)
    monkeypatch.setattr(tuning, "FORWARD_BYTES", 800 * (72 * 2 + 3 * 16))
    monkeypatch.setattr(tuning, "CACHED_BYTES", 2 * 256 * 72 * 2)
    assert all(map(torch.equal, whole, logprobs(x, w, tokens)))
    assert products(launches) == ["slopes", "states", "states"]


@pytest.mark.parametrize("is_sliced", [False, True])
def test_few_rows_split_the_sum_of_the_inputs_gradient(fused_device, recomputing, monkeypatch, is_sliced):
    """Sliced, the last slice is too narrow to give every split a step."""
    opened = runtime.runtime_of(fused_device)
    opened.device = replace(opened.device, multiprocessors=6)
    if is_sliced:
        recomputing(30, 768)
    given = head(30, 72, 1540, device=fused_device, ignored=0.3)
    x = given[0].float().requires_grad_()
    sums, new_empty = [], torch.Tensor.new_empty

    def poisoned(tensor, shape, *more, **options):
        made = new_empty(tensor, shape, *more, **options)
        if made.dtype == torch.float32 and made.shape[1:] == x.shape[1:]:
            sums.append(made.fill_(float("nan")))
        return made

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    assert_right(loss, *given, frozen=["linear_weight"])
    assert sums[-1].isfinite().all(1).sum() == 3 * (given[2] >= 0).sum()


@pytest.mark.parametrize("ignored", [0.5, 1.0])
def test_each_product_leaves_the_counter_of_its_lockstep_at_zero(fused_device, recomputing, monkeypatch, ignored):
    """Any other value would let the next product's clusters drift, and no result would show it."""
    left, launch = {}, Launches.__call__

    def watched(self, name, arguments, reads, writes, *maps):
        launch(self, name, arguments, reads, writes, *maps)
        if name in source.PRODUCTS:
            left.setdefault(name, set()).add(int(writes["arrivals"][0]))

    monkeypatch.setattr(Launches, "__call__", watched)
    recomputing(40, 768)
    x, w, target = head(40, 576, 900, device=fused_device, ignored=ignored)
    loss(*trainable(x, w), target).backward()
    assert left == {name: {0} for name in ("states", "logits_grad", "input_grad", "weight_grad")}


def test_fused_kernels_that_do_not_compile_give_a_warning(emulate, monkeypatch):
    def fail(source):
        raise Unavailable("NVRTC has no wgmma")

    monkeypatch.setattr(emulate(), "compile", fail)
    given = head(3, 8, 20)
    with softfuse.use_backend("cuda"), pytest.raises(RuntimeError, match="forced, but NVRTC has no wgmma"):
        loss(*given)
    with pytest.warns(RuntimeWarning, match="NVRTC has no wgmma"):
        assert_right(loss, *given)


def multiplied(emulator, run):
    emulator.traffic.clear()
    run()
    return emulator.traffic["multiplied"]


def test_the_tensor_cores_do_the_least_products_and_skip_ignored_rows(emulate):
    emulator = emulate(replace(HOPPER, multiprocessors=2))
    x, w, target = head(1024, 64, 768)
    few, product = target.where(torch.arange(1024) % 4 == 0, -100), 1024 * 64 * 768
    assert multiplied(emulator, lambda: loss(x, w, target)) == product
    assert multiplied(emulator, lambda: loss(*trainable(x), w, few).backward()) == 2 * product / 4
    assert (
        multiplied(emulator, lambda: logprobs(*trainable(x, w), few).logprobs.backward(torch.rand(1024)))
        == 3 * product / 4
    )


@pytest.mark.parametrize(
    ("dtype", "far", "repaired"), [(bfloat16, 0, 0), (bfloat16, 3, 3), (float16, 0, 20)], ids=short
)
def test_only_rows_that_need_it_are_repaired(emulate, dtype, far, repaired):
    emulator = emulate(replace(HOPPER, multiprocessors=2))
    x, w, target = head(20, 72, 800, dtype)
    x[:far] *= 30
    stored, run = [], emulator.run

    def counting(*arguments):
        before = emulator.traffic["stored"]
        run(*arguments)
        stored.extend([emulator.traffic["stored"] - before] * arguments[4].endswith("finish_slopes"))

    emulator.run = counting
    loss(*trainable(x, w), target)
    assert stored == [20 * 4 + (20 - repaired) * 2 + repaired * 800 * 2]


def test_float16_gradients_far_below_its_range_keep_their_precision(fused_device, recomputing):
    """Each logit's gradient underflows float16, but their sum for a feature of the head does not."""
    x, w, target = (
        torch.full((64, 8), 1e4).to(fused_device, float16),
        torch.zeros(800, 8).to(fused_device, float16),
        torch.zeros(64).long().to(fused_device),
    )
    for _ in range(2):
        (leaf,) = trainable(w)
        (loss(x, leaf, target) * 1e-4).backward()
        assert leaf.grad[1:].unique().tolist() == [pytest.approx(1 / 800, rel=2e-3)]
        recomputing(64, 768)


@pytest.mark.parametrize("entropy", [False, True], ids=["slopes", "recomputed"])
def test_a_greedy_row_does_not_make_the_others_underflow_in_float16(fused_device, entropy):
    x, w, tokens = head(20, 72, 801, float16, fused_device)
    tokens[0], temperature = (x[0].double() @ w.double().T).argmax(), torch.ones(20, device=fused_device)
    temperature[0] = 1e-7
    assert_right(logprobs, x, w, tokens, temperature=temperature, entropy=entropy)


@pytest.mark.parametrize("max_memory", [None, thorough(2**20)])
@pytest.mark.parametrize(
    "options", [{}, {"label_smoothing": 0.1}, thorough({"label_smoothing": 0.1, "softcap": 5.0})], ids=str
)
def test_rows_that_are_sure_of_their_tokens_do_not_overflow_float16(fused_device, options, max_memory):
    x, w, _ = head(300, 72, 1600, float16, fused_device)
    x[:, 1], w[:, 1] = torch.linspace(16, 40, 300), 0
    w[7, 1], options = 1, options | {"reduction": "sum"}
    assert_right(loss, x, w, torch.full((300,), 7, device=fused_device), max_memory=max_memory, slack=50, **options)


@pytest.mark.parametrize(
    ("header", "old", "new", "message"),
    [
        (
            "lm_head/gemm.cuh",
            "release_in_pair(n - 1, step > 0)",
            "release_in_pair(n, step + 1 < item.steps)",
            "overwritten|deadlock",
        ),
        ("lm_head/gemm.cuh", "stage < STAGES; ++stage", "stage < 0; ++stage", "a block that had exited"),
        ("hopper/tile.cuh", "address % (1 << 18)", "address", "outside shared memory|yet to deliver|overwritten"),
    ],
    ids=["early-release", "early-exit", "rank-in-descriptor"],
)
def test_the_emulator_catches_a_fault_between_the_blocks_of_a_cluster(emulate, header, old, new, message):
    emulate(replace(HOPPER, multiprocessors=8), {header: (old, new)})
    x, w, target = head(300, 448, 800)
    with softfuse.use_backend("cuda"), pytest.raises(Fault, match=message):
        loss(*trainable(x), w, target).backward()

"""A small batch of short rows gets more lanes per row and 32-bit offsets, but gives the same bits as a large batch."""

import pytest
import torch
from emulator import HOPPER
from support import (
    INF,
    NAN,
    THOROUGH,
    as_in_a_large_batch,
    assert_matches,
    assert_right,
    assert_right_gradient,
    bits,
    exact_logprobs,
    exact_loss,
    logits,
    short,
    thorough,
)

import softfuse
from softfuse.lab.jobs import Job


def assert_same_bits(name, x, **options):
    """Runs `x` with the plans of a small and a large batch. Returns the result, and whether the schedules differed."""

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
def test_widths_at_every_alignment(device, name, dtype):
    differed = 0
    for width in range(1, 300) if device.type == "cuda" or THOROUGH else (3, 9, 33, 47, 71):
        x = logits(13, width, dtype=dtype, device=device)
        x[0, -1], x[1, 0], x[2], x[3, 1:] = NAN, INF, -INF, -INF
        result, spread = assert_same_bits(name, x)
        assert_right(name, result, x)
        differed += spread
    assert differed >= 5


@pytest.mark.parametrize("width", [thorough(77), thorough(128), 197])
def test_vectors_edges_and_masked_entries(device, width):
    x = logits(2, 40, width, dtype=torch.bfloat16, device=device)
    masking = {"mask": torch.rand(x.shape, device=device) > 0.2, "is_causal": True, "align": "bottom_right"}
    assert assert_same_bits("softmax", x, scale=0.3, **masking)[1]
    assert assert_same_bits("softmax", logits(400, width, dtype=torch.float16, device=device))[1]


def test_the_edge_joins_the_sum_at_the_same_places(device):
    """The result is float32, to show differences that 16 bits would round away."""
    x, lengths = logits(400, 103, dtype=torch.bfloat16, device=device), torch.randint(60, 104, (400,), device=device)
    assert assert_same_bits("softmax", x, dtype=torch.float32, lengths=lengths)[1]


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        thorough(torch.bfloat16, {"softcap": 5.0, "z_loss": 0.1}),
        thorough(torch.float16, {"label_smoothing": 0.1}),
    ],
    ids=["plain", "capped", "smoothed"],
)
def test_a_loss_and_its_gradient(device, dtype, options):
    def run(x, target):
        losses = softfuse.cross_entropy(x.requires_grad_(), target, reduction="none", **options)
        return torch.cat([bits(losses), bits(torch.autograd.grad(losses.sum(), x)[0]).flatten()])

    for width in (*range(1, 150, 4), 2, 10, 32, 1025) if device.type == "cuda" or THOROUGH else (10, 33):
        x, target = logits(13, width, dtype=dtype, device=device), torch.randint(width, (13,), device=device)
        target[4] = -100
        assert_matches(softfuse.cross_entropy, exact_loss, x, target, **options)
        x[0, -1], x[1, 0], x[2], x[3, 1:], x[4] = NAN, INF, -INF, -INF, NAN
        few, spread = run(x, target), softfuse.explain("cross_entropy", x, target, **options).plan.kernel.schedule
        with as_in_a_large_batch():
            assert torch.equal(few, run(x, target)), width
            packed = softfuse.explain("cross_entropy", x, target, **options).plan.kernel.schedule
        if width == 33:
            assert (spread != packed) == ("label_smoothing" not in options)


@pytest.mark.parametrize(
    ("name", "dtype"), [("softmax", torch.float32), thorough("log_softmax", torch.bfloat16)], ids=short
)
@pytest.mark.parametrize("options", [{}, thorough({"is_causal": True, "scale": 0.3})], ids=["plain", "causal"])
def test_the_gradient_of_a_softmax(device, name, dtype, options):
    def run(x, upstream):
        return bits(torch.autograd.grad(getattr(softfuse, name)(x, **options), x, upstream)[0])

    for width in range(1, 144, 6) if device.type == "cuda" or THOROUGH else (9, 33):
        x, upstream = (logits(40, width, dtype=dtype, device=device) for _ in range(2))
        assert_right_gradient(name, x)
        upstream[0], upstream[1, 0], upstream[2, -1] = -0.0, NAN, INF
        few = run(x.requires_grad_(), upstream)
        with as_in_a_large_batch():
            assert torch.equal(few, run(x, upstream)), width


def test_the_gradient_of_token_logprobs(device):
    x, tokens = logits(13, 33, device=device), torch.randint(33, (13,), device=device)
    torch.manual_seed(0)
    few = assert_matches(softfuse.token_logprobs, exact_logprobs, x, tokens)
    with as_in_a_large_batch():
        torch.manual_seed(0)
        assert torch.equal(bits(few), bits(assert_matches(softfuse.token_logprobs, exact_logprobs, x, tokens)))


def test_a_thread_past_the_end_of_its_row_ignores_its_dummy_load(device):
    x = logits(5, 9, device=device)
    x[0, 0] = NAN
    assert softfuse.explain("softmax", x).plan.kernel.compact
    result = softfuse.softmax(x)
    assert result[1:].isfinite().all()
    assert torch.equal(bits(result), bits(softfuse.softmax(x, out=x)))


def test_offsets_are_narrow_only_in_a_dense_batch_that_the_l2_cache_holds():
    def kernel(rows, width, name="softmax"):
        return Job(name, torch.bfloat16, (rows, width), 1).plan(HOPPER).kernel

    most = HOPPER.l2_bytes // 256
    assert [kernel(rows, 128).compact for rows in (1, most, most + 1, 2**25)] == [True, True, False, False]
    assert not kernel(most, 128).read_ahead.inputs
    assert kernel(most + 1, 128).read_ahead.inputs
    assert not kernel(3, 0, "logsumexp").compact
    assert not Job("softmax+bool", torch.bfloat16, (2, 4, 128), 2).plan(HOPPER).kernel.compact


def test_lanes_are_added_only_while_the_gpu_has_threads_to_spare():
    def lanes(rows, name="softmax", width=33, dtype=torch.bfloat16):
        return Job(name, dtype, (rows, width), 1).plan(HOPPER).kernel.schedule.lanes

    for name in ("softmax", "softmax_backward", "cross_entropy", "cross_entropy_backward", "token_logprobs_backward"):
        assert [lanes(rows, name) for rows in (1, 4096, 8192, 10**6)] == [32, 32, 1, 1]
    assert [lanes(rows, width=9) for rows in (256, 257)] == [32, 16]
    assert [lanes(rows, width=32, dtype=torch.float32) for rows in (256, 257)] == [8, 4]
    assert lanes(1, "cross_entropy+smooth") == 1
    assert [lanes(rows, "cross_entropy_backward", 1025) for rows in (32, 10**5)] == [128, 32]
    assert lanes(1, "logsumexp") == lanes(1, "rms_softmax") == 1

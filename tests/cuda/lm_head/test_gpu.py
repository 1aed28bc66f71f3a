"""What only a GPU can show of the LM head: real sizes, offsets past 32 bits, graphs, streams and synchronisation."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import short
from support.lm_head import exact_linear_logprobs, exact_linear_loss, head, trainable
from torch import bfloat16, float16

import softfuse
from softfuse import linear_cross_entropy as loss
from softfuse import linear_token_logprobs as logprobs
from softfuse.cuda import hopper
from softfuse.lab import accuracy

pytestmark = pytest.mark.gpu
MIB = 2**20


@pytest.fixture(params=["fused", "chunked"])
def schedule(request, device, monkeypatch):
    if request.param == "chunked":
        monkeypatch.setattr(hopper, "CAPABILITY", (0, 0))
    elif torch.cuda.get_device_capability() != hopper.CAPABILITY:
        pytest.skip("needs Hopper")
    return request.param


def trained_head(rows, features, classes, dtype=bfloat16):
    """Targets are drawn from the logits, as in a trained model."""
    with torch.device("cuda"):
        x, w, _ = head(rows, features, classes, dtype, "cuda")
    return x, w, torch.cat([(part @ w.T).float().softmax(-1).multinomial(1)[:, 0] for part in x.split(1024)])


def step(function, x, w, target, **options):
    value = function(*(leaves := trainable(x, w)), target, **options)
    return value.detach(), *torch.autograd.grad(value * 1024, leaves)


def stock(x, w, target):
    return torch.nn.functional.cross_entropy((x @ w.T).float(), target)


@pytest.mark.parametrize("max_memory", [None, 96 * MIB])
@pytest.mark.parametrize(
    ("features", "classes", "dtype"),
    [(768, 50257, float16), (896, 151936, bfloat16), (4096, 32000, bfloat16)],
    ids=short,
)
def test_real_heads_are_as_exact_as_promised(schedule, features, classes, dtype, max_memory):
    x, w, target = trained_head(1000, features, classes, dtype)
    target[::5] = -100
    assert softfuse.explain(loss, *trainable(x, w), target, max_memory=max_memory).schedule == schedule
    found, exact = logprobs(x, w, target, max_memory=max_memory), exact_linear_logprobs(x, w, target)
    assert max((ours - truth).abs().max() for ours, truth in zip(found[:2], exact[:2], strict=True)) <= 2e-4
    del exact
    ours, theirs = step(loss, x, w, target, max_memory=max_memory), step(stock, x, w, target)
    truths = step(exact_linear_loss, x.double(), w.double(), target)
    for own, other, truth in zip(ours[1:], theirs[1:], truths[1:], strict=True):
        assert accuracy.norm_error(own, truth) <= 2 * accuracy.norm_error(other, truth)


@pytest.mark.parametrize("max_memory", [256 * MIB, None])
def test_the_allocator_stays_within_max_memory(schedule, max_memory):
    given = trained_head(8192, 2048, 128256)
    step(loss, *given, max_memory=max_memory)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step(loss, *given, max_memory=max_memory)
    scratch = torch.cuda.max_memory_allocated() - before - given[0].nbytes - given[1].nbytes
    assert scratch <= (max_memory or (2200 if schedule == "fused" else 1024) * MIB)


@pytest.mark.soak
def test_slopes_past_32_bit_offsets(hopper_device):
    softfuse.cuda.runtime.forget()  # This call needs all the SMs.
    x, w, target = trained_head(17000, 64, 128256)
    assert softfuse.explain(loss, *trainable(x, w), target, max_memory=5 * 2**30).head.products == 3
    x[-1] *= 30  # The last row needs a repair.
    kept, recomputed = (step(loss, x, w, target, max_memory=bound) for bound in (5 * 2**30, 2**30))
    assert torch.equal(kept[0], recomputed[0])
    assert accuracy.norm_error(kept[1][-2:], recomputed[1][-2:].double()) < 0.01
    assert accuracy.norm_error(kept[2], recomputed[2].double()) < 0.01


@pytest.mark.parametrize("max_memory", [None, 8 * MIB])
def test_a_graph_follows_its_inputs_and_the_number_of_ignored_rows(schedule, max_memory):
    x, w, target = trained_head(900, 256, 5003)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(stock, x, w, target)  # cuBLAS cannot start inside a capture.
    with torch.cuda.graph(graph, stream=stream):
        captured = step(loss, x, w, target, max_memory=max_memory)
    for ignored in (0, 700):
        x.normal_()
        target[:ignored] = -100
        graph.replay()
        assert all(map(torch.equal, captured, step(loss, x, w, target, max_memory=max_memory)))


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_the_host_never_waits(schedule):
    x, w, tokens = trained_head(900, 256, 5003)
    weight, temperature = torch.rand(5003, device="cuda"), torch.rand(900, device="cuda") + 0.5
    x, w, bias = trainable(x, w, w[:, 1].clone())
    torch.cuda.set_sync_debug_mode("error")
    try:
        total = loss(x, w, tokens, linear_bias=bias, weight=weight, label_smoothing=0.1)
        found = logprobs(x, w, torch.stack([tokens, tokens // 2], 1), temperature=temperature, softcap=30.0)
        (total + found.logprobs.mean() + found.entropy.mean()).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert w.grad.isfinite().all()


def test_the_same_bits_from_threads_on_their_own_streams(schedule):
    given = trained_head(900, 896, 20000)
    expected = step(loss, *given), step(loss, *given, max_memory=16 * MIB)
    torch.cuda.synchronize()

    def repeats(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            found = [(step(loss, *given), step(loss, *given, max_memory=16 * MIB)) for _ in range(10)]
            return all(
                torch.equal(a, b)
                for each in found
                for pair in zip(each, expected, strict=True)
                for a, b in zip(*pair, strict=True)
            )

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(repeats, range(3)))

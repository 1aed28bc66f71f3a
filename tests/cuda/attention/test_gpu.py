"""What only a Hopper GPU can show: real sizes on every SM, graphs, streams, threads and memory."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import NAN, bits, short
from support.attention import assert_attends, inputs, with_gradients
from torch import bfloat16, float16
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

import softfuse
from softfuse.lab import accuracy

pytestmark = pytest.mark.gpu
CAUSAL = {"is_causal": True, "enable_gqa": True}


@pytest.fixture
def gpu(device):
    """The GPU with all of its SMs, and the CUDA backend forced."""
    if torch.cuda.get_device_capability(device) != (9, 0):
        pytest.skip("needs Hopper")
    return device


def same(ours, theirs):
    return all(torch.equal(bits(a), bits(b)) for a, b in zip(ours, theirs, strict=True))


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"window": 700, "align": "bottom_right"}], ids=str)
@pytest.mark.parametrize(("dim", "value_dim"), [(64, 64), (80, 80), (128, 128), (192, 128), (256, 256)])
def test_real_sizes(gpu, dim, value_dim, options):
    assert_attends(*inputs(gpu, 2000, 2300, dim, bfloat16, (12, 6), 3, value_dim), **options)


def test_one_kv_head(gpu):
    assert_attends(*inputs(gpu, 2000, 2000, 128, bfloat16, heads=(32, 1)), is_causal=True)


@pytest.mark.parametrize("dtype", [float16, bfloat16], ids=short)
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("spread", [1, 4, 12, 60])
def test_the_error_is_at_most_one_and_a_half_times_cudnns(gpu, spread, dim, dtype):
    q, k, v = inputs(gpu, 1024, 1024, dim, dtype, heads=(4, 4))
    q, grad = q * spread, torch.randn_like(q)

    def results(function, dtype):
        leaves = [x.to(dtype).detach().requires_grad_() for x in (q, k, v)]
        output = function(*leaves, is_causal=True)
        return output.detach(), *torch.autograd.grad(output, leaves, grad.to(dtype))

    truth = results(sdpa, torch.float64)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        peers = results(sdpa, dtype)
    for ours, theirs, true in zip(results(softfuse.attention, dtype), peers, truth, strict=True):
        assert accuracy.norm_error(ours, true) <= 1.5 * accuracy.norm_error(theirs, true)


@pytest.mark.parametrize("dim", [64, 128])
def test_the_same_bits_from_threads_on_their_own_streams_with_repairs(gpu, dim):
    tensors = inputs(gpu, 700, 900, dim, bfloat16, heads=(16, 8), batch=4)
    tensors[0][:, ::3, 300::50] *= 200
    tensors[2][1, :, 700:] = NAN

    def rounds(_):
        with softfuse.use_backend("cuda"):
            softfuse.attention(*(x[1:] for x in tensors), **CAUSAL)  # Before anything gives this thread a context.
            with torch.cuda.stream(torch.cuda.Stream()):
                return all(same(with_gradients(*tensors, **CAUSAL), solo) for _ in range(100))

    solo = with_gradients(*tensors, **CAUSAL)
    assert all(x.isfinite().all() for x in solo)
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(rounds, range(3)))


def test_a_captured_step_follows_its_input_and_repairs_it(gpu):
    tensors, graph = inputs(gpu, 600, 600, 48, bfloat16, heads=(32, 8), batch=2), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = with_gradients(*tensors, **CAUSAL)
    for spread in (1, 100, 2):
        tensors[1].normal_(std=spread)
        graph.replay()
        assert all(x.isfinite().all() for x in found)
        assert same(found, with_gradients(*tensors, **CAUSAL))


def test_each_call_sees_what_the_one_before_it_wrote(gpu):
    """The kernels start early, by programmatic dependent launch, and the allocator hands the same memory around."""

    def chain(x, between):
        for _ in range(20):
            x = softfuse.attention(x, x, x, window=40, scale=0.02)
            between()
        return x

    for heads in (2, 64):
        x = inputs(gpu, 512, 512, 64, bfloat16, heads=(heads, heads))[0]
        assert torch.equal(chain(x, lambda: None), chain(x, torch.cuda.synchronize))


def test_nothing_synchronises_and_memory_is_a_few_numbers_for_each_query(gpu):
    for tokens in (4096, 32768):
        tensors = inputs(gpu, tokens, tokens, 128, heads=(8, 8))
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        torch.cuda.set_sync_debug_mode("error")
        try:
            results = with_gradients(*tensors, **CAUSAL)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        held = sum(x.nbytes for x in (*results, results[0]))
        assert torch.cuda.max_memory_allocated() - before <= held + 8 * tokens * 20 + 2**21
        del results


def test_long_sums_are_not_kept_in_16_bits(gpu):
    q, k = (torch.zeros(1, 1, n, 16, dtype=float16, device=gpu) for n in (2, 70_000))
    output, lse = softfuse.attention(q, k, k + 3, return_lse=True)
    assert (output == 3).all()
    assert lse.max().item() == pytest.approx(11.156, abs=1e-3)


def test_a_batch_of_65536(gpu):
    assert_attends(*inputs(gpu, 3, 4, batch=65_537), is_causal=True)


def test_offsets_past_32_bits(gpu):
    storage = torch.empty(2**31 + 2**26, dtype=float16, device=gpu)
    q, k, v = storage.as_strided((3, 1, 2, 130, 64), (128, 0, 64, 2**24, 1)).normal_().unbind()
    assert_attends(q, k, v, is_causal=True)

"""What only a GPU can show: real sizes, graphs, streams, threads, memory and compilations."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import DTYPES, bits, short
from support.attention import assert_attends, assert_close, assert_decodes, exact_paged, inputs, paged

import softfuse
from softfuse.triton import tuning

pytestmark = pytest.mark.gpu


def step(tensors, **options):
    leaves = [x.detach().requires_grad_() for x in tensors]
    output = softfuse.attention(*leaves, is_causal=True, enable_gqa=True, **options)
    return [output.detach(), *torch.autograd.grad(output, leaves, output.detach())]


@pytest.mark.parametrize("card", ["own", "other"])
@pytest.mark.parametrize("variant", ["plain", "boolean", "everything"])
@pytest.mark.parametrize(("dim", "dtype"), [*((dim, torch.bfloat16) for dim in (64, 128, 256)), (128, torch.float32)])
def test_real_sizes(triton_device, pretend_card, dim, dtype, variant, card):
    if card == "other":
        pretend_card(108, is_hopper=False)
    bias = torch.randn(2, 1, 1000, 1200, device=triton_device)
    padded = (torch.arange(1200, device=triton_device) > 300).expand_as(bias).tril(200)
    options = {
        "plain": {"is_causal": True},
        "boolean": {"attn_mask": padded},
        "everything": {"attn_mask": bias, "window": 700, "softcap": 20.0, "sinks": bias[0, 0, 0, :4]},
    }[variant]
    assert_attends(
        *inputs(triton_device, 1000, 1200, dim, dtype, (4, 2), 2), slack=1 + (dtype == torch.float32), **options
    )


def test_tiles_that_do_not_fit_get_fewer_pipeline_stages(triton_device, monkeypatch):
    monkeypatch.setattr(tuning, "through_table", lambda tiles: tiles._replace(stages=tiles.stages + 6))
    for _ in range(2):
        assert_decodes(*paged(triton_device, [5000], dim=128))


def test_a_long_sequence(triton_device):
    assert_attends(*inputs(triton_device, 4200, 4300, 128, torch.bfloat16), is_causal=True, align="bottom_right")


@pytest.mark.parametrize("dtype", DTYPES, ids=short)
def test_real_decoding(triton_device, dtype):
    assert_decodes(*paged(triton_device, [9000, 1, 0, 4096, 77, 1500], 16, 128, dtype, (32, 8)))


def test_the_same_bits_from_threads_on_their_own_streams(triton_device):
    tensors, cache = inputs(triton_device, 700, 700, 128, heads=(8, 2)), paged(triton_device, [3000, 40], dim=128)

    def results():
        return [*step(tensors), softfuse.paged_attention(*cache)]

    def rounds(_):
        with softfuse.use_backend("triton"):
            softfuse.attention(*tensors, enable_gqa=True)  # Before anything else gives this thread a context.
            with torch.cuda.stream(torch.cuda.Stream()):
                return all(
                    torch.equal(bits(a), bits(b)) for _ in range(100) for a, b in zip(results(), solo, strict=True)
                )

    solo = results()
    torch.cuda.synchronize()
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(rounds, range(3)))


def test_a_captured_decode_follows_the_lengths(triton_device):
    q, k, v, table, lengths = paged(triton_device, [5000] * 3, page=7, dim=48)  # A kernel that nothing has loaded yet.
    graph = torch.cuda.CUDAGraph()
    lengths.fill_(1)
    with torch.cuda.graph(graph):
        found = softfuse.paged_attention(q, k, v, table, lengths, return_lse=True)
    for new in ([5000, 5000, 5000], [0, 4999, 3], [1, 0, 1], [700, 64, 65]):
        lengths.copy_(torch.tensor(new))
        q.normal_()
        graph.replay()
        assert_close(found, exact_paged(q, k, v, table, lengths))


def test_a_captured_step_follows_its_input(triton_device):
    tensors, graph = inputs(triton_device, 600, 600, 64), torch.cuda.CUDAGraph()
    mask = torch.rand(600, 600, device=triton_device) > 0.5
    with torch.cuda.graph(graph):
        found = step(tensors, attn_mask=mask)
    tensors[1].normal_()
    mask[:, :200] = False
    graph.replay()
    assert all(map(torch.equal, found, step(tensors, attn_mask=mask)))


@pytest.mark.parametrize("backend", ["triton", "reference"])
def test_nothing_synchronises_with_the_gpu(triton_device, backend):
    tensors, cache = inputs(triton_device, 70, 70), paged(triton_device, [900, 3])
    sinks = torch.zeros(2, device=triton_device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with softfuse.use_backend(backend):
            step(tensors, sinks=sinks)
            output, lse = softfuse.paged_attention(*cache, return_lse=True)
            merged = softfuse.merge_attention([output], [lse])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(merged.output, output)


def test_memory_is_the_results_and_a_few_numbers_for_each_query(triton_device):
    for tokens in (4096, 32768):
        tensors = inputs(triton_device, tokens, tokens, 128, heads=(8, 2))
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        results = sum(x.nbytes for x in step(tensors))
        assert torch.cuda.max_memory_allocated() - before <= results + 8 * tokens * 32 + 2**21


def test_sizes_are_not_compiled_in(triton_device, monkeypatch):
    import triton

    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **details: compiled.append(details))
    for size in (*range(1, 40), 64, 200, 513, 5000):
        step(inputs(triton_device, size, size + size % 3, 40, batch=size % 4 + 1), window=size)
        softfuse.paged_attention(*paged(triton_device, [3] * (size % 5 + 1), dim=40, width=size))
    assert 4 < len(compiled) <= 36

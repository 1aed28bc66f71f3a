"""What only a GPU can show of packed attention, paged prefill and float8 caches: sizes, graphs and synchronisation."""

import contextlib

import pytest
import torch
from support import bits
from support.attention import (
    assert_attends_packed,
    assert_close,
    assert_decodes,
    boundaries,
    exact_packed,
    exact_paged,
    packed,
    paged,
)

import softfuse

pytestmark = pytest.mark.gpu
E4M3 = torch.float8_e4m3fn


@pytest.fixture(params=["cuda", "triton"])
def gpu(request):
    """The GPU with all its SMs, and each backend that has kernels forced in turn."""
    if request.param == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    return request.getfixturevalue("device" if request.param == "cuda" else "triton_device")


def step(query, key, value, *rest, **options):
    leaves = [x.detach().requires_grad_() for x in (query, key, value)]
    output, lse = softfuse.varlen_attention(*leaves, *rest, is_causal=True, return_lse=True, **options)
    return [output.detach(), lse.detach(), *torch.autograd.grad(output, leaves, output.detach())]


@contextlib.contextmanager
def synchronising_raises():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_real_packed_batch(gpu):
    arguments = packed(gpu, [64, 2100, 0, 1, 777, 128, 1300], None, 128, torch.bfloat16, (8, 2), spare=200)
    assert_attends_packed(*arguments, is_causal=True)


@pytest.mark.parametrize("page", [16, 64])
def test_a_real_serving_step(gpu, page):
    lengths, queries = [3000, 4096, 0, 900, *[1500] * 20], [700, 1, 0, 5, *[1] * 20]
    assert_decodes(*paged(gpu, lengths, page, 128, torch.bfloat16, (32, 8), queries=queries, spare=9))


@pytest.mark.parametrize("queries", [None, [300, 1, 0, 5]], ids=["decode", "prefill"])
def test_a_real_float8_cache(gpu, queries):
    arguments = paged(gpu, [9000, 1, 0, 4096], 16, 128, torch.bfloat16, (32, 8), None, queries, E4M3)
    assert_decodes(*arguments, k_scale=torch.rand(8, device=gpu) + 0.5, v_scale=0.3)


def test_more_than_65535_sequences(gpu):
    q, k, v, cu_q, _ = packed(gpu, [3, 0, 2])
    copies = 21_846
    found = step(*(x.repeat(copies, 1, 1) for x in (q, k, v)), boundaries(gpu, [3, 0, 2] * copies))
    truth = exact_packed(q, k, v, cu_q, is_causal=True)
    assert_close(found[:2], [torch.cat([x] * copies) for x in truth])
    for ours, small in zip(found[2:], step(q, k, v, cu_q)[2:], strict=True):
        torch.testing.assert_close(ours, small.repeat(copies, 1, 1), rtol=1e-2, atol=1e-2)

    q, k, v, table, lengths, cu_q = paged(gpu, [20, 9, 3], queries=[3, 0, 2])
    many = (q.repeat(copies, 1, 1), k, v, table.repeat(copies, 1), lengths.repeat(copies))
    found = softfuse.paged_attention(*many, cu_seq_q=boundaries(gpu, [3, 0, 2] * copies), return_lse=True)
    assert_close(found, [torch.cat([x] * copies) for x in exact_paged(q, k, v, table, lengths, cu_q)])


def test_offsets_past_32_bits(gpu):
    storage = torch.empty(2**31 + 2**26, dtype=torch.float16, device=gpu)
    q, k, v = storage.as_strided((3, 131, 2, 64), (128, 2**24, 64, 1)).normal_().unbind()
    assert_attends_packed(q, k, v, boundaries(gpu, [100, 28, 3]), is_causal=True)

    q, small, _, table, lengths, cu_q = paged(gpu, [700, 40], dim=64, heads=(2, 1), queries=[150, 1])
    cache = storage[: 2**31 + 2**25].view(-1, 16, 1, 64)
    cache[-len(small) :] = small
    assert_decodes(q, cache, cache, table + len(cache) - len(small), lengths, cu_q)


def test_a_float8_cache_past_32_bits(gpu):
    cache = torch.empty(2**31 + 2**25, dtype=torch.uint8, device=gpu).view(-1, 16, 1, 64)
    for queries in (None, [150, 1]):
        q, small, _, table, *rest = paged(gpu, [700, 40], 16, 64, heads=(2, 1), queries=queries, cache_dtype=E4M3)
        cache[-len(small) :] = small.view(torch.uint8)
        assert_decodes(q, cache.view(E4M3), cache.view(E4M3), table + len(cache) - len(small), *rest)


def test_a_captured_step_follows_the_boundaries(gpu):
    q, k, v, cu_q, _ = packed(gpu, [300, 300, 300], dim=64)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = step(q, k, v, cu_q)
    for lengths in ([300, 300, 300], [900, 0, 0], [1, 640, 130], [0, 0, 5]):
        cu_q.copy_(boundaries(gpu, lengths))
        q.normal_()
        graph.replay()
        assert_close(found[:2], exact_packed(q, k, v, cu_q, is_causal=True))
        assert all(torch.equal(bits(x), bits(y)) for x, y in zip(found, step(q, k, v, cu_q), strict=True))


def test_a_captured_prefill_follows_the_boundaries_lengths_and_table(gpu):
    q, k, v, table, lengths, cu_q = paged(gpu, [3000] * 3, dim=64, queries=[100] * 3)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = softfuse.paged_attention(q, k, v, table, lengths, cu_seq_q=cu_q, return_lse=True)
    for new, queries in (([3000] * 3, [100] * 3), ([300, 0, 2999], [299, 0, 1]), ([1, 2500, 64], [1, 1, 1])):
        lengths.copy_(torch.tensor(new))
        cu_q.copy_(boundaries(gpu, queries))
        table.copy_(table.roll(1, 0))
        graph.replay()
        assert_close(found, exact_paged(q, k, v, table, lengths, cu_q))


@pytest.mark.parametrize("queries", [None, [100, 1]], ids=["decode", "prefill"])
def test_a_captured_call_follows_the_scales(gpu, queries):
    arguments = paged(gpu, [3000, 40], dim=64, queries=queries, cache_dtype=E4M3)
    scales = {"k_scale": torch.ones(2, device=gpu), "v_scale": torch.ones((), device=gpu)}
    graph, cu_q = torch.cuda.CUDAGraph(), arguments[5] if queries else None
    with torch.cuda.graph(graph):
        found = softfuse.paged_attention(*arguments[:5], cu_seq_q=cu_q, return_lse=True, **scales)
    for _ in range(2):
        for scale in scales.values():
            scale.uniform_(0.25, 0.9)
        graph.replay()
        assert_close(found, exact_paged(*arguments, **scales))


def test_nothing_synchronises_with_the_gpu(unmasked_device):
    arguments = packed(unmasked_device, [70, 3], [90, 5])
    sinks, longest = torch.zeros(2, device=unmasked_device), arguments[4].diff().max()
    *cache, cu_q = paged(unmasked_device, [900, 3], queries=[20, 1])
    with synchronising_raises():
        for _ in range(2):
            trained = step(*arguments, longest, longest, sinks=sinks)
            served = softfuse.paged_attention(*cache, cu_seq_q=cu_q, return_lse=True)
    assert_close(trained[:2], exact_packed(*arguments, is_causal=True, sinks=sinks))
    assert_close(served, exact_paged(*cache, cu_q))


def test_scales_do_not_synchronise(unmasked_device):
    """A 0-dim scale on the CPU counts as a number."""
    *arguments, cu_q = paged(unmasked_device, [900, 3], queries=[1, 1], cache_dtype=E4M3)
    scales = {"k_scale": torch.full((), 0.5, device=unmasked_device), "v_scale": torch.tensor(0.25)}
    with synchronising_raises():
        results = [softfuse.paged_attention(*arguments, cu_seq_q=x, return_lse=True, **scales) for x in (None, cu_q)]
    for found in results:
        assert_close(found, exact_paged(*arguments, **scales))


def test_two_streams_give_their_solo_bits(gpu):
    arguments = packed(gpu, [700, 3, 300], dim=128, heads=(8, 2))
    *cache, cu_q = paged(gpu, [3000, 40], dim=128, queries=[4, 40])

    def results():
        return [*step(*arguments), softfuse.paged_attention(*cache, cu_seq_q=cu_q)]

    solo, streams, rounds = results(), [torch.cuda.Stream(), torch.cuda.Stream()], []
    torch.cuda.synchronize()
    for stream in streams * 50:
        with torch.cuda.stream(stream):
            rounds.append(results())
    torch.cuda.synchronize()
    assert all(torch.equal(bits(x), bits(y)) for found in rounds for x, y in zip(found, solo, strict=True))

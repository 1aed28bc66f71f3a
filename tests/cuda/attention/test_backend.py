"""Which calls the CUDA backend of attention takes, and what it launches."""

from dataclasses import replace

import pytest
import torch
from emulator import HOPPER
from support import CARDS
from support.attention import assert_attends, inputs, packed, paged

import softfuse
from softfuse.core.backend import Settings
from softfuse.cuda.attention import backend
from softfuse.dispatch.settings import current
from softfuse.triton import backend as triton_backend


@pytest.fixture
def unforced(hopper_device, triton_device, monkeypatch):
    """A device on which both backends may serve, and none is forced."""
    monkeypatch.setattr(triton_backend, "serves", lambda device_type, forced: True)
    with monkeypatch.context() as patch:
        patch.setattr(current, "settings", Settings())
        yield hopper_device


def test_explain_describes_the_plan(unforced):
    q, k, v = inputs(unforced, 300, 300, 128)
    found = softfuse.explain("attention", q, k, v, is_causal=True)
    assert (found.backend, found.schedule, found.reason, found.refusals) == ("cuda", "prefill", None, ())
    assert "prefill: 6 tiles of 128 queries on 2 persistent blocks, 128 keys at a time" in str(found)
    assert found.bytes_read == q.nbytes + k.nbytes + v.nbytes


REFUSED = {
    "take no attn_mask": lambda q, k, v: (q, k, v, q.new_ones(20, 20, dtype=torch.bool)),
    "no kernels for torch.float32": lambda *tensors: [x.float() for x in tensors],
    "multiples of 8, not 12 and 16": lambda q, k, v: (q[..., :12], k[..., :12], v),
    "TMA cannot address query": lambda q, k, v: (torch.cat([q, q], -1)[..., 4:20], k, v),
    "TMA cannot address key": lambda q, k, v: (q, k.mT.contiguous().mT, v),
    "TMA cannot address value": lambda q, k, v: (q, k, torch.cat([v, v[..., :1]], -1)[..., :16]),
    "empty tensor": lambda q, k, v: (q, k[:, :, :0], v[:, :, :0]),
    "a single query": lambda q, k, v: (q[:, :, :1], k, v),
    "smaller tiles": lambda *tensors: [x.repeat(2, 1, 1, 1) for x in tensors],
}


@pytest.mark.parametrize("reason", REFUSED)
def test_triton_takes_the_rest_and_explain_says_why(unforced, reason):
    arguments = REFUSED[reason](*inputs(unforced, 20, 20))
    found = softfuse.explain("attention", *arguments)
    assert (found.backend, found.reason) == ("triton", None)
    assert reason in dict(found.refusals)["cuda"]
    assert reason in str(found)


ROUTES = {
    "a single query": {},
    "pages of 6": {"queries": [40, 1], "page": 6},
    "a few queries on an 8-bit cache": {"queries": [4, 1], "cache_dtype": torch.float8_e4m3fn},
    "8-bit kernels take head dims up to 192": {"queries": [40, 1], "cache_dtype": torch.float8_e5m2, "dim": 256},
}


def explain_paged(device, **options):
    arguments = paged(device, [50, 9], **options)
    return softfuse.explain("paged_attention", *arguments[:5], cu_seq_q=arguments[5] if arguments[5:] else None)


@pytest.mark.parametrize("reason", ROUTES)
def test_triton_takes_the_paged_calls_that_suit_it(unforced, reason):
    found = explain_paged(unforced, **ROUTES[reason])
    assert found.backend == "triton"
    assert reason in dict(found.refusals)["cuda"]


def test_the_hopper_kernels_take_the_other_ragged_calls(unforced):
    found = explain_paged(unforced, queries=[40, 1])
    assert (found.backend, found.schedule) == ("cuda", "prefill")
    assert "tiles of 41 queries in 2 heads each, planned on the GPU for 2 persistent blocks" in str(found)
    assert softfuse.explain("varlen_attention", *packed(unforced, [1])).backend == "cuda"
    with softfuse.batch_invariant():  # A sequence then gets the same bits alone as beside a chunk.
        found = explain_paged(unforced)
    assert (found.backend, found.schedule) == ("cuda", "decode")


@pytest.mark.parametrize("architecture", [name for name in CARDS if name != "sm_90"])
def test_other_cards_are_refused(emulate, architecture):
    emulate(CARDS[architecture])
    with softfuse.use_backend("cuda"), pytest.raises(RuntimeError, match="need Hopper"):
        softfuse.attention(*inputs("cpu", 20, 20))


def test_sizes_past_the_limits_are_refused(hopper_device):
    x = torch.zeros(1, 1, 1, 264, dtype=torch.float16, device=hopper_device)
    for shape, reason in (((1, 1, 2**29 + 1, 8), "536,870,912 tokens"), ((2**16, 2**15, 2, 8), "1,073,741,824 tiles")):
        with pytest.raises(RuntimeError, match=reason):
            softfuse.explain("attention", *[x[..., :8].expand(shape)] * 3)
    with pytest.raises(RuntimeError, match="head dims up to 256, not 264"):
        softfuse.attention(x, x, x)


def test_an_upstream_gradient_that_tma_cannot_address_goes_to_triton(unforced, triton_launches):
    leaves = [x.requires_grad_() for x in inputs(unforced, 20, 20)]
    output, grad = softfuse.attention(*leaves), torch.randn(1, 2, 20, 17).to(leaves[0].detach())[..., 1:]
    expected = torch.autograd.grad(output, leaves, grad.contiguous(), retain_graph=True)
    assert not triton_launches
    torch.testing.assert_close(torch.autograd.grad(output, leaves, grad), expected, atol=2e-3, rtol=2e-3)
    assert triton_launches


@pytest.mark.parametrize("place", range(4), ids=["query", "key", "value", "grad"])
def test_under_batch_invariant_no_layout_changes_a_bit(unforced, triton_launches, place):
    def results(q, k, v, grad):
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        output = softfuse.attention(*leaves, is_causal=True)
        return softfuse.attention(q, k, v), output, *torch.autograd.grad(output, leaves, grad)

    with softfuse.batch_invariant():
        for _ in range(2):  # The second round is replayed.
            tensors = [*inputs(unforced, 150, 150, 64), inputs(unforced, 150, 1, 64)[0]]
            expected = results(*tensors)
            tensors[place] = torch.cat([tensors[place]] * 2, -1)[..., 4:68].copy_(tensors[place])
            assert all(map(torch.equal, results(*tensors), expected))
    assert not triton_launches


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_under_batch_invariant_padding_changes_no_bit(hopper_device, dtype):
    tensors = inputs(hopper_device, 600, 600, 64, dtype)
    with softfuse.batch_invariant():
        padded, alone = (softfuse.attention(*(x[:, :, :n] for x in tensors), window=200) for n in (600, 500))
    assert torch.equal(padded[:, :, :500], alone)


def test_only_a_call_with_more_items_than_blocks_resets_a_counter(hopper_device, monkeypatch):
    launched, launches_of = [], backend.launches_of
    monkeypatch.setattr(backend, "launches_of", lambda plan: launched.append(launches_of(plan)) or launched[-1])
    for queries in (128, 129):
        assert_attends(*inputs(hopper_device, queries, 100, 128))
    names = [[launch.entry.removeprefix("softfuse_attention_") for launch in each] for each in launched]
    assert names == [["forward"], ["dq", "dkv"], ["reset", "forward"], ["reset", "dq", "dkv"]]


def test_no_size_is_compiled_in(emulate, monkeypatch):
    emulator, sources = emulate(replace(HOPPER, multiprocessors=3)), set()
    monkeypatch.setattr(emulator, "load", lambda program: sources.add(program.source) or (lambda *_: lambda *_: None))
    with softfuse.use_backend("cuda"):
        for size in (*range(1, 20), 64, 200, 513, 5000):
            tensors = inputs("cpu", size, size + size % 3, 40, heads=(6, size % 3 + 1), batch=size % 4 + 1)
            leaves = [x.requires_grad_() for x in tensors]
            softfuse.attention(*leaves, is_causal=size % 2 == 0, scale=1 / size, enable_gqa=True).sum().backward()
    assert len(sources) == 2

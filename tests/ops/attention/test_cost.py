"""The memory that the reference takes, and the arithmetic that torch's counter reports."""

import weakref

import pytest
import torch
from support import thorough
from support.attention import assert_attends, assert_decodes, inputs, packed, paged
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import softfuse
from softfuse.reference import attention as reference


class LiveBytes(TorchDispatchMode):
    """Tracks the peak total size of the live storages that torch's operations have returned."""

    def __init__(self):
        self.live, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.live.update(x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x))
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.live))
        return result


def peak_of(monkeypatch, function, *arguments, **options):
    monkeypatch.setattr("softfuse.dispatch.modes.needs_operator", lambda tensor: False)
    with LiveBytes() as watch:
        function(*arguments, **options)
    return watch.peak


@pytest.mark.parametrize("way", ["autograd", "dropout", "torch.func"])
def test_the_reference_never_holds_all_the_scores(monkeypatch, way):
    monkeypatch.setattr(reference, "SLAB_SCORES", 1)
    q, k, v = inputs("cpu", 1024, 1024, 4, torch.float32, heads=(1, 1))

    def loss(q):
        return softfuse.attention(q, k, v, dropout_p=0.1 * (way == "dropout"), softcap=9.0).sum()

    step = torch.func.grad(loss) if way == "torch.func" else lambda q: loss(q.requires_grad_()).backward()
    assert 2**16 < peak_of(monkeypatch, step, q) < 1024 * 1024 * 4 / 2


@pytest.mark.parametrize(("lengths", "window"), [([20] * 8, None), ([20, 30_000], 20)])
def test_the_paged_reference_gathers_only_what_is_attended(monkeypatch, lengths, window):
    query, key, value, table, lengths = paged("cpu", lengths, dtype=torch.float32, width=2048)
    assert_decodes(query, key, value, table, lengths, window=window)
    peak = peak_of(monkeypatch, softfuse.paged_attention, query, key, value, table, lengths, window=window)
    assert peak - key.untyped_storage().nbytes() < 2**22


@pytest.mark.parametrize("way", ["autograd", thorough("torch.func")])
def test_the_packed_reference_never_holds_a_mask_of_all_the_tokens(monkeypatch, either_form, way):
    monkeypatch.setattr(reference, "SLAB_SCORES", 2**16)
    q, k, v, cu_q, cu_k = packed("cpu", [2000, 48], [2000, 48], 4, torch.float32, (1, 1))

    def loss(q):
        return softfuse.varlen_attention(q, k, v, cu_q, cu_k, is_causal=True).sum()

    step = torch.func.grad(loss) if way == "torch.func" else lambda q: loss(q.requires_grad_()).backward()
    assert 2**16 < peak_of(monkeypatch, step, q) < 2048 * 2048


def test_the_reference_of_paged_prefill_never_holds_all_the_scores(monkeypatch, either_form):
    monkeypatch.setattr(reference, "SLAB_SCORES", 2**14)
    *arguments, cu_q = paged("cpu", [1024], dim=2, dtype=torch.float32, heads=(1, 1), queries=[1024])
    assert 2**16 < peak_of(monkeypatch, softfuse.paged_attention, *arguments, cu_seq_q=cu_q) < 1024 * 1024 * 4 / 2


def test_on_a_cpu_the_reference_computes_no_score_between_sequences(monkeypatch):
    monkeypatch.setattr("softfuse.dispatch.modes.needs_operator", lambda tensor: False)
    *arguments, cu_q = paged("cpu", [30, 9], heads=(2, 1), width=99, queries=[4, 9])
    with FlopCounterMode(display=False) as counter:
        softfuse.varlen_attention(*packed("cpu", [4, 9], [30, 9]))
        softfuse.paged_attention(*arguments, cu_seq_q=cu_q)
    assert counter.get_total_flops() == 2 * 2 * (2 * (4 * 30 + 9 * 9)) * (16 + 16)


@pytest.mark.parametrize("options", [{}, {"is_causal": True, "align": "bottom_right"}], ids=["full", "causal"])
@pytest.mark.parametrize("is_expanded", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_reference_does_not_copy_a_shared_prefix_for_each_sequence(monkeypatch, options, is_expanded, dtype):
    query, prefix = torch.randn(64, 2, 1, 64, dtype=dtype), torch.randn(2, 1, 2, 512, 64, dtype=dtype)
    key, value = prefix.expand(-1, 64, -1, -1, -1) if is_expanded else prefix
    assert_attends(query, key, value, **options)
    assert peak_of(monkeypatch, softfuse.attention, query, key, value, **options) < 64 * prefix[0].numel() * 4 / 4


def test_flops_are_counted_as_torch_counts_its_own(attention_device):
    query, key, value = (x.requires_grad_() for x in inputs(attention_device, 5, 7, value_dim=32, batch=3))
    scores = 3 * 2 * 5 * 7
    with FlopCounterMode(display=False) as counter:
        output = softfuse.attention(query, key, value, enable_gqa=True)
        assert counter.get_total_flops() == 2 * scores * (16 + 32)
        output.sum().backward()
    assert counter.get_total_flops() == 2 * scores * (4 * 16 + 3 * 32)
    with FlopCounterMode(display=False) as counter:
        softfuse.paged_attention(*paged(attention_device, [5, 20], width=3))
    assert counter.get_total_flops() == 2 * (2 * 4 * 3 * 16) * (16 + 16)


def test_flops_are_counted_within_packed_sequences():
    query, *rest = packed("cpu", [5, 2], [7, 3], value_dim=32, spare=4)
    scores = 2 * (5 * 7 + 2 * 3)
    with FlopCounterMode(display=False) as counter:
        output = softfuse.varlen_attention(query.requires_grad_(), *rest)
        assert counter.get_total_flops() == 2 * scores * (16 + 32)
        output.sum().backward()
    assert counter.get_total_flops() == 2 * scores * (4 * 16 + 3 * 32)
    *arguments, cu_q = paged("cpu", [5, 20], width=3, queries=[2, 7])
    with FlopCounterMode(display=False) as counter:
        softfuse.paged_attention(*arguments, cu_seq_q=cu_q)
        softfuse.varlen_attention(*packed("meta", [5, 2]))
    assert counter.get_total_flops() == 2 * (9 * 4 * 3 * 16 + 2 * 7 * 7) * (16 + 16)


def test_explain_counts_each_byte_once():
    arguments = packed("cpu", [5, 2], [7, 3])
    assert softfuse.explain("varlen_attention", *arguments).bytes_read == sum(x.nbytes for x in arguments)
    q, k, v, table, lengths, cu_q = paged("cpu", [90, 20], queries=[2, 7], cache_dtype=torch.float8_e4m3fn)
    found = softfuse.explain("paged_attention", q, k, v, table, lengths, cu_seq_q=cu_q, window=10)
    tokens = (2 + 9) + (7 + 9)
    assert found.bytes_read == sum(x.nbytes for x in (q, table, lengths, cu_q)) + tokens * 2 * k[0, 0].nbytes

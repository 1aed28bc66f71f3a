"""What `varlen_attention` refuses, and what `paged_attention` refuses of boundaries, cache dtypes and scales."""

import numpy
import pytest
import torch
from support import INF, NAN
from support.attention import packed
from torch import tensor, zeros

from softfuse import explain, paged_attention, varlen_attention

CACHE = zeros(3, 4, 2, 8)
E4M3, E5M2, BYTES = (CACHE.to(dtype) for dtype in (torch.float8_e4m3fn, torch.float8_e5m2, torch.uint8))
PACKED = {"query": zeros(5, 4, 8), "key": zeros(7, 2, 8), "value": zeros(7, 2, 8), "cu_seq_q": tensor([0, 2, 5])}
PAGED = {"query": zeros(5, 4, 8), "key_cache": CACHE, "value_cache": CACHE, "cu_seq_q": tensor([0, 2, 5])}
PAGED |= {"block_table": tensor([[0, -1], [2, 1]]), "lengths": tensor([3, 8])}
BAD_BOUNDARIES = [
    ({"cu_seq_q": [0, 2, 5]}, TypeError, "cu_seq_q must be a Tensor, not list"),
    ({"cu_seq_q": tensor([0.0, 2, 5])}, TypeError, "cu_seq_q must hold integers"),
    ({"cu_seq_q": tensor([[0, 2, 5]])}, RuntimeError, r"cu_seq_q must have shape \(sequences \+ 1,\)"),
    ({"cu_seq_q": zeros(0).int()}, RuntimeError, r"cu_seq_q must have shape \(sequences \+ 1,\)"),
    ({"cu_seq_q": zeros(3, device="meta").int()}, RuntimeError, "cu_seq_q is on meta, but query is on cpu"),
    ({"cu_seq_q": tensor([-1, 2, 5])}, ValueError, "cu_seq_q must not be negative, but it starts at -1"),
    ({"cu_seq_q": tensor([0, 3, 2])}, ValueError, "cu_seq_q must not fall, but it goes from 3 to 2 at index 2"),
    ({"cu_seq_q": tensor([0, 2, 6])}, ValueError, "cu_seq_q ends at 6, but query has 5 tokens"),
    ({"query": zeros(1, 5, 4, 8)}, RuntimeError, r"query must have shape \(tokens, heads, dim\)"),
]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        *BAD_BOUNDARIES,
        ({"key": None}, TypeError, "key must be a Tensor"),
        ({"key": zeros(7, 2, 9)}, RuntimeError, "query has head dim 8, but key has 9"),
        ({"value": zeros(6, 2, 8)}, RuntimeError, r"value has shape \(6, 2, 8\), but key has \(7, 2, 8\)"),
        ({"query": zeros(5, 3, 8)}, RuntimeError, "query has 3 heads, but key has 2, which must divide them"),
        ({"value": zeros(7, 2, 8).half()}, RuntimeError, "value has dtype torch.float16, but query has"),
        ({"key": zeros(7, 2, 8).to(E4M3.dtype)}, NotImplementedError, "key must be float16"),
        ({"key": zeros(4, 2, 8), "value": zeros(4, 2, 8)}, ValueError, "cu_seq_q ends at 5, but key has 4 tokens"),
        ({"cu_seq_k": tensor([0, 7])}, RuntimeError, "cu_seq_k has 2 boundaries, but cu_seq_q has 3"),
        ({"cu_seq_k": tensor([0, 7, 8])}, ValueError, "cu_seq_k ends at 8, but key has 7 tokens"),
        ({"cu_seq_k": tensor([3, 1, 7])}, ValueError, "cu_seq_k must not fall"),
        ({"cu_seq_k": 3}, TypeError, "cu_seq_k must be a Tensor"),
        ({"max_q": 2.5}, TypeError, "max_q must be an int, not float"),
        ({"max_k": True}, TypeError, "max_k must be an int, not bool"),
        ({"max_k": tensor([2, 3])}, TypeError, "max_k must be an int, not Tensor"),
        ({"is_causal": 1}, TypeError, "is_causal must be a bool"),
        ({"window": 0}, ValueError, "window must be 1 or more"),
        ({"sinks": zeros(2)}, RuntimeError, r"sinks must have shape \(4,\)"),
    ],
)
def test_varlen_attention_names_a_bad_argument(change, error, message):
    with pytest.raises(error, match=f"varlen_attention: {message}"):
        varlen_attention(**PACKED | change)
    with pytest.raises(error, match=message):
        explain(varlen_attention, **PACKED | change)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        *BAD_BOUNDARIES,
        ({"cu_seq_q": tensor([0, 5])}, RuntimeError, "block_table is for 2 sequences, but cu_seq_q has 1"),
        ({"lengths": tensor([3, 2])}, ValueError, r"lengths\[1\] is 2, but it must count that sequence's 3 queries"),
        ({"lengths": tensor([3, 9])}, ValueError, r"lengths\[1\] is 9, but block_table has room for 2 pages of 4"),
        ({"lengths": tensor([5, 8])}, IndexError, r"block_table\[0, 1\] is -1, out of bounds for 3 pages"),
        ({"block_table": tensor([[0, 0], [3, 1]]), "window": 3}, IndexError, r"block_table\[1, 0\] is 3"),
        ({"key_cache": E4M3}, RuntimeError, "value_cache has dtype torch.float32, but key_cache has torch.float8"),
        ({"key_cache": E4M3, "value_cache": E5M2}, RuntimeError, "value_cache has dtype torch.float8_e5m2, but"),
        ({"key_cache": BYTES, "value_cache": BYTES}, NotImplementedError, r"key_cache .*uint8.*\.view\(torch.float8"),
        ({"value_cache": CACHE.to(torch.float8_e4m3fnuz)}, NotImplementedError, "value_cache must be float8_e4m3fn"),
        ({"query": zeros(5, 4, 8).to(E4M3.dtype)}, NotImplementedError, "query must be float16"),
        ({"k_scale": "1"}, TypeError, "k_scale must be a number, not str"),
        ({"k_scale": NAN}, ValueError, "k_scale must be a number, and finite"),
        ({"v_scale": INF}, ValueError, "v_scale must be a number, and finite"),
        ({"k_scale": 1e30, "scale": 1e30}, ValueError, "scale times k_scale must be a number, and finite"),
        ({"v_scale": tensor([1.0, NAN])}, ValueError, r"v_scale must be finite in float32, but it holds \[1.0, nan\]"),
        ({"k_scale": zeros(4)}, RuntimeError, r"k_scale must have one value, or shape \(2,\)"),
        ({"v_scale": zeros(1, 2)}, RuntimeError, "v_scale must have one value"),
        ({"v_scale": tensor(1)}, TypeError, "v_scale must hold floating-point values"),
        ({"k_scale": zeros(2, device="meta")}, RuntimeError, "k_scale is on meta"),
        ({"out": zeros(2, 4, 8)}, RuntimeError, r"out has shape \(2, 4, 8\), but the result has \(5, 4, 8\)"),
    ],
)
def test_paged_attention_names_a_bad_argument(change, error, message):
    with pytest.raises(error, match=f"paged_attention: {message}"):
        paged_attention(**PAGED | change)


def test_out_may_not_overlap_a_scale():
    out = torch.ones(5, 4, 8)
    with pytest.raises(RuntimeError, match="out partly overlaps v_scale"):
        paged_attention(**PAGED, v_scale=out[0, 0, :2], out=out)


def test_a_sequence_without_queries_may_have_any_length_and_pages():
    found = paged_attention(**PAGED | {"cu_seq_q": tensor([0, 0, 5]), "lengths": tensor([99, 8])}, return_lse=True)
    assert found.lse.isfinite().all()


def test_the_maxima_change_nothing_and_are_not_read():
    arguments = packed("cpu", [5, 9])
    expected = varlen_attention(*arguments)
    for hint in (0, 3, 2**40, numpy.int32(9), torch.zeros((), dtype=torch.int32, device="meta")):
        assert torch.equal(varlen_attention(*arguments, hint, hint), expected)

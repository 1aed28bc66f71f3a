"""`attention_forward`, called directly as FlashAttention would be."""

import pytest
import torch
from hf.observing import attention_calls, is_varlen
from support.attention import exact, inputs

from softfuse.hf import attention_forward
from softfuse.lab import accuracy


def test_a_window_and_packed_sequences_without_a_mask():
    q, k, v = inputs("cpu", 7, 7, dtype=torch.float64)
    ends, module = torch.tensor([0, 3, 7]), torch.nn.Module()
    apart = torch.block_diag(torch.ones(3, 3), torch.ones(4, 4)).bool()
    for query, given, truth in (
        (q, {"sliding_window": 2}, {"window": 2}),
        (q[:, :, -1:], {"sliding_window": 2}, {"window": 2, "align": "bottom_right"}),
        (q, {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends}, {"attn_mask": apart, "is_causal": True}),
    ):
        output = attention_forward(module, query, k, v, None, **given)[0].transpose(1, 2)
        assert accuracy.norm_error(output, exact(query, k, v, **truth)[0]) < 1e-13


@pytest.mark.parametrize(
    "given",
    [{"indices": torch.zeros(1)}, {"output_attentions": True}, {"sliding_window": 2, "is_causal": False}],
    ids=lambda given: next(iter(given)),
)
def test_what_would_change_the_result_raises(given):
    with pytest.raises(NotImplementedError, match=next(iter(given))):
        attention_forward(torch.nn.Module(), *inputs("cpu", 7, 7), None, **given)


def test_boundaries_count_the_tokens_of_the_flattened_batch():
    q, k, v = inputs("cpu", 6, 6, dtype=torch.float64, batch=2)
    ends, sequence = torch.tensor([0, 3, 6, 8, 12, 12, 12]), torch.tensor([[0, 0, 0, 1, 1, 1], [0, 0, 1, 1, 1, 1]])
    apart = sequence[:, None, :, None] == sequence[:, None, None, :]
    output = attention_forward(torch.nn.Module(), q, k, v, None, cu_seq_lens_q=ends, cu_seq_lens_k=ends)[0]
    assert accuracy.norm_error(output.transpose(1, 2), exact(q, k, v, apart, is_causal=True)[0]) < 1e-13


@pytest.mark.parametrize("given", [{}, {"position_bias": torch.zeros(5, 9)}], ids=["varlen", "mask"])
@pytest.mark.parametrize("window", [None, 2])
def test_each_sequence_has_its_last_query_at_its_last_key(given, window):
    q, k, v = inputs("cpu", 5, 9, dtype=torch.float64)
    ends = {"cu_seq_lens_q": torch.tensor([0, 2, 5]), "cu_seq_lens_k": torch.tensor([0, 5, 9])}
    with attention_calls() as calls:
        output = attention_forward(
            torch.nn.Module(), q, k, v, None, is_causal=True, sliding_window=window, **ends, **given
        )[0]
    parts = zip(q.split([2, 3], 2), k.split([5, 4], 2), v.split([5, 4], 2), strict=True)
    alone = torch.cat([exact(*part, is_causal=True, align="bottom_right", window=window)[0] for part in parts], 2)
    assert accuracy.norm_error(output.transpose(1, 2), alone) < 1e-13
    assert is_varlen(calls[0]) == (not given)


def test_cross_attention_must_say_whether_it_is_causal():
    q, k, v = inputs("cpu", 3, 7, dtype=torch.float64)
    with pytest.raises(NotImplementedError, match="needs is_causal or an attention_mask for 3 queries and 7 keys"):
        attention_forward(torch.nn.Module(), q, k, v, None)
    output = attention_forward(torch.nn.Module(), q, k, v, None, is_causal=False)[0]
    assert accuracy.norm_error(output.transpose(1, 2), exact(q, k, v)[0]) < 1e-13

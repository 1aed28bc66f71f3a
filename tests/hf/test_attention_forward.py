"""`attention_forward`, called directly as FlashAttention would be."""

import pytest
import torch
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


def test_cross_attention_must_say_whether_it_is_causal():
    q, k, v = inputs("cpu", 3, 7, dtype=torch.float64)
    with pytest.raises(NotImplementedError, match="needs is_causal or an attention_mask for 3 queries and 7 keys"):
        attention_forward(torch.nn.Module(), q, k, v, None)
    output = attention_forward(torch.nn.Module(), q, k, v, None, is_causal=False)[0]
    assert accuracy.norm_error(output.transpose(1, 2), exact(q, k, v)[0]) < 1e-13

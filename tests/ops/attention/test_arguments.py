"""What the attention operations accept, as torch's does, and what they refuse."""

import pytest
import torch
from support.attention import inputs, paged
from torch.nn.functional import scaled_dot_product_attention as sdpa

import softfuse
from softfuse import attention, merge_attention, paged_attention


@pytest.mark.parametrize(
    ("query", "key", "value", "mask", "enable_gqa"),
    [
        ((5, 8), (7, 8), (7, 4), (5, 7), False),
        ((3, 5, 8), (3, 7, 8), (3, 7, 8), (3, 1, 7), False),
        ((2, 3, 5, 8), (7, 8), (1, 3, 7, 8), None, False),
        ((1, 1, 5, 8), (2, 3, 7, 8), (2, 3, 7, 8), None, False),
        ((2, 2, 1, 5, 8), (2, 1, 1, 7, 8), (2, 1, 7, 8), (2, 1, 5, 7), False),
        ((1, 6, 5, 8), (1, 2, 7, 8), (1, 3, 7, 8), None, True),
    ],
    ids=str,
)
def test_torchs_shapes(attention_device, query, key, value, mask, enable_gqa):
    leaves = [torch.randn(shape, device=attention_device, requires_grad=True) for shape in (query, key, value)]
    mask = mask and torch.randn(mask, device=attention_device)
    ours, lse = attention(*leaves, mask, enable_gqa=enable_gqa, return_lse=True)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        theirs = sdpa(*leaves, mask, enable_gqa=enable_gqa)
    assert lse.shape == theirs.shape[:-1]
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), leaves) for each in (ours, theirs)))


def test_torchs_causal_biases():
    from torch.nn.attention import bias

    q, k, v = inputs("cpu", 3, 5, dtype=torch.float32, heads=(1, 1))
    for_other_lengths = (bias.causal_upper_left(2, 9), bias.causal_lower_right(4, 4))
    for mask in (*for_other_lengths, bias.causal_upper_left(3, 5), bias.causal_lower_right(3, 5)):
        torch.testing.assert_close(attention(q, k, v, mask), sdpa(q, k, v, mask))
    with pytest.raises(RuntimeError, match=r"attn_mask is for \(3, 5\) tokens, not \(2, 5\)"):
        attention(q[:, :, :2], k, v, mask)
    with pytest.raises(ValueError, match="is_causal must be False"):
        attention(q, k, v, mask, is_causal=True)


def test_symbolic_tracing():
    x = torch.randn(4, 8)
    traced = torch.fx.symbolic_trace(lambda x: attention(x, x, x, is_causal=True))
    assert torch.equal(traced(x), attention(x, x, x, dropout_p=torch.tensor(0.0), is_causal=True))


def test_autocast_gives_torchs_dtype(attention_device):
    q, k, v = inputs(attention_device, 5, 5, dtype=torch.float32, heads=(1, 1))
    with torch.autocast(attention_device.type, torch.bfloat16):
        output, lse = attention(q, k.bfloat16(), v, return_lse=True)
        assert output.dtype == sdpa(q, k.bfloat16(), v).dtype == torch.bfloat16
    expected = attention(q.bfloat16(), k.bfloat16(), v.bfloat16(), return_lse=True)
    assert all(map(torch.equal, (output, lse), expected))


def test_a_repeated_call_follows_the_dtype_of_autocast(attention_device):
    tensors = inputs(attention_device, 5, 5, heads=(1, 1))
    for dtype in (torch.float16, torch.float16, torch.bfloat16, torch.float16):
        with torch.autocast(attention_device.type, dtype):
            assert attention(*tensors).dtype == dtype


@pytest.mark.filterwarnings("ignore:.*(mps|MPS)")
def test_autocast_on_apple_gpus():
    with torch._subclasses.FakeTensorMode(), torch.autocast("mps", torch.float16):
        x = torch.empty(1, 1, 4, 8, device="mps")
        assert attention(x, x, x).dtype == torch.float16
        assert softfuse.softmax(torch.empty(4, 8, dtype=torch.float16, device="mps")).dtype == torch.float32


def zeros(*shape, **options):
    return torch.zeros(shape, **options)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": [1.0]}, TypeError, "query must be a Tensor"),
        ({"key": zeros(8)}, RuntimeError, r"key must have shape \(..., tokens, dim\)"),
        ({"key": zeros(2, 4, 7, 9)}, RuntimeError, "query has head dim 8, but key has 9"),
        ({"value": zeros(2, 4, 6, 8)}, RuntimeError, "key has 7 tokens, but value has 6"),
        ({"key": zeros(2, 2, 7, 8)}, RuntimeError, "4 heads, but key has 2, and sharing them needs enable_gqa"),
        ({"value": zeros(2, 3, 7, 8), "enable_gqa": True}, RuntimeError, "value has 3, which must divide"),
        ({"key": zeros(3, 4, 7, 8)}, RuntimeError, "the batch dims of key do not broadcast"),
        ({"value": zeros(2, 4, 7, 8).half()}, RuntimeError, "value has dtype torch.float16, but query has"),
        ({"query": zeros(2, 4, 5, 8).long()}, NotImplementedError, "query must be float16"),
        ({"key": zeros(2, 4, 7, 8, device="meta")}, RuntimeError, "key is on meta, but query is on cpu"),
        ({"attn_mask": zeros(5, 6)}, RuntimeError, r"attn_mask of shape \(5, 6\) does not broadcast to \(2, 4, 5, 7"),
        ({"attn_mask": zeros(5, 7).long()}, RuntimeError, "attn_mask must be boolean"),
        ({"attn_mask": zeros(5, 7, device="meta")}, RuntimeError, "attn_mask is on meta"),
        ({"sinks": zeros(2)}, RuntimeError, r"sinks must have shape \(4,\)"),
        ({"sinks": zeros(4).long()}, TypeError, "sinks must hold floating"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p must be at most 1"),
        ({"dropout_p": -0.1}, ValueError, "dropout_p must be zero or positive"),
        ({"window": 0}, ValueError, "window must be 1 or more"),
        ({"window": (4, 0)}, TypeError, "window must be an int"),
        ({"softcap": 0}, ValueError, "softcap must be positive"),
        ({"scale": float("nan")}, ValueError, "scale must be a number"),
        ({"align": "left"}, ValueError, "align must be one of"),
        ({"is_causal": 1}, TypeError, "is_causal must be a bool"),
    ],
)
def test_attention_names_a_bad_argument(change, error, message):
    with pytest.raises(error, match=message):
        attention(**{"query": zeros(2, 4, 5, 8), "key": zeros(2, 4, 7, 8), "value": zeros(2, 4, 7, 8)} | change)


CACHE = zeros(3, 4, 2, 8)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": zeros(2, 4, 1, 8)}, RuntimeError, r"query must have shape \(batch, heads, dim\)"),
        ({"query": zeros(2, 3, 8)}, RuntimeError, "query has 3 heads, but key_cache has 2"),
        ({"query": zeros(2, 4, 9)}, RuntimeError, "query has head dim 9, but key_cache has 8"),
        ({"value_cache": zeros(3, 5, 2, 8)}, RuntimeError, "value_cache has shape"),
        ({"key_cache": CACHE.half()}, RuntimeError, "key_cache has dtype torch.float16"),
        ({"key_cache": CACHE[:, :0], "value_cache": CACHE[:, :0]}, RuntimeError, "at least one slot"),
        ({"block_table": zeros(2, 2)}, TypeError, "block_table must hold integers"),
        ({"block_table": zeros(3, 2).int()}, RuntimeError, "block_table is for 3 sequences"),
        ({"lengths": [1, 2]}, TypeError, "lengths must be a Tensor"),
        ({"lengths": zeros(2, device="meta").int()}, RuntimeError, "lengths is on meta"),
        ({"out": zeros(2, 4, 9)}, RuntimeError, "out has shape"),
        ({"out": zeros(2, 4, 8).half()}, RuntimeError, "out has dtype"),
        ({"out": CACHE[:2, :, 0]}, RuntimeError, "out partly overlaps key_cache"),
        ({"out": zeros(8).expand(2, 4, 8)}, RuntimeError, "share memory"),
        ({"out": zeros(2, 4, 8, requires_grad=True)}, RuntimeError, "does not support autograd"),
    ],
)
def test_paged_attention_names_a_bad_argument(change, error, message):
    good = {"query": zeros(2, 4, 8), "key_cache": CACHE, "value_cache": CACHE}
    with pytest.raises(error, match=message):
        paged_attention(**good | {"block_table": zeros(2, 2).int(), "lengths": zeros(2).int()} | change)


@pytest.mark.parametrize(
    ("outputs", "lses", "error", "message"),
    [
        ([], [], ValueError, "outputs must hold at least one part"),
        (None, [], TypeError, "outputs must be a sequence"),
        ([zeros(2, 4)], [1.0], TypeError, r"lses\[0\] must be a Tensor"),
        (zeros(2, 3, 4), zeros(3, 3), ValueError, "outputs has 2 parts, but lses has 3"),
        (zeros(2, 3, 4), zeros(2, 4), RuntimeError, "the same without the last dim"),
        ([zeros(3, 4), zeros(3, 5)], zeros(2, 3), RuntimeError, r"outputs\[1\] has shape"),
        ([zeros(3, 4), zeros(3, 4).half()], zeros(2, 3), RuntimeError, r"outputs\[1\] has dtype"),
        (zeros(2, 3, 4), zeros(2, 3, device="meta"), RuntimeError, "lses is on meta"),
    ],
)
def test_merge_attention_names_a_bad_argument(outputs, lses, error, message):
    with pytest.raises(error, match=message):
        merge_attention(outputs, lses)


def test_explain_names_the_kernel(triton_device):
    q, k, v = inputs(triton_device, 100, 100)
    prefill = softfuse.explain(attention, q, k, v, is_causal=True)
    assert (prefill.backend, prefill.schedule, prefill.reason) == ("triton", "prefill", None)
    assert prefill.bytes_read == q.nbytes + k.nbytes + v.nbytes
    assert not prefill.copies_input
    decode = softfuse.explain("paged_attention", *paged(triton_device, [600]))
    assert decode.schedule == "decode"
    assert "split among" in str(decode)
    assert softfuse.explain(merge_attention, [q, q], [q[..., 0]] * 2).schedule == "merge"


@pytest.mark.parametrize(
    ("dim", "dtype", "options", "reason"),
    [
        (16, torch.float16, {"dropout_p": 0.1}, "no kernel has dropout"),
        (264, torch.float16, {}, "head dims up to 256"),
        (16, torch.float64, {}, "no kernels for torch.float64"),
        (16, torch.float16, {"attn_mask": True}, "gradient of a mask"),
    ],
)
def test_what_no_kernel_serves(triton_device, dim, dtype, options, reason):
    tensors = inputs(triton_device, 4, 4, dim, dtype)
    if "attn_mask" in options:
        options = {"attn_mask": zeros(4, 4, device=triton_device, requires_grad=True)}
    with pytest.raises(RuntimeError, match=f"'triton' backend was forced, but .*{reason}"):
        attention(*tensors, **options)


def test_an_unforced_fallback_is_explained(monkeypatch):
    monkeypatch.setattr("softfuse.triton.backend.serves", lambda device_type, forced: True)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    found = softfuse.explain(attention, *inputs(device, 4, 4), dropout_p=0.1)
    assert (found.backend, found.reason) == ("reference", "no kernel has dropout")


def test_the_cuda_backend_has_no_merge(device):
    with pytest.raises(RuntimeError, match="that backend has no merge_attention"):
        merge_attention(zeros(2, 3, 8, device=device), zeros(2, 3, device=device))

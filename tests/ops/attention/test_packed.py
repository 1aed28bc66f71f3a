"""`varlen_attention`. The rows outside the boundaries hold NaN, and so does their upstream gradient."""

import pytest
import torch
from support import INF, NAN, bits, short, thorough
from support.attention import TOLERANCE, assert_attends_packed, exact_packed, packed

import softfuse
from softfuse.lab import accuracy

QUERIES, KEYS = [3, 0, 140, 1, 20, 9], [5, 4, 150, 1, 0, 6]
"""Sequences that cross a tile, that lack queries or keys, and that have fewer and more queries than keys."""
WILD = [[5, 2, 9, 1], [-7, 3, 2**31 - 1, 4], [2**40, -(2**62), 2**63 - 1, -(2**63)], [0, 12, 0, 12]]


def with_gradients(query, key, value, *boundaries, upstream=None, **options):
    """The output, the lse, and the gradients of the query, the key and the value."""
    leaves = [x.detach().requires_grad_() for x in (query, key, value)]
    found = softfuse.varlen_attention(*leaves, *boundaries, return_lse=True, **options)
    grads = torch.autograd.grad(found, leaves, upstream or [torch.ones_like(x) for x in found])
    return *(x.detach() for x in found), *grads


def every_option(device, dtype=torch.float32):
    sinks = torch.randn(2, device=device, dtype=dtype, requires_grad=True)
    return {"window": 7, "softcap": 3.0, "scale": 0.4, "sinks": sinks}


def test_causal_self_attention(unmasked_device):
    assert_attends_packed(*packed(unmasked_device, QUERIES, spare=3), is_causal=True)


@pytest.mark.parametrize("is_causal", [False, thorough(True)])
def test_keys_with_their_own_boundaries(unmasked_device, is_causal):
    assert_attends_packed(*packed(unmasked_device, QUERIES, KEYS, spare=3), is_causal=is_causal)


def test_top_left_alignment(unmasked_device):
    arguments = packed(unmasked_device, QUERIES, KEYS, spare=1)
    assert_attends_packed(*arguments, is_causal=True, align="top_left")
    assert_attends_packed(*arguments, backward=False, window=3, align="top_left")


def test_every_option_and_rows_before_the_first_boundary(unmasked_device):
    q, k, v, cu_q, cu_k = packed(unmasked_device, [2, 30, 4, 9], [6, 41, 0, 6], spare=3)
    q[:2], k[:6], v[:6] = NAN, NAN, INF
    assert_attends_packed(q, k, v, cu_q[1:], cu_k[1:], **every_option(unmasked_device))


@pytest.mark.parametrize("k_lengths", [None, KEYS], ids=["shared", "own"])
@pytest.mark.parametrize("variant", ["full", "causal", "top left", "everything"])
def test_both_forms_of_the_reference(either_form, k_lengths, variant):
    variants = {"full": {}, "causal": {"is_causal": True}, "top left": {"window": 3, "align": "top_left"}}
    options = (variants | {"everything": every_option("cpu", torch.float64)})[variant]
    q, k, v, cu_q, cu_k = packed("cpu", QUERIES, k_lengths, dtype=torch.float64, value_dim=5, spare=3)
    q[:3] = k[:3] = NAN
    assert_attends_packed(q, k, v, cu_q[1:], None if cu_k is None else cu_k[1:], **options)


@pytest.mark.thorough
@pytest.mark.parametrize(("heads", "dim", "value_dim"), [((1, 1), 80, 80), ((6, 2), 128, 128), ((2, 1), 192, 128)])
def test_heads_and_dims(unmasked_device, heads, dim, value_dim):
    arguments = packed(unmasked_device, [70, 3, 130], None, dim, torch.bfloat16, heads, value_dim)
    assert_attends_packed(*arguments, is_causal=True)


def test_float32_and_boundaries_of_any_integer_type_and_stride(attention_device):
    q, k, v, cu_q, cu_k = packed(attention_device, [5, 9], [7, 2], dtype=torch.float32)
    assert_attends_packed(q, k, v, torch.stack([cu_q, -cu_q], 1).long()[:, 0], cu_k.to(torch.int16))


def test_views_of_one_projection_are_not_copied(unmasked_device):
    q, k, v, cu_q, _ = packed(unmasked_device, [5, 9])
    arguments = (*torch.cat([q, k, v], 1).split([2, 1, 1], 1), cu_q)
    assert_attends_packed(*arguments, is_causal=True)
    assert not softfuse.explain(softfuse.varlen_attention, *arguments, is_causal=True).copies_input


def test_an_empty_sequence_and_rows_past_the_last_boundary(unmasked_device):
    v = torch.tensor([0, 1, 2, 3, 4, NAN, NAN]).to(unmasked_device, torch.float16)[:, None, None].repeat(1, 1, 16)
    cu_q = torch.tensor([0, 2, 2, 5], dtype=torch.int32, device=unmasked_device)
    output = softfuse.varlen_attention(v.new_zeros(7, 2, 16), torch.zeros_like(v), v, cu_q, is_causal=True)
    assert output[:, 0, 0].tolist() == pytest.approx([0, 0.5, 2, 2.5, 3, 0, 0], rel=1e-3, abs=0)


@pytest.mark.parametrize(("queries", "keys", "spare"), [([], [], 3), ([0, 0], [0, 0], 0), ([2], [0], 0), ([0], [2], 0)])
def test_nothing_to_attend_to(attention_device, queries, keys, spare):
    arguments = packed(attention_device, queries, keys, spare=spare)
    output, lse, *grads = with_gradients(*arguments)
    assert [x.shape for x in (output, *grads)] == [x.shape for x in (arguments[0], *arguments[:3])]
    assert not any(x.any() for x in (output, *grads))
    assert (lse == -INF).all()


@pytest.mark.parametrize("step", [200.0, thorough(-200.0)])
def test_scores_that_jump_after_the_first_tile(unmasked_device, step):
    q, k, v, cu_q, cu_k = packed(unmasked_device, [3, 5], [9, 200])
    q[..., 0], k[..., 0] = 4.0, 0.0
    k[9 + 150 :, :, 0] = step
    assert_attends_packed(q, k, v, cu_q, cu_k, backward=False, slack=5)
    ours = with_gradients(q, k, v, cu_q, cu_k)[4]
    exact = v.double().requires_grad_()
    (truth,) = torch.autograd.grad(exact_packed(q, k, exact, cu_q, cu_k)[0].sum(), exact)
    assert accuracy.norm_error(ours, truth) <= 2 * TOLERANCE[v.dtype]


def assert_stays_in_its_sequence(device, culprits, poison, **options):
    """The middle one of three sequences that share a tile gets the poison."""
    q, k, v, cu_q, _ = packed(device, [5, 6, 7])
    tensors = {"query": q, "key": k, "value": v, "grad": torch.randn_like(q), "grad_lse": torch.randn(18, 2).to(device)}
    upstream, others = [tensors["grad"], tensors["grad_lse"]], [*range(5), *range(11, 18)]
    clean = with_gradients(q, k, v, cu_q, upstream=upstream, **options)
    for culprit in culprits:
        tensors[culprit][8] = poison
    dirty = with_gradients(q, k, v, cu_q, upstream=upstream, **options)
    assert not all(x.isfinite().all() for x in dirty)
    for ours, theirs in zip(dirty, clean, strict=True):
        assert accuracy.norm_error(ours[others], theirs[others].double()) <= 2 * TOLERANCE[q.dtype]


@pytest.mark.parametrize("culprits", ["query", "key value", "grad grad_lse"])
def test_a_nan_stays_in_its_sequence(unmasked_device, culprits):
    assert_stays_in_its_sequence(unmasked_device, culprits.split(), NAN, is_causal=True)


@pytest.mark.parametrize("culprit", ["query", "key", "value", "grad", "grad_lse"])
@pytest.mark.parametrize(("poison", "options"), [(INF, {}), (NAN, {"softcap": 2.0, "window": 4})], ids=["inf", "nan"])
def test_the_reference_keeps_sequences_apart(either_form, culprit, poison, options):
    assert_stays_in_its_sequence("cpu", [culprit], poison, **options)


def test_a_product_that_overflows_stays_in_its_sequence(either_form):
    q, k, v, cu_q, _ = packed("cpu", [5, 6], dtype=torch.float32)
    clean = with_gradients(q, k, v, cu_q)
    k[8], v[8] = 3e38, 3e38
    torch.testing.assert_close([x[:5] for x in with_gradients(q, k, v, cu_q)], [x[:5] for x in clean])


def test_wild_boundaries_cause_no_stray_access(unmasked_device, values_unseen):
    """The results mean nothing. The calls must end without a fault, and leave nothing that spoils the next one."""
    q, k, v, *good = packed(unmasked_device, [4, 4, 4], [4, 4, 4])
    for cu_q, cu_k in zip(WILD, [*WILD[1:], WILD[0]], strict=True):
        with_gradients(q, k, v, *(torch.tensor(x, device=unmasked_device) for x in (cu_q, cu_k)))
    assert_attends_packed(q, k, v, *(x.long() for x in good))


@pytest.mark.parametrize("dtype", [torch.float16, thorough(torch.bfloat16)], ids=short)
def test_batch_invariance(unmasked_device, dtype):
    q, k, v, cu_q, _ = packed(unmasked_device, [37, 140, 5], dtype=dtype)
    with softfuse.batch_invariant():
        together = with_gradients(q, k, v, cu_q, is_causal=True)
        alone = with_gradients(q[37:177], k[37:177], v[37:177], cu_q[1:3] - 37, is_causal=True)
    assert all(torch.equal(bits(x[37:177]), bits(y)) for x, y in zip(together, alone, strict=True))


def test_autocast_is_as_for_attention(attention_device):
    q, k, v, cu_q, _ = packed(attention_device, [5, 9], dtype=torch.float32)
    with torch.autocast(attention_device.type, torch.float16):
        output = softfuse.varlen_attention(q, k.half(), v, cu_q)
    assert output.dtype == torch.float16
    assert torch.equal(output, softfuse.varlen_attention(q.half(), k.half(), v.half(), cu_q))

"""Packed attention, paged prefill and cache scales with the rest of torch: the replay, transforms and compilers."""

import pytest
import torch
from support import NAN, thorough
from support.attention import assert_attends_packed, assert_close, assert_decodes, exact_packed, packed, paged

import softfuse
from softfuse.lab import accuracy

OPTIONS = {"window": 3, "softcap": 2.0}
with_kernels = pytest.mark.parametrize("unmasked_device", ["cuda", "triton"], indirect=True)


def everything(q, k, v, sinks, *rest):
    output, lse = softfuse.varlen_attention(q, k, v, *rest, sinks=sinks, return_lse=True, **OPTIONS)
    return output, lse.nan_to_num(neginf=0.0)


def small_arguments():
    """The differentiable arguments, and the boundaries. The last row is in no sequence."""
    q, k, v, *boundaries = packed("cpu", [2, 0, 3], [4, 1, 2], 2, torch.float64, spare=1)
    return [x.nan_to_num().requires_grad_() for x in (q, k, v, torch.randn(2).double())], boundaries


@with_kernels
def test_a_replay_follows_the_boundaries_and_the_numbers(unmasked_device, checked):
    for lengths, scale in (([5, 9], 0.3), ([12, 2], 0.2)):
        arguments = packed(unmasked_device, lengths)
        assert_attends_packed(*arguments, is_causal=True, scale=scale)
        found = softfuse.varlen_attention(*arguments, max(lengths), lengths[0], is_causal=True, return_lse=True)
        assert_close(found, exact_packed(*arguments, is_causal=True))
    assert len(checked) == 2
    with pytest.raises(TypeError, match="max_q must be an int"):
        softfuse.varlen_attention(*arguments, 1.5, is_causal=True, return_lse=True)
    if unmasked_device.type == "cpu":
        arguments[3][2] = 15
        with pytest.raises(ValueError, match="cu_seq_q ends at 15, but query has 14 tokens"):
            softfuse.varlen_attention(*arguments, is_causal=True, return_lse=True)


@with_kernels
def test_a_replay_of_paged_prefill_follows_its_tensors(unmasked_device, checked):
    for lengths, queries in (([40, 9], [7, 2]), ([5, 33], [1, 8])):
        arguments = paged(unmasked_device, lengths, queries=queries)
        assert_decodes(*arguments)
    assert len(checked) == 1
    if unmasked_device.type == "cpu":
        arguments[3][1, 2] = -1
        with pytest.raises(IndexError, match=r"block_table\[1, 2\] is -1"):
            softfuse.paged_attention(*arguments[:5], cu_seq_q=arguments[5], return_lse=True)


def test_a_replay_follows_the_scales(triton_device, checked):
    arguments = paged(triton_device, [40, 9], cache_dtype=torch.float8_e4m3fn)
    for first, second in ((0.5, 1.0), (1.5, 0.25)):
        assert_decodes(*arguments, k_scale=first, v_scale=second)
        assert_decodes(*arguments, k_scale=torch.tensor(second, device=triton_device), v_scale=first)
    assert len(checked) == 2
    with pytest.raises(ValueError, match="v_scale must be a number, and finite"):
        softfuse.paged_attention(*arguments, return_lse=True, k_scale=0.5, v_scale=NAN)
    if triton_device.type == "cpu":
        with pytest.raises(ValueError, match="k_scale must be finite"):
            softfuse.paged_attention(*arguments, return_lse=True, k_scale=torch.tensor(NAN), v_scale=1.5)


def test_derivatives_of_any_order_and_mode(either_form):
    leaves, boundaries = small_arguments()

    def function(*leaves):
        return everything(*leaves, *boundaries)

    checks = {"check_forward_ad": True, "check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(function, leaves, **checks)
    assert torch.autograd.gradgradcheck(function, leaves, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("transform", ["grad", "vmap of grad", "jacrev twice", "hessian", "functional"])
def test_torch_func(transform):
    leaves, boundaries = small_arguments()
    (q, k, v, sinks), func = (x.detach() for x in leaves), torch.func
    apply = {
        "grad": func.grad,
        "vmap of grad": lambda f: lambda x: func.vmap(func.grad(f))(torch.stack([x, 2 * x])),
        "jacrev twice": lambda f: func.jacrev(func.jacrev(f)),
        "hessian": func.hessian,
        "functional": func.functionalize,
    }[transform]

    def exact(k):
        parts = [(q[:2], k[:4], v[:4]), (q[2:5], k[5:7], v[5:7])]
        options = {"sinks": sinks, "align": "bottom_right", "return_lse": True, **OPTIONS}
        return [y for part in parts for y in softfuse.attention(*(x.transpose(0, 1) for x in part), **options)]

    ours = apply(lambda x: sum(y.square().sum() for y in everything(q, x, v, sinks, *boundaries)))(k)
    assert accuracy.norm_error(ours, apply(lambda x: sum(y.square().sum() for y in exact(x)))(k)) < 1e-12


def test_vmap_over_boundaries():
    q, k, v, _, _ = packed("cpu", [9], dtype=torch.float64)
    boundaries = torch.tensor([[0, 4, 9], [1, 1, 7]])
    found = torch.func.vmap(lambda cu_q: softfuse.varlen_attention(q, k, v, cu_q, is_causal=True))(boundaries)
    torch.testing.assert_close(found, torch.stack([exact_packed(q, k, v, x, is_causal=True)[0] for x in boundaries]))


@pytest.mark.parametrize("attention_device", ["reference", thorough("triton")], indirect=True)
@pytest.mark.parametrize("dynamic", [True, False])
def test_one_compiled_graph_serves_every_batch(attention_device, dynamic):
    """Without dynamic shapes the token count stays the same, and the maxima still must not cause a recompilation."""
    torch.compiler.reset()
    backend = "inductor" if attention_device.type == "cuda" else "aot_eager"
    compiled = torch.compile(everything, fullgraph=True, dynamic=dynamic, backend=backend)
    sinks = torch.zeros(2, device=attention_device)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for lengths in ([5, 9], [7, 3, 12, 1] if dynamic else [11, 3]):
            *leaves, cu_q, _ = packed(attention_device, lengths, dtype=torch.float32)
            arguments = (*(x.requires_grad_() for x in leaves), sinks, cu_q, None, max(lengths), max(lengths))
            ours, eager = compiled(*arguments), everything(*arguments)
            torch.testing.assert_close(ours, eager)
            torch.testing.assert_close(*(torch.autograd.grad(x.sum() + y.sum(), leaves) for x, y in (ours, eager)))


@pytest.mark.parametrize("attention_device", ["reference", thorough("triton")], indirect=True)
def test_compiled_prefill_from_a_float8_cache(attention_device):
    def step(q, k, v, table, lengths, cu_q, k_scale):
        return softfuse.paged_attention(q, k, v, table, lengths, cu_seq_q=cu_q, k_scale=k_scale, v_scale=0.5)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    k_scale = torch.tensor([0.5, 2.0], device=attention_device)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for lengths, queries in (([70, 9, 3, 5, 5], [7, 2, 2, 0, 3]), ([20, 90, 3], [3, 9, 1])):
            q, k, v, *rest = paged(attention_device, lengths, width=13, queries=queries, cache_dtype=torch.float8_e5m2)
            arguments = (q, k.clone(), v.clone(), *rest, k_scale)
            assert torch.equal(compiled(*arguments), step(*arguments))


def test_the_formula_of_paged_prefill_compiles_without_graph_breaks():
    query, *rest, cu_q = paged("cpu", [20, 3], dtype=torch.float32, queries=[4, 2])
    torch.compiler.reset()
    compiled = torch.compile(softfuse.paged_attention, fullgraph=True, backend="eager")
    expected = softfuse.paged_attention(query, *rest, cu_seq_q=cu_q)
    torch.testing.assert_close(compiled(query.requires_grad_(), *rest, cu_seq_q=cu_q), expected)


def test_the_operators_pass_torchs_checks():
    q, k, v, cu_q, _ = packed("cpu", [5, 9], dtype=torch.float32)
    options = (None, None, "bottom_right", None, 0.0, "", None, False)
    arguments = ([q.requires_grad_(), k, v, cu_q], "query key value cu_seq_q", *options)
    tests = ("test_schema", "test_faketensor")
    assert set(torch.library.opcheck(torch.ops.softfuse.varlen_attention, arguments, test_utils=tests)) == set(tests)


def test_symbolic_tracing_and_meta_tensors():
    q, k, v, cu_q, _ = packed("cpu", [5, 9])
    traced = torch.fx.symbolic_trace(lambda q, k, v, cu_q, n: softfuse.varlen_attention(q, k, v, cu_q, None, n))
    assert torch.equal(traced(q, k, v, cu_q, 9), softfuse.varlen_attention(q, k, v, cu_q))
    q, *rest = packed("meta", [5, 9])
    softfuse.varlen_attention(q.requires_grad_(), *rest).sum().backward()
    assert (q.grad.shape, q.grad.device.type) == (q.shape, "meta")

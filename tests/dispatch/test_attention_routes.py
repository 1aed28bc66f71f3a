"""Attention with the rest of torch: derivatives, transforms, compilers, dropout and memory."""

import gc
import weakref
from functools import partial

import pytest
import torch
from support import bits, thorough
from support.attention import assert_attends, assert_close, assert_decodes, exact, inputs, paged
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import scaled_dot_product_attention as sdpa

import softfuse
from softfuse.lab import accuracy
from softfuse.reference import attention as reference

OPTIONS = {"window": 3, "align": "bottom_right", "softcap": 2.0}


def everything(q, k, v, mask, sinks, **more):
    return tuple(softfuse.attention(q, k, v, mask, enable_gqa=True, sinks=sinks, return_lse=True, **OPTIONS, **more))


def small_leaves():
    tensors = (*inputs("cpu", 3, 4, 2, torch.float64), torch.randn(3, 4).double(), torch.randn(2).double())
    return [x.requires_grad_() for x in tensors]


def test_derivatives_of_any_order_and_mode():
    checks = {"check_forward_ad": True, "check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(everything, small_leaves(), **checks)
    assert torch.autograd.gradgradcheck(everything, small_leaves(), check_fwd_over_rev=True, fast_mode=True)


def test_a_second_derivative_after_a_kernel(triton_device):
    q, k, v = inputs(triton_device, 9, 9, dtype=torch.float32)

    def curvature(function, q):
        (grad,) = torch.autograd.grad(
            function(q.requires_grad_(), k, v, is_causal=True)[0].square().sum(), q, None, True, True
        )
        return torch.autograd.grad(grad.square().sum(), q)[0]

    ours = curvature(partial(softfuse.attention, return_lse=True), q)
    assert accuracy.norm_error(ours, curvature(exact, q.detach().double())) < 1e-5


@pytest.mark.parametrize("shape", [(20, 30), (1, 2, 1, 30), (20, 1)], ids=str)
def test_a_mask_gets_its_gradient(monkeypatch, shape):
    monkeypatch.setattr(reference, "SLAB_SCORES", 1)
    monkeypatch.setattr(reference, "GPU_SLAB_SCORES", 1)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    mask = torch.randn(shape, device=device, requires_grad=True)
    assert_attends(*inputs(device, 20, 30, dtype=torch.float32), attn_mask=mask, window=9)


@pytest.mark.parametrize("transform", ["grad", "vmap of grad", "jacrev twice", "hessian", "jacfwd twice", "functional"])
def test_torch_func(transform):
    q, k, v, mask, sinks = (x.detach() for x in small_leaves())
    func = torch.func
    apply = {
        "grad": func.grad,
        "vmap of grad": lambda f: lambda x: func.vmap(func.grad(f))(torch.stack([x, 2 * x])),
        "jacrev twice": lambda f: func.jacrev(func.jacrev(f)),
        "hessian": func.hessian,
        "jacfwd twice": lambda f: func.jacfwd(func.jacfwd(f)),
        "functional": func.functionalize,
    }[transform]
    ours = apply(lambda x: sum(y.square().sum() for y in everything(q, x, v, mask > -1, sinks)))(k)
    truth = apply(lambda x: sum(y.square().sum() for y in exact(q, x, v, mask > -1, sinks=sinks, **OPTIONS)))(k)
    assert accuracy.norm_error(ours, truth) < 1e-12


@pytest.mark.parametrize("attention_device", ["triton", thorough("reference")], indirect=True)
def test_one_compiled_graph_serves_every_length(attention_device):
    def step(q, k, v, mask, sinks):
        parts = [everything(q, k, v, mask, sinks), softfuse.attention(q, k, v, window=k.shape[2] // 2, return_lse=True)]
        output, lse = softfuse.merge_attention([part[0] for part in parts], [part[1] for part in parts])
        return output.transpose(1, 2).flatten(2), lse

    torch.compiler.reset()
    backend = "inductor" if attention_device.type == "cuda" else "aot_eager"
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for queries, keys in ((5, 9), (7, 12)):
            leaves = [x.requires_grad_() for x in inputs(attention_device, queries, keys, dtype=torch.float32)]
            more = torch.rand(queries, keys, device=attention_device) > 0.2, torch.zeros(2, device=attention_device)
            ours, eager = compiled(*leaves, *more), step(*leaves, *more)
            torch.testing.assert_close(ours, eager)
            torch.testing.assert_close(*(torch.autograd.grad(x.sum() + y.sum(), leaves) for x, y in (ours, eager)))


def test_compiled_decoding(attention_device):
    arguments, function = paged(attention_device, [20, 3]), partial(softfuse.paged_attention, window=9)
    out = torch.empty_like(arguments[0])
    torch.compiler.reset()
    torch.compile(lambda out: function(*arguments, out=out), fullgraph=True, backend="aot_eager")(out)
    assert torch.equal(out, function(*arguments))


def test_the_formula_compiles_without_graph_breaks():
    query, *rest = paged("cpu", [20, 3])
    torch.compiler.reset()
    compiled = torch.compile(softfuse.paged_attention, fullgraph=True, backend="eager")
    assert torch.equal(compiled(query.requires_grad_(), *rest), softfuse.paged_attention(query, *rest))


def test_no_route_uses_a_kernel_for_a_mask_that_requires_grad(triton_device):
    tensors = (*inputs(triton_device, 9, 9), torch.zeros(9, 9, device=triton_device))
    graph = make_fx(lambda q, k, v, mask: softfuse.attention(q, k, v, mask))(*tensors)
    tensors[3].requires_grad_()
    for function in (softfuse.attention, graph, partial(softfuse.explain, "attention")):
        with pytest.raises(RuntimeError, match="forced, but no kernel gives the gradient of a mask"):
            function(*tensors)


def test_an_exported_graph_has_gradients():
    class Module(torch.nn.Module):
        forward = staticmethod(lambda q, k, v, mask, sinks: everything(q, k, v, mask, sinks))

    leaves = small_leaves()
    exported = torch.export.export(Module(), tuple(x.detach() for x in leaves))
    assert "softfuse.attention" in str(exported.graph)
    assert torch.autograd.gradcheck(exported.module(), leaves, fast_mode=True, check_forward_ad=True)


def test_meta_tensors():
    q, k, v = (x.requires_grad_() for x in inputs("meta", 2**20, 4))
    softfuse.attention(q, k, v).sum().backward()
    assert (q.grad.shape, q.grad.device.type) == (q.shape, "meta")


def test_plain_dropout_is_torchs():
    tensors = inputs("cpu", 9, 9, dtype=torch.float32, heads=(2, 2))
    results = []
    for function in (softfuse.attention, sdpa):
        torch.manual_seed(1)
        results.append(function(*tensors, dropout_p=0.3, is_causal=True))
    assert torch.equal(*results)
    assert not softfuse.attention(*tensors, dropout_p=1.0).any()


def test_dropout_with_other_options_is_fair_and_independent():
    q, k, v = torch.zeros(2, 2, 256, 4), torch.zeros(256, 4), torch.eye(256)
    first, second = (256 * softfuse.attention(q, k, v, dropout_p=0.25, softcap=5.0) for _ in range(2))
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    signs = (first - 1) * 3**0.5  # Mean 0, variance 1.
    pairs = signs * signs.roll(1, -1)
    others = [*(signs * signs.roll(1, dim) for dim in range(4)), pairs * pairs.roll(1, -2), signs * (second - 1)]
    for statistic in (signs, *others):
        assert statistic.mean().abs() < 6 / 512


def test_the_backward_pass_draws_the_same_dropout():
    def seeded(*leaves):
        torch.manual_seed(2)
        return everything(*leaves, dropout_p=0.4)

    assert torch.autograd.gradcheck(seeded, small_leaves(), fast_mode=True)


def test_a_sequence_does_not_depend_on_its_batch(attention_device):
    def results(*tensors):
        leaves = [x.detach().requires_grad_() for x in tensors]
        output = softfuse.attention(*leaves, is_causal=True, align="bottom_right")
        return [bits(x[-1]) for x in (output, *torch.autograd.grad(output.square().sum(), leaves))]

    for queries, keys in ((20, 30), (1, 520)):
        tensors = inputs(attention_device, queries, keys, dtype=torch.float32, heads=(1, 1), batch=2)
        with softfuse.batch_invariant():
            assert all(map(torch.equal, results(*tensors), results(*(x[1:] for x in tensors))))


@torch.no_grad()
def test_a_repeated_call_skips_the_checks_and_follows_its_tensors(triton_device, checked):
    for _ in range(2):
        q, k, v = (x[0] for x in inputs(triton_device, 9, 20))
        mask, sinks = torch.rand(9, 20, device=triton_device) > 0.3, torch.nn.Parameter(q[:, 0, 0].clone())
        assert_close(softfuse.attention(q, k, v, mask, sinks=sinks, return_lse=True), exact(q, k, v, mask, sinks=sinks))
        arguments = paged(triton_device, [20, 3], width=40)
        expected, out = assert_decodes(*arguments).output, torch.empty_like(arguments[0])
        assert softfuse.paged_attention(*arguments, out=out) is out
        assert torch.equal(out, expected)
        assert out._version == 1
    assert len(checked) == 3


def test_a_call_that_only_resembles_a_cached_one_is_not_replayed(triton_device):
    q, k, v = inputs(triton_device, 9, 9, dtype=torch.float32)
    for _ in range(2):
        assert_attends(q, k, v, backward=False, window=1)
        assert_attends(q.contiguous(), k, v, backward=False, window=1)
        assert_attends(q, k, v, backward=False, sinks=torch.ones(2, dtype=torch.float64, device=triton_device))
        assert_attends(q, torch._neg_view(k), v, backward=False, window=3)
    assert_attends(q, k, v, window=3)
    with pytest.raises(TypeError, match="window must be an int"):
        assert_attends(q, k, v, backward=False, window=True)

    arguments = paged(triton_device, [20, 3])
    cache = arguments[1]._base.flatten()
    softfuse.paged_attention(*arguments, out=torch.empty_like(arguments[0]))
    with pytest.raises(RuntimeError, match="out partly overlaps key_cache"):
        softfuse.paged_attention(*arguments, out=cache[:128].view(2, 4, 16))


def test_a_cached_call_keeps_no_tensor_alive(triton_device):
    tensors = [x.contiguous() for x in inputs(triton_device, 9, 9)]
    references = [weakref.ref(x.untyped_storage()) for x in (*tensors, softfuse.attention(*tensors))]
    del tensors
    gc.collect()
    assert [reference() for reference in references] == [None] * 4

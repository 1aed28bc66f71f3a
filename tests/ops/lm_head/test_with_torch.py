"""The LM head under compilers, transforms, autocast and saved-tensor hooks, and what `explain` says of it."""

from types import SimpleNamespace

import pytest
import torch
from support import thorough
from support.lm_head import exact_linear_logprobs, exact_linear_loss, head, row_error, trainable
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import softfuse
from softfuse import linear_cross_entropy as loss
from softfuse import linear_token_logprobs as logprobs
from softfuse.ops.lm_head import chunked


def objective(x, w, tokens):
    found = logprobs(x, w, tokens, temperature=0.8)
    return loss(x, w, tokens, z_loss=1e-3) + (found.logprobs * found.is_top1.logical_not()).mean()


def with_gradients(function, x, w, tokens):
    value = function(*(leaves := trainable(x, w)), tokens)
    return value.detach(), *torch.autograd.grad(value, leaves)


@pytest.mark.parametrize("backend", ["aot_eager", thorough("inductor")])
def test_one_compiled_graph_serves_any_number_of_rows(head_device, backend):
    torch.compiler.reset()
    compiled = torch.compile(objective, fullgraph=True, dynamic=True, backend=backend)
    for n, rows in enumerate((20, 33)):
        given = head(rows, 72, 300, device=head_device, ignored=0.2)
        with torch.compiler.set_stance("fail_on_recompile" if n else "default"):
            found = with_gradients(compiled, *given)
        torch.testing.assert_close(found, with_gradients(objective, *given))


@pytest.mark.parametrize("function", [loss, logprobs], ids=["loss", "logprobs"])
def test_the_operator_describes_itself_truly(head_device, function):
    seen = []

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, operator, types, arguments=(), options=None):
            if operator is getattr(torch.ops.softfuse, function.__name__):
                seen.append(arguments)
            return operator(*arguments, **options or {})

    x, w, tokens = head(20, 72, 320, device=head_device)
    with FlopCounterMode(display=False), Spy():
        function(*trainable(x, w), tokens)
    checks = ("test_schema", "test_faketensor", "test_autograd_registration")
    assert set(
        torch.library.opcheck(getattr(torch.ops.softfuse, function.__name__), seen[0], test_utils=checks).values()
    ) == {"SUCCESS"}


@pytest.mark.parametrize("is_portable", [False, True])
def test_an_exported_graph_takes_other_sizes_and_trains(kernel_device, is_portable):
    module = softfuse.nn.LinearCrossEntropyLoss(72, 300, dtype=torch.bfloat16, device=kernel_device)
    rows, (x, _, target) = torch.export.Dim("rows"), head(20, 72, 300, device=kernel_device)
    with softfuse.use_backend("reference" if is_portable else "cuda"):
        program = torch.export.export(module, (x, target), dynamic_shapes=({0: rows}, {0: rows}))
    assert ("softfuse" not in program.graph_module.code) == is_portable
    found, expected = (
        with_gradients(lambda x, w, t, run=run: run(x, t) + 0 * w.sum(), x[:9], x, target[:9])
        for run in (program.module(), module)
    )
    torch.testing.assert_close(found[0], expected[0])
    assert row_error(found[1], expected[1]) < 0.01


def test_second_derivatives_and_the_temperatures_gradient():
    x, w, tokens = head(3, 4, 6, torch.float64, tokens=2)
    tokens[0] = tokens[1, 1] = -100
    given = trainable(x / 5, w / 5, w[:, 1], torch.rand(3).double() + 0.5)

    def run(x, w, bias, temperature=0.7):
        return logprobs(x, w, tokens, linear_bias=bias, temperature=temperature, softcap=3.0)[:2]

    assert torch.autograd.gradcheck(run, given, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(run, given[:3], fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda x, w: loss(x, w, tokens[:, 0], z_loss=0.1), given[:2], fast_mode=True)


def test_gradients_for_each_sample_by_torch_func():
    x, w, target = head(4, 8, 20, torch.float32)
    found = torch.func.vmap(torch.func.grad(loss, 1), (0, None, 0))(x, w, target)
    exact = [
        with_gradients(exact_linear_loss, row.double(), w.double(), t)[2] for row, t in zip(x, target, strict=True)
    ]
    assert row_error(found, torch.stack(exact)) < 1e-5


def test_autocast_rounds_the_operands_and_not_the_logits(head_device):
    x, w, tokens = head(20, 72, 300, torch.float32, head_device)
    x, w = trainable(x.bfloat16(), w)
    with torch.autocast(head_device.type, torch.bfloat16):
        found = logprobs(x, w, tokens).logprobs
        found.sum().backward()
    torch.testing.assert_close(found.double(), exact_linear_logprobs(x, w.bfloat16(), tokens)[0], atol=2e-5, rtol=0)
    assert (found.dtype, x.grad.dtype, w.grad.dtype) == (torch.float32, torch.bfloat16, torch.float32)


@pytest.mark.parametrize("how", ["checkpoint", "reentrant", "offloaded"])
def test_saved_tensors_may_be_dropped_or_moved(kernel_device, how):
    given = head(20, 72, 300, device=kernel_device)
    x, w = trainable(*given[:2])
    with torch.autograd.graph.save_on_cpu() if how == "offloaded" else torch.enable_grad():
        value = (
            objective(x, w, given[2])
            if how == "offloaded"
            else checkpoint(objective, x, w, given[2], use_reentrant=how == "reentrant")
        )
    value.backward()
    assert all(map(torch.equal, (value, x.grad, w.grad), with_gradients(objective, *given)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, thorough(torch.float16)], ids=str)
def test_a_fused_backward_pass_may_follow_a_chunked_forward_pass(fused_device, launches, dtype):
    """The head is misaligned for TMA, but the copy that the hook saves is not. Under a dispatch mode, as under a
    compiler, the call cannot know that when it decides to save slopes."""
    x, w, tokens = head(20, 72, 300, dtype, fused_device, ignored=0.2)
    shifted = torch.cat([w.new_zeros(1), w.flatten()])[1:].view(w.shape)

    def run(x, w, tokens, function=logprobs):
        return function(x, w, tokens, temperature=0.5, logit_scale=0.5)[0].sum()

    assert softfuse.explain(logprobs, *trainable(x, shifted), tokens).bytes_written < 20 * 300
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved), FlopCounterMode(display=False):
        found = with_gradients(run, x, shifted, tokens)
    assert [name for name in launches if "grad" in name or "slopes" in name] == ["head_input_grad", "head_weight_grad"]
    exact = with_gradients(lambda *given: run(*given, exact_linear_logprobs), x.double(), w.double(), tokens)
    assert max(map(row_error, found[1:], exact[1:])) < 1.5 * torch.finfo(dtype).eps


def test_products_of_16_bit_operands_as_on_another_gpu(monkeypatch):
    """Torch has such products with a float32 result only on CUDA."""
    addmm, widened = torch.addmm, []

    def widening(sums, a, b, out_dtype, **options):
        widened.append((a.dtype, b.dtype, out_dtype))
        return addmm(sums, a.float(), b.float(), **options)

    monkeypatch.setattr(torch, "addmm", widening)
    monkeypatch.setattr(chunked, "_can_widen", lambda device, dtype: True)
    given = head(20, 72, 300)
    found, exact = (
        with_gradients(loss, *given),
        with_gradients(exact_linear_loss, given[0].double(), given[1].double(), given[2]),
    )
    assert widened == [(torch.bfloat16, torch.bfloat16, torch.float32)] * 4
    assert max(map(row_error, found[1:], exact[1:])) < 0.012


@pytest.mark.parametrize(
    ("capability", "accumulates", "expected"), [((8, 0), False, [True, True]), ((7, 5), True, [False, False])]
)
def test_operands_are_upcast_where_torch_has_no_such_product(monkeypatch, capability, accumulates, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(allow_fp16_accumulation=accumulates))
    assert [chunked._can_widen(torch.device("cuda"), dtype) for dtype in (torch.bfloat16, torch.float16)] == expected


def test_flops_are_those_of_a_linear_layer():
    with FlopCounterMode(display=False) as counter:
        with_gradients(loss, *head(20, 72, 300))
    assert counter.get_total_flops() == 3 * 2 * 20 * 72 * 300


def test_meta_tensors():
    found = with_gradients(objective, *head(20, 72, 300, device="meta"))
    assert [tuple(each.shape) for each in found] == [(), (20, 72), (300, 72)]


def test_explain_counts_the_products_and_says_why_a_call_is_not_fused(fused_device):
    x, w, tokens = head(300, 72, 4000, device=fused_device)
    trained, frozen = trainable(x, w), (*trainable(x), w)
    cases = [((x, w), {}), (frozen, {}), (trained, {}), (trained, {"max_memory": 2**21})]
    found = [softfuse.explain(loss, *given, tokens, **options) for given, options in cases]
    assert [(each.backend, each.schedule, each.head.products) for each in found] == [
        ("cuda", "fused", n) for n in (1, 2, 3, 4)
    ]
    assert found[2].head.scratch_bytes > 300 * 4000 * 2 > 2**21 > found[3].head.scratch_bytes
    transposed = softfuse.explain("linear_token_logprobs", x, w.T.contiguous().T, tokens)
    assert (transposed.backend, transposed.schedule) == ("cuda", "chunked")
    assert "not fused TMA needs linear_weight in contiguous rows" in str(transposed)
    assert "probabilities" in softfuse.explain(loss, x, w, torch.rand(300, 4000, device=fused_device)).reason

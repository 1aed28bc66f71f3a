"""Masks and losses under autograd, torch.compile, torch.func and CUDA graphs."""

from functools import partial

import pytest
import torch
from support import INF, exact_logprobs, exact_loss, exact_masked, thorough
from torch.fx.experimental.proxy_tensor import make_fx

import softfuse

OURS = {name: getattr(softfuse, name) for name in ("softmax", "log_softmax", "cross_entropy", "token_logprobs")}
EXACT = {
    "softmax": partial(exact_masked, "softmax"),
    "log_softmax": partial(exact_masked, "log_softmax"),
    "cross_entropy": exact_loss,
    "token_logprobs": exact_logprobs,
}
each_operation = pytest.mark.parametrize("name", OURS)
pytestmark = pytest.mark.usefixtures("_fresh_compiler")


def inputs(device, rows=5, width=64):
    """Returns logits, a bias, temperatures and tokens."""
    tokens = torch.randint(1, width, (rows,))
    tokens[0] = 0  # An ignored target, or an empty row.
    return [each.to(device) for each in (torch.randn(rows, width), torch.rand(width), torch.rand(rows) + 0.5, tokens)]


def scalar(name, function, x, bias, temperatures, tokens):
    """Runs the operation with many of its options, and reduces the result to a differentiable scalar."""
    if name == "cross_entropy":
        return function(
            x, tokens, bias.detach(), label_smoothing=0.1, z_loss=0.01, softcap=4.0, ignore_index=0
        ).square()
    if name == "token_logprobs":
        logprobs, entropy = function(x, tokens, temperature=temperatures)
        return (logprobs * entropy).sum()
    y = function(
        x, mask=bias, temperature=temperatures, softcap=4.0, lengths=tokens, is_causal=True, align="bottom_right"
    )
    return (y.where(y != -INF, 0.0) * torch.arange(x.shape[-1], device=x.device).cos()).sin().sum()


def both(name):
    return partial(scalar, name, OURS[name]), partial(scalar, name, EXACT[name])


def close(ours, exact):
    assert exact.abs().max() > 0
    torch.testing.assert_close(ours.double(), exact.double(), rtol=0, atol=5e-5 * exact.abs().max().item())


def gradient(function, x, *rest):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x, *rest), x)[0]


@each_operation
def test_second_and_third_derivatives(any_kernels, launches, name):
    x, *rest = inputs(any_kernels)
    direction = torch.randn_like(x)

    def derivatives(function, x):
        value = function(x.requires_grad_(), *rest)
        for _ in range(3):
            (grad,) = torch.autograd.grad(value, x, create_graph=True)
            yield grad
            value = (grad * direction).square().sum()

    for pair in zip(*map(derivatives, both(name), (x.clone(), x.double())), strict=True):
        close(*pair)
    assert launches[0] == name


@each_operation
def test_torch_func(kernel_device, name):
    x, *rest = inputs(kernel_device)
    tangent, batch = torch.randn_like(x), torch.stack([x, -x])
    for transform in (
        lambda f: torch.func.jvp(f, (x,), (tangent,))[1],
        lambda f: torch.func.vmap(torch.func.grad(f))(batch),
        lambda f: torch.func.jvp(torch.func.grad(f), (x,), (tangent,))[1],
    ):
        close(*(transform(lambda x, f=f: f(x, *rest)) for f in both(name)))


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "token_logprobs"])
def test_a_temperature_can_be_learnt(kernel_device, name):
    x, bias, temperatures, tokens = inputs(kernel_device)
    ours, exact = both(name)
    expected = gradient(lambda t: exact(x, bias, t, tokens), temperatures)
    for function in (ours, make_fx(ours)(x, bias, temperatures, tokens)):
        close(gradient(lambda t, f=function: f(x, bias, t, tokens), temperatures), expected)
    assert "temperature" in softfuse.explain("softmax", x, temperature=temperatures.requires_grad_()).reason


def test_minus_infinity_adds_nothing_to_the_gradient_of_a_temperature():
    x, tokens = torch.tensor([[1.0, 3.0, -INF]]), torch.tensor([0])
    for function in (
        lambda x, t: sum(softfuse.token_logprobs(x, tokens, temperature=t)).sum(),
        lambda x, t: softfuse.softmax(x, temperature=t)[0, 0],
    ):
        close(*(gradient(partial(function, each), torch.tensor([2.0])) for each in (x, x[:, :2])))


@each_operation
@pytest.mark.parametrize("any_backend", [thorough("cuda"), "cpu", thorough("reference")], indirect=True)
def test_compiles_to_one_graph_with_dynamic_shapes(any_backend, launches, name):
    ours, exact = both(name)
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for number, shape in enumerate(((5, 64), (7, 96))):
        arguments = inputs(any_backend, *shape)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            close(gradient(compiled, *arguments), gradient(exact, *arguments))
    assert launches == [name, f"{name}_backward"] * 2 * (
        softfuse.explain("softmax", arguments[0]).backend != "reference"
    )


def test_a_decode_loop_compiles_twice_at_most(any_backend):
    compiled = torch.compile(lambda x, n: softfuse.softmax(x, lengths=n), fullgraph=True, backend="aot_eager")
    x = inputs(any_backend)[0]
    for length in range(2, 14):
        with torch.compiler.set_stance("fail_on_recompile" if length > 3 else "default"):
            close(compiled(x, length)[:, :length], torch.softmax(x[:, :length], -1))


def test_export_with_a_length_that_varies(any_backend):
    class Model(torch.nn.Module):
        def forward(self, x, labels):
            return softfuse.hf.causal_lm_loss(softfuse.softmax(x, lengths=x.shape[1]), labels, 64)

    def draw(length):
        return torch.randn(2, length, 64).to(any_backend), torch.randint(64, (2, length)).to(any_backend)

    exported = torch.export.export(Model(), draw(5), dynamic_shapes=[{1: torch.export.Dim.DYNAMIC}] * 2).module()
    later = draw(9)
    close(exported(*later), Model()(*later))


def test_a_temperature_on_the_cpu_compiles_with_logits_on_another_device():
    compiled = torch.compile(softfuse.softmax, fullgraph=True, backend="aot_eager")
    assert compiled(torch.ones(2, 3, device="meta"), temperature=torch.tensor(2.0)).shape == (2, 3)


def test_inductor_with_a_mask_that_requires_grad(device, launches):
    def model(x, bias, temperatures, tokens):
        hidden = softfuse.softmax(x, scale=0.5, mask=bias, is_causal=True, align="bottom_right") * 50
        return (
            softfuse.cross_entropy(hidden, tokens, inplace_backward=True)
            + sum(softfuse.token_logprobs(hidden.clone(), tokens)).sum()
        )

    x, bias, *rest = inputs(device)
    leaves = x.requires_grad_(), bias.requires_grad_()
    grads = [torch.autograd.grad(f(*leaves, *rest), leaves) for f in (model, torch.compile(model, fullgraph=True))]
    for pair in zip(*grads, strict=True):
        close(*pair)
    assert launches.count("cross_entropy_backward") == launches.count("softmax") == 2


@each_operation
def test_tracers_and_tensors_without_data(kernel_device, name):
    (ours, exact), arguments, later = both(name), inputs(kernel_device), inputs(kernel_device)
    graph = make_fx(ours)(*arguments)
    assert f"softfuse.{name}" in graph.code
    close(gradient(graph, *later), gradient(exact, *later))
    assert ours(*(each.to("meta") for each in arguments)).shape == ()


@pytest.mark.gpu
@each_operation
def test_a_captured_step_never_synchronises_and_follows_every_input(device, name):
    (ours, exact), arguments, graph = both(name), inputs(device, 9, 50257), torch.cuda.CUDAGraph()
    torch.cuda.set_sync_debug_mode("error")
    try:
        gradient(ours, *arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph):
        grad = gradient(ours, *arguments)
    for old, new in zip(arguments, inputs(device, 9, 50257), strict=True):
        old.copy_(new)
    graph.replay()
    assert torch.equal(grad, gradient(ours, *arguments))
    close(grad, gradient(exact, *arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("in_place", [False, True])
def test_a_loss_past_2_to_the_31_values_needs_only_its_gradient(device, in_place):
    x = torch.zeros(42800, 50257, dtype=torch.bfloat16, device=device)
    tokens, last = torch.randint(50257, (42800,), device=device), x[-1].normal_().clone()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    grad = gradient(partial(softfuse.cross_entropy, reduction="sum", inplace_backward=in_place), x, tokens)
    assert torch.cuda.max_memory_allocated() - before - x.nbytes * (not in_place) < 64 * 42800 + 2**21
    torch.testing.assert_close(grad[-1], gradient(exact_loss, last, tokens[-1]), rtol=2**-7, atol=0)


@pytest.mark.parametrize("name", ["softmax", "cross_entropy", "token_logprobs"])
def test_a_repeated_call_of_several_tensors_skips_the_checks_and_follows_its_values(
    any_kernels, launches, monkeypatch, name
):
    def results(function, x, bias, temperatures, tokens):
        if name == "softmax":
            return function(x, mask=bias, temperature=temperatures, lengths=tokens)
        if name == "cross_entropy":
            return function(x, tokens, ignore_index=0, reduction="none")
        return torch.stack(function(x, tokens, temperature=temperatures))

    results(OURS[name], *inputs(any_kernels))
    later = inputs(any_kernels)
    with monkeypatch.context() as patch:
        patch.delattr("softfuse.ops.checks.transforms.scaled")
        close(results(OURS[name], *later), results(EXACT[name], *later))
    assert launches == [name] * 2
    near_misses = [later[0].t().contiguous().t(), later[1].half(), later[2][:1].expand(5), later[3].int()]
    for number, changed in enumerate(near_misses):
        arguments = [*later[:number], changed, *later[number + 1 :]]
        close(results(OURS[name], *arguments), results(EXACT[name], *arguments))
    assert results(OURS[name], later[0].requires_grad_(), *later[1:]).requires_grad

"""Autograd, torch.compile, torch.func and tensor subclasses."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import NAMES, assert_right, logits, thorough
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

import softfuse
from softfuse.core.call import Call
from softfuse.dispatch.settings import Settings
from softfuse.lab.accuracy import formula
from softfuse.ops.rows import signatures

each_operation = pytest.mark.parametrize("name", NAMES)
pytestmark = pytest.mark.usefixtures("_fresh_compiler")


def small(device, rows=3, width=64):
    return torch.randn(rows, width).to(device)


def close(ours, exact):
    assert exact.abs().max() > 0
    torch.testing.assert_close(ours.double(), exact.double(), rtol=0, atol=2e-5 * exact.abs().max().item())


@each_operation
def test_float64_passes_gradcheck(name):
    x = torch.randn(2, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(getattr(softfuse, name), x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(getattr(softfuse, name), x)


@each_operation
def test_second_and_third_derivatives(any_kernels, launches, name):
    def derivatives(function, x):
        value = function(x).sin().sum()
        for _ in range(3):
            (grad,) = torch.autograd.grad(value, x, create_graph=True)
            yield grad
            value = (grad * weights).square().sum()

    x, weights = small(any_kernels).requires_grad_(), small(any_kernels)
    exact = derivatives(lambda x: formula(name, x), x.detach().double().requires_grad_())
    for ours, theirs in zip(derivatives(getattr(softfuse, name), x), exact, strict=True):
        close(ours, theirs)
    assert launches[0] == name


@each_operation
def test_torch_func_and_forward_mode(kernel_device, name):
    function, x, tangent = getattr(softfuse, name), small(kernel_device), small(kernel_device)
    function(x)
    transforms = [
        lambda f: torch.func.jvp(f, (x,), (tangent,))[1],
        lambda f: torch.func.vmap(f)(x),
        lambda f: torch.func.vmap(torch.func.grad(lambda row: f(row).sin().sum()))(x),
        lambda f: torch.func.hessian(lambda row: f(row).sin().sum())(x[0]),
        lambda f: torch.func.functionalize(f)(x),
        lambda f: torch.autograd.functional.jacobian(f, x, vectorize=True),
    ]
    for transform in transforms:
        close(transform(function), transform(lambda x: formula(name, x)))
    with forward_ad.dual_level():
        dual = forward_ad.unpack_dual(function(forward_ad.make_dual(x, tangent)))
    close(dual.tangent, transforms[0](function))


@each_operation
def test_vmap_over_the_backward_of_a_kernel(kernel_device, launches, name):
    x = small(kernel_device).requires_grad_()
    ours, exact = getattr(softfuse, name)(x), formula(name, x)
    upstreams = torch.randn(2, *ours.shape).to(kernel_device)
    grads = [torch.func.vmap(lambda v, y=y: torch.autograd.grad(y, x, v.to(y))[0])(upstreams) for y in (ours, exact)]
    close(*grads)
    assert launches == [name]


@each_operation
def test_compiles_to_one_graph_with_dynamic_shapes(device, launches, name):
    compiled = torch.compile(
        lambda x: getattr(softfuse, name)(x * 2), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for shape in ((3, 64), (5, 1003), (7, 60)):
        x = small(device, *shape).requires_grad_()
        with torch.compiler.set_stance("fail_on_recompile" if launches else "default"):
            ours, exact = compiled(x), formula(name, x * 2)
        close(ours, exact)
        upstream = torch.randn_like(ours)
        close(*(torch.autograd.grad(result, x, upstream.to(result))[0] for result in (ours, exact)))
    assert launches == [name, f"{name}_backward"] * 3


@pytest.mark.parametrize("mode", [None, pytest.param("reduce-overhead", marks=pytest.mark.gpu)])
def test_inductor(device, launches, mode):
    def model(x):
        total = softfuse.logsumexp(x, (1, 2), keepdim=True)
        return softfuse.rms_softmax(x[:, :-1], 1, eps=1e-3), softfuse.log_softmax(x.transpose(0, 1)), total

    compiled = torch.compile(model, fullgraph=True, mode=mode)
    for _ in range(3):
        x = logits(3, 9, 64, device=device)
        results = compiled(x)
        assert set(launches) == {"logsumexp", "rms_softmax", "log_softmax"}
        for ours, eager in zip(results, model(x), strict=True):
            assert torch.equal(ours, eager)


def test_compiled_out_and_dtype(any_kernels, launches):
    x = small(any_kernels).bfloat16()
    out = torch.empty(x.shape, device=any_kernels)
    torch.compile(lambda: softfuse.softmax(x, -1, torch.float32, out=out), fullgraph=True, backend="aot_eager")()
    assert_right("softmax", out, x)
    assert launches == ["softmax"]


def test_compiled_code_follows_the_settings(kernel_device, launches):
    x = small(kernel_device)
    compiled = torch.compile(lambda x: softfuse.softmax(x), fullgraph=True, backend="aot_eager")
    compiled(x)
    with softfuse.use_backend("reference"):
        assert_right("softmax", compiled(x), x)
    assert launches == ["softmax"]

    @torch.compile(fullgraph=True, backend="aot_eager")
    def inside(x):
        with softfuse.use_backend("reference"):
            first = softfuse.softmax(x)
        with softfuse.batch_invariant():
            return first, softfuse.log_softmax(x)

    assert_right("log_softmax", inside(x)[1], x)
    assert launches == ["softmax", "log_softmax"]
    assert softfuse.explain(softfuse.softmax, x).backend == "cuda"


@each_operation
def test_compiled_transforms_are_not_silently_zero(kernel_device, name):
    x, tangent = small(kernel_device), small(kernel_device)

    def derivatives(f):
        with forward_ad.dual_level():
            dual = forward_ad.unpack_dual(f(forward_ad.make_dual(x, tangent))).tangent
        return dual, torch.func.jvp(f, (x,), (tangent,))[1], torch.func.grad(lambda x: f(x).sin().sum())(x)

    ours = torch.compile(derivatives, fullgraph=True, backend="aot_eager")(getattr(softfuse, name))
    for pair in zip(ours, derivatives(lambda x: formula(name, x)), strict=True):
        close(*pair)


@each_operation
def test_opcheck(device, launches, name):
    x = small(device, 64, 3).t().requires_grad_()
    grad = torch.randn_like(getattr(softfuse, name)(x.detach()).view(3, -1))
    for operator, tensors in ((name, {"input": x}), (f"{name}_backward", {"input": x.detach(), "grad": grad})):
        arguments = signatures.pack(Call(operator, 1, torch.float32), tensors, Settings("cuda"))
        torch.library.opcheck(getattr(torch.ops.softfuse, operator), arguments)
    assert set(launches) == {name, f"{name}_backward"}


def test_tracers_record_the_operation(kernel_device):
    module, x, later = softfuse.nn.LogSoftmax(), small(kernel_device), small(kernel_device)
    module(x)
    graphs = [make_fx(module)(x), make_fx(module, pre_dispatch=True)(x), torch.export.export(module, (x,)).module()]
    assert all("softfuse.log_softmax" in graph.code for graph in graphs)
    for traced in (*graphs, torch.fx.symbolic_trace(module)):
        assert_right("log_softmax", traced(later), later)


@each_operation
def test_a_traced_graph_has_forward_mode_derivatives(kernel_device, name):
    x, tangent = small(kernel_device), small(kernel_device)
    graph = make_fx(lambda x: getattr(softfuse, name)(x))(x)
    assert f"softfuse.{name}" in graph.code
    exact = torch.func.jvp(lambda x: formula(name, x), (x,), (tangent,))[1]
    close(torch.func.jvp(graph, (x,), (tangent,))[1], exact)
    with forward_ad.dual_level():
        close(forward_ad.unpack_dual(graph(forward_ad.make_dual(x, tangent))).tangent, exact)
    close(torch.func.jacrev(graph)(x), torch.func.jacrev(lambda x: formula(name, x))(x))


@each_operation
@pytest.mark.parametrize("any_backend", [thorough("cuda"), "cpu", thorough("reference")], indirect=True)
def test_compiles_with_a_dim_that_varies_and_rows_picked_by_a_mask(any_backend, name):
    x = small(any_backend, 64)
    compiled = torch.compile(getattr(softfuse, name), fullgraph=True, dynamic=True, backend="aot_eager")
    for dim in (1, 0, -1):
        close(compiled(x, dim), formula(name, x, dim))
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        picked = torch.compile(lambda x: getattr(softfuse, name)(x[x[:, 0] > 0]), fullgraph=True, backend="aot_eager")
        close(picked(x), formula(name, x[x[:, 0] > 0]))


def test_subclasses(kernel_device, launches):
    class Tagged(torch.Tensor):
        pass

    x = small(kernel_device)
    tagged = softfuse.softmax(x.as_subclass(Tagged))
    assert type(tagged) is Tagged
    assert torch.equal(tagged, softfuse.softmax(torch.nn.Parameter(x)))
    assert launches == ["softmax"] * 2
    for function in (softfuse.softmax, torch.compile(softfuse.softmax, fullgraph=True, backend="aot_eager")):
        assert_right("softmax", function(TwoTensor(x, -x)).b, -x)
    with softfuse.batch_invariant(), pytest.raises(RuntimeError, match="cannot hold for input of type TwoTensor"):
        softfuse.softmax(TwoTensor(x, -x))


@each_operation
def test_tensors_without_data(name):
    shape = (3,) if name == "logsumexp" else (3, 64)
    assert getattr(softfuse, name)(torch.empty(3, 64, device="meta")).shape == shape
    with FakeTensorMode():
        assert getattr(softfuse, name)(torch.empty(3, 64, device="cuda")).shape == shape


@each_operation
def test_cpu_autocast_changes_nothing_as_in_torch(name):
    for dtype in (torch.bfloat16, torch.float32):
        x = small("cpu").to(dtype)
        with torch.autocast("cpu"):
            assert getattr(softfuse, name)(x).dtype == getattr(torch, name.removeprefix("rms_"))(x, -1).dtype


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(any_kernels, reentrant):
    x = small(any_kernels).requires_grad_()
    torch.utils.checkpoint.checkpoint(softfuse.rms_softmax, x, use_reentrant=reentrant).sin().sum().backward()
    close(x.grad, torch.autograd.grad(formula("rms_softmax", x).sin().sum(), x)[0])


def test_threads(kernel_device):
    inputs = [logits(3, width, device=kernel_device) for width in (64, 64, 1003, 1003, 50257, 64)]

    def work(x):
        with softfuse.use_backend("cuda"):
            return [softfuse.softmax(x) for _ in range(20)]

    with ThreadPoolExecutor(len(inputs)) as pool:
        for x, results in zip(inputs, pool.map(work, inputs), strict=True):
            assert_right("softmax", results[0], x)
            assert all(torch.equal(result, results[0]) for result in results)

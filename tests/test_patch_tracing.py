"""`patch` where torch runs a function again, or traces it: activation checkpointing, torch.compile and export."""

import contextlib
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import assert_right, logits
from support import attention as attending
from torch.utils.checkpoint import checkpoint

import softfuse
from softfuse.lab import accuracy

recomputed = partial(checkpoint, use_reentrant=False)
patched = softfuse.patch()


def loss(x):
    return F.cross_entropy(x.sin(), torch.arange(len(x), device=x.device)).square()


def two_losses(x, wrap=lambda function: function):
    """Torch takes the second, whose target is probabilities."""
    return wrap(loss)(x) * F.cross_entropy(x, x.detach().sigmoid()) * loss(2 * x)


def assert_gradient(x, function):
    double = x.detach().double().requires_grad_()
    function(double).backward()
    assert accuracy.gradient_error(x.grad, double.grad) < 1e-4


@pytest.mark.parametrize("backward_inside", [False, True])
@pytest.mark.parametrize("backward", [torch.Tensor.backward, torch.autograd.backward], ids=["method", "function"])
def test_a_checkpoint_recomputes_with_the_same_kernels(kernel_device, launches, backward_inside, backward):
    x = logits(3, 40, device=kernel_device).requires_grad_()
    with softfuse.use_backend("cuda"), softfuse.patch():
        result = recomputed(two_losses, x)
    with softfuse.patch() if backward_inside else contextlib.nullcontext():
        backward(result, retain_graph=True)
        x.grad = None
        backward(result)
    assert (launches.count("cross_entropy"), launches.count("cross_entropy_backward")) == (6, 4)
    assert_gradient(x, two_losses)


def forced(function):
    return softfuse.use_backend("cuda")(patched(function))


def _offloaded(x):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        return two_losses(x)


ARRANGEMENTS = {
    "nested": (forced(partial(recomputed, partial(two_losses, wrap=lambda f: partial(recomputed, f)))), 2),
    "patch inside a part": (partial(recomputed, partial(two_losses, wrap=forced)), 1),
    "patch inside and outside": (forced(partial(recomputed, partial(two_losses, wrap=forced))), 2),
    "backend inside a part": (patched(partial(recomputed, partial(two_losses, wrap=softfuse.use_backend("cuda")))), 1),
    "reentrant": (forced(partial(checkpoint, two_losses, use_reentrant=True)), 0),
    "reentrant, patch inside": (partial(checkpoint, forced(two_losses), use_reentrant=True), 2),
    "another hook": (forced(_offloaded), 0),
    "no patch": (partial(recomputed, two_losses), 0),
}


@pytest.mark.parametrize("name", ARRANGEMENTS)
def test_every_arrangement_gives_the_right_gradient(kernel_device, launches, name):
    function, backward_kernels = ARRANGEMENTS[name]
    x = logits(3, 40, device=kernel_device).requires_grad_()
    forced(function(x).backward)()
    assert launches.count("cross_entropy_backward") == backward_kernels
    assert_gradient(x, two_losses)


@pytest.fixture
def graphs():
    """The operations of the last graph that `graphs.compile` has compiled."""

    class Graphs(list):
        def backend(self, module, inputs):
            self[:] = [str(node.target) for node in module.graph.nodes if node.op.startswith("call")]
            return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

        def compile(self, function, **options):
            return torch.compile(function, backend=self.backend, **options)

    torch.compiler.reset()
    yield Graphs()
    torch.compiler.reset()


def mixed(x):
    return loss(x) + (F.softmax(x, 1) * x.logsumexp(axis=0)).sum() + x.double().log_softmax(1).mean()


@pytest.mark.parametrize("where", ["around", "inside"])
def test_compile(device, launches, graphs, where):
    x = logits(3, 40, device=device).add(20).requires_grad_()
    compiled = graphs.compile(patched(mixed) if where == "inside" else mixed, fullgraph=True, dynamic=where == "inside")
    (patched(compiled) if where == "around" else compiled)(x).backward()
    names = ["cross_entropy", "softmax", "logsumexp"]
    assert [name for name in graphs if "softfuse." in name] == [f"softfuse.{name}" for name in names]
    assert {*names, *(f"{name}_backward" for name in names)} <= set(launches)
    assert_gradient(x, mixed)


def test_a_compiled_function_follows_the_patch(launches, graphs):
    x, compiled = logits(512, 512), graphs.compile(lambda x: x.softmax(1), fullgraph=True)
    for function, count in ((compiled, 0), (patched(compiled), 1), (compiled, 1)):
        assert_right("softmax", function(x), x)
        assert launches == ["softmax"] * count


def test_compiled_attention_never_takes_the_reference(hopper_device, launches, graphs):
    def attend(q, k, v):
        return [F.scaled_dot_product_attention(q[..., :dim], k[..., :dim], v, enable_gqa=True) for dim in (64, 60)]

    given = attending.inputs(hopper_device, 9, 9, 64)
    found = patched(graphs.compile(attend, fullgraph=True, dynamic=True))(*given)
    assert graphs.count("softfuse.attention") == len(launches) == 1
    assert accuracy.norm_error(found[0], attending.exact(*given)[0]) < attending.TOLERANCE[torch.float16]


def test_a_size_that_depends_on_values_stays_torchs(launches, graphs):
    x = logits(512, 512)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True), softfuse.patch():
        found = graphs.compile(lambda x: x[x[:, 0] < 0].softmax(1), fullgraph=True)(x)
    assert not launches
    assert_right("softmax", found, x)


def test_a_frame_that_dynamo_skips_runs_each_of_its_methods(launches, graphs):
    def broken_in_a_loop(x):
        for _ in range(1):
            torch._dynamo.graph_break()
            x = x.sin().exp().neg().softmax(1)
        return x

    x = logits(512, 512)
    assert_right("softmax", patched(graphs.compile(broken_in_a_loop))(x), x.sin().exp().neg())
    assert launches == ["softmax"]


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_holds_torchs_operations(strict):
    any_rows = ({0: torch.export.Dim("rows", max=1024)},)
    with softfuse.patch():
        exported = torch.export.export(torch.nn.Softmax(1), (logits(512, 512),), dynamic_shapes=any_rows, strict=strict)
    assert [str(node.target) for node in exported.graph.nodes if node.op == "call_function"] == ["aten.softmax.int"]

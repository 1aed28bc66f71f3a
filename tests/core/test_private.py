"""The private names of torch that softfuse uses. A failure here says which of them a new torch has changed."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import softfuse
from softfuse.core import private

ONLY_WITH_CUDA = {"torch._C:_cuda_getDevice", "torch._C:_cuda_getCurrentRawStream"}
ONLY_IN_OLDER_TORCH = {"torch.compiler:_is_exporting_flag"}  # The public function is right in a torch that lacks it.
# Python's own, and transformers' one name for a model's attention.
NOT_TORCHS = {"_replace", "_fields", "_make", "_asdict", "_field_defaults", "_exit", "_attn_implementation"}


def test_this_torch_has_every_name():
    private.on_compilation(id, id)
    torch._dynamo.callback_handler.remove_start_callback(id)
    torch._dynamo.callback_handler.remove_end_callback(id)
    missing = {path for path, found in private.FOUND.items() if not found} - ONLY_IN_OLDER_TORCH
    assert missing - (set() if torch.backends.cuda.is_built() else ONLY_WITH_CUDA) == set()


def test_a_constant_function_is_marked_as_torch_would():
    assert vars(private.constant_to_dynamo(lambda: 0)) == vars(torch.compiler.assume_constant_result(lambda: 0)) != {}


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_each_kind_of_module_hook_is_seen(kind):
    module = torch.nn.Identity()
    assert not private.has_hooks(module)
    getattr(module, f"register_{kind}_hook")(print)
    assert private.has_hooks(module)


def test_no_other_module_uses_a_private_name():
    def is_private(name):
        return name.startswith("_") and not name.startswith("__") and name not in NOT_TORCHS

    package, uses = Path(softfuse.__file__).parent, []
    for file in set(package.rglob("*.py")) - {Path(private.__file__), package / "hf" / "internals.py"}:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Attribute):
                names = [] if ast.unparse(node.value) == "self" else [node.attr]
            elif isinstance(node, ast.Import | ast.ImportFrom):
                paths = [f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names]
                names = [name for path in paths if path.startswith("torch") for name in path.split(".")]
            else:
                continue
            uses += [f"{file.relative_to(package)}:{node.lineno}: {name}" for name in names if is_private(name)]
    assert uses == []


@pytest.fixture(params=["torch's", "the fallback"])
def guard(request, monkeypatch):
    monkeypatch.setitem(private.FOUND, "torch._C:_dynamo.guards.TensorGuards", request.param == "torch's")
    return private.tensor_guard


def test_a_guard_tells_tensors_apart(guard):
    x = torch.zeros(4, 4)
    matches = guard(x, [4, 4], [4, 1])
    assert matches(torch.ones(4, 4))
    others = [x.t(), x.half(), x[:2], x[0], x.to("meta"), x.to_sparse(), torch.nn.Parameter(x, False), None, 1.0]
    others += [x.clone().requires_grad_(), x._neg_view(), torch._efficientzerotensor(4, 4)]
    assert [i for i, other in enumerate(others) if matches(other)] == []
    resizable = guard(x, [None, 4], [None, None])
    assert [resizable(other) for other in (torch.ones(9, 8)[:, ::2], torch.ones(4, 5))] == [True, False]


def test_a_guard_tells_the_threads_modes_apart(guard):
    x = torch.zeros(4)
    matches, seen = guard(x, [4], [1]), []
    for mode in (torch.autocast("cpu"), torch.inference_mode()):
        with mode:
            seen.append(matches(x))
    torch.func.vmap(lambda y: seen.append(matches(x)) or y)(x)
    torch.func.grad(lambda y: seen.append(matches(x)) or y.sum())(x)
    with torch.no_grad():
        assert not guard(x.requires_grad_(), [4], [1])(x.detach())
    assert seen == [False] * 4


def test_what_is_watching_the_thread():
    x, seen = torch.zeros(2), {}
    assert not any((private.is_watched(), private.functorch_is_active(), private.any_autocast_is_enabled()))
    assert not any((private.is_exporting(), private.is_pre_dispatch_tracing(), private.has_saved_tensor_hooks()))
    with forward_ad.dual_level():
        seen["forward AD"] = private.is_watched() and private.forward_ad_is_active()
    with FlopCounterMode(display=False):
        seen["a dispatch mode"] = private.is_watched() and len(private.dispatch_modes()) == 1
    with torch.autocast("cpu"):
        seen["autocast"] = private.any_autocast_is_enabled()
    with torch.autograd.graph.save_on_cpu():
        seen["hooks"] = private.has_saved_tensor_hooks()
    torch.func.vmap(lambda y: seen.update(vmap=private.functorch_is_active() > private.is_functionalizing()) or y)(x)
    torch.func.functionalize(lambda y: seen.update(functionalize=private.is_functionalizing()) or y)(x)

    class Exported(torch.nn.Module):
        def forward(self, y):
            seen["export"] = private.is_exporting() and private.is_pre_dispatch_tracing()
            return y + 1

    torch.export.export(Exported(), (x,), strict=False)
    seen["not export"] = (
        torch.compile(lambda y: y + private.is_exporting(), backend="eager", fullgraph=True)(x).sum() == 0
    )
    assert [name for name, is_right in seen.items() if not is_right] == []
    assert len(seen) == 8


def test_what_is_known_of_a_tensor():
    x = torch.zeros(4)
    assert (private.base_of(x), private.storage_users(x), private.version_of(x)) == (None, 1, 0)
    view = x[1:].add_(1)
    assert private.base_of(view) is x
    assert (private.storage_users(x), private.version_of(x)) == (2, 1)
    assert (private.is_alias_of(view, x), private.is_alias_of(x.clone(), x)) == (True, False)
    assert (private.is_zero_tensor(x), private.is_zero_tensor(torch._efficientzerotensor(2))) == (False, True)
    assert (private.has_storage(x), private.has_storage(x.to_sparse())) == (True, False)


def test_the_allocator_follows_a_layout(kernel_device):
    like = torch.empty(3, 5, dtype=torch.float16, device="meta").t()
    new = private.EMPTY_STRIDED[kernel_device.type](tuple(like.shape), like.stride(), like.dtype)
    assert (new.shape, new.stride(), new.dtype, new.device) == (like.shape, like.stride(), like.dtype, kernel_device)


def test_a_reinterpreted_tensor_shares_memory_but_is_no_view():
    x = torch.arange(4.0)[1:]
    value = private.reinterpret(x, (), (), 1)
    assert (value.item(), value.data_ptr(), private.base_of(value)) == (2.0, x.data_ptr() + 4, None)
    value += 1
    assert private.version_of(x) == 0


@pytest.mark.gpu
def test_the_current_stream_and_device():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert private.current_stream(stream.device.index) == stream.cuda_stream
    assert private.current_device() == torch.cuda.current_device()


WITHOUT = """
import pkgutil, sys, torch
resolve, hidden = pkgutil.resolve_name, sys.argv[1:]
pkgutil.resolve_name = lambda path: resolve(path + "_is_gone" * path.endswith(tuple(hidden)))
import softfuse
device = "cuda" if torch.cuda.is_available() else "cpu"
with softfuse.use_backend(device):
    for _ in range(2):
        x = torch.randn(4, 9, device=device, requires_grad=True)
        target = torch.arange(4, device=device)
        (ours,) = torch.autograd.grad(softfuse.cross_entropy(x * 1, target, inplace_backward=True), x)
        torch.testing.assert_close(ours, torch.autograd.grad(torch.nn.functional.cross_entropy(x, target), x)[0])
print(sorted(path for path, found in softfuse.core.private.FOUND.items() if not found))
"""


def without(*names):
    return subprocess.run([sys.executable, "-c", WITHOUT, *names], capture_output=True, text=True, check=False)


def test_kernels_still_serve_without_the_names_that_have_a_fallback():
    names = ["TensorGuards", "_empty_strided_cpu", "_empty_strided_cuda", "_cuda_getDevice", "_is_tracing"]
    names += ["_cuda_getCurrentRawStream", "_is_any_autocast_enabled", "_disable_dynamo", "_storage_Use_Count"]
    names += ["_top_saved_tensors_default_hooks", "_will_engine_execute_node", "FakeTensor", "FunctionalTensor"]
    names += ["_reinterpret_tensor"]
    done = without(*names)
    assert done.returncode == 0, done.stderr
    assert [name for name in names if name not in done.stdout] == []


def test_a_missing_name_without_a_fallback_is_named():
    assert (
        f"softfuse needs torch._C._has_storage, which torch {torch.__version__} does not"
        in without("_has_storage").stderr
    )

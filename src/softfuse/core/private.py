"""Every private name of torch that softfuse uses. No other module may use one.

A new torch may drop or change any of them. Each is therefore looked up by its path, and one that is missing either has
a slower or more cautious fallback, or raises a clear error when it is first needed. tests/core/test_private.py checks
that each still exists and still behaves as softfuse expects.
"""

import contextlib
import inspect
import pkgutil
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

F = TypeVar("F", bound=Callable[..., Any])

FOUND: dict[str, bool] = {}
"""Whether this torch has each path that has been looked up."""


def _find(path: str, fallback: Any = None) -> Any:
    """The object at "module:attribute". If it is missing and has no fallback, a function that raises."""

    def missing(*args: Any, **kwargs: Any) -> Any:
        name = path.replace(":", ".")
        raise RuntimeError(f"softfuse needs {name}, which torch {torch.__version__} does not have; upgrade softfuse")

    try:
        found, FOUND[path] = pkgutil.resolve_name(path), True
    except (ImportError, AttributeError):
        found, FOUND[path] = fallback or missing, False
    return found


def _holder(module: Any, attribute: str, fallback: Any) -> Any:
    """For a module variable that changes: the module itself, or a stand-in in which it has the `fallback` value."""
    FOUND[f"{module.__name__}:{attribute}"] = found = hasattr(module, attribute)
    return module if found else SimpleNamespace(**{attribute: fallback})


# What is watching the current thread's calls.

functorch_is_active: Callable[[], bool] = _find("torch._C:_are_functorch_transforms_active")
dispatch_mode_count: Callable[[], int] = _find("torch._C:_len_torch_dispatch_stack")
dispatch_modes: Callable[[], list[Any]] = _find("torch.utils._python_dispatch:_get_current_dispatch_mode_stack", list)
is_jit_tracing: Callable[[], bool] = _find("torch._C:_is_tracing", lambda: torch.jit.is_tracing())  # type: ignore[attr-defined]
any_autocast_is_enabled: Callable[[], bool] = _find("torch._C:_is_any_autocast_enabled", lambda: True)
_forward_ad = _holder(forward_ad, "_current_level", 0)
_compiler = _holder(torch.compiler, "_is_exporting_flag", None)
_is_key_included = _find("torch._C:_dispatch_tls_is_dispatch_key_included")
_PRE_DISPATCH = _find("torch._C:DispatchKey.PreDispatch")
_functorch_stack = _find("torch._C:_functorch.get_interpreter_stack")
_FUNCTIONALIZE = _find("torch._C:_functorch.TransformType.Functionalize")
_saved_tensor_hooks = _find("torch._C:_autograd._top_saved_tensors_default_hooks", lambda ignore_tracing: True)
function_modes: Callable[[], list[Any]] = _find("torch.overrides:_get_current_function_mode_stack")
_CheckpointFrame = _find("torch.utils.checkpoint:_CheckpointFrame")
compile_context: Callable[[], Any] = _find("torch._guards:CompileContext.try_get")


def forward_ad_is_active() -> bool:
    return bool(_forward_ad._current_level >= 0)


def is_watched() -> bool:
    """Whether Dynamo, forward-mode AD or a dispatch mode has to see calls. A `tensor_guard` cannot tell these."""
    return is_dynamo_compiling() or _forward_ad._current_level >= 0 or dispatch_mode_count() > 0


def is_pre_dispatch_tracing() -> bool:
    return bool(_is_key_included(_PRE_DISPATCH))


def is_functionalizing() -> bool:
    """Whether `torch.func.functionalize` is among the active transforms."""
    return any(transform.key() == _FUNCTIONALIZE for transform in _functorch_stack() or ())


def is_exporting() -> bool:
    """In torch 2.11, `torch.compiler.is_exporting()` is also True under torch.compile, but its flag is not."""
    flag: bool | None = _compiler._is_exporting_flag
    return torch.compiler.is_exporting() if flag is None else flag


def has_saved_tensor_hooks() -> bool:
    """True under activation checkpointing, for instance. Autograd does not check the versions of tensors saved so."""
    return _saved_tensor_hooks(True) is not None


def pack_hook() -> object:
    """The innermost hook that packs saved tensors, or None. If this torch does not say, a new object each time."""
    hooks = _saved_tensor_hooks(True)
    return hooks[0] if isinstance(hooks, tuple) else hooks and object()


def checkpoint_frame(hook: object) -> Any:
    """The state of the non-reentrant checkpoint whose forward pass has this pack hook, or None for any other hook.

    The backward pass calls the frame's `recompute_fn`, which may be replaced.
    """
    is_checkpoints = getattr(hook, "__qualname__", "").startswith("_checkpoint_hook.")
    frame = inspect.getclosurevars(hook).nonlocals.get("frame") if is_checkpoints and callable(hook) else None
    return frame if type(frame) is _CheckpointFrame and hasattr(frame, "recompute_fn") else None


# Tensors. If one of the two classes is missing, the reference serves its tensors.

FakeTensor = _find("torch._subclasses.fake_tensor:FakeTensor")
FunctionalTensor = _find("torch._subclasses.functional_tensor:FunctionalTensor")
has_storage: Callable[[Tensor], bool] = _find("torch._C:_has_storage")
is_functional: Callable[[Tensor], bool] = _find("torch:_is_functional_tensor")
is_alias_of: Callable[[Tensor, Tensor], bool] = _find("torch._C:_is_alias_of")
_is_zero_tensor = _find("torch:Tensor._is_zerotensor")
_storage_use_count = _find("torch._C:_storage_Use_Count", lambda storage: 2**31)
_find("torch:Tensor._base"), _find("torch:Tensor._version"), _find("torch:UntypedStorage._cdata")


def _attribute(thing: Any, path: str) -> Any:
    return getattr(thing, path.rpartition(".")[2]) if FOUND[path] else _find(path)()


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of."""
    return _attribute(tensor, "torch:Tensor._base")  # type: ignore[no-any-return]


def version_of(tensor: Tensor) -> int:
    """Autograd's count of in-place changes."""
    return int(_attribute(tensor, "torch:Tensor._version"))


def is_zero_tensor(tensor: Tensor) -> bool:
    """Whether it is one of autograd's tensors of zeros, which have no memory."""
    return bool(_is_zero_tensor(tensor))


def storage_users(tensor: Tensor) -> int:
    """How many tensors refer to this tensor's storage."""
    storage = tensor.untyped_storage()
    return int(_storage_use_count(_attribute(storage, "torch:UntypedStorage._cdata"))) - 1  # Less `storage` itself.


# Autograd, operators and compilers.

below_autograd: Callable[[], contextlib.AbstractContextManager[None]] = _find("torch._C:_AutoDispatchBelowAutograd")
engine_will_execute: Callable[[Any], bool] = _find("torch._C:_will_engine_execute_node", lambda node: True)
disable_dynamo = _find("torch:_disable_dynamo", torch.compiler.disable)
"""`torch.compiler.disable`, which does not import Dynamo until the function is called."""
without_subclass_functions = _find("torch._C:DisableTorchFunctionSubclass")
tree_map_only = _find("torch.utils._pytree:tree_map_only")
legacy_reduction: Callable[[bool | None, bool | None], str] = _find("torch.nn._reduction:legacy_get_string")
assert_async: Callable[[Tensor, str], None] = _find("torch:_assert_async")
"""Fails if the tensor's one value is zero, without waiting for its device."""
REPLICATE = "_replicate_for_data_parallel"
"""The method with which `DataParallel` copies a module."""
_find(f"torch.nn:Module.{REPLICATE}")
process_group_named = _find("torch.distributed.distributed_c10d:_resolve_process_group")


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling the module does more than run its `forward`. True if this torch does not say."""
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    return any(getattr(module, kind, True) for kind in kinds)


def constant_to_dynamo(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


_FRAMES = "torch._C:_dynamo.eval_frame"
_set_frame_strategy = _find(f"{_FRAMES}.set_code_exec_strategy")
_FrameStrategy, _SKIP_FRAME = _find(f"{_FRAMES}._FrameExecStrategy"), _find(f"{_FRAMES}._FrameAction.SKIP")


def only_inlined_by_dynamo(function: F) -> F:
    """Dynamo may trace the function as part of its caller. Called eagerly, neither it nor its callees are compiled."""
    if not all(found for path, found in FOUND.items() if path.startswith(_FRAMES)):
        return disable_dynamo(function)  # type: ignore[no-any-return]
    _set_frame_strategy(function.__code__, _FrameStrategy(_SKIP_FRAME, _SKIP_FRAME))
    return function


# Faster forms of public functions, for the replay. A build of torch without CUDA lacks the first two.

current_device: Callable[[], int] = _find("torch._C:_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = _find(
    "torch._C:_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
EMPTY_STRIDED: dict[str, Callable[..., Tensor]] = {
    kind: _find(
        f"torch._C:_dynamo.guards._empty_strided_{kind}",
        lambda shape, strides, dtype, kind=kind: torch.empty_strided(shape, strides, dtype=dtype, device=kind),
    )
    for kind in ("cpu", "cuda")
}
"""Each takes a shape, strides and a dtype, and allocates on the current device. It skips the dispatcher."""
reinterpret: Callable[[Tensor, tuple[int, ...], tuple[int, ...], int], Tensor] = _find(
    "torch._C:_dynamo.guards._reinterpret_tensor",
    lambda x, shape, strides, offset: x.as_strided(shape, strides, x.storage_offset() + offset).data,
)
"""Another tensor in the same memory, `offset` elements further on. Autograd does not know it for a view."""
_TensorGuards = _find("torch._C:_dynamo.guards.TensorGuards")


def tensor_guard(tensor: Tensor, sizes: Sequence[int | None], strides: Sequence[int | None]) -> Callable[[Any], bool]:
    """A test that a value is a tensor like this one, with these sizes and strides. None matches any number.

    It compares the type, dtype, device, `requires_grad` and dispatch keys. The keys include the thread's, and so tell
    whether autocast, inference mode, a tracer or a torch.func transform is active.
    """
    if FOUND["torch._C:_dynamo.guards.TensorGuards"]:
        guard = _TensorGuards(tensor, dynamic_dims_sizes=[list(sizes)], dynamic_dims_strides=[list(strides)])
        return guard.check  # type: ignore[no-any-return]
    kind, facts, numbers = type(tensor), _facts(tensor), (*sizes, *strides)

    def matches(value: Any) -> bool:
        if type(value) is not kind or _facts(value) != facts:
            return False
        return all(known in (None, now) for known, now in zip(numbers, (*value.shape, *value.stride()), strict=True))

    return matches


def _facts(x: Tensor) -> tuple[object, ...]:
    thread = (torch.is_inference_mode_enabled(), functorch_is_active(), is_jit_tracing(), is_pre_dispatch_tracing())
    casts = (torch.is_autocast_enabled("cuda"), torch.is_autocast_enabled("cpu"))
    memory = (x.layout, x.is_nested, has_storage(x), is_functional(x), x.is_neg(), is_zero_tensor(x))
    return x.dtype, x.device, x.dim(), x.requires_grad, *memory, *thread, *casts


# For the lab's measurements.

spin_gpu: Callable[[int], None] = _find("torch.cuda:_sleep")
"""Keeps the current stream busy for so many clock cycles."""
fused_sdp_choice: Callable[..., int] = _find("torch:_fused_sdp_choice")


def on_compilation(start: Callable[[Any], object], end: Callable[[Any], object]) -> None:
    """Has torch.compile call these around each compilation. This imports Dynamo."""
    _find("torch._dynamo:callback_handler.register_start_callback")(start)
    _find("torch._dynamo:callback_handler.register_end_callback")(end)

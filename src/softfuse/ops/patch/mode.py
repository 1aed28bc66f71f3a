"""`patch`: the `TorchFunctionMode` that intercepts torch's functions, and the scope that it works in.

A mode costs every torch call some host time. Replacing torch's attributes would not, but it misses names that were
imported earlier and affects every thread. A kernel in torch's dispatcher cannot see `linear_cross_entropy`, which is
written in Python.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from softfuse.core import private
from softfuse.core.backend import Settings
from softfuse.core.tensors import PLAIN_TYPES
from softfuse.dispatch.settings import current, use_settings
from softfuse.ops.patch.report import PatchReport
from softfuse.ops.patch.requests import DROP_INS, HEAD, READERS, Request
from softfuse.ops.patch.rules import REJECTED, reason_for_torch

Decision = Settings | None
"""The settings under which softfuse served a request, or None if torch did."""


class _Scope(NamedTuple):
    reports: tuple[PatchReport, ...]
    pack_hook: object
    """The saved-tensor hook when the scope began. Whatever recomputes under it will begin the scope again."""
    decisions: Iterator[Decision] | None = None
    """In a recomputation, what the forward pass decided."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.scope: _Scope | None = None


_thread = _Thread()


@contextlib.contextmanager
def patch() -> Iterator[PatchReport]:
    """Sends this thread's calls of torch's softmax family to softfuse, where a kernel serves and is the faster choice.

    That covers `softmax`, `log_softmax`, `logsumexp`, `cross_entropy`, `linear_cross_entropy` and
    `scaled_dot_product_attention`, in any spelling and through their modules. Results keep torch's dtypes, and every
    other call runs torch's own function. It is a context manager, which gives a `PatchReport`, or a decorator.
    """
    report = PatchReport()
    if is_dynamo_compiling():
        with _Mode():
            yield report
    else:
        with _scoped((*_thread.scope.reports, report) if _thread.scope else (report,)):
            yield report


@contextlib.contextmanager
def _scoped(reports: tuple[PatchReport, ...], decisions: Iterator[Decision] | None = None) -> Iterator[None]:
    """Nested scopes share one mode. Torch suspends it while it handles a call, so a drop-in's own calls pass it by."""
    is_active = any(isinstance(mode, _Mode) for mode in private.function_modes())
    before, _thread.scope = _thread.scope, _Scope(reports, private.pack_hook(), decisions)
    try:
        with contextlib.nullcontext() if is_active else _Mode():
            yield
    finally:
        _thread.scope = before


class _Mode(TorchFunctionMode):
    # Compiled as a frame of its own, this would get no guard on a method of Tensor, and so run one for another.
    @private.only_inlined_by_dynamo
    def __torch_function__(
        self, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func not in READERS:
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs = kwargs or {}
        name, read = READERS[func]
        request = read(*args, **kwargs)
        if is_dynamo_compiling():
            if isinstance(request, Request) and not reason_for_torch(name, request):
                return _run(name, request)
        elif scope := _thread.scope:  # An autograd thread may inherit the mode, but has no scope.
            if request is not None and (result := _serve(scope, name, request)) is not None:
                return result
            if (request is None or name == HEAD) and all(kind in PLAIN_TYPES for kind in types):
                with self:
                    return _opened(func)(*args, **kwargs)
        return func(*args, **kwargs)


def _serve(scope: _Scope, name: str, request: Request | str) -> Tensor | None:
    """The result from softfuse, or None if the call is left to torch."""
    result, reason = None, request if isinstance(request, str) else None
    if isinstance(request, Request):
        hook, recomputation = private.pack_hook(), None
        if hook is not scope.pack_hook:
            recomputation = _Recomputation.under(hook)
            reason = None if recomputation else "a saved-tensor hook may recompute the call without the patch"
        elif scope.decisions is not None:
            if (settings := next(scope.decisions, None)) is None:
                return None
            with use_settings(settings):
                return _run(name, request)
        if not (reason := reason or reason_for_torch(name, request)):
            try:
                result = _run(name, request)
            except IndexError:  # A target is out of range, which the cached decision cannot know.
                reason = REJECTED
        if recomputation:
            recomputation.decisions.append(None if reason else current.settings)
    for report in scope.reports:
        if reason:
            report.left[name, reason] += 1
        else:
            report.sent[name] += 1
    return result


def _run(name: str, request: Request) -> Tensor:
    result: Tensor = DROP_INS[name](**request.tensors, **request.options)
    return result if request.dtype is None or result.dtype == request.dtype else result.to(request.dtype)


class _Recomputation:
    """Makes an activation checkpoint repeat the decisions of its forward pass, whenever and wherever it recomputes.

    Softfuse and torch save different tensors, so a backward pass cannot use what the other's forward pass saves.
    """

    def __init__(self, recompute: Callable[..., None]) -> None:
        self.recompute = recompute
        self.decisions: list[Decision] = []

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        with _scoped((), iter(self.decisions)):
            self.recompute(*args, **kwargs)

    @classmethod
    def under(cls, pack_hook: object) -> "_Recomputation | None":
        """That of the checkpoint that has this hook, or None if the hook is not a checkpoint's."""
        if (frame := private.checkpoint_frame(pack_hook)) is None:
            return None
        if not isinstance(frame.recompute_fn, cls):
            frame.recompute_fn = cls(frame.recompute_fn)
        return frame.recompute_fn  # type: ignore[no-any-return]


def _opened(function: FunctionType) -> FunctionType:
    """A copy of a function of `torch.nn.functional` that runs its body under a mode, and does not defer to the mode.

    `torch.overrides.redispatch_function` does the same, but older versions of torch lack it.
    """
    names = function.__globals__ | _NO_OVERRIDES
    opened = FunctionType(function.__code__, names, function.__name__, function.__defaults__, function.__closure__)
    opened.__kwdefaults__ = function.__kwdefaults__
    return opened


_NO_OVERRIDES = {f"has_torch_function{suffix}": lambda *tensors: False for suffix in ("", "_unary", "_variadic")}

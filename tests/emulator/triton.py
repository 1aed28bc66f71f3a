"""Makes Triton's interpreter do for bfloat16 what a GPU does. It holds such values as raw bits."""

import numpy
import torch


def mend_interpreter(monkeypatch):
    """As it comes, it multiplies the bits as integers, and truncates where it should round."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    dot, cast = InterpreterBuilder.create_dot, InterpreterBuilder.cast_impl

    def widened(x):
        if x.dtype.scalar == tl.bfloat16:
            return TensorHandle((x.data.astype(numpy.uint32) << 16).view(numpy.float32), tl.float32)
        return TensorHandle(x.data.astype(numpy.float32), tl.float32)

    def mended_cast(self, x, dtype):
        if dtype.scalar == tl.bfloat16:
            rounded = torch.from_numpy(numpy.array(x.data, numpy.float32)).bfloat16()
            return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)
        return cast(self, widened(x) if x.dtype.scalar == tl.bfloat16 else x, dtype)

    monkeypatch.setattr(InterpreterBuilder, "cast_impl", mended_cast)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", lambda self, a, b, *c: dot(self, widened(a), widened(b), *c))
    _patch_once_a_launch(monkeypatch)


def _patch_once_a_launch(monkeypatch):
    """It patches the whole language again at every call of a device function, which takes a third of its time."""
    from triton.runtime import interpreter

    patch, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
        return scopes[function.__module__]

    def afresh(self, *args, **kwargs):
        scopes.clear()
        return launch(self, *args, **kwargs)

    monkeypatch.setattr(interpreter, "_patch_lang", once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", afresh)

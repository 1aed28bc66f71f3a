"""Patches Triton's interpreter, which stores bfloat16 values as raw bits, to compute with them as a GPU does."""

import numpy
import torch


def mend_interpreter(monkeypatch):
    """Unpatched, the interpreter multiplies bfloat16 bits as integers, and truncates casts that should round."""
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
    _patch_language_once_per_launch(monkeypatch)


def _patch_language_once_per_launch(monkeypatch):
    """Makes the interpreter patch `triton.language` once per launch and module.

    By default it does so at every call of a device function, which takes a third of its run time.
    """
    from triton.runtime import interpreter

    patch, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def cached_patch(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
        return scopes[function.__module__]

    def launch_with_empty_cache(self, *args, **kwargs):
        scopes.clear()
        return launch(self, *args, **kwargs)

    monkeypatch.setattr(interpreter, "_patch_lang", cached_patch)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_with_empty_cache)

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

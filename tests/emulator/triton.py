"""Patches Triton's interpreter to compute with bfloat16 as a GPU does, and to run the kernels' inline PTX."""

import re
from types import SimpleNamespace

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

    def inline_asm(self, code, constraints, values, types, is_pure, pack):
        if "prefetch" in code:
            result = TensorHandle(numpy.zeros(values[0].data.shape, numpy.int32), tl.int32)
        else:
            result = TensorHandle(_run_packed(code, values[0].data), tl.float16)
        return SimpleNamespace(get_result=lambda index: result)

    monkeypatch.setattr(InterpreterBuilder, "create_inline_asm", inline_asm)
    monkeypatch.setattr(InterpreterBuilder, "cast_impl", mended_cast)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", lambda self, a, b, *c: dot(self, widened(a), widened(b), *c))
    for name in ("gdc_wait", "gdc_launch_dependents"):  # The interpreter runs one kernel at a time.
        monkeypatch.setattr(f"softfuse.triton.kernels.overlap.{name}", lambda: None)
    _patch_language_once_per_launch(monkeypatch)


def _permute(low, high, selector):
    both = low.astype(numpy.uint64) | numpy.uint64(high) << numpy.uint64(32)
    return sum((both >> 8 * (int(selector) >> 4 * n & 7) & 0xFF) << 8 * n for n in range(4)).astype(numpy.uint32)


def _halves(register):
    return numpy.atleast_1d(register).view(numpy.float16).reshape(-1, 2)


def _widen_e4m3(register):
    return torch.from_numpy(register.astype(numpy.uint16)).view(torch.float8_e4m3fn).half().numpy().view(numpy.uint32)


_INSTRUCTIONS = {
    "mov.b32": lambda x: x,
    "prmt.b32": _permute,
    "shr.b32": numpy.right_shift,
    "and.b32": numpy.bitwise_and,
    "or.b32": numpy.bitwise_or,
    "add.u32": numpy.add,
    "mul.rn.f16x2": lambda x, y: (_halves(x) * _halves(y)).ravel().view(numpy.uint32),
    "cvt.rn.f16x2.e4m3x2": _widen_e4m3,
}


def _run_packed(code, values):
    """Runs PTX that takes two 16-bit values in register $1, and leaves two float16 values in $0."""
    registers = {"$1": values.flatten().view(numpy.uint32)}
    for name, target, sources in re.findall(r" ([a-z][\w.]+) ({.*?}|\S+), (.*?);", re.sub(r"\.reg .*?;", "", code)):
        operands = [registers[x] if x in registers else numpy.uint32(int(x, 0)) for x in sources.split(", ")]
        result = _INSTRUCTIONS[name](*operands)
        if target.startswith("{"):
            registers.update(zip(target[1:-1].split(", "), (result & 0xFFFF, result >> 16), strict=True))
        else:
            registers[target] = result
    return registers["$0"].view(numpy.float16).reshape(values.shape)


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

"""Loads each routine's machine code: from the kernel cache if it is there, and otherwise from Numba.

Numba's own cache is not used. It notices a change to one source file only, fails on a damaged entry, and has to import
the whole compiler to load anything.
"""

import functools
import gc
import os
import platform
import threading
from importlib import resources
from typing import Any

from softfuse.core import cache
from softfuse.core.call import MAX_FACTOR
from softfuse.core.errors import Unavailable
from softfuse.core.loading import loading

SYMBOL = "softfuse_routine"

_loaded: dict[tuple[str, str], tuple[int, Any]] = {}
"""The address of each routine, with the LLVM engine that owns its memory."""
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # A forked child must not inherit a compilation in progress.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def address(name: str, compute_dtype: str) -> int:
    """Returns the address of a routine. Raises `Unavailable` if it cannot be compiled or loaded."""
    with _lock:
        if (name, compute_dtype) not in _loaded:
            _loaded[name, compute_dtype] = _load(_machine_code(name, compute_dtype))
        return _loaded[name, compute_dtype][0]


def converts_float16() -> bool:
    """Whether the processor has float16 conversions. Without them LLVM calls a library function that may be missing."""
    with _lock:
        return platform.machine().lower() in ("aarch64", "arm64") or "+f16c" in _processor()[2]


@functools.cache
def _llvm() -> Any:
    with loading("llvmlite", "`pip install numba` brings it"):
        from llvmlite import binding
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


@functools.cache
def _processor() -> tuple[str, str, str]:
    llvm = _llvm()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:
        features = ""
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


def _target() -> Any:
    triple, name, features = _processor()
    target = _llvm().Target.from_triple(triple)
    relocation = "static" if target.name.startswith("x86") else "pic" if target.name.startswith("ppc") else "default"
    return target.create_target_machine(name, features, opt=3, reloc=relocation, codemodel="jitdefault", jit=True)


@functools.cache
def _sources() -> str:
    """A hash of this package's source and of the llvmlite version, for the cache key."""
    import llvmlite

    package = resources.files("softfuse.cpu")
    files = sorted((*package.iterdir(), *(package / "kernels").iterdir()), key=lambda file: file.name)
    contents = [file.read_bytes() for file in files if file.name.endswith((".py", ".pyc"))]
    return cache.key_of(llvmlite.__version__, repr((MAX_FACTOR, contents)))


def _machine_code(name: str, compute_dtype: str) -> bytes:
    key = cache.key_of(name, compute_dtype, *_processor(), _sources())
    code = cache.read(key)
    if code is None:
        code = _compile(name, compute_dtype)
        cache.write(key, code)
    return code


def _compile(name: str, compute_dtype: str) -> bytes:
    gc_was_enabled = gc.isenabled()
    gc.disable()  # Numba makes so many objects that the collector would visit all of torch's, again and again.
    try:
        # Numba may be missing, or too old for the NumPy beside it.
        with loading("Numba", "try `pip install --upgrade numba`", "cannot compile the CPU kernels"):
            from softfuse.cpu.kernels.build import build

            text, symbol = build(name, compute_dtype)
    finally:
        if gc_was_enabled:
            gc.enable()
    module = _llvm().parse_assembly(text)
    if any(each.is_declaration and not each.name.startswith("llvm.") for each in module.functions):
        raise Unavailable("Numba left calls to its runtime in the CPU kernels; unset NUMBA_OPT and NUMBA_DEBUGINFO")
    module.get_function(symbol).name = SYMBOL
    code: bytes = _target().emit_object(module)
    return code


def _load(code: bytes) -> tuple[int, Any]:
    llvm = _llvm()
    try:
        llvm.check_jit_execution()
    except OSError as error:
        raise Unavailable(f"this process may not run compiled code ({error})") from error
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine.get_function_address(SYMBOL), engine

"""Numba, as a compiler from Python functions to LLVM code that needs neither Python nor Numba's runtime.

`numba.njit` would optimise every helper, and make machine code of it, before it did the same for the caller. That
takes longer than all the rest.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from numba import types
from numba.core import compiler
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.typing import templates
from numba.extending import lower_builtin

Function = TypeVar("Function", bound=Callable[..., Any])


class _Text(JITCodeLibrary):  # type: ignore[misc]
    def _finalize_final_module(self) -> None:
        self._finalized = True


class _Unoptimised(_Text):
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = str(self.codegen.target_data)

    def _optimize_final_module(self) -> None:
        pass


def _compile(function: Callable[..., Any], kinds: tuple[Any, ...], is_routine: bool) -> Any:
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_rewrites = flags.forceinline = True
    flags.no_cfunc_wrapper, flags.nrt, flags.error_model = not is_routine, False, "numpy"
    typing, target = cpu_target.typing_context, cpu_target.target_context
    library = (_Text if is_routine else _Unoptimised)(target.codegen(), function.__name__)
    return compiler.compile_extra(typing, target, function, kinds, None, flags, {}, library)


def inline(function: Function) -> Function:
    """Lets routines, and other such functions, call it."""
    compiled = functools.cache(lambda kinds: _compile(function, kinds, False))

    class Typing(templates.AbstractTemplate):  # type: ignore[misc]
        key = function

        def generic(self, kinds: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
            return compiled(tuple(map(types.unliteral, kinds))).signature

    templates.infer_global(function, types.Function(Typing))

    @lower_builtin(function, types.VarArg(types.Any))
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = compiled(signature.args)
        context.add_linking_libs([result.library])
        return context.call_internal_no_propagate(builder, result.fndesc, signature, values)[1]

    return function


def routine(function: Callable[..., None], *kinds: Any) -> tuple[str, str]:
    """The text of a module, and the symbol in it that C can call."""
    with global_compiler_lock:
        result = _compile(function, kinds, True)
        result.library.finalize()
        return result.library.get_llvm_str(), result.fndesc.llvm_cfunc_wrapper_name

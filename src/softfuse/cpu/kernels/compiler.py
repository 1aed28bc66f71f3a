"""Uses Numba to compile Python functions to LLVM IR that needs neither Python nor Numba's runtime.

`numba.njit` is avoided because it would optimise every helper and generate its machine code before doing the same for
the caller. That takes longer than all the rest of the compilation.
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


class _IROnlyLibrary(JITCodeLibrary):  # type: ignore[misc]
    def _finalize_final_module(self) -> None:
        self._finalized = True


class _UnoptimisedLibrary(_IROnlyLibrary):
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = str(self.codegen.target_data)

    def _optimize_final_module(self) -> None:
        pass


def _compile(function: Callable[..., Any], arg_types: tuple[Any, ...], is_routine: bool) -> Any:
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_rewrites = flags.forceinline = True
    flags.no_cfunc_wrapper, flags.nrt, flags.error_model = not is_routine, False, "numpy"
    typing, target = cpu_target.typing_context, cpu_target.target_context
    library = (_IROnlyLibrary if is_routine else _UnoptimisedLibrary)(target.codegen(), function.__name__)
    return compiler.compile_extra(typing, target, function, arg_types, None, flags, {}, library)


def inline(function: Function) -> Function:
    """Makes a function callable from routines and from other `inline` functions, into which it is inlined."""
    compiled = functools.cache(lambda arg_types: _compile(function, arg_types, False))

    class Typing(templates.AbstractTemplate):  # type: ignore[misc]
        key = function

        def generic(self, arg_types: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
            return compiled(tuple(map(types.unliteral, arg_types))).signature

    templates.infer_global(function, types.Function(Typing))

    @lower_builtin(function, types.VarArg(types.Any))
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = compiled(signature.args)
        context.add_linking_libs([result.library])
        return context.call_internal_no_propagate(builder, result.fndesc, signature, values)[1]

    return function


def routine(function: Callable[..., None], *arg_types: Any) -> tuple[str, str]:
    """Compiles `function`, and returns the LLVM IR of its module and the symbol that C can call."""
    with global_compiler_lock:
        result = _compile(function, arg_types, True)
        result.library.finalize()
        return result.library.get_llvm_str(), result.fndesc.llvm_cfunc_wrapper_name

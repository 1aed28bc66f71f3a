"""Defines the operators in `torch.ops.softfuse`. Their arguments arrive checked."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from softfuse.core import private
from softfuse.core.backend import C
from softfuse.core.call import Results
from softfuse.dispatch import backends, modes, routes
from softfuse.dispatch.family import Family

_library = torch.library.Library("softfuse", "DEF")


def report_flops(name: str, formula: Callable[..., int]) -> None:
    """Gives each active `FlopCounterMode` an operator's formula. Importing torch's global registry imports Triton."""
    if not torch.compiler.is_compiling():
        for mode in private.dispatch_modes():
            registry = getattr(getattr(mode, "counter", None), "flop_registry", {})
            registry.setdefault(getattr(torch.ops.softfuse, name), formula)


def define(family: Family[C], name: str, schema: str) -> None:
    """An exported graph calls the operator with no Python of ours around it, so the operator does its own autograd.

    The kind that `torch.library.register_autograd` provides would silently drop forward-mode derivatives.
    """
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    operator, signature = getattr(torch.ops.softfuse, name).default, family.operator

    def below_autograd(arguments: Sequence[Any]) -> Any:
        with private.below_autograd():
            return operator(*arguments)

    def with_autograd(*arguments: Any) -> Any:
        call, tensors, settings = signature.unpack(name, arguments)
        wanted = modes.wants_gradient(tensors.values())
        if any(map(modes.is_transformed, tensors.values())) or (wanted and family.missing_gradient(call, tensors)):
            return signature.returns(signature.formula(call, tensors, settings))
        if not (wanted and family.differentiate):
            return below_autograd(arguments)

        if reason := backends.unsupported_reason(family.backends, call, tensors, settings):
            backends.fall_back(name, reason, settings)  # Below autograd, a backend cannot see what needs a gradient.
        inputs = modes.inputs_of(tensors)

        def run(*given: Tensor) -> Results:
            packed = signature.pack(call, dict(zip(inputs, given, strict=True)), settings)
            return routes.as_results(below_autograd(packed))

        return family.differentiate(family, call, inputs, settings, run, signature.returns)(*tensors.values())

    def compute(*arguments: Any) -> Any:
        return signature.returns(routes.compute(family, *signature.unpack(name, arguments)))

    def fake(*arguments: Any) -> Any:
        call, tensors, _ = signature.unpack(name, arguments)
        return signature.returns(tuple(family.outputs(call, tensors).values()))

    _library.impl(name, private.disable_dynamo(compute), "CompositeExplicitAutograd")
    _library.impl(name, with_autograd, "Autograd")
    torch.library.register_fake(operator, fake, lib=_library)

"""Defines torch.ops.softfuse.*, for compilers and tracers. Arguments arrive checked, and `logsumexp` keeps its dim.

An exported graph calls these with no Python of ours around them, so they do their own autograd: the kind that
`torch.library.register_autograd` provides would drop forward-mode derivatives without a word.
"""

from typing import Any

import torch
from torch import Tensor

from softfuse.cuda.operations import OPERATIONS
from softfuse.ops import backends, routing
from softfuse.ops.settings import Settings

_library = torch.library.Library("softfuse", "DEF")


def _define(name: str, tensors: str) -> None:
    schema = f"{name}({tensors}, int dim, ScalarType dtype, float eps, str? backend, bool invariant) -> Tensor"
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    operator = getattr(torch.ops.softfuse, name).default

    def run(*arguments: Any) -> Tensor:
        *inputs, dim, dtype, eps, backend, invariant = arguments
        return backends.compute(name, inputs, dim, dtype, eps, Settings(backend, invariant))

    def describe(first: Tensor, *arguments: Any) -> Tensor:
        dim, dtype = arguments[-5:-3]
        return first.new_empty(OPERATIONS[name].shapes(first.shape, dim)[-1], dtype=dtype)

    def differentiate(*arguments: Any) -> Any:
        *inputs, dim, dtype, eps, backend, invariant = arguments
        settings, wanted = Settings(backend, invariant), routing.wants_gradient(inputs)

        def below_autograd(*inputs: Tensor) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return operator(*inputs, dim, dtype, eps, backend, invariant)

        if any(map(routing.is_transformed, inputs)) or (wanted and name not in routing.NAMES):
            return backends.by_reference(name, inputs, dim, dtype, eps, settings)
        if wanted:
            return routing.Fused.apply(*inputs, (name, dim, eps, settings), below_autograd)
        return below_autograd(*inputs)

    _library.impl(name, torch._disable_dynamo(run), "CompositeExplicitAutograd")  # type: ignore[attr-defined]
    _library.impl(name, differentiate, "Autograd")
    torch.library.register_fake(operator, describe, lib=_library)


for _name in routing.NAMES:
    _define(_name, "Tensor input")
    _define(f"{_name}_backward", "Tensor saved, Tensor grad")

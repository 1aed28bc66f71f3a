"""Defines torch.ops.softfuse.*, for compilers and tracers. Arguments arrive checked, and `logsumexp` keeps its dim.

An exported graph calls these with no Python of ours around them, so they do their own autograd: the kind that
`torch.library.register_autograd` provides would drop forward-mode derivatives without a word.
"""

from typing import Any

import torch
from torch import Tensor

from softfuse.common.operations import OPERATIONS
from softfuse.ops import contexts, routing, shards, signatures

_library = torch.library.Library("softfuse", "DEF")


def _define(name: str) -> None:
    _library.define(signatures.schema(name), tags=(torch.Tag.pt2_compliant_tag,))
    operator = getattr(torch.ops.softfuse, name).default
    is_forward = name in signatures.FORWARD

    def run(*arguments: Any) -> Tensor:
        return routing.compute(*signatures.unpack(name, arguments))

    def describe(first: Tensor, *rest: Any) -> Tensor:
        call = signatures.unpack(name, (first, *rest))[0]
        shape = OPERATIONS[name].shapes(first.shape, call.dim)[-1]
        if call.options.group and is_forward:
            shape[call.dim] += shards.START_FIELDS
        return first.new_empty(shape, dtype=call.dtype)

    def differentiate(*arguments: Any) -> Any:
        call, tensors, settings = signatures.unpack(name, arguments)
        wanted = contexts.wants_gradient(tensors.values())

        def below_autograd() -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return operator(*arguments)

        looked_into = any(map(contexts.is_transformed, tensors.values())) or routing.learns_temperature(tensors)
        if looked_into or (wanted and not is_forward):
            return routing.by_formula(call, tensors, settings)
        return routing.recorded(call, tensors, settings, below_autograd) if wanted else below_autograd()

    _library.impl(name, torch._disable_dynamo(run), "CompositeExplicitAutograd")  # type: ignore[attr-defined]
    _library.impl(name, differentiate, "Autograd")
    torch.library.register_fake(operator, describe, lib=_library)


for _name in signatures.NAMES:
    _define(_name)

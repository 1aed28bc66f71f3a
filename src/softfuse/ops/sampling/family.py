"""The family of `sample`, `sampling_probs` and `top_logprobs`, which runs on the row backends."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from softfuse.core.backend import Settings
from softfuse.core.call import PLAIN, Call, Request, Results, Tensors
from softfuse.dispatch import operators
from softfuse.dispatch.family import Family, Operator
from softfuse.ops.rows.family import BACKENDS
from softfuse.reference import sampling as reference
from softfuse.reference.slabs import in_slabs

_ARGUMENTS = (
    "(Tensor[] tensors, str roles, SymInt seed, SymInt position, SymInt top_k, float temperature, float top_p,"
    " float min_p, str? backend, SymInt draw=0, float? softcap=None, float repetition_penalty=1.0,"
    " float frequency_penalty=0.0, float presence_penalty=0.0)"
)
_BEFORE_BACKEND = 6
"""How many fields of `Request` come before the backend in the schema. Saved programs rely on that order."""
_RETURNS = {"sample": "(Tensor, Tensor)", "sampling_probs": "Tensor[]", "top_logprobs": "Tensor[]"}
_FORMULAS = {
    formula.__name__: formula for formula in (reference.sample, reference.sampling_probs, reference.top_logprobs)
}


def call_of(name: str, request: Request, tensors: Tensors) -> Call:
    logits = tensors["input"]
    return Call(name, logits.dim() - 1, torch.promote_types(logits.dtype, torch.float32), PLAIN, request)


def _outputs(call: Call, tensors: Tensors) -> Tensors:
    logits = tensors["input"]
    described = call.sampler_outputs(logits.shape)
    return {role: logits.new_empty(shape, dtype=dtype) for role, (shape, dtype) in described.items()}


def _formula(call: Call, tensors: Tensors, settings: Settings) -> Results:
    return tuple(result.contiguous() for result in _FORMULAS[call.name](call, tensors))


def _missing_gradient(call: Call, tensors: Tensors) -> str:
    return f"no kernel gives the gradient of {call.name}; use torch.no_grad()"


def _pack(call: Call, tensors: Tensors, settings: Settings) -> Sequence[Any]:
    before, after = call.request[:_BEFORE_BACKEND], call.request[_BEFORE_BACKEND:]
    return list(tensors.values()), " ".join(tensors), *before, settings.backend, *after


def _unpack(name: str, arguments: Sequence[Any]) -> tuple[Call, Tensors, Settings]:
    """Torch leaves out the last arguments if they have their default values."""
    inputs, roles, *request = arguments
    tensors, backend = dict(zip(roles.split(), inputs, strict=True)), request.pop(_BEFORE_BACKEND)
    return call_of(name, Request(*request), tensors), tensors, Settings(backend)


SAMPLING: Family[Call] = Family(
    backends=BACKENDS,
    outputs=_outputs,
    reference=partial(in_slabs, _formula, _outputs),
    formula=_formula,
    operator=Operator(_pack, _unpack, tuple, _formula),
    missing_gradient=_missing_gradient,
)
for _name, _returns in _RETURNS.items():
    operators.define(SAMPLING, _name, f"{_ARGUMENTS} -> {_returns}")

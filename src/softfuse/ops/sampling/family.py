"""The family of `sample`, which has two outputs and runs on the row backends."""

from collections.abc import Sequence
from typing import Any

import torch

from softfuse.core.backend import Settings
from softfuse.core.call import PLAIN, Call, Request, Results, Tensors
from softfuse.dispatch import operators
from softfuse.dispatch.family import Family, Operator
from softfuse.ops.rows.family import BACKENDS
from softfuse.reference import sampling as reference

NAME = "sample"
SCHEMA = (
    "(Tensor[] tensors, str roles, SymInt seed, SymInt position, SymInt top_k, float temperature, float top_p,"
    " float min_p, str? backend) -> (Tensor, Tensor)"
)


def call_of(request: Request, tensors: Tensors) -> Call:
    logits = tensors["input"]
    return Call(NAME, logits.dim() - 1, torch.promote_types(logits.dtype, torch.float32), PLAIN, request)


def _outputs(call: Call, tensors: Tensors) -> Tensors:
    """The tokens, and their log-probabilities."""
    logits = tensors["input"]
    rows = logits.shape[:-1]
    return {"drawn": logits.new_empty(rows, dtype=torch.int64), "output": logits.new_empty(rows, dtype=call.dtype)}


def _reference(call: Call, tensors: Tensors, settings: Settings) -> Results:
    tokens, logprobs = reference.sample(call.request, tensors)
    return tokens.squeeze(-1).contiguous(), logprobs.squeeze(-1).contiguous()


def _missing_gradient(call: Call, tensors: Tensors) -> str:
    return "no kernel gives the gradient of a sampled token's log-probability; use torch.no_grad()"


def _pack(call: Call, tensors: Tensors, settings: Settings) -> Sequence[Any]:
    return list(tensors.values()), " ".join(tensors), *call.request, settings.backend


def _unpack(name: str, arguments: Sequence[Any]) -> tuple[Call, Tensors, Settings]:
    inputs, roles, *request, backend = arguments
    tensors = dict(zip(roles.split(), inputs, strict=True))
    return call_of(Request(*request), tensors), tensors, Settings(backend)


SAMPLING: Family[Call] = Family(
    backends=BACKENDS,
    outputs=_outputs,
    reference=_reference,
    formula=_reference,
    operator=Operator(_pack, _unpack, tuple, _reference),
    missing_gradient=_missing_gradient,
)
operators.define(SAMPLING, NAME, SCHEMA)

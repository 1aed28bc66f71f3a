"""The family of `divergence`. Its forward pass outputs the loss and a record, and each side has a backward pass."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from softfuse.core.backend import Settings
from softfuse.core.call import Call, Options, Results, Tensors
from softfuse.core.operations import OPERATIONS
from softfuse.dispatch import operators, routes
from softfuse.dispatch.family import Family, Finish, Inputs, Operator, Run, unwrapped_apply
from softfuse.ops.rows.family import BACKENDS, missing_gradient
from softfuse.reference import divergence as reference
from softfuse.reference.slabs import in_slabs

NAME = "divergence"
_BACKWARD = {"input": "divergence_backward", "teacher": "divergence_teacher_backward"}
_SCHEMA = (
    "(Tensor[] tensors, str roles, ScalarType dtype, float beta, float temperature, float? softcap, str? backend,"
    " bool invariant) -> Tensor[]"
)


def _outputs(call: Call, tensors: Tensors) -> Tensors:
    student = tensors["input"]
    if call.name != NAME:
        return {"output": student.new_empty(student.shape, dtype=call.dtype)}
    loss, record = (student.shape[:-1], (*student.shape[:-1], OPERATIONS[NAME].fields))
    return {"loss": student.new_empty(loss, dtype=call.dtype), "output": student.new_empty(record, dtype=call.dtype)}


def _formula(call: Call, tensors: Tensors, settings: Settings) -> Results:
    return reference.forward(call, tensors) if call.name == NAME else reference.backward(call, tensors)


def _differentiate(
    family: Family[Call], call: Call, inputs: Inputs, settings: Settings, run: Run, finish: Finish
) -> Run:
    roles = (*inputs, "record", "grad")
    passes = [
        routes.backward(family, call._replace(name=_BACKWARD[role], dtype=dtype), roles, settings, _with_row_dim)
        if needs_gradient
        else None
        for role, (dtype, needs_gradient) in inputs.items()
    ]
    return lambda *tensors: finish(_apply(run, passes, *tensors))


def _with_row_dim(tensors: Tensors) -> Tensors:
    return tensors | {"grad": tensors["grad"].unsqueeze(tensors["grad"].dim())}


class _Node(torch.autograd.Function):
    """`passes` has the backward pass of each input, or None if it needs no gradient."""

    @staticmethod
    def forward(ctx: Any, run: Run, passes: list[Run | None], *inputs: Tensor) -> Results:
        loss, record = run(*inputs)
        ctx.save_for_backward(*inputs, record)
        ctx.mark_non_differentiable(record)
        ctx.set_materialize_grads(False)
        ctx.passes = passes
        return loss, record

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        saved = ctx.saved_tensors
        return None, None, *(run(*saved, grad)[0] if run and grad is not None else None for run in ctx.passes)


_apply = unwrapped_apply(_Node)


def _pack(call: Call, tensors: Tensors, settings: Settings) -> Sequence[Any]:
    numbers = (call.options.beta, call.options.temperature, call.options.softcap)
    return list(tensors.values()), " ".join(tensors), call.dtype, *numbers, settings.backend, settings.invariant


def _unpack(name: str, arguments: Sequence[Any]) -> tuple[Call, Tensors, Settings]:
    inputs, roles, dtype, beta, temperature, softcap, backend, invariant = arguments
    call = Call(name, inputs[0].dim() - 1, dtype, Options(beta=beta, temperature=temperature, softcap=softcap))
    return call, dict(zip(roles.split(), inputs, strict=True)), Settings(backend, invariant)


DIVERGENCE: Family[Call] = Family(
    backends=BACKENDS,
    outputs=_outputs,
    reference=partial(in_slabs, _formula, _outputs),
    formula=_formula,
    operator=Operator(_pack, _unpack, list, _formula),
    missing_gradient=missing_gradient,
    differentiate=_differentiate,
)
for _name in (NAME, *_BACKWARD.values()):
    operators.define(DIVERGENCE, _name, _SCHEMA)

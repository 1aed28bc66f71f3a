"""The family of the LM head, and its operators."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from softfuse.core.backend import Settings
from softfuse.core.call import Call, Options, Results, Tensors
from softfuse.core.lm_head import Head, Sizes, empty_outputs
from softfuse.dispatch import operators
from softfuse.dispatch.family import Family, Operator
from softfuse.ops.lm_head import backends, gradient
from softfuse.ops.rows.family import missing_gradient
from softfuse.reference import lm_head as reference

SCHEMA = (
    "(Tensor[] tensors, str roles, float? softcap, float temperature, int? ignore_index, float label_smoothing,"
    " float z_loss, str? group, int? vocab_start, float logit_scale, int? max_memory, str wanted, bool keeps_slopes,"
    " str? backend, bool invariant) -> Tensor[]"
)
"""Both operators have this schema. Given a "record", an operator is its own backward pass."""
_OPTIONS = ("softcap", "temperature", "ignore_index", "label_smoothing", "z_loss", "group", "vocab_start")


def _formula(call: Head, tensors: Tensors, settings: Settings) -> Results:
    if call.on_logits.options.group:  # Whatever looks inside would miss what the other ranks hold.
        raise NotImplementedError(
            f"{call.name}: group= supports plain tensors, and first gradients in reverse mode only"
        )
    return reference.backward(call, tensors) if call.is_backward else tuple(reference.forward(call, tensors).values())


def _complete_formula(call: Head, tensors: Tensors, settings: Settings) -> Results:
    """Autograd has recorded the formula, so no backward pass will read the outputs that it leaves out."""
    found = _formula(call, tensors, settings)
    return found + tuple(empty_outputs(call, tensors).values())[len(found) :]


def _pack(call: Head, tensors: Tensors, settings: Settings) -> Sequence[Any]:
    operators.report_flops(call.name, _flops)
    options = [getattr(call.on_logits.options, name) for name in _OPTIONS]
    own = (call.logit_scale, call.max_memory, " ".join(call.wanted), call.keeps_slopes)
    return list(tensors.values()), " ".join(tensors), *options, *own, *settings[:2]


def _unpack(name: str, arguments: Sequence[Any]) -> tuple[Head, Tensors, Settings]:
    inputs, roles, *options, logit_scale, max_memory, wanted, keeps_slopes, backend, invariant = arguments
    tensors = dict(zip(roles.split(), inputs, strict=True))
    wide = torch.promote_types(tensors["input"].dtype, torch.float32)
    on_logits = Call(name, 1, wide, Options(**dict(zip(_OPTIONS, options, strict=True))))
    call = Head(on_logits, logit_scale, max_memory, tuple(wanted.split()), keeps_slopes, "record" in tensors)
    return call, tensors, Settings(backend, invariant)


def _flops(inputs: list[Tensor], *arguments: Any, **results: Any) -> int:
    """As for torch's `linear`. Ignored rows count, and computing the logits again does not."""
    call, tensors, _ = _unpack("", (inputs, *arguments))
    sizes, products = Sizes.of(tensors), call.gradient_products if call.is_backward else 1
    return 2 * sizes.rows * sizes.features * sizes.classes * products


LM_HEAD: Family[Head] = Family(
    backends=backends.BACKENDS,
    outputs=empty_outputs,
    reference=backends.by_reference,
    formula=_formula,
    operator=Operator(_pack, _unpack, list, _complete_formula),
    missing_gradient=missing_gradient,
    differentiate=gradient.differentiate,
)
operators.define(LM_HEAD, "linear_cross_entropy", SCHEMA)
operators.define(LM_HEAD, "linear_token_logprobs", SCHEMA)

"""The family of the row operations and the losses. Here `logsumexp` keeps its dim, and a loss outputs its record."""

from functools import partial

import torch

from softfuse import reference
from softfuse.core.backend import AnyCall, Settings
from softfuse.core.call import Call, Results, Tensors
from softfuse.core.operations import OPERATIONS
from softfuse.core.tensors import wraps_its_data
from softfuse.cpu import backend as cpu
from softfuse.cuda.rows import backend as cuda
from softfuse.dispatch import backends, operators, routes
from softfuse.dispatch.family import Family, Operator, Route, first_output
from softfuse.ops.rows import gradient, multi_token, shards, signatures

BACKENDS = (cuda, cpu)


def _outputs(call: Call, tensors: Tensors) -> Tensors:
    input, dim = tensors["input"], call.dim
    shape = OPERATIONS[multi_token.one_token_name(call.name)].shapes(input.shape, dim)[-1]
    if call.name == multi_token.NAME:
        shape[dim] += tensors["token"].shape[dim] - 1
    if _exchanges(call):
        shape[dim] += shards.START_FIELDS
    elif call.name == "token_logprobs":  # Each field is contiguous, so that it can be returned without a copy.
        return {"output": input.new_empty([shape[-1], *shape[:-1]], dtype=call.dtype).movedim(0, -1)}
    return {"output": input.new_empty(shape, dtype=call.dtype)}


def _reference(call: Call, tensors: Tensors, settings: Settings) -> Results:
    (output,) = _by_torch(call, tensors, settings, unused=("output",))
    return (output.movedim(-1, 0).contiguous().movedim(0, -1) if call.name == "token_logprobs" else output,)


def _formula(call: Call, tensors: Tensors, settings: Settings) -> Results:
    if call.options.group:  # Whatever looks inside would miss what the other ranks hold.
        name = multi_token.one_token_name(call.name).removesuffix("_backward")
        raise NotImplementedError(
            f"{name}: group= supports plain tensors, and the first gradient of the logits in reverse mode only"
        )
    # A saved record has no derivatives, so the formula works it out again.
    return _by_torch(call, tensors, settings, unused=("output", "record"))


def _by_torch(call: Call, tensors: Tensors, settings: Settings, unused: tuple[str, ...]) -> Results:
    inputs = {role: tensor for role, tensor in tensors.items() if role not in unused}
    return ((reference.run_row_by_row if settings.invariant else reference.run)(call, inputs),)


def _prefers_formula(call: Call, tensors: Tensors, settings: Settings) -> str | None:
    input = tensors["input"]
    if settings.invariant and wraps_its_data(type(input)):
        kind = type(input).__name__
        raise RuntimeError(f"{call.name}: batch_invariant() cannot hold for input of type {kind}; pass a plain tensor")
    # These stay opaque even where the reference serves. The invariant reference loops over rows, which a compiler must
    # not unroll and autograd must not regroup. A sharded call has a collective inside. For a loss's formula, autograd
    # would keep several float32 copies of the logits.
    opaque = settings.invariant or call.options.group or ("token" in tensors and not torch.compiler.is_compiling())
    if opaque and call.dtype.is_floating_point and not input.is_meta:
        return None
    return backends.unsupported_reason(BACKENDS, call, tensors, settings)


def missing_gradient(call: AnyCall, tensors: Tensors) -> str | None:
    if "temperatures" in tensors and tensors["temperatures"].requires_grad:
        return "no kernel gives the gradient of a temperature"
    return "no kernel gives a second derivative" if "grad" in tensors else None


def _own_route(call: Call) -> Route[Call] | None:
    if _exchanges(call):
        return _sharded
    return _on_several_tokens if call.name.startswith(multi_token.NAME) else None


def _exchanges(call: Call) -> bool:
    """Whether ranks exchange their states in this call. A sharded backward pass needs no exchange."""
    return bool(call.options.group) and call.name in signatures.FORWARD


def _sharded(call: Call, tensors: Tensors, settings: Settings) -> Results:
    route = _on_several_tokens if call.name == multi_token.NAME else partial(routes.compute, ROWS)
    call = call._replace(name=multi_token.one_token_name(call.name))
    return (shards.forward(call, tensors, partial(route, settings=settings)),)


def _on_several_tokens(call: Call, tensors: Tensors, settings: Settings) -> Results:
    name = multi_token.one_token_name(call.name)
    if reason := backends.unsupported_reason(BACKENDS, call, tensors, settings):
        backends.fall_back(name, reason, settings)
        return _reference(call, tensors, settings)
    return (multi_token.PASSES[name](call, tensors, partial(routes.compute, ROWS, settings=settings)),)


ROWS: Family[Call] = Family(
    backends=BACKENDS,
    outputs=_outputs,
    reference=_reference,
    formula=_formula,
    operator=Operator(signatures.pack, signatures.unpack, first_output, _formula),
    missing_gradient=missing_gradient,
    differentiate=gradient.differentiate,
    prefers_formula=_prefers_formula,
    own_route=_own_route,
)
for _name in signatures.NAMES:
    operators.define(ROWS, _name, signatures.schema(_name))

"""The families of attention and of its merge. Their calls have several outputs, and several inputs with gradients."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from softfuse import reference
from softfuse.core import private
from softfuse.core.attention import Attention, Keys, Merge, empty_outputs
from softfuse.core.backend import Settings
from softfuse.core.call import Results, Tensors
from softfuse.cuda.attention import backend as cuda
from softfuse.dispatch import modes, operators
from softfuse.dispatch.family import Family, Operator, Route
from softfuse.dispatch.recomputed import recomputed
from softfuse.ops import checks
from softfuse.ops.attention import flops, gradient
from softfuse.triton import backend as triton

SCHEMA = (
    "(Tensor[] tensors, str roles, float? scale, float? softcap, str? causal, SymInt? window, float dropout,"
    " str wanted, str? backend, bool invariant) -> Tensor[]"
)
"""The operators' schema. Given `wanted`, an operator is its own backward pass."""
PAGED_SCHEMA = SCHEMA.replace(") ->", ", float v_scale=1.0) ->")
_KEYS = {Attention(keys).name: keys for keys in Keys}

_Call = Attention | Merge


def _reference(call: _Call, tensors: Tensors, settings: Settings) -> Results:
    outputs = tuple(empty_outputs(call, tensors).values())
    if not outputs[0].is_meta:
        if settings.invariant:
            found = reference.attend_one_by_one(call, _trimmed(call, tensors))
        else:
            found = reference.attend(call, _unexpanded(call, _trimmed(call, tensors)), _can_read_boundaries(tensors))
        for output, values in zip(outputs, found, strict=True):
            output.copy_(values)
    return outputs


def _formula(call: _Call, tensors: Tensors, settings: Settings) -> Results:
    # Left to itself, torch.func's reverse mode would keep every probability for the backward pass.
    reverse_only = private.functorch_is_active() and not private.forward_ad_is_active()
    has_backward = _has(call, Keys.DENSE) or _has(call, Keys.PACKED)
    if not has_backward or call.wanted or not reverse_only or not modes.allows_functions():
        return _plain_formula(call, tensors, settings)
    roles = tuple(tensors)
    floating = tuple(role for role in roles if tensors[role].is_floating_point())
    gradient = partial(_attend, call._replace(wanted=floating), (*roles, "grad", "grad_lse"))
    return tuple(recomputed(partial(_attend, call, roles), gradient, *tensors.values()))


def _plain_formula(call: _Call, tensors: Tensors, settings: Settings) -> Results:
    return tuple(reference.attend(call, _trimmed(call, tensors), _can_read_boundaries(tensors)))


def _attend(call: _Call, roles: Sequence[str], *inputs: Tensor) -> list[Tensor]:
    """The gradients, or the two outputs that have one."""
    tensors = dict(zip(roles, inputs, strict=True))
    return reference.attend(call, tensors, _can_read_boundaries(tensors))[: len(call.wanted) or 2]


def _can_read_boundaries(tensors: Tensors) -> bool:
    return all(modes.can_read_values(tensors[role]) for role in ("cu_seq_q", "cu_seq_k", "lengths") if role in tensors)


def _has(call: _Call, keys: Keys) -> bool:
    return isinstance(call, Attention) and call.keys is keys


def _trimmed(call: _Call, tensors: Tensors) -> Tensors:
    """Cuts off the columns of a block table that no sequence reaches, if the lengths can be read without a wait."""
    if not _has(call, Keys.PAGED) or not modes.can_read_values(tensors["lengths"]):
        return tensors
    longest = int(max(checks.extremes(tensors["lengths"])[1], 0))
    return {**tensors, "table": tensors["table"][:, : -(-longest // tensors["key"].shape[2])]}


def _unexpanded(call: _Call, tensors: Tensors) -> Tensors:
    """Narrows keys and values that are expanded over sequences or heads to size 1 there, so nothing copies them."""
    tensors = dict(tensors)
    for role in ("key", "value") if _has(call, Keys.DENSE) else ():
        for dim in (0, 1):
            if tensors[role].stride(dim) == 0 and tensors[role].shape[dim] > 1 and role not in call.wanted:
                tensors[role] = tensors[role].narrow(dim, 0, 1)
    return tensors


def _missing_gradient(call: _Call, tensors: Tensors) -> str | None:
    if _has(call, Keys.PAGED):
        return "no kernel gives the gradient of paged attention"
    return "no kernel gives a second derivative" if call.wanted else None


def _pack(call: _Call, tensors: Tensors, settings: Settings) -> Sequence[Any]:
    options: tuple[Any, ...] = (None, None, None, None, 0.0)
    trailing: tuple[float, ...] = ()
    if isinstance(call, Attention):
        operators.report_flops(call.name, flops.count)
        options = (call.scale, call.softcap, call.causal, call.window, call.dropout)
        trailing = (call.v_scale,) if call.keys is Keys.PAGED else ()
    return list(tensors.values()), " ".join(tensors), *options, " ".join(call.wanted), *settings[:2], *trailing


def _unpack(name: str, arguments: Sequence[Any]) -> tuple[_Call, Tensors, Settings]:
    inputs, roles, scale, softcap, causal, window, dropout, wanted, backend, invariant, *trailing = arguments
    call: _Call = Merge(tuple(wanted.split()))
    if name in _KEYS:  # Torch leaves out a trailing argument that has its default.
        call = Attention(_KEYS[name], scale, softcap, causal, window, dropout, call.wanted, *trailing)
    return call, dict(zip(roles.split(), inputs, strict=True)), Settings(backend, invariant)


def _merge_gradient(call: _Call) -> Route[_Call] | None:
    """No backend has a kernel for the gradient of a merge, so the reference serves it even if one is forced."""
    return _reference if call.wanted else None


ATTENTION: Family[_Call] = Family(
    backends=(cuda, triton),
    outputs=empty_outputs,
    reference=_reference,
    formula=_formula,
    operator=Operator(_pack, _unpack, list, _plain_formula),
    missing_gradient=_missing_gradient,
    differentiate=gradient.differentiate,
)
MERGE = replace(ATTENTION, backends=(triton,), own_route=_merge_gradient)
operators.define(ATTENTION, "attention", SCHEMA)
operators.define(ATTENTION, "varlen_attention", SCHEMA)
operators.define(ATTENTION, "paged_attention", PAGED_SCHEMA)
operators.define(MERGE, "merge_attention", SCHEMA)

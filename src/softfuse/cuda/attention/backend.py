"""The CUDA backend of attention: from a call to a program for the runtime."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from softfuse.core.attention import (
    SAVED,
    Attention,
    Keys,
    Merge,
    laid_out_as,
    on_four_dims,
    write_sinks_gradient,
)
from softfuse.core.backend import Launch, Layouts, Prepared, Settings
from softfuse.core.call import Tensors
from softfuse.core.errors import Unsupported
from softfuse.core.tensors import described
from softfuse.cuda import hopper
from softfuse.cuda.attention import limits, ragged, source, tuning
from softfuse.cuda.attention.arguments import PAGE_MAPS, POINTERS, Packer, Strided, struct_of
from softfuse.cuda.attention.plan import Plan, by_heads, plan
from softfuse.cuda.runtime import RUNTIMES, runtime_of, tensor_maps
from softfuse.cuda.runtime.device import WARP
from softfuse.cuda.runtime.program import KernelLaunch, Operand, Program, Use

NAME = "cuda"
MEANS = 1
"""Which line of "terms" holds each query's mean gradient. See kernels/attention/terms.cuh."""

_RESIZABLE = {Keys.DENSE: {"key": -2, "value": -2}, Keys.PAGED: {"table": -1}, Keys.PACKED: {}}


def serves(device_type: str, forced: bool) -> bool:
    return device_type in RUNTIMES


def unsupported_reason(call: Attention | Merge, tensors: Tensors) -> str | None:
    if isinstance(call, Merge):
        return f"that backend has no {call.name}"
    if "mask" in tensors:
        return "the kernels take no attn_mask"
    if call.dropout:
        return "no kernel has dropout"
    if tensors["query"].dtype not in hopper.C_TYPES:
        return f"there are no kernels for {tensors['query'].dtype}"
    return None


def prepare(call: Attention | Merge, operands: Tensors, settings: Settings) -> Prepared[Any]:
    assert isinstance(call, Attention)
    runtime = runtime_of(operands["query"].device)
    hopper.check_device(runtime.device)
    given, operands = operands, by_heads(call, operands)
    limits.check_operands(operands)
    if "state" in given and (not given["state"].is_contiguous() or given["state"].data_ptr() % 8):
        raise Unsupported("the saved state is not contiguous")
    chosen = plan(call, operands, runtime.device, settings.invariant)
    limits.check_size(chosen, operands)
    if chosen.kernels.is_paged and not settings.backend:
        limits.check_page_size(operands["key"].shape[2])
    if not (call.wanted or settings.invariant or settings.backend):
        limits.check_worth(chosen, operands)
    copied = limits.unaddressable(chosen, operands)
    # Under `batch_invariant` a layout must not choose the backend, because the backends round differently. A paged
    # cache is too large to copy, but its layout does not change with the batch.
    caches = ("key", "value") if chosen.kernels.is_paged else ()
    if refused := [role for role in copied if not settings.invariant or role in caches]:
        rule = f"its rows must be contiguous, and start at multiples of {tensor_maps.ALIGNMENT} bytes"
        raise Unsupported(f"TMA cannot address {refused[0]}: {rule}")
    copies = {role: described(given[role]).new_empty(given[role].shape) for role in copied}
    scratch = _scratch(chosen, given) | {f"{role}_copy": copy for role, copy in copies.items()}
    launcher = runtime.load(_program(chosen, given | scratch, scratch))
    pack = Packer(chosen, by_heads(call, given | scratch | copies))
    growing: dict[str, int] = {} if call.wanted or copies else _RESIZABLE[call.keys]
    growing = {role: dim for role, dim in growing.items() if operands[role].shape[dim] > 1}
    shapes, page_size = {role: operands[role].shape for role in growing}, operands["key"].shape[2]

    def bind(call: Attention, layouts: Layouts) -> Launch | None:
        if chosen.kernels.is_paged:
            resized = {role: Strided.of(*layout) for role, layout in zip(growing, layouts, strict=False)}
            fits = all(limits.table_fits(table, page_size) for table in resized.values())
        else:
            resized = {role: _resized(shapes[role], *layout) for role, layout in zip(growing, layouts, strict=False)}
            fits = limits.keys_fit(list(resized.values()), chosen.kernels.dtype)
        return launcher(*pack(call, resized)) if fits else None

    inputs, epilogue = list(copies), _complete_gradients if "sinks" in call.wanted or chosen.splits > 1 else None
    if "output" in copies and not call.wanted:  # It is the caller's `out`. In a backward pass it is an input.
        inputs.remove("output")
        epilogue = _copy_output
    prologue = partial(_copy_inputs, inputs) if inputs else None
    return Prepared(chosen, (*given, *scratch), bind, scratch, growing, epilogue, prologue)


def _copy_of(role: str, tensors: Tensors) -> Tensor:
    """An operand's aligned copy. A replay passes a paged `query` or `out` without the dim of size 1 that checks add."""
    copy = tensors[f"{role}_copy"]
    return copy.squeeze(2) if tensors[role].dim() == 3 and copy.dim() == 4 else copy


def _copy_inputs(roles: Sequence[str], tensors: Tensors) -> None:
    for role in roles:
        _copy_of(role, tensors).copy_(tensors[role])


def _copy_output(tensors: Tensors) -> None:
    tensors["output"].copy_(_copy_of("output", tensors))


def _complete_gradients(tensors: Tensors) -> None:
    if "sinks_grad" in tensors:
        write_sinks_gradient(MEANS, tensors)
    tensors = on_four_dims(tensors)
    for role in ("key", "value"):
        if (grad := tensors.get(f"{role}_grad")) is not None and f"{role}_parts" in tensors:
            torch.sum(tensors[f"{role}_parts"].unflatten(1, (grad.shape[1], -1)), 2, out=grad)


def _program(chosen: Plan, operands: Tensors, scratch: Tensors) -> Program:
    def use(name: str) -> Use:
        role = name.removesuffix("_copy")
        is_output = role.endswith("_grad") if chosen.kind == "backward" else role in SAVED
        return "scratch" if role in scratch else "output" if is_output else "input"

    places: dict[str | None, int] = {role.removesuffix("_copy"): n for n, role in enumerate(operands)}
    if "cu_seq_q" in places:
        places.setdefault("cu_seq_k", places["cu_seq_q"])
    mapped = [role for each in chosen.kernels.passes for role in chosen.mapped(each)]
    mapped += [role if chosen.kernels.is_paged else None for role in PAGE_MAPS.values()]
    return Program(
        source.source(chosen.kernels),
        launches_of(chosen),
        struct_of(len(chosen.items)),
        tuple(Operand(use(role), described(tensor)) for role, tensor in operands.items()),
        pointed=tuple(map(places.get, (*POINTERS, *ragged.results(chosen)))),
        mapped=tuple(map(places.get, mapped)),
    )


def _resized(checked: Sequence[int], shape: Sequence[int], strides: Sequence[int]) -> Strided:
    """A caller's tensor, which may lack leading dims or broadcast, with the batch and heads of the `checked` shape."""
    own = Strided.of(shape, strides).strides
    return Strided((*checked[:2], *shape[-2:]), (0,) * (4 - len(own)) + own)


def _scratch(chosen: Plan, operands: Tensors) -> Tensors:
    scratch, by_head = ragged.scratch(chosen), on_four_dims(operands)
    if chosen.claims_items:
        scratch["counters"] = torch.empty(len(chosen.items), dtype=torch.int32, device="meta")
    if chosen.kind == "backward":
        batch, heads, queries, _ = by_head["query"].shape
        line = queries + -queries % (tensor_maps.ALIGNMENT // torch.float32.itemsize)
        scratch["terms"] = torch.empty(batch, heads, 2, line, dtype=torch.float32, device="meta")
        for role in ("query", "key", "value"):  # A pass writes its gradients, wanted or not.
            if f"{role}_grad" in chosen.tiled and f"{role}_grad" not in operands:
                scratch[f"{role}_grad"] = laid_out_as(described(operands[role]), operands[role].shape[-1])
            if f"{role}_parts" in chosen.tiled:
                _, heads, keys, dim = by_head[role].shape
                scratch[f"{role}_parts"] = described(operands[role]).new_empty(batch, heads * chosen.splits, keys, dim)
    return scratch


def launches_of(chosen: Plan) -> tuple[KernelLaunch, ...]:
    launches = [KernelLaunch(source.RESET, 1, WARP)] if chosen.claims_items else []
    if chosen.ragged:
        launches.append(KernelLaunch(source.PLAN, len(chosen.items), chosen.ragged.planner_warps * WARP))
    for each, items in zip(chosen.kernels.passes, chosen.items, strict=True):
        blocks = chosen.multiprocessors if chosen.ragged else min(items, chosen.multiprocessors)
        threads = (each.tiling.warpgroups + 1 + bool(chosen.kernels.float8)) * hopper.WARPGROUP_THREADS
        launches.append(KernelLaunch(source.entry_point(each), blocks, threads, hopper.SHARED_BYTES))
    if chosen.ragged and chosen.ragged.part_rows:
        launches.append(KernelLaunch(source.MERGE, chosen.multiprocessors, tuning.MERGE_THREADS))
    return tuple(launch._replace(dependent="always") for launch in launches)

"""The CUDA backend of attention: from a call to a program for the runtime."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from softfuse.core.attention import SAVED, Attention, Keys, Merge, laid_out_as, write_sinks_gradient
from softfuse.core.backend import Launch, Layouts, Prepared, Settings
from softfuse.core.call import Tensors
from softfuse.core.errors import Unsupported
from softfuse.core.tensors import described
from softfuse.cuda import hopper
from softfuse.cuda.attention import source, tuning
from softfuse.cuda.attention.arguments import POINTERS, Packer, Strided, struct_of
from softfuse.cuda.attention.plan import Plan, plan
from softfuse.cuda.runtime import RUNTIMES, runtime_of, tensor_maps
from softfuse.cuda.runtime.device import WARP
from softfuse.cuda.runtime.program import KernelLaunch, Operand, Program, Use

NAME = "cuda"
MAX_LENGTH = 2**29
"""Up to this many tokens, sums of positions stay within 32 bits."""
MAX_ITEMS = 2**30
DIM_MULTIPLE = 8
MEANS = 1
"""Which line of "terms" holds each query's mean gradient. See kernels/attention/terms.cuh."""

_GROWING = {"key": -2, "value": -2}


def serves(device_type: str, forced: bool) -> bool:
    return device_type in RUNTIMES


def unsupported_reason(call: Attention | Merge, tensors: Tensors) -> str | None:
    if isinstance(call, Merge) or call.keys is not Keys.DENSE:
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
    _check_operands(operands)
    chosen = plan(call, operands, runtime.device, settings.invariant)
    if max(chosen.items) > MAX_ITEMS:
        raise Unsupported(f"the kernels take up to {MAX_ITEMS:,} tiles, not {max(chosen.items):,}")
    if not (call.wanted or settings.invariant or settings.backend):
        _check_worth(chosen, operands["query"].shape[2])
    copied = _unaddressable(chosen, operands)
    # Under `batch_invariant` a layout must not choose the backend, because the backends round differently.
    if copied and not settings.invariant:
        rule = f"its rows must be contiguous, and start at multiples of {tensor_maps.ALIGNMENT} bytes"
        raise Unsupported(f"TMA cannot address {copied[0]}: {rule}")
    copies = {role: described(operands[role]).new_empty(operands[role].shape) for role in copied}
    scratch = _scratch(chosen, operands) | {f"{role}_copy": copy for role, copy in copies.items()}
    operands = operands | scratch
    launcher, pack = runtime.load(_program(chosen, operands, scratch)), Packer(chosen, operands | copies)
    growing = {} if call.wanted or copies or operands["key"].shape[2] == 1 else _GROWING
    shapes = {role: operands[role].shape for role in growing}

    def bind(call: Attention, layouts: Layouts) -> Launch | None:
        resized = {role: _resized(shapes[role], *layout) for role, layout in zip(growing, layouts, strict=False)}
        lengths = {layout.shape[2] for layout in resized.values()}
        if len(lengths) > 1 or not all(1 < length <= MAX_LENGTH for length in lengths):
            return None
        if not all(_has_tma_strides(layout, chosen.kernels.dtype) for layout in resized.values()):
            return None
        return launcher(*pack(call, resized))

    epilogue = _complete_gradients if "sinks" in call.wanted or chosen.splits > 1 else None
    return Prepared(chosen, tuple(operands), bind, scratch, growing, epilogue, _copy_inputs if copies else None)


def _copy_inputs(tensors: Tensors) -> None:
    for role, tensor in tensors.items():
        if role.endswith("_copy"):
            tensor.copy_(tensors[role.removesuffix("_copy")])


def _complete_gradients(tensors: Tensors) -> None:
    if "sinks_grad" in tensors:
        write_sinks_gradient(MEANS, tensors)
    for role in ("key", "value"):
        if (grad := tensors.get(f"{role}_grad")) is not None and f"{role}_parts" in tensors:
            torch.sum(tensors[f"{role}_parts"].unflatten(1, (grad.shape[1], -1)), 2, out=grad)


def _program(chosen: Plan, operands: Tensors, scratch: Tensors) -> Program:
    def use(role: str) -> Use:
        if role.endswith("_copy"):
            return "input"
        is_output = role in SAVED if chosen.kind == "prefill" else role.endswith("_grad")
        return "scratch" if role in scratch else "output" if is_output else "input"

    places: dict[str | None, int] = {role.removesuffix("_copy"): n for n, role in enumerate(operands)}
    return Program(
        source.source(chosen.kernels),
        launches_of(chosen),
        struct_of(len(chosen.items)),
        tuple(Operand(use(role), described(tensor)) for role, tensor in operands.items()),
        pointed=tuple(map(places.get, POINTERS)),
        mapped=tuple(map(places.get, chosen.mapped)),
    )


def _check_operands(operands: Tensors) -> None:
    query, value = operands["query"], operands["value"]
    if not (query.numel() and value.numel()):
        raise Unsupported("TMA cannot address an empty tensor")
    if (dim := max(query.shape[3], value.shape[3])) > tuning.MAX_DIM:
        raise Unsupported(f"the kernels take head dims up to {tuning.MAX_DIM}, not {dim}")
    if (query.shape[3] | value.shape[3]) % DIM_MULTIPLE:
        dims = f"{query.shape[3]} and {value.shape[3]}"
        raise Unsupported(f"TMA needs head dims that are multiples of {DIM_MULTIPLE}, not {dims}")
    if (length := max(query.shape[2], value.shape[2])) > MAX_LENGTH:
        raise Unsupported(f"the kernels take up to {MAX_LENGTH:,} tokens, not {length:,}")
    if not operands["state"].is_contiguous() or operands["state"].data_ptr() % 8:
        raise Unsupported("the saved state is not contiguous")


def _check_worth(chosen: Plan, queries: int) -> None:
    """Passes on the forward calls in which Triton's kernels are faster."""
    if queries == 1:
        raise Unsupported("a single query is faster in the decode kernel")
    if queries <= tuning.FEW_QUERIES and chosen.claims_items:
        raise Unsupported(f"many heads of up to {tuning.FEW_QUERIES} queries are faster in smaller tiles")


def _unaddressable(chosen: Plan, operands: Tensors) -> list[str]:
    def is_addressable(x: Tensor) -> bool:
        return x.data_ptr() % tensor_maps.ALIGNMENT == 0 and _has_tma_strides(Strided.of_tensor(x), x.dtype)

    return [role for role, tensor in operands.items() if role in chosen.mapped and not is_addressable(tensor)]


def _has_tma_strides(layout: Strided, dtype: torch.dtype) -> bool:
    *outer, last = layout.strides
    sizes = [stride * dtype.itemsize for stride in outer]
    is_aligned = all(size % tensor_maps.ALIGNMENT == 0 and size < tensor_maps.MAX_STRIDE_BYTES for size in sizes)
    return is_aligned and last == 1


def _resized(checked: Sequence[int], shape: Sequence[int], strides: Sequence[int]) -> Strided:
    """A caller's tensor, which may lack leading dims or broadcast, with the batch and heads of the `checked` shape."""
    own = Strided.of(shape, strides).strides
    return Strided((*checked[:2], *shape[-2:]), (0,) * (4 - len(own)) + own)


def _scratch(chosen: Plan, operands: Tensors) -> Tensors:
    scratch = {}
    if chosen.claims_items:
        scratch["counters"] = torch.empty(len(chosen.items), dtype=torch.int32, device="meta")
    if chosen.kind == "backward":
        batch, heads, queries, _ = operands["query"].shape
        line = queries + -queries % (tensor_maps.ALIGNMENT // torch.float32.itemsize)
        scratch["terms"] = torch.empty(batch, heads, 2, line, dtype=torch.float32, device="meta")
        for role in ("query", "key", "value"):  # A pass writes its gradients, wanted or not.
            if f"{role}_grad" in chosen.mapped and f"{role}_grad" not in operands:
                scratch[f"{role}_grad"] = laid_out_as(described(operands[role]), operands[role].shape[3])
            if f"{role}_parts" in chosen.mapped:
                _, heads, keys, dim = operands[role].shape
                scratch[f"{role}_parts"] = described(operands[role]).new_empty(batch, heads * chosen.splits, keys, dim)
    return scratch


def launches_of(chosen: Plan) -> tuple[KernelLaunch, ...]:
    launches = [KernelLaunch(source.RESET, 1, WARP)] if chosen.claims_items else []
    for each, items in zip(chosen.kernels.passes, chosen.items, strict=True):
        blocks, threads = min(items, chosen.multiprocessors), (each.tiling.warpgroups + 1) * hopper.WARPGROUP_THREADS
        launches.append(KernelLaunch(source.entry_point(each), blocks, threads, hopper.SHARED_BYTES))
    return tuple(launch._replace(dependent="always") for launch in launches)

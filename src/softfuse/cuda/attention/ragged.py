"""The arguments that only packed and paged calls have: `Batch` and `Cache` in kernels/attention/arguments.cuh."""

import math
from typing import Any

import torch
from torch import Tensor

from softfuse.core.call import Tensors
from softfuse.cuda.attention import tuning
from softfuse.cuda.attention.plan import Plan
from softfuse.cuda.runtime.structs import Field

INDICES = {"cu_seq_q": "batch", "cu_seq_k": "batch", "lengths": "batch", "table": "cache"}
"""The roles that hold integers, each with the struct that has its layout."""
MAX_STRIDE = 2**28
"""An index tensor's stride must be below this many elements, so that it fits an int in bytes."""
MAX_SLOTS = 2**24
"""The planner counts tiles in float32, which is exact up to here."""
SLOT_WORDS, MERGE_WORDS = 8, 4
"""The int32s of a `Sequence` and of a `Merge`."""
STATE_WORDS = 4
"""What a `Part` holds after its output, with padding."""
VARYING = ("cache.table_stride", "cache.table.stride", "cache.v_scale")
"""The fields that may differ between paged calls of one plan."""

_BATCH = (
    *("sequences", "query_heads", "is_top_left", "pack", "reciprocal"),
    *("blocks", "planner_warps", "most_tiles", "slots", "part_rows"),
)
_CACHE = ("pages", "page_size", "box_rows", "k_scale_stride", "v_scale_stride")


def fields(passes: int) -> list[Field]:
    def layouts(owner: str) -> list[Field]:
        roles = [role for role in INDICES if INDICES[role] == owner]
        return [Field(f"{owner}.{role}.{name}", "int") for role in roles for name in ("stride", "is_wide")]

    return [
        Field("batch.result_strides", "i64", (passes, 2, 2)),
        Field("batch.result_dims", "int", (2,)),
        *layouts("batch"),
        *(Field(f"batch.{name}", "int") for name in _BATCH),
        Field("cache.table_stride", "i64"),
        *layouts("cache"),
        *(Field(f"cache.{name}", "int") for name in _CACHE),
        Field("cache.v_scale", "float"),
    ]


def results(plan: Plan) -> list[str | None]:
    """The role behind each pointer of `Arguments::results`."""
    roles = map(plan.roles, plan.kernels.passes)
    return [role if plan.ragged else None for each in roles for role in (each.result_qk, each.result_vo)]


def box_rows(page_size: int) -> int:
    return math.gcd(page_size, tuning.MAX_BOX_ROWS)


def fixed_values(plan: Plan, operands: Tensors) -> dict[str, Any]:
    """The value of each field, other than those that `Packer` gives a paged call. A dense call's are zeros."""
    values: dict[str, Any] = {
        field.name: (0,) * math.prod(field.shape) if field.shape else 0 for field in fields(len(plan.items))
    }
    if not (ragged := plan.ragged):
        return values
    stored = [operands[role] if role else None for role in results(plan)]
    values["batch.result_strides"] = [0 if x is None else _bytes(x, dim) for x in stored for dim in (1, 2)]
    values["batch.result_dims"] = operands["key"].shape[3], operands["value"].shape[3]
    for role, owner in INDICES.items():
        if (indices := operands.get(role, operands.get("cu_seq_q") if role == "cu_seq_k" else None)) is not None:
            values[f"{owner}.{role}.stride"] = _bytes(indices, -1)
            values[f"{owner}.{role}.is_wide"] = indices.dtype == torch.int64
    numbers = ragged._asdict() | {
        "query_heads": operands["query"].shape[1],
        "reciprocal": -(-(2**16) // ragged.pack),
        "blocks": plan.multiprocessors,
        "planner_warps": ragged.planner_warps,
    }
    values |= {f"batch.{name}": numbers[name] for name in _BATCH}
    if not plan.kernels.is_paged:
        return values
    pages, _, page_size, _ = operands["key"].shape
    scales = [operands.get(role) for role in ("k_scale", "v_scale")]
    strides = [x.stride(0) if x is not None and x.numel() > 1 else 0 for x in scales]
    cache = (pages, page_size, box_rows(page_size), *strides)
    values |= {f"cache.{name}": value for name, value in zip(_CACHE, cache, strict=True)}
    return {name: value for name, value in values.items() if name not in VARYING}


def scratch(plan: Plan) -> Tensors:
    if not (ragged := plan.ragged):
        return {}
    shapes: dict[str, tuple[int, ...]] = {"agendas": (len(plan.items), 1 + ragged.slots, SLOT_WORDS)}
    if ragged.part_rows:  # A row that is merged has two parts or more.
        shapes["parts"] = (ragged.part_rows, plan.kernels.value_dim + STATE_WORDS)
        shapes["merges"] = (ragged.part_rows // 2, MERGE_WORDS)
    return {role: torch.empty(shape, dtype=torch.int32, device="meta") for role, shape in shapes.items()}


def _bytes(tensor: Tensor, dim: int) -> int:
    return tensor.stride(dim) * tensor.itemsize * (tensor.shape[dim] > 1)

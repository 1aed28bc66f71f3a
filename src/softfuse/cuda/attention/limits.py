"""Which operands the Hopper attention kernels can take, and which calls they leave to Triton because it is faster."""

from collections.abc import Sequence

import torch
from torch import Tensor

from softfuse.core.attention import FLOAT8
from softfuse.core.call import Tensors
from softfuse.core.errors import Unsupported
from softfuse.cuda.attention import ragged, tuning
from softfuse.cuda.attention.arguments import Strided
from softfuse.cuda.attention.plan import Plan
from softfuse.cuda.runtime import tensor_maps

MAX_LENGTH = 2**29
"""Up to this many tokens, sums of positions stay within 32 bits."""
MAX_ITEMS = 2**30
DIM_MULTIPLE = 8


def check_operands(operands: Tensors) -> None:
    query, value = operands["query"], operands["value"]
    if not (query.numel() and value.numel()):
        raise Unsupported("TMA cannot address an empty tensor")
    most, kind = (tuning.MAX_FLOAT8_DIM, "8-bit ") if value.dtype in FLOAT8 else (tuning.MAX_DIM, "")
    if (dim := max(query.shape[3], value.shape[3])) > most:
        raise Unsupported(f"the {kind}kernels take head dims up to {most}, not {dim}")
    if (query.shape[3] | value.shape[3]) % DIM_MULTIPLE:
        dims = f"{query.shape[3]} and {value.shape[3]}"
        raise Unsupported(f"TMA needs head dims that are multiples of {DIM_MULTIPLE}, not {dims}")
    keys = value.shape[2] * (operands["table"].shape[1] if "table" in operands else 1)
    if (length := max(query.shape[2], keys)) > MAX_LENGTH:
        raise Unsupported(f"the kernels take up to {MAX_LENGTH:,} tokens, not {length:,}")
    for role in (*ragged.INDICES, "k_scale", "v_scale"):
        if role in operands and max(Strided.of_tensor(operands[role]).strides[-1:], default=0) >= ragged.MAX_STRIDE:
            raise Unsupported(f"the kernels take a stride below {ragged.MAX_STRIDE:,} in {role}")


def check_size(chosen: Plan, operands: Tensors) -> None:
    items, limit = max(chosen.items), MAX_ITEMS
    if chosen.ragged:
        items, limit = chosen.ragged.slots, min(ragged.MAX_SLOTS, MAX_ITEMS // operands["query"].shape[1])
    if items > limit:
        raise Unsupported(f"the kernels take up to {limit:,} tiles, not {items:,}")
    if chosen.kernels.is_paged and (pages := operands["key"].shape[0]) > MAX_ITEMS:
        raise Unsupported(f"the kernels take up to {MAX_ITEMS:,} pages, not {pages:,}")


def table_fits(table: Strided, page_size: int) -> bool:
    return table.shape[1] * page_size <= MAX_LENGTH and table.strides[1] < ragged.MAX_STRIDE


def keys_fit(layouts: Sequence[Strided], dtype: torch.dtype) -> bool:
    lengths = {layout.shape[2] for layout in layouts}
    are_alike = len(lengths) <= 1 and all(1 < length <= MAX_LENGTH for length in lengths)
    return are_alike and all(_has_tma_strides(layout, dtype) for layout in layouts)


def check_page_size(page_size: int) -> None:
    if ragged.box_rows(page_size) < tuning.MIN_BOX_ROWS:
        raise Unsupported(f"TMA is slow on pages of {page_size}, which is not a multiple of {tuning.MIN_BOX_ROWS}")


def check_worth(chosen: Plan, operands: Tensors) -> None:
    """Passes on the forward calls in which Triton's kernels are faster."""
    queries = operands["query"].shape[2]
    if "cu_seq_q" not in operands and (queries == 1 or chosen.kernels.is_paged):
        raise Unsupported("a single query is faster in the decode kernel")
    batch = chosen.ragged
    if batch and chosen.kernels.float8 and queries * batch.pack <= tuning.FEW_FLOAT8_ROWS * batch.sequences:
        raise Unsupported("a few queries on an 8-bit cache are faster in the decode kernel")
    if queries <= tuning.FEW_QUERIES and chosen.claims_items:
        raise Unsupported(f"many heads of up to {tuning.FEW_QUERIES} queries are faster in smaller tiles")


def unaddressable(chosen: Plan, operands: Tensors) -> list[str]:
    def is_addressable(x: Tensor) -> bool:
        return x.data_ptr() % tensor_maps.ALIGNMENT == 0 and _has_tma_strides(Strided.of_tensor(x), x.dtype)

    return [role for role, tensor in operands.items() if role in chosen.tiled and not is_addressable(tensor)]


def _has_tma_strides(layout: Strided, dtype: torch.dtype) -> bool:
    *outer, last = layout.strides
    sizes = [stride * dtype.itemsize for stride in outer]
    is_aligned = all(size % tensor_maps.ALIGNMENT == 0 and size < tensor_maps.MAX_STRIDE_BYTES for size in sizes)
    return is_aligned and last == 1

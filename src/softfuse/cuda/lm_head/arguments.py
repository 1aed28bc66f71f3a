"""The argument struct of the LM head's kernels, `Arguments` in kernels/lm_head/arguments.cuh, and its tensor maps."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from softfuse.core.call import Tensors
from softfuse.core.lm_head import Head, Sizes
from softfuse.cuda import hopper
from softfuse.cuda.lm_head import tuning
from softfuse.cuda.lm_head.plan import Plan
from softfuse.cuda.runtime.structs import Field, Struct
from softfuse.cuda.runtime.tensor_maps import ALIGNMENT, MapLayout

MAPS = ("a", "b", "result")
POINTERS = {
    **dict.fromkeys(("input", "input_grad"), "Element*"),
    "targets": "i64*",
    "tokens": "int*",
    **dict.fromkeys(("temperatures", "token_weights", "states", "values", "counts", "entropies"), "float*"),
    "is_top1": "Bool*",
    **dict.fromkeys(("records", "token_logits", "units", "grads", "entropy_grads"), "float*"),
    "entries": "Entry*",
    "terms": "RowTerms*",
    **dict.fromkeys(("token_terms", "row_scales"), "float*"),
    **dict.fromkeys(("slopes", "chunk"), "Element*"),
    "tile_states": "char*",
    "sums": "float*",
    "weight": "Element*",
    **dict.fromkeys(("bias", "class_weights"), "float*"),
    "counted": "int*",
    "arrivals": "u32*",
    "start": "i64*",
    "scale": "float*",
}
LAUNCH_FIELDS = ("first_row", "height", "first_column", "width", "group", "first_sum", "adds", "features")
"""These differ between the launches of a pass."""
INTEGERS = (
    *("sequence_length", "is_input_aligned", "ignores", "is_loss", "rescales"),
    *("tokens_per_row", "state_fields", "record_fields"),
    *LAUNCH_FIELDS,
    *("clusters", "input_tiles", "input_steps", "max_splits", "sums_rows"),
)
MAX_PACKED = 256
ENTRY_WORDS, TERMS_WORDS = 4, 8
"""The sizes of an `Entry` and a `RowTerms`."""

STRUCT = Struct(
    "Arguments",
    [
        *(Field(name, "TensorMap") for name in MAPS),
        *map(Field, POINTERS, POINTERS.values()),
        *(Field(name, "i64", (3,)) for name in ("input_strides", "grad_strides")),
        *(Field(name, "i64") for name in ("weight_stride", "slopes_stride", "ignore_index")),
        *(Field(name, "int") for name in INTEGERS),
        *(Field(name, "float") for name in ("inner", "softcap", "factor", "logit_scale", "smoothing", "z_loss")),
    ],
)


Packer = Callable[..., bytes]
"""Packs the struct from a value for each of LAUNCH_FIELDS."""


def packers(chosen: Plan, call: Head, tensors: Tensors) -> Callable[[Head], Packer]:
    """Gives the `Packer` of any call that differs from this one only in its numbers. Packed structs are cached."""
    layout = _layout_numbers(chosen, call, tensors)

    @functools.lru_cache(1)
    def packer(call: Head) -> Packer:
        pack = STRUCT.packer(layout | _option_numbers(call))
        return functools.lru_cache(MAX_PACKED)(lambda *values: pack(dict(zip(LAUNCH_FIELDS, values, strict=True))))

    return packer


def _layout_numbers(chosen: Plan, call: Head, tensors: Tensors) -> dict[str, object]:
    input, sizes = tensors["input"], Sizes.of(tensors)
    outer = [step * input.itemsize for size, step in zip(input.shape[:2], input.stride(), strict=False) if size > 1]
    grad_strides = [step for role in ("grad", "grad_entropy") if role in tensors for step in tensors[role].stride()]
    return {
        "input_strides": input.stride(),
        "grad_strides": [*grad_strides, 0, 0, 0][:3],
        "weight_stride": tensors["linear_weight"].stride(0),
        "slopes_stride": sizes.slopes_stride,
        "sequence_length": input.shape[1],
        "is_input_aligned": input.stride(2) == 1 and all(n % ALIGNMENT == 0 for n in (input.data_ptr(), *outer)),
        "is_loss": call.on_logits.is_loss,
        "rescales": input.dtype == torch.float16 and not chosen.is_invariant,
        "tokens_per_row": sizes.tokens,
        "state_fields": call.state_fields(sizes.tokens),
        "record_fields": tensors["record"].shape[1],
        "clusters": chosen.clusters,
        "input_tiles": tuning.gradient_tiles(sizes.features),
        "input_steps": -(-chosen.blocking.columns // tuning.BLOCK_K),
        "max_splits": 1 if chosen.is_invariant else tuning.MAX_SPLITS,
        "sums_rows": chosen.sums_rows,
    }


def _option_numbers(call: Head) -> dict[str, object]:
    options = call.on_logits.options
    return {
        "ignores": options.ignore_index is not None,
        "ignore_index": options.ignore_index or 0,
        "inner": call.logit_scale / (options.softcap or 1.0),
        "softcap": options.softcap or 1.0,
        "factor": options.factor,
        "logit_scale": call.logit_scale,
        "smoothing": options.label_smoothing,
        "z_loss": options.z_loss,
    }


def matrix_map(matrix: Tensor, box_rows: int, shape: tuple[int, int] | None = None, tile: int = 0) -> MapLayout:
    """A map of a matrix, or of its first `shape` values. Given a `tile`, each run of that many columns is a "head"."""
    (rows, columns), stride = shape or matrix.shape, matrix.stride(0) * (matrix.shape[0] > 1)
    heads, columns = (columns // tile, tile) if tile else (1, columns)
    return MapLayout(matrix.dtype, (1, heads, rows, columns), (0, tile, stride), (box_rows, hopper.PANEL_COLUMNS))

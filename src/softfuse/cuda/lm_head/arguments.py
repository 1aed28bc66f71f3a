"""The argument struct of the LM head's kernels, `Arguments` in kernels/lm_head/arguments.cuh, and its tensor maps."""

from torch import Tensor

from softfuse.cuda import hopper
from softfuse.cuda.runtime.structs import Field, Struct
from softfuse.cuda.runtime.tensor_maps import MapLayout

MAPS = ("a", "b", "result")
POINTERS = {
    "order": "i64*",
    "counted": "i64*",
    "input": "Element*",
    "input_grad": "Element*",
    "tokens": "int*",
    "rates": "float*",
    "references": "float*",
    "states": "float*",
    "token_logits": "float*",
    "terms": "RowTerms*",
    "token_terms": "float*",
    "row_scales": "float*",
    "chunk": "Element*",
    "slopes": "Element*",
    "tile_states": "char*",
    "weight": "Element*",
    "bias": "float*",
    "class_weights": "float*",
    "sums": "float*",
    "scale": "float*",
}
INTEGERS = (
    *("sequence_length", "is_input_aligned", "features", "tokens_per_row", "state_fields"),
    *("first_row", "height", "first_column", "width", "group", "first_sum", "adds"),
    *("clusters", "input_tiles", "input_steps", "max_splits", "sums_rows"),
)
ROW_TERMS = 8
"""The floats in a `RowTerms`."""

STRUCT = Struct(
    "Arguments",
    [
        *(Field(name, "TensorMap") for name in MAPS),
        *map(Field, POINTERS, POINTERS.values()),
        Field("input_strides", "i64", (3,)),
        Field("weight_stride", "i64"),
        Field("slopes_stride", "i64"),
        *(Field(name, "int") for name in INTEGERS),
        Field("inner", "float"),
        Field("softcap", "float"),
    ],
)


def matrix_map(matrix: Tensor, box_rows: int, shape: tuple[int, int] | None = None, tile: int = 0) -> MapLayout:
    """A map of a matrix, or of its first `shape` values. Given a `tile`, each run of that many columns is a "head"."""
    (rows, columns), stride = shape or matrix.shape, matrix.stride(0) * (matrix.shape[0] > 1)
    heads, columns = (columns // tile, tile) if tile else (1, columns)
    return MapLayout(matrix.dtype, (1, heads, rows, columns), (0, tile, stride), (box_rows, hopper.PANEL_COLUMNS))

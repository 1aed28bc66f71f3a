"""The structs and constants that the host shares with the kernels. Addresses, offsets and strides count bytes.

- A position is an index along a row.
- A group is the rows that a kernel processes together. Under the row schedule it is one row, and a vector holds LANES
  consecutive positions. Under the column schedule it is up to LANES rows, one in each lane, and a vector holds one
  position.
- A run is the rows along the innermost batch dim. A group never spans two runs.
- A phase is one launch of a call whose rows are split among threads. Phase n runs pass n over the tiles.
- A routine is a separately compiled function, which other routines call through a pointer.
- A direct routine is an operation compiled for contiguous rows of one dtype. It accesses them in place, and converts in
  registers as it loads and stores. The general routine of the same operation gives the same bits.
"""

import numpy as np

LANES = 16
"""The values in a vector, on every processor. With 32, long rows are no faster and short ones are slower."""
BLOCK = 4
"""The positions that kernels/transpose.py transposes at a time."""
ALL_PHASES = 1 << 30
"""The phase of a call that does not split its rows: one task runs every pass over its groups."""
STATE_FIELDS = 6
"""The most fields that any operation saves for one tile, over all its rounds."""
SHORTLIST, BINS = 4096, 2048
"""The capacity of the shortlist, and the number of histogram bins, in the top-k and top-p search."""

ROLES = (
    *("input", "grad", "logits", "mask", "weight", "lengths", "temperatures", "token", "token_weight", "record"),
    *("drawn", "seed", "position", "top_k", "temperature", "top_p", "min_p", "draw", "output"),
)
SLOTS = (*ROLES, "query", "transformed", "tanh", "scales", "shortlist", "histogram")
"""Each slot has an OPERAND, and the constants below are indices into SLOTS.

"query" is not a tensor: its address and stride compute a causal row's query index. The slots after it are only buffers.
"transformed" holds a tile of transformed logits, "tanh" the tanh of the softcap, and "scales" the vectors that
kernels/tiles.py lists. "shortlist" (LISTED) and "histogram" serve sampling.
"""
INPUT, GRAD, LOGITS, MASK, WEIGHT, LENGTHS, TEMPERATURES, TOKEN, TOKEN_WEIGHT, RECORD = range(10)
DRAWN, SEED, POSITION, TOP_K, TEMPERATURE, TOP_P, MIN_P, DRAW, OUTPUT = range(10, 19)
QUERY, TRANSFORMED, TANH, SCALES, LISTED, HISTOGRAM = range(19, 25)


def _integers(names: str) -> list[tuple[str, type]]:
    return [(name, np.int64) for name in names.split()]


def _reals(names: str) -> list[tuple[str, type]]:
    return [(name, np.float64) for name in names.split()]


OPERAND = np.dtype(
    [
        *_integers("size"),  # The bytes in one value, or 0 if the call has no such operand.
        *_integers("fields"),  # The values for each row of a per-row operand, or 0 if it runs along the row.
        *_integers("step stride"),  # The strides between positions, and between the rows of a run.
        *_integers("vector_stride lane_stride"),  # The strides between vectors, and between a vector's lanes.
        *_integers("move"),  # The routine that reads the operand into its buffer, or writes it from there.
        *_integers("direct"),  # Whether whole vectors need no conversion, and so are accessed without `move`.
        *_integers("transpose"),  # A faster routine that transposes a full group of short rows, or 0.
        *_integers("buffer"),  # The offset of the operand's buffer from the worker's Row.
        *_integers("held_stamp"),  # The `stamp` of the tile that the buffer holds now.
        *_integers("address"),  # The address of the first row of the current run.
    ]
)

_REQUEST = [*_integers("seed position top_k"), *_reals("temperature top_p min_p"), *_integers("draw")]
REQUEST_FIELDS = len(_REQUEST)
"""How many of the leading fields of a `Request` the kernels take."""

LAUNCH = np.dtype(
    [
        *_integers("taken"),  # An atomic count of the tasks that threads have claimed.
        *_integers("tasks parts phase"),  # A task is a range of groups, or one of `parts` ranges of a group's tiles.
        *_integers("plan"),  # The address of the Row that each worker copies to start from.
        *_integers("workers states"),  # The addresses, in scratch, of the workers' memory and of the tiles' states.
        *_REQUEST,
    ]
)
"""The arguments of one launch, shared by all threads. The address of each of ROLES follows it in memory."""


def row_struct(real: type) -> np.dtype:
    """The struct `Row`: a worker thread's copy of the plan, and its current task, group and tile.

    An OPERAND for each of SLOTS follows it in memory.
    """
    return np.dtype(
        [
            *_integers("width columns tile_width tiles"),  # See the attributes of `plan.Plan`.
            *_integers("batch rank"),  # The address of a table of each batch dim's strides and size, and its length.
            *_integers("run groups"),  # The rows in a run, and the groups in the call.
            *_integers("worker_bytes"),  # The size of a worker's Row, operands and buffers.
            *_integers("state_bytes state_stride"),  # The size of a group's states, and the stride between fields.
            *_integers("terms"),  # The offset from `states` at which a group's exponentials are kept, or 0.
            # The addresses of routines, or 0 if unused. `formula` is the operation, and the rest have their own names.
            *_integers("formula row_lengths transform transform_backward row_scales mask_gradient search"),
            *_integers("prefetch_slot"),  # The slot that is prefetched together with the input.
            *_integers("masks"),  # Whether a mask, lengths or causality can mask out entries.
            *_integers("causal diagonal"),  # With `causal`, query i keeps its first i + diagonal positions.
            *_integers("ignores ignore_index"),  # With `ignores`, rows whose token is `ignore_index` are skipped.
            *_reals("eps inner softcap factor smoothing z_loss"),  # See `Options` in core/call.py.
            *_REQUEST,
            # The current task:
            *_integers("phase first last"),  # The task covers the tiles in range(first, last).
            *_integers("states"),  # The address of the group's states.
            # The current group:
            *_integers("group index"),  # The group's number, and the index of its first row within the run.
            *_integers("count max_length"),  # The number of rows in the group, and the longest of their lengths.
            # The current tile:
            *_integers("stamp"),  # A nonzero id, unique within the call, by which buffers know what they hold.
            *_integers("start size"),  # The tile's first position, and its number of positions.
            *_integers("kept"),  # How many of those positions lie before `max_length`.
            *_integers("whole"),  # Whether the vectors of the kept positions have no lane past the end of a row.
            ("real", real),  # Only this field's type is used: it is the dtype of the arithmetic.
        ],
        align=True,
    )


ROW_BYTES = row_struct(np.float64).itemsize
PLAN_BYTES = ROW_BYTES + len(SLOTS) * OPERAND.itemsize

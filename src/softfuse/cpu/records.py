"""What the host and the kernels agree on. Addresses and distances count bytes."""

import numpy as np

LANES = 16
"""The values in a vector, on every processor. With 32, long rows are no faster and short ones are slower."""
BLOCK = 4
"""The positions that are turned at a time."""
WHOLE = 1 << 30
"""The phase of a launch in which one task runs every round of its rows."""
STATE_FIELDS = 6
"""The most that the rounds of an operation keep for a tile."""
SHORTLIST, BINS = 4096, 2048
"""The sizes of sampling's two tables."""

ROLES = (
    *("input", "grad", "logits", "mask", "weight", "lengths", "temperatures", "token", "token_weight", "record"),
    *("drawn", "seed", "position", "top_k", "temperature", "top_p", "min_p", "output"),
)
SLOTS = (*ROLES, "query", "transformed", "squashed", "scales", "shortlist", "histogram")
"""Each has an OPERAND. The "address" of the query is a causal row's number, and those after it are only buffers."""
INPUT, GRAD, LOGITS, MASK, WEIGHT, LENGTHS, TEMPERATURES, TOKEN, TOKEN_WEIGHT, RECORD = range(10)
DRAWN, SEED, POSITION, TOP_K, TEMPERATURE, TOP_P, MIN_P, OUTPUT = range(10, 18)
QUERY, TRANSFORMED, SQUASHED, SCALES, LISTED, HISTOGRAM = range(18, 24)


def _integers(names: str) -> list[tuple[str, type]]:
    return [(name, np.int64) for name in names.split()]


def _reals(names: str) -> list[tuple[str, type]]:
    return [(name, np.float64) for name in names.split()]


OPERAND = np.dtype(
    [
        *_integers("size fields"),  # Of a value, or 0 if the call has no such operand; and as in common/layout.py.
        *_integers("step stride"),  # To the next position, and to the next row.
        *_integers("along across"),  # To the next vector, and to its next lane.
        *_integers("move direct"),  # The routine that reads or writes it, and whether whole vectors need none.
        *_integers("turn"),  # A faster one, for a full group of short rows, or 0.
        *_integers("buffer held"),  # How far past the Row that lies, and the stamp of the tile in it.
        *_integers("address"),  # Of the first row along the innermost batch dim.
    ]
)

_REQUEST = [*_integers("seed position top_k"), *_reals("temperature top_p min_p")]

LAUNCH = np.dtype(
    [
        *_integers("taken tasks parts phase"),  # A task is a run of groups, or one of `parts` of a group's tiles.
        *_integers("plan workers states"),  # The address of the Row to start from, and those of the scratch.
        *_REQUEST,
    ]
)
"""The address of each of ROLES follows it."""


def row_record(real: type) -> np.dtype:
    """A worker's view of the call, and its place in it. An OPERAND for each of SLOTS follows it.

    A group is one row, with a vector's lanes along it, or up to LANES rows side by side, with one lane each.
    """
    return np.dtype(
        [
            *_integers("width columns span tiles"),  # `span` is the positions in a tile.
            *_integers("batch rank run groups"),  # A table of each dim's size and strides; `run` is the first size.
            *_integers("worker_bytes state_bytes state_stride"),
            *_integers("terms"),  # How far past the states a row's exponentials are kept, or 0.
            *_integers("formula measure transform pull_back rescale conceal search"),  # Routines, or 0.
            *_integers("companion"),  # The slot that is prefetched beside the input.
            *_integers("drops causal diagonal ignores ignore_index"),
            *_reals("eps inner softcap factor smoothing z_loss"),
            *_REQUEST,
            *_integers("phase first last states"),  # The task.
            *_integers("group index count reach"),  # Its place along the run, its rows, and their longest length.
            *_integers("stamp start size kept whole"),  # The tile. It is whole if none of its lanes is dropped.
            ("real", real),  # Only its type matters: that of the arithmetic.
        ],
        align=True,
    )


ROW_BYTES = row_record(np.float64).itemsize
PLAN_BYTES = ROW_BYTES + len(SLOTS) * OPERAND.itemsize

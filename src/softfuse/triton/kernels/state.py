"""The online softmax: rows of (maximum, total, weighted values), and their merge. The empty state is (-inf, 0, 0).

The maximum is in the units of the scores, which `unit` times would make logits. It is subtracted before that scaling.
"""

import triton
import triton.language as tl

from softfuse.triton.kernels.memory import address, padded, store_rows

LOG2_E = tl.constexpr(1.4426950408889634)
INF = tl.constexpr(float("inf"))


@triton.jit
def empty(ROWS: tl.constexpr, DIM: tl.constexpr) -> tl.tuple:
    return tl.full([ROWS], -INF, tl.float32), tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, padded(DIM)], tl.float32)


@triton.jit
def weigh(maximum: tl.tensor, scores: tl.tensor, unit: tl.tensor) -> tl.tuple:
    """The merge: the new maximum, what it multiplies the old sums by, and the weight of each new score."""
    joint = tl.maximum(maximum, tl.max(scores, 1))
    origin = tl.where(joint == -INF, 0.0, joint)
    factor = unit * LOG2_E
    return joint, tl.exp2((maximum - origin) * factor), tl.exp2((scores - origin[:, None]) * factor)


@triton.jit
def product(a: tl.tensor, b: tl.tensor, addend: tl.tensor = None) -> tl.tensor:
    """On tensor cores, in the dtype of `b`. Float32 takes three products of its halves."""
    return tl.dot(a.to(b.dtype), b, addend, input_precision="tf32x3" if b.dtype == tl.float32 else None)


@triton.jit
def absorb(state: tl.tuple, scores: tl.tensor, values: tl.tensor, unit: tl.tensor) -> tl.tuple:
    maximum, total, weighted = state
    maximum, decay, weights = weigh(maximum, scores, unit)
    return maximum, total * decay + tl.sum(weights, 1), product(weights, values, weighted * decay[:, None])


@triton.jit
def store_results(
    results: tl.tuple, state: tl.tuple, sinks: tl.tuple, at: tl.tuple, unit: tl.tensor, DIM: tl.constexpr
) -> None:
    """`at` is (batch, heads, rows, live), with an entry of the last three for each row of the state.

    The record holds the maximum, and the base-2 logarithm of the whole denominator over the maximum's weight.
    """
    output, lse, record = results
    batch, heads, rows, live = at
    maximum, total, weighted = state
    top, share, lift = maximum * unit, 1.0, 0.0
    if sinks is not None:
        joint, share, weight = weigh(
            top, tl.load(address(sinks, heads, 0, 0, 0), live, 0.0).to(tl.float32)[:, None], 1.0
        )
        top, total, lift = joint, total * share + tl.sum(weight, 1), (joint - top) * LOG2_E
    values = weighted * (share / tl.where(total == 0.0, 1.0, total))[:, None]
    store_rows(output, (batch, heads[:, None], rows[:, None]), live[:, None], values, DIM)
    tl.store(address(lse, batch, heads, rows, 0), top + tl.log(total), live)
    if record is not None:
        tl.store(address(record, batch, heads, rows, 0), maximum, live)
        tl.store(address(record, batch, heads, rows, 1), tl.log2(total) + lift, live)

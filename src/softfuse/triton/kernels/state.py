"""The online softmax. A state is (maximum, total, weighted sum of values) per row; the empty state is (-inf, 0, 0).

A logit is `unit` times a score. The maximum is that of the scores, and is subtracted before they are scaled by `unit`.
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
    """The merge step. Returns the new maximum, the factor that rescales the old sums, and each new score's weight."""
    joint = tl.maximum(maximum, tl.max(scores, 1))
    origin = tl.where(joint == -INF, 0.0, joint)
    factor = unit * LOG2_E
    return joint, tl.exp2((maximum - origin) * factor), tl.exp2((scores - origin[:, None]) * factor)


@triton.jit
def product(a: tl.tensor, b: tl.tensor, addend: tl.tensor = None) -> tl.tensor:
    """Computes a @ b + addend on tensor cores, in the dtype of `b`. Float32 uses three TF32 products (3xTF32)."""
    return tl.dot(a.to(b.dtype), b, addend, input_precision="tf32x3" if b.dtype == tl.float32 else None)


@triton.jit
def absorb(state: tl.tuple, scores: tl.tensor, values: tl.tensor, unit: tl.tensor) -> tl.tuple:
    """Merges one tile of scores and values into the state."""
    maximum, total, weighted = state
    maximum, decay, weights = weigh(maximum, scores, unit)
    return maximum, total * decay + tl.sum(weights, 1), product(weights, values, weighted * decay[:, None])


@triton.jit
def store_results(
    results: tl.tuple, state: tl.tuple, sinks: tl.tuple, at: tl.tuple, unit: tl.tensor, DIM: tl.constexpr,
    has_sink: tl.tensor = True,
) -> None:  # fmt: skip
    """Adds any attention sinks, normalises the state, and stores the output, the logsumexp and the record.

    `at` is (batch, heads, rows, live), where the last three have one entry per row of the state. The record, which the
    backward pass reads, holds the maximum score and log2(denominator / exp(maximum logit)). That denominator includes
    the sink.
    """
    output, lse, record = results
    batch, heads, rows, live = at
    maximum, total, weighted = state
    top, decay, log2_shift = maximum * unit, 1.0, 0.0
    if sinks is not None:
        sink = tl.load(address(sinks, heads, 0, 0, 0), live, 0.0).to(tl.float32)
        joint, decay, weight = weigh(top, tl.where(has_sink, sink, -INF)[:, None], 1.0)
        log2_shift = tl.where(joint == -INF, 0.0, (joint - top) * LOG2_E)
        top, total = joint, total * decay + tl.sum(weight, 1)
    values = weighted * (decay / tl.where(total == 0.0, 1.0, total))[:, None]
    store_rows(output, (batch, heads[:, None], rows[:, None]), live[:, None], values, DIM)
    tl.store(address(lse, batch, heads, rows, 0), top + tl.log(total), live)
    if record is not None:
        tl.store(address(record, batch, heads, rows, 0), maximum, live)
        tl.store(address(record, batch, heads, rows, 1), tl.log2(total) + log2_shift, live)

"""The pieces of a step of the forward and decode loops, for keys and values in the queries' dtype or in fp8."""

import triton
import triton.language as tl

from softfuse.triton.kernels.float8 import absorb_pairs, empty_halves, pair_products, widen
from softfuse.triton.kernels.memory import has_non_finite, is_finite
from softfuse.triton.kernels.state import INF, absorb, empty, product


@triton.jit
def initial_state(C: tl.tuple) -> tl.tuple:
    maximum, total, weighted = empty(C.BLOCK_M, C.value_dim)
    if C.exponent_bits > 0:
        weighted = empty_halves(C)
    return maximum, total, weighted


@triton.jit
def key_products(q: tl.tensor, k: tl.tensor, C: tl.tuple) -> tl.tensor:
    return pair_products(q, k, C) if C.exponent_bits > 0 else product(q, k.T)


@triton.jit
def absorb_values(
    state: tl.tuple, scores: tl.tensor, v: tl.tensor, q: tl.tensor, unit: tl.tensor, C: tl.tuple
) -> tl.tuple:
    if C.exponent_bits > 0:
        state = absorb_pairs(state, scores, v, unit, q[0].dtype, C)
    else:
        state = absorb(state, scores, v, unit)
    return state


@triton.jit
def may_have_leaked(state: tl.tuple, C: tl.tuple) -> tl.tensor:
    """Whether a weighted value is not finite. A masked NaN may then have leaked through 0 * NaN."""
    return has_non_finite(state[2][0] + state[2][1] if C.exponent_bits > 0 else state[2])


@triton.jit
def without_non_finite(scores: tl.tensor, v: tl.tensor, C: tl.tuple) -> tl.tuple:
    """Zeroes each value row that is not finite, so that it cannot leak through a masked score.

    That key's scores become +inf, so that a query that does attend to it still gets NaN.
    """
    each = is_finite(widen(v, False, C)) & is_finite(widen(v, True, C)) if C.exponent_bits > 0 else is_finite(v)
    finite = tl.min(each.to(tl.int32), 1) == 1
    return tl.where(finite[None, :], scores, INF), tl.where(finite[:, None], v, tl.zeros_like(v))

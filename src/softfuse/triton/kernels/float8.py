"""Multiplies by an fp8 cache without rounding anything else to 8 bits.

Both fp8 formats widen exactly to float16, at one instruction for two values, while bfloat16 would take several. So the
products with a bfloat16 query are in float16 too. `C.exponent_bits` names the format: 4 for e4m3fn, and 5 for e5m2.

A tile of the cache is held as *pairs*: 16-bit integers with an even column in the low byte, and the next column in the
high byte. `ldmatrix` can transpose those, while single bytes would each take a load from shared memory of their own.
So each product is done in two halves, one for the even columns and one for the odd ones.
"""

import triton
import triton.language as tl

from softfuse.triton.kernels.memory import address, padded
from softfuse.triton.kernels.state import product, weigh

GAIN = tl.constexpr(2.0**15)
"""The weights are multiplied by this before they are rounded to float16, so that small ones keep their precision."""


@triton.constexpr_function
def _widening(exponent_bits: int, capability: int, odd: bool) -> str:
    """The PTX that turns one byte of each of the two pairs in register $1 into the two float16 values of $0."""
    to_high_bytes = f"prmt.b32 x, $1, 0, {'0x3414' if odd else '0x2404'};"
    if exponent_bits == 5:
        steps = f"{to_high_bytes} mov.b32 $0, x;"
    elif capability >= 89:
        steps = f"prmt.b32 x, $1, 0, 0x3120; mov.b32 {{e, o}}, x; cvt.rn.f16x2.e4m3x2 $0, {'o' if odd else 'e'};"
    else:
        # Moved into the fields of a float16, a normal or subnormal e4m3 number is 256 times too small. Only a NaN has
        # all seven bits set, so that adding one to them carries into the top bit of the exponent.
        steps = (
            f"{to_high_bytes} shr.b32 y, x, 1; and.b32 y, y, 0x3F803F80; and.b32 x, x, 0x80008000; or.b32 x, x, y;"
            " add.u32 y, y, 0x00800080; and.b32 y, y, 0x40004000; or.b32 x, x, y;"
            " mov.b32 y, 0x5C005C00; mul.rn.f16x2 $0, x, y;"
        )
    return f"{{ .reg .b32 x, y; .reg .b16 e, o; {steps} }}"


@triton.jit
def widen(pairs: tl.tensor, ODD: tl.constexpr, C: tl.tuple) -> tl.tensor:
    """Returns the even or the odd columns, in float16.

    Triton moves a pure conversion to where a product reads its operand. In a tall tile every warp reads all the keys,
    and would convert them again, so there the conversion is declared impure and its result goes through shared memory.
    Compute capabilities 9 to 11 multiply from there anyway, and Triton cannot pipeline an impure step for all of them.
    """
    code: tl.constexpr = _widening(C.exponent_bits, C.capability, ODD)
    is_pure: tl.constexpr = C.BLOCK_M < 64 or (C.capability >= 90 and C.capability < 120)
    return tl.inline_asm_elementwise(code, "=r,r", [pairs], tl.float16, is_pure=is_pure, pack=2)


@triton.jit
def load_pairs(view: tl.tuple, at: tl.tuple, DIM: tl.constexpr, PAIRS: tl.constexpr, C: tl.tuple) -> tl.tensor:
    """Gathers the rows at `at` = (pages, head, slots), from a view of bytes."""
    columns, rows = tl.arange(0, PAIRS)[None, :], address(view, at[0], at[1], at[2], 0)
    if C.paired:
        pairs = tl.load(rows.to(tl.pointer_type(tl.uint16)) + columns, columns < DIM // 2, 0)
    else:
        even = rows + 2 * columns.to(tl.int64) * view.column
        low, high = tl.load(even, 2 * columns < DIM, 0), tl.load(even + view.column, 2 * columns + 1 < DIM, 0)
        pairs = low.to(tl.uint16) | (high.to(tl.uint16) << 8)
    return pairs


@triton.jit
def split_queries(q: tl.tensor) -> tl.tuple:
    """Returns the even and the odd columns in the dtype of the products, and the factor that their products lack.

    A bfloat16 row is scaled by a power of two, so that its largest value lies between 2^14 and 2^15. Every value within
    a factor of 2^31 of that one is then exact in float16.
    """
    factor = 1.0
    if q.dtype == tl.bfloat16:
        wide = q.to(tl.float32)
        biased = tl.maximum(tl.max((wide.to(tl.int32, bitcast=True) >> 23) & 0xFF, 1), 15)[:, None]
        q = (wide * ((2 * 127 + 14 - biased) << 23).to(tl.float32, bitcast=True)).to(tl.float16)
        factor = ((biased - 14) << 23).to(tl.float32, bitcast=True)
    even, odd = q.reshape(q.shape[0], q.shape[1] // 2, 2).split()
    return (even, odd), factor


@triton.jit
def pair_products(q: tl.tuple, k: tl.tensor, C: tl.tuple) -> tl.tensor:
    even, odd = widen(k, False, C).to(q[0].dtype), widen(k, True, C).to(q[0].dtype)
    return product(q[1], odd.T, product(q[0], even.T))


@triton.jit
def empty_halves(C: tl.tuple) -> tl.tuple:
    zeros = tl.zeros([C.BLOCK_M, padded(C.value_dim) // 2], tl.float32)
    return zeros, zeros


@triton.jit
def absorb_pairs(
    state: tl.tuple, scores: tl.tensor, v: tl.tensor, unit: tl.tensor, DTYPE: tl.constexpr, C: tl.tuple
) -> tl.tuple:
    """Like `state.absorb`, for a state whose weighted values are two halves."""
    maximum, total, halves = state
    maximum, decay, weights = weigh(maximum, scores, unit)
    rounded = (weights * GAIN).to(DTYPE)
    even = product(rounded, widen(v, False, C).to(DTYPE), halves[0] * decay[:, None])
    odd = product(rounded, widen(v, True, C).to(DTYPE), halves[1] * decay[:, None])
    return maximum, total * decay + tl.sum(weights, 1), (even, odd)


@triton.jit
def join_halves(halves: tl.tuple) -> tl.tensor:
    return tl.interleave(halves[0], halves[1]) * (1 / GAIN)

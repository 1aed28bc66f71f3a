"""exp, tanh and log of a vector, accurate to about one ulp."""

import math
from collections.abc import Sequence
from typing import Any

from numba.extending import intrinsic

from softfuse.cpu.kernels.compiler import inline
from softfuse.cpu.kernels.simd import (
    Vector,
    as_bits,
    as_floats,
    first_lane,
    fma,
    maximum,
    multiply_add,
    splat,
    where,
)

INF, NAN = math.inf, math.nan
LOG2_E, LN_2 = math.log2(math.e), math.log(2)


def _polynomial(single: Sequence[float], double: Sequence[float]) -> Any:
    """Makes a function that evaluates a polynomial, given its float32 and float64 coefficients, lowest order first."""

    @intrinsic
    def evaluate(typing: Any, x: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            chosen = single if x.element.bitwidth == 32 else double
            *rest, total = (splat(builder, context.get_constant(x.element, each)) for each in chosen)
            for coefficient in reversed(rest):
                total = multiply_add(builder, total, values[0], coefficient)
            return total

        return x(x), lower

    return evaluate


def _constant(single: float, double: float) -> Any:
    """Makes a function of a float or integer vector that broadcasts `single` for 32-bit lanes, and else `double`."""
    return _polynomial([single], [double])


_fraction_bits = _constant(23, 52)
_rounder = _constant(1.5 * 2**23 + 127, 1.5 * 2**52 + 1023 + 64)
"""Adding this constant rounds to an integer n, and leaves the exponent field of 2^n / `_unbias` in the low bits."""
_unbias = _constant(1.0, 2.0**-64)
_underflow = _constant(-88.0, -753.4)
"""`exp` clamps its argument here, where that exponent field is 0 and so the result is 0.

This flushes float32 results below 1e-38 to zero, as denormals are slow on many processors.
"""
_ln_2_high, _ln_2_low = _constant(LN_2, 0.693145751953125), _constant(0.0, 1.4286068203094173e-06)
"""ln 2 in two parts, for Cody-Waite range reduction. In float32, one part is accurate enough."""
_expm1_over_x = _polynomial(
    [1.0, 0.5, 0.16666505, 0.041666463, 0.00836922, 0.0013933731],  # Interpolated at Chebyshev points.
    [1 / math.factorial(n) for n in range(1, 14)],
)
_atanh_tail = _polynomial([2 / n for n in range(3, 11, 2)], [2 / n for n in range(3, 23, 2)])
_largest_integer = _constant(2.0**23, 2.0**52)
_bias = _constant(127.0, 1023.0)
_sqrt_half = _constant(0.5**0.5, 0.5**0.5)


@inline
def _range_reduce(x: Vector) -> tuple[Vector, Vector]:
    """Writes x as n * ln 2 + r, and returns 2^n / `_unbias` and r."""
    rounded = fma(x, LOG2_E, _rounder(x))
    n, bits = rounded - _rounder(x), as_bits(rounded)
    r = fma(n, 0.0 - _ln_2_high(x), x)
    if first_lane(_ln_2_low(x)):
        r = fma(n, 0.0 - _ln_2_low(x), r)
    return as_floats(bits << _fraction_bits(bits)), r


@inline
def exp(x: Vector) -> Vector:
    """Does not handle overflow, so x must not be far above 0."""
    power, r = _range_reduce(maximum(_underflow(x), x))
    return fma(_expm1_over_x(r), r, 1.0) * power * _unbias(x)


@inline
def tanh(x: Vector) -> Vector:
    power, r = _range_reduce(maximum(-40.0, -2.0 * maximum(0.0 - x, x)))
    power = power * _unbias(x)
    expm1 = fma(power, _expm1_over_x(r) * r, power - 1.0)
    return where(x < 0.0, expm1, 0.0 - expm1) / (2.0 + expm1)


@inline
def power_of_two_below(x: Vector) -> Vector:
    bits = as_bits(x)
    return as_floats(bits >> _fraction_bits(bits) << _fraction_bits(bits))


@inline
def log(x: Vector) -> Vector:
    """x must be NaN, 0, or positive and finite. With x = 2^n * (1 + f), log(1 + f) is 2 * atanh(f / (2 + f))."""
    power = power_of_two_below(x / _sqrt_half(x))
    bits = as_bits(power)
    n = as_floats(bits >> _fraction_bits(bits) | as_bits(_largest_integer(x))) - _largest_integer(x) - _bias(x)
    f = x / power - 1.0
    s = f / (2.0 + f)
    return where(x == 0.0, -INF, fma(n, LN_2, f - s * (f - s * s * _atanh_tail(s * s))))


@inline
def log1p(x: Vector) -> Vector:
    rounded = 1.0 + x
    return log(rounded) + (x - (rounded - 1.0)) / maximum(rounded, 1.0)

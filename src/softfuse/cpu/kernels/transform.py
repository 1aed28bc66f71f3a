"""Routines for z = cap(scale * x) / temperature + mask, in the steps that cuda/kernels/transform.cuh explains."""

from softfuse.core.call import MAX_FACTOR
from softfuse.cpu.kernels.compiler import inline
from softfuse.cpu.kernels.functions import INF, NAN, power_of_two_below, tanh
from softfuse.cpu.kernels.simd import (
    Vectors,
    fma,
    full,
    maximum,
    vectors_at,
    where,
)
from softfuse.cpu.kernels.tiles import (
    FACTOR,
    HIGHEST,
    OF_MASK,
    OF_VALUE,
    SCALE,
    Row,
    buffer,
    drop,
    fetch,
    highest,
    numbers,
    operand_of,
    vectors_for,
)
from softfuse.cpu.records import GRAD, INPUT, LOGITS, MASK, SCALES, SQUASHED, TEMPERATURES, TRANSFORMED


@inline
def _dropping(row: Row) -> float:
    """The value of the mask that drops an entry."""
    return 0.0 if operand_of(row, MASK).size == 1 else -INF


@inline
def _squashed(row: Row, slot: int) -> Vectors:
    """The tile's tanh. It is kept, as a gradient may since have been written over the logits."""
    kept, values = operand_of(row, SQUASHED), buffer(row, SQUASHED)
    if kept.held != row.stamp:
        kept.held, x, inner = row.stamp, fetch(row, slot, 0.0), full(row, row.inner)
        for i in range(vectors_for(row, row.kept)):
            values[i] = tanh(x[i] * inner)
    return values


def rescale(row: Row, slot: int, fill: float) -> None:
    scales, factor = buffer(row, SCALES), full(row, row.factor)
    if operand_of(row, TEMPERATURES).size:
        temperature = numbers(row, TEMPERATURES)[0]
        factor = maximum(factor / temperature, 1 / MAX_FACTOR)
        factor = where(temperature > 0.0, where(factor > MAX_FACTOR, MAX_FACTOR, factor), NAN)
    scales[SCALE] = scales[FACTOR] = factor
    if operand_of(row, MASK).size > 1:
        scales[OF_VALUE] = 0.5 * where(factor < 1.0, power_of_two_below(factor), 1.0)
        scales[SCALE] = factor / scales[OF_VALUE]
        scales[OF_MASK] = 1.0 / scales[SCALE]


def transform(row: Row, slot: int, fill: float) -> None:
    """From the input to u."""
    if operand_of(row, TRANSFORMED).held == row.stamp:
        return
    operand_of(row, TRANSFORMED).held = row.stamp
    u, count = buffer(row, TRANSFORMED), vectors_for(row, row.kept)
    x = _squashed(row, INPUT) if row.softcap else fetch(row, INPUT, 0.0)
    of_value, of_mask = full(row, row.softcap if row.softcap else row.inner), full(row, 0.0)
    if operand_of(row, MASK).size:
        mask, dropping, top = fetch(row, MASK, _dropping(row)), full(row, _dropping(row)), full(row, -INF)
        if operand_of(row, MASK).size > 1:
            of_value, of_mask = of_value * buffer(row, SCALES)[OF_VALUE], buffer(row, SCALES)[OF_MASK]
        for i in range(count):
            u[i] = value = where(mask[i] == dropping, -INF, fma(mask[i], of_mask, x[i] * of_value))
            top = maximum(value, top)
    else:
        for i in range(count):
            u[i] = x[i] * of_value
        drop(row, u, -INF)
        top = highest(row, u, count)
    buffer(row, SCALES)[HIGHEST] = top


@inline
def _zero_masked(row: Row, source: Vectors, target: Vectors) -> None:
    mask, dropping = fetch(row, MASK, 0.0), full(row, _dropping(row))
    for i in range(vectors_for(row, row.kept)):
        target[i] = where(mask[i] == dropping, 0.0, source[i])


def conceal(row: Row, slot: int, fill: float) -> None:
    """The result's gradient, without the entries that the mask drops."""
    _zero_masked(row, fetch(row, GRAD, 0.0), buffer(row, GRAD))


def pull_back(row: Row, address: int, fill: float) -> None:
    """From the gradient of z to that of x, in place."""
    values, count = vectors_at(row, address), vectors_for(row, row.kept)
    slope = buffer(row, SCALES)[FACTOR] if row.rescale else full(row, row.factor)
    if row.softcap:
        t = _squashed(row, LOGITS if operand_of(row, LOGITS).size else INPUT)
        slope = slope * (row.softcap * row.inner)
        for i in range(count):
            values[i] = values[i] * (slope * fma(0.0 - t[i], t[i], 1.0))
    elif (row.rescale != 0) | (row.factor * row.inner != 1.0):
        slope = slope * row.inner
        for i in range(count):
            values[i] = values[i] * slope
    if operand_of(row, MASK).size:
        _zero_masked(row, values, values)
    drop(row, values, 0.0)

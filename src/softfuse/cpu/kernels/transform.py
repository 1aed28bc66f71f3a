"""Routines that transform stored values x into logits z = cap(scale * x) / temperature + mask.

As cuda/kernels/rows/transform.cuh explains, z is kept as a positive scale times u, and that scale is applied only after
the maximum of u has been subtracted, so that nothing overflows.
"""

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
    LANE_MAXIMA,
    MASK_SCALE,
    SCALE,
    VALUE_SCALE,
    Row,
    buffer,
    fetch,
    fill_past_end,
    lane_maxima,
    operand_of,
    read_fields,
    vectors_for,
)
from softfuse.cpu.structs import GRAD, INPUT, LOGITS, MASK, SCALES, TANH, TEMPERATURES, TRANSFORMED


@inline
def _masked_out_value(row: Row) -> float:
    """The mask value that masks out an entry: 0 in a boolean mask, and -inf in an additive one."""
    return 0.0 if operand_of(row, MASK).size == 1 else -INF


@inline
def _softcap_tanh(row: Row, slot: int) -> Vectors:
    """tanh(inner * x) of the current tile. It is cached, because an in-place backward pass overwrites the logits."""
    cached, values = operand_of(row, TANH), buffer(row, TANH)
    if cached.held_stamp != row.stamp:
        cached.held_stamp, x, inner = row.stamp, fetch(row, slot, 0.0), full(row, row.inner)
        for i in range(vectors_for(row, row.kept)):
            values[i] = tanh(x[i] * inner)
    return values


def row_scales(row: Row, slot: int, fill: float) -> None:
    """Fills the buffer of SCALES for a group that has per-row temperatures or an additive mask."""
    scales, factor = buffer(row, SCALES), full(row, row.factor)
    if operand_of(row, TEMPERATURES).size:
        temperature = read_fields(row, TEMPERATURES)[0]
        factor = maximum(factor / temperature, 1 / MAX_FACTOR)
        factor = where(temperature > 0.0, where(factor > MAX_FACTOR, MAX_FACTOR, factor), NAN)
    scales[SCALE] = scales[FACTOR] = factor
    if operand_of(row, MASK).size > 1:
        scales[VALUE_SCALE] = 0.5 * where(factor < 1.0, power_of_two_below(factor), 1.0)
        scales[SCALE] = factor / scales[VALUE_SCALE]
        scales[MASK_SCALE] = 1.0 / scales[SCALE]


def transform(row: Row, slot: int, fill: float) -> None:
    """Computes the current tile of u into the buffer of TRANSFORMED, and each lane's maximum of it."""
    if operand_of(row, TRANSFORMED).held_stamp == row.stamp:
        return
    operand_of(row, TRANSFORMED).held_stamp = row.stamp
    u, count = buffer(row, TRANSFORMED), vectors_for(row, row.kept)
    x = _softcap_tanh(row, INPUT) if row.softcap else fetch(row, INPUT, 0.0)
    value_scale, mask_scale = full(row, row.softcap if row.softcap else row.inner), full(row, 0.0)
    if operand_of(row, MASK).size:
        mask, masked_out, top = (
            fetch(row, MASK, _masked_out_value(row)),
            full(row, _masked_out_value(row)),
            full(row, -INF),
        )
        if operand_of(row, MASK).size > 1:
            value_scale, mask_scale = value_scale * buffer(row, SCALES)[VALUE_SCALE], buffer(row, SCALES)[MASK_SCALE]
        for i in range(count):
            u[i] = value = where(mask[i] == masked_out, -INF, fma(mask[i], mask_scale, x[i] * value_scale))
            top = maximum(value, top)
    else:
        for i in range(count):
            u[i] = x[i] * value_scale
        fill_past_end(row, u, -INF)
        top = lane_maxima(row, u, count)
    buffer(row, SCALES)[LANE_MAXIMA] = top


@inline
def _zero_masked(row: Row, source: Vectors, target: Vectors) -> None:
    mask, masked_out = fetch(row, MASK, 0.0), full(row, _masked_out_value(row))
    for i in range(vectors_for(row, row.kept)):
        target[i] = where(mask[i] == masked_out, 0.0, source[i])


def mask_gradient(row: Row, slot: int, fill: float) -> None:
    """Copies the current tile of the upstream gradient into its buffer, and zeroes the masked-out entries."""
    _zero_masked(row, fetch(row, GRAD, 0.0), buffer(row, GRAD))


def transform_backward(row: Row, address: int, fill: float) -> None:
    """The transform's backward pass: converts the gradient of z at `address` into the gradient of x, in place."""
    values, count = vectors_at(row, address), vectors_for(row, row.kept)
    slope = buffer(row, SCALES)[FACTOR] if row.row_scales else full(row, row.factor)
    if row.softcap:
        t = _softcap_tanh(row, LOGITS if operand_of(row, LOGITS).size else INPUT)
        slope = slope * (row.softcap * row.inner)
        for i in range(count):
            values[i] = values[i] * (slope * fma(0.0 - t[i], t[i], 1.0))
    elif (row.row_scales != 0) | (row.factor * row.inner != 1.0):
        slope = slope * row.inner
        for i in range(count):
            values[i] = values[i] * slope
    if operand_of(row, MASK).size:
        _zero_masked(row, values, values)
    fill_past_end(row, values, 0.0)

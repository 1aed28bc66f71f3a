"""Runs a formula on a few rows at a time, so that its temporaries take bounded memory."""

from collections.abc import Callable, Sequence

from torch import Tensor

from softfuse.core.backend import Settings
from softfuse.core.call import Call, Results, Tensors

CPU_SLAB_VALUES, GPU_SLAB_VALUES = 2**17, 2**23
"""The most values in a slab, unless one row has more. A CPU's slab fits its caches, and a GPU's keeps it busy."""


def in_slabs(
    formula: Callable[[Call, Tensors, Settings], Results],
    outputs_of: Callable[[Call, Tensors], Tensors],
    call: Call,
    tensors: Tensors,
    settings: Settings,
) -> Results:
    """Allocates a call's outputs, and fills them with the formula's results for one slab of rows at a time.

    Rows run along the last dim of "input", and the other tensors may broadcast over the rows. Under batch invariance
    each row is a slab, because torch's order of summation depends on the shape.
    """
    outputs = tuple(outputs_of(call, tensors).values())
    limit = 0 if settings.invariant else CPU_SLAB_VALUES if tensors["input"].is_cpu else GPU_SLAB_VALUES
    _fill(lambda slab: formula(call, slab, settings), tensors, outputs, limit)
    return outputs


def _fill(formula: Callable[[Tensors], Results], tensors: Tensors, outputs: Sequence[Tensor], limit: int) -> None:
    input = tensors["input"]
    dim = next((d for d, size in enumerate(input.shape[:-1]) if size > 1), None)
    if dim is None or input.numel() <= limit:
        for output, result in zip(outputs, formula(tensors), strict=True):
            output.copy_(result)
        return
    size = input.shape[dim]
    step = max(limit * size // input.numel(), 1)
    for start in range(0, size, step):
        rows = (*[slice(None)] * dim, slice(start, start + step))
        slab = {role: tensor[rows] if tensor.shape[dim] > 1 else tensor for role, tensor in tensors.items()}
        _fill(formula, slab, [output[rows] for output in outputs], limit)

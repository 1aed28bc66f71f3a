"""Runs a formula on a few rows at a time, so that its temporaries take bounded memory."""

from collections.abc import Callable, Sequence

from torch import Tensor

from softfuse.core.call import Tensors

CPU_SLAB_VALUES, GPU_SLAB_VALUES = 2**17, 2**23
"""The most values in a slab, unless one row has more. A CPU's slab fits its caches, and a GPU's keeps it busy."""


def by_slabs(
    formula: Callable[[Tensors], Sequence[Tensor]], tensors: Tensors, outputs: Sequence[Tensor], alone: bool = False
) -> None:
    """Fills `outputs`. Rows run along the last dim of "input", and the other tensors may broadcast over the rows.

    With `alone`, each row is a slab, because torch's order of summation depends on the shape.
    """
    input = tensors["input"]
    limit = 0 if alone else CPU_SLAB_VALUES if input.is_cpu else GPU_SLAB_VALUES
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
        by_slabs(formula, slab, [output[rows] for output in outputs], alone)

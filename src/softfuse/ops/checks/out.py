"""The checks of an `out=` tensor."""

from collections.abc import Sequence

import torch
from torch import Tensor

from softfuse.core import private
from softfuse.core.call import Call, Tensors
from softfuse.dispatch import modes
from softfuse.ops.checks import check_beside, overlap


def check_out(call: Call, tensors: Tensors, input: Tensor, out: Tensor) -> bool:
    """Checks `out`, and returns whether a kernel may write straight to it. `input` is the caller's, before any cast."""
    name = call.name
    check_beside(name, "out", out, "input", input)
    fits = _check_shape(name, out, input.shape)
    if out.dtype != call.dtype:
        raise RuntimeError(f"{name}: out has dtype {out.dtype}, but the result has {call.dtype}; see dtype=")
    return check_destination(name, {**tensors, "input": input}, out, may_be=(*tensors, "input")) and fits


def check_reduced_out(call: Call, input: Tensor, shape: Sequence[int], out: Tensor) -> None:
    """Checks the `out` of a reduction. It may overlap the input, as the result is copied into it once complete."""
    _check_shape(call.name, out, shape)
    check_destination(call.name, {"input": input}, out, may_be=None)


def copied(result: Tensor, out: Tensor) -> Tensor:
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


def _check_shape(name: str, out: Tensor, shape: Sequence[int]) -> bool:
    """Returns whether `out` has the shape already, or False if it is empty and will be resized, as in torch.

    Any other mismatch raises. So does an empty view, because resizing it would overrun its base.
    """
    fits = tuple(out.shape) == tuple(shape)
    if not fits and (out.numel() or private.base_of(out) is not None):
        raise RuntimeError(f"{name}: out has shape {tuple(out.shape)}, but the result has {tuple(shape)}")
    return fits


def check_destination(name: str, inputs: Tensors, out: Tensor, may_be: Sequence[str] | None) -> bool:
    """Runs the checks of `out` that need no shape, and returns whether a kernel may write straight to it.

    `out` may be an exact alias of an input named in `may_be`, but may not otherwise overlap any input. With
    `may_be=None`, every overlap is allowed.
    """
    arguments = {**inputs, "out": out}
    if modes.wants_gradient(arguments.values()):
        culprit = next(role for role, tensor in arguments.items() if tensor.requires_grad)
        raise RuntimeError(f"{name}: out= does not support autograd, but {culprit} requires grad")
    direct = all(map(modes.is_direct, arguments.values()))
    if direct:
        _check_memory(name, {} if may_be is None else inputs, out, may_be or ())
    return direct and not modes.is_lazy(out)


def _check_memory(name: str, arguments: Tensors, out: Tensor, may_be: Sequence[str]) -> None:
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(f"{name}: out was made in inference mode, and cannot be written outside it")
    if out.numel() == 0:
        return
    if not out.is_contiguous() and overlap.overlaps_itself(out):
        raise RuntimeError(f"{name}: elements of out may share memory with each other (strides {out.stride()})")
    for argument, tensor in arguments.items():
        if overlap.intersect(tensor, out) and not (argument in may_be and overlap.is_exact_alias(tensor, out)):
            raise RuntimeError(f"{name}: out partly overlaps {argument}; pass the input itself, or separate memory")

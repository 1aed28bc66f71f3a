"""`merge_attention`, which combines the results of attention over disjoint sets of keys."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from softfuse.core.attention import Merge
from softfuse.core.call import Tensors
from softfuse.dispatch import routes
from softfuse.dispatch.settings import current
from softfuse.ops import checks
from softfuse.ops.attention import checks as shared
from softfuse.ops.attention.dense import Attended
from softfuse.ops.attention.family import MERGE

MAX_UNSTACKED = 8
"""The most parts that are passed separately. A longer list is stacked, as each count compiles its own kernel."""


def merge_attention(outputs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor) -> Attended:
    """Attention over the union of disjoint sets of keys, from the output and lse of attention over each.

    Each argument is a sequence of parts, or one tensor with the parts stacked on dim 0. A part whose lse is -inf is
    empty, whatever its output holds.
    """
    call, tensors, shape = check_merge(outputs, lses)
    output, lse = routes.forward(MERGE, call, tensors, current.settings)
    return Attended(output.reshape(shape), lse.reshape(shape[:-1]))


def check_merge(
    outputs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor
) -> tuple[Merge, Tensors, torch.Size]:
    """Checks the arguments, and returns the call, its tensors, and the output's shape."""
    name = "merge_attention"
    stacks = [_stacks(name, "outputs", outputs), _stacks(name, "lses", lses)]
    counts = [sum(stack.shape[0] for stack in each) for each in stacks]
    if counts[0] != counts[1]:
        raise ValueError(f"{name}: outputs has {counts[0]} parts, but lses has {counts[1]}")
    output, lse = stacks[0][0], stacks[1][0]
    checks.check_beside(name, "lses", lse, "outputs", output)
    shape = output.shape[1:]
    if not shape or lse.shape[1:] != shape[:-1]:
        shapes = f"{tuple(lse.shape[1:])}, but one of outputs has {tuple(shape)}"
        raise RuntimeError(f"{name}: a part of lses has shape {shapes}; it must be the same without the last dim")
    if len(stacks[0]) != len(stacks[1]) or len(stacks[0]) > MAX_UNSTACKED:
        stacks = [each if len(each) == 1 else [torch.cat(each)] for each in stacks]
    inner = [1, 1, *shape[:-1]][-2:]
    rows, tensors = (math.prod(shape[:-3]), *inner), {}
    for i, (output, lse) in enumerate(zip(*stacks, strict=True)):
        tensors[f"output{i}"] = output.reshape(output.shape[0], *rows, shape[-1])
        tensors[f"lse{i}"] = lse.reshape(lse.shape[0], *rows)
    return Merge(), tensors, shape


def _stacks(name: str, argument: str, parts: Sequence[Tensor] | Tensor) -> list[Tensor]:
    """Checks an argument, and returns it as tensors that each have parts along dim 0. Nothing is copied."""
    if not isinstance(parts, Tensor | Sequence):
        raise TypeError(f"{name}: {argument} must be a sequence of tensors, or a tensor, not {type(parts).__name__}")
    if isinstance(parts, Tensor):
        shared.check_alike(name, {argument: parts})
        if parts.dim() and parts.shape[0]:
            return [parts]
    elif parts:
        shared.check_alike(name, {f"{argument}[{i}]": part for i, part in enumerate(parts)})
        for i, part in enumerate(parts):
            if part.shape != parts[0].shape:
                shapes = f"{tuple(part.shape)}, but {argument}[0] has {tuple(parts[0].shape)}"
                raise RuntimeError(f"{name}: {argument}[{i}] has shape {shapes}")
        return [part[None] for part in parts]
    raise ValueError(f"{name}: {argument} must hold at least one part")

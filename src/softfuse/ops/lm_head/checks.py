"""Checks the arguments of the LM head's functions."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from softfuse.core import private
from softfuse.core.call import TINY, Call, Tensors
from softfuse.core.lm_head import Head
from softfuse.dispatch import modes
from softfuse.dispatch.settings import current
from softfuse.ops import checks
from softfuse.ops.checks import transforms
from softfuse.ops.checks.spellings import current_reduction
from softfuse.ops.lm_head import backends
from softfuse.ops.rows import losses
from softfuse.reference import lm_head as reference


class Checked(NamedTuple):
    call: Head
    tensors: Tensors
    reduction: str = "none"


class Unfused(NamedTuple):
    """A loss that `cross_entropy` computes from all the logits."""

    reason: str
    head: Tensors
    logit_scale: float
    options: dict[str, Any]

    def logits(self) -> Tensor:
        """With the classes where `cross_entropy` expects them."""
        input, weight, bias = self.head["input"], self.head["linear_weight"], self.head.get("linear_bias")
        flat = reference.products(
            input, weight.flatten(0, -2), bias if bias is None else bias.flatten(), self.logit_scale
        )
        return torch.unflatten(flat, -1, weight.shape[:-1])


def check_loss(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    linear_bias: Tensor | None,
    weight: Tensor | None,
    reduction: str,
    ignore_index: int | None,
    label_smoothing: float,
    z_loss: float,
    logit_scale: float,
    softcap: float | None,
    max_memory: int | None,
    group: object,
    vocab_start: int | None,
) -> Checked | Unfused:
    name, reduction = "linear_cross_entropy", current_reduction(None, None, reduction)
    head = _check_head(name, input, linear_weight, linear_bias, may_have_more_dims=True)
    checks.check_beside(name, "target", target, "input", input)
    index = -100 if ignore_index is None else ignore_index
    options = losses.check_loss_options(name, index, reduction, label_smoothing, z_loss, False)
    call, _ = _check_call(name, head["input"], 1.0, logit_scale, softcap, max_memory, group, vocab_start, options)

    rows, classes = tuple(input.shape[:-1]), tuple(linear_weight.shape[:-1])
    is_soft = target.is_floating_point() and tuple(target.shape) == rows + classes
    if len(rows) == 0 and tuple(target.shape) == (1,) and not is_soft:  # As torch allows.
        target = target.squeeze(0)
    if not is_soft:
        _check_tokens(name, "target", target, rows + classes[1:], f"{rows + classes[1:]}", input)
    if not is_soft and len(classes) == 1:
        return Checked(*_with_tokens(call, head, {}, target.reshape(-1, 1), weight), reduction)

    kind = "probabilities as target" if is_soft else "a linear_weight of more than 2 dims"
    if is_soft and ignore_index is not None:
        raise RuntimeError(f"{name}: ignore_index needs class indices as target, not probabilities")
    if len(rows) > 1 or (len(classes) > 1 and not rows):
        raise RuntimeError(f"{name}: with {kind}, input must have shape (N, H), not {tuple(input.shape)}")
    for argument, value in (("group", group), ("max_memory", max_memory)):
        if value is not None:
            raise NotImplementedError(f"{name}: {argument} is not supported with {kind}, which needs all the logits")
    options |= {"weight": weight, "reduction": reduction, "softcap": softcap}
    return Unfused(f"no kernel takes {kind}", head, call.logit_scale, options)


def check_logprobs(
    input: Tensor,
    linear_weight: Tensor,
    tokens: Tensor,
    linear_bias: Tensor | None,
    temperature: float | Tensor,
    logit_scale: float,
    softcap: float | None,
    ignore_index: int | None,
    max_memory: int | None,
    group: object,
    vocab_start: int | None,
) -> Checked:
    name = "linear_token_logprobs"
    head = _check_head(name, input, linear_weight, linear_bias, may_have_more_dims=False)
    checks.check_beside(name, "tokens", tokens, "input", input)
    options = {"ignore_index": losses.check_ignore_index(name, ignore_index)}
    call, per_row = _check_call(
        name, head["input"], temperature, logit_scale, softcap, max_memory, group, vocab_start, options
    )
    rows, several = tuple(input.shape[:-1]), tuple(tokens.shape[input.dim() - 1 : input.dim()])
    _check_tokens(name, "tokens", tokens, rows + several, f"{rows}, with or without a last dim for K tokens,", input)
    return Checked(*_with_tokens(call, head, per_row, tokens.reshape(math.prod(rows), math.prod(several)), None))


def check_max_memory(name: str, max_memory: Any) -> int | None:
    if max_memory is None:
        return None
    if isinstance(max_memory, float) and max_memory.is_integer():  # As in 2e9.
        max_memory = int(max_memory)
    if (bound := checks.check_integer(name, "max_memory", max_memory)) < 0:
        raise ValueError(f"{name}: max_memory must be a number of bytes, not {bound}")
    return bound


def _check_head(name: str, input: Tensor, weight: Tensor, bias: Tensor | None, may_have_more_dims: bool) -> Tensors:
    """Returns the three tensors by role, cast as autocast would for `linear`."""
    checks.check_tensor(name, "input", input)
    head = {"input": input, "linear_weight": weight} | ({} if bias is None else {"linear_bias": bias})
    lower = modes.autocast_dtype(input)
    for role, tensor in head.items():
        checks.check_beside(name, role, tensor, "input", input)
        if tensor.dtype not in checks.FLOATS:
            raise NotImplementedError(f"{name}: {role} has dtype {tensor.dtype}; pass floating-point values")
    dtypes = {role: x.dtype if lower is None or x.dtype == torch.float64 else lower for role, x in head.items()}
    for role, dtype in dtypes.items():
        if dtype != dtypes["input"]:
            raise RuntimeError(f"{name}: {role} has dtype {head[role].dtype}, but input has {input.dtype}")

    shape = tuple(weight.shape)
    if input.dim() == 0:
        raise RuntimeError(f"{name}: input is 0-d, and needs a last dim of features")
    if weight.dim() < 2 or (weight.dim() > 2 and not may_have_more_dims) or shape[-1] != input.shape[-1]:
        expected = f"(classes, {input.shape[-1]}) for input of shape {tuple(input.shape)}"
        raise RuntimeError(f"{name}: linear_weight must have shape {expected}, not {shape}")
    if bias is not None and tuple(bias.shape) != shape[:-1]:
        raise RuntimeError(f"{name}: linear_bias must have shape {shape[:-1]}, not {tuple(bias.shape)}")
    return {role: tensor.to(dtypes[role]) for role, tensor in head.items()}


def _check_call(
    name: str,
    input: Tensor,
    temperature: float | Tensor,
    logit_scale: float,
    softcap: float | None,
    max_memory: int | None,
    group: object,
    vocab_start: int | None,
    options: dict[str, Any],
) -> tuple[Head, Tensors]:
    """Returns the call, and any tensor of temperatures."""
    wide = torch.promote_types(input.dtype, torch.float32)
    logit_scale = checks.check_number(name, "logit_scale", logit_scale)
    call, per_row = transforms.scaled(Call(name, input.dim() - 1, wide), input, 1.0, softcap, temperature)
    cap = call.options.softcap
    if cap is not None and not (TINY <= cap <= 1 / TINY and abs(logit_scale) / cap <= checks.MAX_NUMBER):
        raise ValueError(f"{name}: softcap of {cap} is too near the limits of float32")
    call = Call(name, 1, wide, call.options._replace(**options, **losses.check_group(name, group, vocab_start)))
    del per_row["input"]
    per_row = {role: tensor.expand(*input.shape[:-1], 1).reshape(-1, 1).to(wide) for role, tensor in per_row.items()}
    return Head(call, logit_scale, check_max_memory(name, max_memory)), per_row


def _check_tokens(name: str, argument: str, tokens: Tensor, shape: tuple[int, ...], words: str, input: Tensor) -> None:
    hint = ", or probabilities of the logits' shape" if argument == "target" else ""
    losses.check_token_dtype(name, argument, tokens, hint)
    if tuple(tokens.shape) != shape:
        raise ValueError(
            f"{name}: {argument} must have shape {words} for input of shape {tuple(input.shape)},"
            f" not {tuple(tokens.shape)}"
        )


def _with_tokens(
    call: Head, head: Tensors, per_row: Tensors, tokens: Tensor, weight: Tensor | None
) -> tuple[Head, Tensors]:
    """Completes a call, given its tokens as (N, K)."""
    input = head["input"]
    input = input[(None,) * (3 - input.dim())] if input.dim() <= 3 else input.flatten(0, -3)
    head = {**head, "input": input}
    on_logits = backends.stand_in(head | per_row | {"token": tokens.long()})
    tensors = losses.with_classes(call.on_logits, on_logits, weight) | {"input": input}
    wanted = tuple(role for role, tensor in head.items() if modes.wants_gradient([tensor]))
    call = call._replace(wanted=wanted)
    # An exported graph must serve any number of rows, so it cannot depend on what fits the memory.
    keeps = bool(wanted) and not private.is_exporting() and backends.keeps_slopes(call, tensors, current.settings)
    return call._replace(keeps_slopes=keeps), tensors

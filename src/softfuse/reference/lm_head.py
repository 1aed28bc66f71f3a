"""The LM head as a formula, which holds all the logits, and the arithmetic on each row's state that backends share."""

import torch
from torch import Tensor

from softfuse.core.call import Results, Tensors
from softfuse.core.lm_head import Head, Sizes
from softfuse.core.tensors import without_autocast
from softfuse.reference import logits


def products(input: Tensor, weight: Tensor, bias: Tensor | None, logit_scale: float) -> Tensor:
    """The logits before any softcap or temperature, in float32 or wider."""
    wide = torch.promote_types(input.dtype, torch.float32)
    with without_autocast(input.device):
        found = torch.nn.functional.linear(input.to(wide), weight.to(wide), None if bias is None else bias.to(wide))
    return found if logit_scale == 1 else found * logit_scale


def forward(call: Head, tensors: Tensors) -> Tensors:
    """The outputs that `results` gives."""
    rows, is_skipped = call.on_logits, logits.is_ignored(call.on_logits, tensors["token"]).all(1, keepdim=True)
    input = tensors["input"].flatten(0, 1).masked_fill(is_skipped, 0.0)
    tensors = {
        **tensors,
        "input": products(input, tensors["linear_weight"], tensors.get("linear_bias"), call.logit_scale),
    }
    if "temperatures" in tensors:
        tensors["temperatures"] = tensors["temperatures"].masked_fill(is_skipped, 1.0)
    state = logits.state(rows._replace(options=rows.options._replace(ignore_index=None)), tensors)
    return results(call, tensors, state, tensors["linear_weight"].shape[0])


def backward(call: Head, tensors: Tensors) -> Results:
    """The gradients, in a form that can itself be differentiated."""
    grads = {"value": tensors["grad"]} | ({"entropy": tensors["grad_entropy"]} if "grad_entropy" in tensors else {})

    def differentiable(*inputs: Tensor) -> tuple[Tensor, ...]:
        found = forward(call, tensors | dict(zip(call.wanted, inputs, strict=True)))
        return tuple(found[role] for role in grads)

    vjp = torch.func.vjp(differentiable, *(tensors[role] for role in call.wanted))[1]
    return tuple(vjp(tuple(grads.values())))


def results(call: Head, tensors: Tensors, state: Tensor, classes: int | Tensor) -> Tensors:
    """The outputs up to "token_logits", from the state of each whole row."""
    record, tokens = logits.record(call.on_logits, tensors, state, classes), Sizes.of(tensors).tokens
    value, second = record.narrow(1, 0, tokens), record.select(1, tokens)
    saved = {"record": record, "token_logits": state.narrow(1, 2, tokens)}
    if call.on_logits.is_loss:
        return {"value": value, "counts": second.detach()} | saved
    ignored = logits.is_ignored(call.on_logits, tensors["token"])
    is_top1 = (saved["token_logits"] >= state.narrow(1, 0, 1)) & ~(ignored | value.isnan())
    return {"value": value, "entropy": second, "is_top1": is_top1} | saved


def write_results(call: Head, tensors: Tensors, state: Tensor, classes: int | Tensor) -> None:
    for role, result in results(call, tensors, state, classes).items():
        tensors[role].copy_(result)

"""Fuses a model's LM head with its loss, while the model's own `forward` runs unchanged.

In a training step with labels, the head returns a stand-in for its logits. The model scales or caps that as usual and
hands it to its loss function, which takes the head's operands from it. So nothing depends on the model's name.
"""

import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module

from softfuse.core import private
from softfuse.core.tensors import PLAIN_TYPES
from softfuse.dispatch import modes
from softfuse.hf import overrides, state
from softfuse.hf.lazy import can_stand_in
from softfuse.hf.logits import Product, without_stand_ins
from softfuse.hf.loss import causal_lm_loss
from softfuse.ops.attention.checks import autocast

MAX_MEMORY = 8 * 2**30
"""The default `max_memory`. Under it, 16,384 tokens of a large vocabulary keep their slopes, which saves a product."""
NEEDS_OUR_LOSS = ("label_smoothing", "z_loss")
NO_HEAD = "the model has no LM head"
OWN_LOSS = "the model computes its loss without transformers' causal LM loss"
BYPASSED = "the last training step gave the model no labels, or called its layers directly as TRL does"
_STOCK_ARGUMENTS = ("logits", "labels", "vocab_size", "num_items_in_batch", "ignore_index", "shift_labels")


class Step:
    """One forward pass that has labels."""

    def __init__(self, model: Module, linears: list[Module]) -> None:
        self.model, self.linears = model, linears
        self.products: list[Product] = []
        self.context = _autograd_context()
        self.reached_loss = False
        self.reason: str | None = None

    def why_not_fused(self) -> str | None:
        if self.products and all(product.is_fused and not product.values for product in self.products):
            return None
        if not self.reached_loss:
            return self.reason or OWN_LOSS
        if self.products:
            return "the model does more with its logits than scale or cap them and take the loss"
        return self.reason or "the logits do not come from the model's output embeddings"


class _Thread(threading.local):
    def __init__(self) -> None:
        self.step: Step | None = None


current = _Thread()


def linears_of(model: Any) -> tuple[list[Module], str | None]:
    """The linear layers that may compute the logits, or why the head has to run as it is.

    A wrapper, such as PEFT's for `modules_to_save`, may hold several. Its code still decides which one runs.
    """
    head = model.get_output_embeddings()
    if not isinstance(head, Module):
        return [], NO_HEAD
    modules = list(head.modules())
    linears = [x for x in modules if type(x).forward is Linear.forward and not list(x.children())]
    others = [x for x in modules if all(x is not y for y in linears) and list(x.parameters(recurse=False))]
    if others or not linears or any(x.out_features != linears[0].out_features for x in linears):
        return [], f"the head is not one plain linear layer, but a {type(head).__module__}.{type(head).__name__}"
    if any(private.has_hooks(x) or overrides.is_foreign(x, "forward") for x in modules):
        return [], "the head has hooks, as when it is sharded or offloaded by itself"
    return linears, None


def why_not_plain(linear: Any) -> str | None:
    for tensor in (linear.weight, linear.bias):
        if tensor is not None and (type(tensor) not in PLAIN_TYPES or not tensor.is_floating_point()):
            return (
                f"the head's parameters are not plain floating tensors, but a {type(tensor).__name__} of {tensor.dtype}"
            )
    return None


def prepare(model: Module) -> tuple[list[Module], str | None]:
    """Like `linears_of`, and overrides each layer. The head may have been resized or wrapped since the last step."""
    linears, reason = linears_of(model)
    for linear in linears:
        if not overrides.is_installed(linear, "forward"):
            if torch.compiler.is_compiling():
                return [], "the head has been replaced since `apply`, and a compiled model cannot adopt the new one"
            overrides.install(linear, "forward", _linear_forward)
    return linears, reason


def model_forward(labels_at: int | None, model: Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Takes the place of the model's `forward`, in which `labels` is the positional argument number `labels_at`."""
    labels = args[labels_at] if labels_at is not None and labels_at < len(args) else kwargs.get("labels")
    applied, outer = state.of(model), current.step
    if labels is None or applied is None or not applied.loss or (outer is not None and outer.model is model):
        return forward(*args, **kwargs)
    tries_fusing = model.training and applied.why_no_loss is None and can_stand_in()
    output, step = run(model, tries_fusing, forward, args, kwargs)
    if not step.reached_loss:
        refuse_options(applied.loss_options, OWN_LOSS)
    if not tries_fusing:
        return output
    reason = step.why_not_fused()
    applied.last_step = (reason if step.linears else None,)
    if reason:
        _warn(applied, f"the head is not fused with the loss, because {reason}", reason)
    return without_stand_ins(output, reason is None) if step.products else output


def backbone_forward(applied: state.Applied, backbone: Module, forward: Any, *args: Any, **kwargs: Any) -> Any:
    """Takes the place of the `forward` of the layers under the head, to notice training that bypasses the loss."""
    if backbone.training and torch.is_grad_enabled() and current.step is None and applied.loss:
        applied.last_step = (BYPASSED,)
        if names := [name for name in NEEDS_OUR_LOSS if applied.loss_options.get(name)]:
            _warn(applied, f"{names[0]} has no effect, because {BYPASSED}", BYPASSED)
    return forward(*args, **kwargs)


def _warn(applied: state.Applied, message: str, reason: str) -> None:
    if not torch.compiler.is_compiling() and reason != applied.warned:
        applied.warned = reason
        warnings.warn(f"softfuse.hf.apply: {message}", stacklevel=2)


def run(model: Module, fuses: bool, forward: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, Step]:
    """Runs `forward` as one `Step`, in which the head returns stand-ins if `fuses`."""
    linears, reason = prepare(model) if fuses else ([], None)
    step, outer = Step(model, linears), current.step
    step.reason, current.step = reason, step
    try:
        return forward(*args, **kwargs), step
    finally:
        current.step = outer


def refuse_options(options: dict[str, Any], reason: str) -> None:
    for name in NEEDS_OUR_LOSS:
        if options.get(name):
            raise NotImplementedError(f"softfuse.hf.apply: {name} would have no effect, because {reason}")


class Loss:
    """Takes the place of a model's `loss_function`, and remembers the one that the user had set."""

    def __init__(self, options: dict[str, Any], previous: Any = None) -> None:
        self.options, self.previous = options, previous

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        """Like the stock loss, it ignores the other keyword arguments that the model forwards."""
        if current.step is not None:
            current.step.reached_loss = True
        options = {name: value for name, value in kwargs.items() if name in _STOCK_ARGUMENTS} | self.options
        if options.get("max_memory") is None:
            options["max_memory"] = MAX_MEMORY
        return causal_lm_loss(*args, **options)


def _linear_forward(linear: Any, forward: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    step = current.step
    if step is None or all(linear is not each for each in step.linears):
        return forward(input)
    step.reason = why_not_plain(linear)
    if step.reason is None and (type(input) is not Tensor or input.dim() < 2):
        step.reason = "the head's input is not a plain tensor of hidden states"
    if step.reason is None and _autograd_context() != step.context:
        step.reason = "the head runs in a checkpoint or in another gradient mode"
    if step.reason is not None:
        return forward(input)
    lower, operands = modes.autocast_dtype(input), [input, linear.weight, linear.bias]
    if lower is not None:
        operands = [None if x is None else autocast(x, lower) for x in operands]
    if any(x is not None and (x.dtype != operands[0].dtype or x.device != input.device) for x in operands):
        return forward(input)  # This raises torch's own error.
    step.products.append(Product(*operands))
    return step.products[-1].logits()


def _autograd_context() -> tuple[bool, object]:
    return torch.is_grad_enabled(), None if torch.compiler.is_compiling() else private.pack_hook()

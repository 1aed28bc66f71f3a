"""`apply` and `remove`."""

import inspect
from functools import partial
from typing import Any, Literal

from torch.nn import Module

from softfuse.hf import head, internals, overrides, rehearsal, state, switching
from softfuse.hf.loss import causal_lm_loss
from softfuse.hf.report import Report
from softfuse.ops.checks import check_flag
from softfuse.ops.lm_head.checks import check_max_memory
from softfuse.ops.rows.losses import check_loss_options

NAME = "apply"
_LOSS_OPTIONS = ("label_smoothing", "z_loss", "max_memory")


def apply(
    model: Module,
    *,
    attention: bool | Literal["auto"] = "auto",
    loss: bool = True,
    sampler: bool = True,
    **loss_options: Any,
) -> Report:
    """Speeds up a transformers model in place, through PEFT and other wrappers, and reports what is in effect.

    `attention="auto"` gives softfuse the calls in which it is faster. True gives it all of them, and False none.
    `loss` fuses the LM head with the loss in training mode, where a call with labels then returns None for `logits`.
    `sampler` puts `sample` into `generate`. The `loss_options` are `label_smoothing`, `z_loss` and `max_memory`, as in
    `linear_cross_entropy`. A second call replaces the first, and `remove` undoes it.
    """
    target = _transformers_model(NAME, model)
    if not (isinstance(attention, bool) or (isinstance(attention, str) and attention == "auto")):
        raise ValueError(f'{NAME}: attention must be "auto", True or False, not {attention!r}')
    check_flag(NAME, "loss", loss)
    check_flag(NAME, "sampler", sampler)
    applied = state.Applied(bool(loss), bool(sampler), _checked_options(loss_options, loss))
    owners = _loss_owners(target) if loss else {}
    if loss:
        applied.why_no_loss = rehearsal.why_not_fused(target, list(owners)) if owners else _why_no_owner(target)
        if not owners or applied.why_no_loss == head.OWN_LOSS:
            head.refuse_options(applied.loss_options, str(applied.why_no_loss))

    remove(target)
    if attention:
        applied.switches, applied.why_no_attention = switching.switch(target, is_forced=attention is True)
    else:
        applied.why_no_attention = "attention=False"
    setattr(target, state.ATTRIBUTE, applied)
    if owners and applied.why_no_loss != head.OWN_LOSS:
        _install_loss(target, owners, applied)
    if sampler and target.can_generate():
        from softfuse.hf.generation import get_processors

        overrides.install(target, internals.GET_PROCESSORS, get_processors)
    report = Report(target)
    applied.warned = report.reasons["loss"]
    return report


def remove(model: Module) -> None:
    """Undoes `apply`. It does nothing to a model that `apply` has not changed."""
    target = _transformers_model("remove", model)
    if (applied := vars(target).pop(state.ATTRIBUTE, None)) is None:
        return
    applied.loss = False  # An override may live on in another library's wrapper.
    switching.restore(applied.switches)
    for module in target.modules():
        overrides.uninstall(module)
        if isinstance(installed := vars(module).get(internals.LOSS_FUNCTION), head.Loss):
            delattr(module, internals.LOSS_FUNCTION)
            if installed.previous is not None:
                module.loss_function = installed.previous


def _install_loss(model: Any, owners: dict[str, Any], applied: state.Applied) -> None:
    for owner in owners.values():
        previous = vars(owner).get(internals.LOSS_FUNCTION)
        owner.loss_function = head.Loss(getattr(previous, "keywords", {}) | applied.loss_options, previous)
    parameters = inspect.signature(model.forward).parameters.values()
    positional = [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    labels_at = positional.index("labels") if "labels" in positional else None
    overrides.install(model, "forward", partial(head.model_forward, labels_at))
    if model.base_model is not model:
        overrides.install(model.base_model, "forward", partial(head.backbone_forward, applied))
    head.prepare(model)


def _checked_options(options: dict[str, Any], loss: bool) -> dict[str, Any]:
    for name in options:
        if name not in _LOSS_OPTIONS:
            raise TypeError(f"{NAME}: unexpected argument {name!r}; the loss's options are {', '.join(_LOSS_OPTIONS)}")
        if not loss:
            raise ValueError(f"{NAME}: {name} needs loss=True")
    checked = check_loss_options(NAME, -100, "mean", options.get("label_smoothing", 0), options.get("z_loss", 0), False)
    checked["max_memory"] = check_max_memory(NAME, options.get("max_memory"))
    return {name: checked[name] for name in options}


def _transformers_model(name: str, model: Any) -> Any:
    """The outermost transformers model in a wrapper such as PEFT's, DDP or `torch.compile`'s."""
    from transformers import PreTrainedModel

    if not isinstance(model, Module):
        raise TypeError(f"{name}: model must be a transformers model or a module that wraps one, not {type(model)}")
    found: dict[str, Module] = {}
    for path, module in model.named_modules():
        if isinstance(module, PreTrainedModel) and not any(not x or path.startswith(f"{x}.") for x in found):
            found[path] = module
    if not found:
        advice = "softfuse.patch() serves any other module"
        raise TypeError(f"{name}: model is a {type(model).__name__}, which holds no transformers model; {advice}")
    if len(found) > 1:
        raise ValueError(f"{name}: model holds several transformers models ({', '.join(found)}); pass one of them")
    return found.popitem()[1]


def _loss_owners(model: Any) -> dict[str, Any]:
    """The models around the head, if all have the next-token loss. A wrapper may leave the loss to its inner model."""
    from transformers import PreTrainedModel

    output = model.get_output_embeddings()
    around = ((path, x) for path, x in model.named_modules() if isinstance(x, PreTrainedModel))
    owners = {path: x for path, x in around if any(part is output for part in x.modules())}
    return owners if all(map(_has_next_token_loss, owners.values())) else {}


def _has_next_token_loss(model: Any) -> bool:
    from transformers import PreTrainedModel
    from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

    function = vars(model).get(internals.LOSS_FUNCTION)
    function = function.previous if isinstance(function, head.Loss) else function
    if isinstance(function, partial):
        return function.func is causal_lm_loss and not function.args
    function = function or LOSS_MAPPING.get(getattr(model, "loss_type", None), ForCausalLMLoss)
    return type(model).loss_function is PreTrainedModel.loss_function and function in (ForCausalLMLoss, causal_lm_loss)


def _why_no_owner(model: Any) -> str:
    has_head = isinstance(model.get_output_embeddings(), Module)
    return "the model's loss_function is not transformers' causal LM loss" if has_head else head.NO_HEAD

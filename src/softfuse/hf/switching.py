"""Switches a model's attention for `apply`, and back."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module

from softfuse.cuda import hopper
from softfuse.hf import auto, internals
from softfuse.hf.registration import register
from softfuse.hf.state import Switch

FORCED = "softfuse"
NO_HOPPER = "softfuse's attention is the faster choice only on a Hopper GPU (H100, H200)"
OWN_ATTENTION = "the model has no attention layers that transformers can switch"


def switch(model: Any, is_forced: bool) -> tuple[list[Switch], str | None]:
    """Returns what has changed, or why nothing has."""
    if not is_forced and not _may_reach_hopper(model):
        return [], NO_HOPPER
    register()
    before = [(config, config._attn_implementation) for config in configs_of(model)]
    reasons = [_force(model)] if is_forced else [_prefer(part, model) for part in _language_models(model)]
    switches = [Switch(x, name, x._attn_implementation) for x, name in before if x._attn_implementation != name]
    return switches, None if switches else next(filter(None, reasons), "the model has no language model")


def restore(switches: list[Switch]) -> None:
    for config, before, after in switches:
        if config._attn_implementation == after:  # Otherwise the user has chosen another since.
            internals.set_attention(config, before)


def configs_of(model: Module) -> list[Any]:
    from transformers import PreTrainedConfig

    found, waiting = {}, [vars(module).get("config") for module in model.modules()]
    while waiting:
        if isinstance(config := waiting.pop(), PreTrainedConfig) and id(config) not in found:
            found[id(config)] = config
            waiting += [getattr(config, name, None) for name in config.sub_configs]
    return list(found.values())


def _may_reach_hopper(model: Any) -> bool:
    """Whether the machine has a Hopper GPU. The model may still be on the CPU, since `Trainer` moves it later."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_available() else ()
    return any(torch.cuda.get_device_capability(x) == hopper.CAPABILITY for x in gpus) or hopper.is_hopper(model.device)


def _force(model: Any) -> str | None:
    if not internals.can_switch_attention(model):
        return OWN_ATTENTION
    model.set_attn_implementation(FORCED)
    return None


def _language_models(model: Module) -> Iterator[Any]:
    """The submodels with a vocabulary. A vision or audio tower has no causal mask, so it would gain nothing."""
    from transformers import PreTrainedModel

    return (x for x in model.modules() if isinstance(x, PreTrainedModel) and "vocab_size" in vars(x.config))


def _prefer(part: Any, model: Module) -> str | None:
    """Gives one language model the automatic attention, or returns why it keeps its own."""
    config, name = part.config, part.config._attn_implementation
    if name not in auto.NAMES:
        return f"the model was given {name!r}, whose results may differ; attention=True replaces it"
    if not internals.can_switch_attention(part):
        return OWN_ATTENTION
    if config.output_attentions:
        return "the config asks for the attention weights"
    users = {type(module) for module in model.modules() if vars(module).get("config") is config}
    if any(_compares_name(kind, name) for kind in users):
        return f"the model has code of its own for {name!r}; attention=True replaces it"
    internals.set_attention(config, auto.NAMES[name])
    return None


def _compares_name(kind: type, name: str) -> bool:
    """Whether a method mentions both the config's implementation and this name, and so may depend on the name."""
    for code in internals.own_code(kind):
        constants = [x for each in code.co_consts for x in (each if isinstance(each, tuple | frozenset) else [each])]
        if "_attn_implementation" in code.co_names and name in constants:
            return True
    return False

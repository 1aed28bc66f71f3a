"""The ways in which people call a model. Each takes a model and its inputs, and returns the tensors to compare.

A scenario raises `Inapplicable` if the model cannot be used in that way.
"""

import contextlib
import functools
import itertools
import traceback
from collections.abc import Mapping
from unittest import mock

import torch
from hf.configs import has_rotary_planes
from hf.inputs import LENGTH, ROWS, call, image_inputs, moved, noise, parameters_of, plain_inputs, setting, tokens
from transformers import AttentionInterface
from transformers.modeling_layers import GradientCheckpointingLayer


class Inapplicable(Exception):
    pass


class Inputs:
    """The inputs that the model was found to accept under eager attention."""

    def __init__(self, eager):
        self.plain, self._image, takes = plain_inputs(eager), Inapplicable(), parameters_of(eager)
        if "input_ids" in takes and any(name.startswith("pixel_values") for name in takes):
            try:
                self._image = image_inputs(eager)
            except Exception as error:
                self._image = error

    @property
    def image(self):
        if isinstance(self._image, Exception):
            raise self._image
        return self._image


def require(condition):
    if not condition:
        raise Inapplicable


def _tensors(output):
    """The floating-point tensors in a model's output, without caches and losses."""
    if torch.is_tensor(output):
        return [output] if output.is_floating_point() and output.dim() else []
    if isinstance(output, Mapping):
        output = [x for name, x in output.items() if not any(word in name for word in ("past", "cache", "shared_kv"))]
    return [x for part in output for x in _tensors(part)] if isinstance(output, list | tuple) else []


def _unpadded(output, *masks):
    """The outputs at unpadded positions. Pooled outputs are left out, since many are read at a padded position."""
    results = []
    for x in _tensors(output):
        mask = next((mask for mask in masks if x.dim() > 2 and x.shape[:2] == mask.shape), None)
        if mask is not None:
            results.append(x[mask.bool().to(x.device)])
        elif x.dim() > 2:
            results.append(x)
    return results or _tensors(output)


def _padding(length, side):
    mask = torch.ones(ROWS, length, dtype=torch.int64)
    mask[1, : length // 4] = 0
    return mask if side == "left" else mask.flip(1)


def mask_for(model, arguments, side):
    require("attention_mask" in parameters_of(model))
    if "input_ids" in arguments:
        return _padding(LENGTH, side)
    sound = next((arguments[x] for x in ("input_features", "input_values", "inputs_embeds") if x in arguments), None)
    require(sound is not None and side == "right")
    return _padding(sound.shape[1], side)


def plain(model, inputs):
    return _tensors(call(model, **inputs.plain))


def padded(model, inputs, side):
    mask = mask_for(model, inputs.plain, side)
    return _unpadded(call(model, **inputs.plain, attention_mask=mask), mask)


def padded_decoder(model, inputs):
    require("decoder_input_ids" in inputs.plain and "decoder_attention_mask" in parameters_of(model))
    mask = _padding(inputs.plain["decoder_input_ids"].shape[1], "left")
    return _unpadded(call(model, **inputs.plain, decoder_attention_mask=mask), mask)


def steps(model, inputs, side=None):
    """A prefill, a chunk of several tokens and two single tokens, on the cache that the model makes itself."""
    name = "decoder_input_ids" if "decoder_input_ids" in inputs.plain else "input_ids"
    cache_name = next((x for x in ("cache", "past_key_values") if x in parameters_of(model)), None)
    require(name in inputs.plain and cache_name)
    mask = mask_for(model, inputs.plain, side) if side else None
    ids, cache, results = inputs.plain[name], None, []
    length = ids.shape[1]
    for start, stop in itertools.pairwise([0, length - 5, length - 2, length - 1, length]):
        given, masks = inputs.plain | {name: ids[:, start:stop]}, []
        if side:
            given["attention_mask"] = mask[:, :stop] if name == "input_ids" else mask
            masks = [mask[:, start:stop] if name == "input_ids" else mask]
        output = call(model, **given, **{cache_name: cache}, use_cache=True)
        cache = getattr(output, cache_name, None)
        require(cache is not None)
        results += _unpadded(output, *masks)
    return results


def _generated(model, arguments, **options):
    require(model.can_generate() and {"cache", "past_key_values"} & set(parameters_of(model)))
    options = {"max_new_tokens": 3, "do_sample": False, "num_beams": 1, "eos_token_id": None} | options
    options |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    if model.config.is_encoder_decoder and model.generation_config.decoder_start_token_id is None:
        options["decoder_start_token_id"] = 1
    return list(model.generate(**moved(model, arguments), **options)["logits"])


def static_cache(model, inputs, side=None):
    mask = {"attention_mask": mask_for(model, inputs.plain, side)} if side else {}
    return _generated(model, inputs.plain | mask, cache_implementation="static")


def prompt_lookup(model, inputs):
    """The prompt repeats itself, so that the first step already checks several proposed tokens."""
    require(set(inputs.plain) == {"input_ids"})
    return _generated(model, {"input_ids": tokens(1, 4).repeat(1, 3)}, prompt_lookup_num_tokens=2, max_new_tokens=4)


def logits_to_keep(model, inputs):
    """Also runs a sequence of 3 tokens, which fits in one sliding window, so that transformers makes no mask."""
    require("logits_to_keep" in parameters_of(model) and "input_ids" in inputs.plain)
    short = call(model, **inputs.plain | {"input_ids": tokens(ROWS, 3)}, logits_to_keep=2)
    return _tensors([call(model, **inputs.plain, logits_to_keep=4), short])


def packing(model, shape, ends, boundaries=True, planes=False):
    """The arguments that DataCollatorWithFlattening would pass.

    With `planes`, `position_ids` has M-RoPE's layout: the text positions, followed by time, height and width.
    """
    require("position_ids" in parameters_of(model))
    require(not planes or has_rotary_planes(type(model.config.get_text_config())))
    lengths = [stop - start for start, stop in itertools.pairwise(ends)]
    positions = torch.cat([torch.arange(length) for length in lengths]).view(shape)
    arguments = {"position_ids": positions.repeat(4, 1, 1) if planes else positions}
    if boundaries:
        for side in "qk":
            arguments[f"cu_seq_lens_{side}"] = torch.tensor(ends, dtype=torch.int32)
            arguments[f"max_length_{side}"] = max(lengths)
    return arguments


def _eager_attention_honouring_boundaries():
    """Eager attention ignores `cu_seq_lens_q`. In this context, its causal self-attention keeps the sequences apart."""
    look_up = AttentionInterface.get_interface

    def apart(eager, module, query, key, value, attention_mask=None, *args, **kwargs):
        ends, (rows, _, length, _) = kwargs.get("cu_seq_lens_q"), query.shape
        if ends is not None and attention_mask is not None and ends[-1] == rows * length and key.shape[2] == length:
            hidden = attention_mask < -1e30
            is_plainly_causal = hidden[..., 0, 1:].all() and not attention_mask[~hidden].any()
            if is_plainly_causal or kwargs.get("is_causal", getattr(module, "is_causal", False)):
                ids = torch.repeat_interleave(ends.diff().long()).view(rows, 1, length, 1)
                attention_mask = attention_mask.where(ids == ids.mT, torch.finfo(attention_mask.dtype).min)
        return eager(module, query, key, value, attention_mask, *args, **kwargs)

    def found(table, name, default):
        function = look_up(table, name, default)
        return functools.partial(apart, function) if name == "eager" else function

    return mock.patch.object(AttentionInterface, "get_interface", found)


def packed(model, inputs, shape=(1, 12), ends=(0, 5, 7, 12), boundaries=True, planes=False, use_cache=False):
    require(set(inputs.plain) == {"input_ids"})
    arguments = packing(model, shape, ends, boundaries, planes)
    with _eager_attention_honouring_boundaries():
        return _tensors(call(model, input_ids=tokens(*shape), **arguments, use_cache=use_cache))


def image(model, inputs):
    return _tensors(call(model, **inputs.image))


def packed_image(model, inputs):
    shape, planes = inputs.image["input_ids"].shape, has_rotary_planes(type(model.config.get_text_config()))
    arguments = packing(model, shape, (0, 4, shape[1]), True, planes)
    with _eager_attention_honouring_boundaries():
        return _tensors(call(model, **inputs.image, **arguments, use_cache=False))


def generated_from_image(model, inputs):
    return _generated(model, inputs.image)


def encoder_states(model, inputs, side=None):
    """Runs a decoder on its own, cross-attending to hidden states as if from a separate encoder."""
    require("encoder_hidden_states" in parameters_of(model) and "input_ids" in inputs.plain)
    names = [name.lower() for name, _ in model.named_modules()]
    require(any("cross" in name or "encoder_attn" in name for name in names))
    width = setting(model.config, "cross_attention_hidden_size") or model.config.get_text_config().hidden_size
    mask = {"encoder_attention_mask": _padding(7, side)} if side else {}
    return _tensors(call(model, **inputs.plain, encoder_hidden_states=noise(ROWS, 7, width), **mask))


def gradients(model, inputs):
    """All gradients in one tensor, because some, such as the key bias's, are only rounding noise on their own."""
    with torch.enable_grad():
        loss = sum((x * noise(*x.shape).to(x.device)).sum() for x in plain(model, inputs))
        found = torch.autograd.grad(loss, [x for x in model.parameters() if x.requires_grad], allow_unused=True)
    return [torch.cat([x.flatten() for x in found if x is not None])]


def checkpointed_gradients(model, inputs):
    """Only the layer modules are put in training mode, which turns checkpointing on and leaves dropout off."""
    layers = [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]
    require(layers and model.supports_gradient_checkpointing)
    with contextlib.ExitStack() as stack:
        for layer in layers:
            state = {"training": True, "gradient_checkpointing": True, "_gradient_checkpointing_func": _checkpoint}
            stack.enter_context(mock.patch.dict(vars(layer), state))
        return gradients(model, inputs)


def _checkpoint(*args, **kwargs):
    try:
        return torch.utils.checkpoint.checkpoint(*args, use_reentrant=False, **kwargs)
    except Exception as error:
        # Torch 2.11 keeps its saved-tensor hooks active for as long as the failed call's frames hold their locals.
        traceback.clear_frames(error.__traceback__)
        raise


def plain_and_padded(model, inputs):
    can_pad = "input_ids" in inputs.plain and "attention_mask" in parameters_of(model)
    return plain(model, inputs) + (padded(model, inputs, "right") if can_pad else [])


SCENARIOS = {
    "plain": plain,
    "left-padded": functools.partial(padded, side="left"),
    "right-padded": functools.partial(padded, side="right"),
    "padded decoder": padded_decoder,
    "steps": steps,
    "padded steps": functools.partial(steps, side="left"),
    "static cache": static_cache,
    "padded static cache": functools.partial(static_cache, side="left"),
    "prompt lookup": prompt_lookup,
    "logits to keep": logits_to_keep,
    "packed by positions": functools.partial(packed, boundaries=False),
    "packed by boundaries": packed,
    "packed with a cache": functools.partial(packed, use_cache=True),
    "packed with planes": functools.partial(packed, planes=True),
    "packed batch": functools.partial(packed, shape=(2, 6), ends=(0, 3, 6, 8, 12, 12, 12)),
    "image": image,
    "packed image": packed_image,
    "generated from image": generated_from_image,
    "encoder states": encoder_states,
    "padded encoder states": functools.partial(encoder_states, side="right"),
    "gradients": gradients,
    "checkpointed gradients": checkpointed_gradients,
    "switched": plain_and_padded,
    "subclassed model": plain_and_padded,
    "subclassed layers": plain_and_padded,
}
VARIANTS = {"switched": "switched", "subclassed model": "subclassed_model", "subclassed layers": "subclassed_layers"}
"""The scenarios that do not run on the stock model."""

"""Shrinks the default config of any model type, using rules that match the names of its fields.

Every hidden size becomes the same number, so that the parts of a composite model still fit each other.
"""

import copy
import dataclasses
import functools
import re
import sys
from pathlib import Path

from hf.overrides import AFTER_SHRINKING, BEFORE_SHRINKING
from transformers import CONFIG_MAPPING, PreTrainedConfig

WIDTH, HEADS, HEAD, VOCABULARY, WINDOW = 64, 4, 16, 256, 4
ORDINARY_TOKENS = range(10, 100)
"""The token ids that inputs are drawn from. Special tokens are remapped to ids outside this range."""

SIZES = (
    (r"(vocab_size|_vocab|vocab_size_base|vocab_size_per_layer_input|codebook_size|^num_embeddings)$", VOCABULARY),
    (r"max_position_embeddings$|^(n_positions|n_ctx|max_seq_len|model_max_length|max_target_positions)$", 256),
    (r"^max_source_positions$", 32),
    (r"(key_value_heads|kv_heads|query_groups|attention_num_groups)$", HEADS // 2),
    (r"(^|_)(heads|n_head)$", HEADS),
    (r"qk_rope_head_dim$|^rotary_dim$", HEAD // 2),
    (r"(head_dim|head_size|headdim)$|^(d_kv|d_head|dim_head|kv_channels|mamba_d_head)$", HEAD),
    (r"^query_pre_attn_scalar$", 12),
    (r"sliding_window(_size)?$|^(attention_chunk_size|attention_window(_size)?|local_attention|local_radius)$", WINDOW),
    (r"(experts_per_tok|top_k_experts|moe_topk|moe_k|moe_top_k|experts_per_token)$", 2),
    (r"(_experts|expert_num)$", 4),
    (r"^(n_group|topk_group|n_groups|mamba_n_groups|first_k_dense_replace|num_dense_layers)$|_layer_offset$", 1),
    (r"_layer_period$|every_n_layers$|^(cross_layer_interval|full_attention_interval)$", 2),
    (r"(d_state|state_size)$|^(mamba_)?chunk_size$|^index_topk$", 8),
    (r"^upsample_groups$", WIDTH),
    (r"^(num_queries|num_quantizers)$", 4),
    (r"^mm_tokens_per_image$", 4),
    (r"^num_position_embeddings$|^num_patches$", 16),
    (r"(_size|_dims?|channels?|width|rank|units|_ff|_mlp|_per_layer_input)$|^(dim|dff|d_\w+|n_embd|dim_\w+)$", WIDTH),
)
"""Pairs of a pattern and an upper limit. A field is capped by the first pattern that matches its name."""
KEPT = r"(image|img|patch|kernel|window|chunk|block|grid|crop|spec|frame|pool|feature|input_feat)_size$|mel"
DEPTH = r"(^|_)(layers|n_layer|depth|num_blocks|layers_per_stack|self_attends_per_block)$"
NOT_DEPTH = r"every_n|shared|dense|max_|nextn|mtp|feat_extract"
PLACES = r"(_layers|_indexes|_idxs|_indices|_layer_ids|attention_blocks)$"
"""Matches the fields that hold a list of layer indices."""
TOKEN = r"token_(id|index)$|_(start|end|newline|patch|bos|eos|pad)_id$|^(pad|bos|eos|unk|mask)_index$"


def tiny_config(kind, **changes):
    return _shrunk(CONFIG_MAPPING[kind](**copy.deepcopy(BEFORE_SHRINKING.get(kind, {}))), {}, changes)


def _shrunk(config, tokens, changes):
    """`tokens` maps special token ids to small ones, and is shared by all the sub-configs of a config."""
    names = [field.name for field in dataclasses.fields(config) if field.init]
    common = {field.name for field in dataclasses.fields(PreTrainedConfig)} - {"is_encoder_decoder"}
    values = {name: vars(config)[name] for name in names if name in vars(config) and name not in common}
    _keep_one_layer_of_each_kind(values, config)
    for name, value in values.items():
        if isinstance(value, PreTrainedConfig):
            values[name] = _shrunk(value, tokens, changes.pop(name, {}))
        else:
            values[name] = _small(name, copy.deepcopy(value), tokens)
    _fit_together(values, config)
    return type(config)(**values | copy.deepcopy(AFTER_SHRINKING.get(config.model_type, {})) | changes)


def _small(name, value, tokens):
    if re.search(TOKEN, name):
        if isinstance(value, list | tuple):
            return type(value)(_small(name, each, tokens) for each in value)
        if value is None and re.match("image|video|audio|vision", name):
            return tokens.setdefault(name, VOCABULARY - 1 - len(tokens))
        if value is None:
            return 0 if re.match("pad|decoder_start", name) else None
        return value if value < ORDINARY_TOKENS.start else tokens.setdefault(value, VOCABULARY - 1 - len(tokens))
    if name == "head_dim" and value is None:
        return HEAD
    if name == "attn_logit_softcapping" and value:
        return 1.0
    if name == "depths" and isinstance(value, list | tuple):
        return type(value)(min(each, 2) for each in value)
    if re.fullmatch("(conv|tdnn)_dim|(moe_)?intermediate_size", name) and isinstance(value, list | tuple):
        return type(value)(min(each, WIDTH) for each in value)
    if type(value) is int:
        for pattern, most in SIZES:
            if re.search(pattern, name) and not (most == WIDTH and re.search(KEPT, name)):
                return min(value, most)
    return value


def _keep_one_layer_of_each_kind(values, config):
    """Two layers are of one kind if they agree in every per-layer list, and appear in the same lists of indices."""
    depths = [name for name, value in values.items() if type(value) is int and re.search(DEPTH, name)]
    depths = [name for name in depths if not re.search(NOT_DEPTH, name)]
    main = config.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    main = main if main in depths else max(depths, key=values.get, default=None)
    if main is None or "depths" in values:
        return
    count = values[main]
    lists = {name: value for name, value in values.items() if isinstance(value, list | tuple)}
    per_layer = {name: value for name, value in lists.items() if len(value) == count and (count > 4 or "layer" in name)}
    places = {name: value for name, value in lists.items() if name not in per_layer and re.search(PLACES, name)}
    firsts = {}
    for index in range(count):
        kind = [value[index] for value in per_layer.values()], [index in value for value in places.values()]
        firsts.setdefault(repr(kind), index)
    kept = list(firsts.values())[:5]
    if len(kept) == 1 and count > 1:
        kept.append(1)
    if "num_kv_shared_layers" in values:
        values["num_kv_shared_layers"], kept = len(kept), kept * 2
    values.update({name: min(values[name], 2) for name in depths} | {main: len(kept)})
    values.update({name: type(value)(value[index] for index in kept) for name, value in per_layer.items()})
    for name, value in places.items():
        values[name] = type(value)(new for new, old in enumerate(kept) if old in value)


def _fit_together(values, config):
    """Makes the fields that depend on other fields consistent again after shrinking."""
    heads = config.attribute_map.get("num_attention_heads", "num_attention_heads")
    if "num_key_value_heads" in values and values.get(heads) == HEADS:
        # Multi-head latent attention needs a KV head for each query head. All other models get grouped queries.
        values["num_key_value_heads"] = HEADS if "kv_lora_rank" in values else HEADS // 2
    if "kv_lora_rank" in values and "head_dim" in values:
        values["head_dim"] = values.get("qk_rope_head_dim") or HEAD
    if "intermediate_layers_indices" in values:
        values["vision_output_dim"] = WIDTH * (1 + len(values["intermediate_layers_indices"]))
    patch = values.get("patch_size")
    if type(patch) is int and values.get("image_size"):
        side = 4 * patch if patch >= 8 else 16 * patch
        values["image_size"] = side if type(values["image_size"]) is int else type(values["image_size"])([side, side])
    rope = values.get("rope_parameters")
    if isinstance(rope, dict) and "rope_type" in rope:
        if "original_max_position_embeddings" in rope:
            rope["original_max_position_embeddings"] = 64
        if "vocab_size" in values and has_rotary_planes(type(config)):
            pairs = int(HEAD * rope.get("partial_rotary_factor", 1)) // 2
            rope["mrope_section"] = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]


@functools.cache
def has_rotary_planes(config_class):
    """Whether the model uses M-RoPE (time, height and width). The default `mrope_section` is only in its source."""
    file = Path(sys.modules[config_class.__module__].__file__.replace("configuration_", "modeling_"))
    return file.exists() and "mrope_section" in file.read_text(encoding="utf-8")

"""Config values for particular model types, which the rules in configs.py cannot derive from a field's name."""


def _each(kinds, **fields):
    return dict.fromkeys(kinds.split(), fields)


def _rope(**more):
    return {"rope_type": "default", "rope_theta": 10000.0} | more


_EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
_MAMBA = {"mamba_expand": 1}
_RESNET = {"model_type": "resnet", "depths": [1] * 4, "hidden_sizes": [16] * 4, "embedding_size": 16}
_LAST_STAGE = {"backbone_config": _RESNET | {"out_features": ["stage4"]}}

BEFORE_SHRINKING = {
    "gemma4": {"vision_config": {}},
    "gemma4_unified": {"vision_config": {}},
    "deepseek_v2": _EXPERTS,
    "dots1": _EXPERTS,
    **_each("esm esmc", vocab_size=256),
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2"},
    **_each("detr conditional_detr dab-detr deformable_detr table-transformer", **_LAST_STAGE),
    **_each("autoformer informer time_series_transformer", prediction_length=4),
}
"""Constructor arguments for the configs whose defaults omit a sub-model or need another package."""

AFTER_SHRINKING = {
    "gemma4_text": {"global_head_dim": 32},
    "llama4_vision_model": {"intermediate_size": 256},
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"]},
    "falcon_h1": {"mamba_d_ssm": 64, "mamba_d_head": 16},
    "mamba2": {"expand": 1},
    "zamba": {
        **{"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]},
        **{"attention_hidden_size": 128, "attention_head_dim": 32},
    },
    "recurrent_gemma": {"num_hidden_layers": 3},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "dory": {
        **{"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1, "num_hidden_layers": 4},
        "initializer_range": 1.0,  # The query scale is divided by this, so the default makes the softmax one-hot.
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "hrm_text": {"num_hidden_layers": 2, "num_layers_per_stack": None},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 10000.0, "clip_qkv": 8.0}},
    **_each("blt_local_encoder blt_local_decoder", hidden_size_global=64),
    "blt": {"encoder_hash_byte_group_vocab": 256, "num_hidden_layers": 2},
    "longcat_flash": {"qk_head_dim": 24},
    "mistral4": {"qk_nope_head_dim": 8, "head_dim": 16},
    "glm5_next_text": {"index_kpool": 2, "head_dim": 0},
    "hy_v4_vl_text": {"rope_parameters": _rope(mrope_section=[2, 1, 1])},
    "ernie4_5_vl_moe_text": {"rope_parameters": _rope(mrope_section=[3, 3, 2])},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _rope(mrope_section=[3, 3, 2])}},
    "kolibri1_1": {"index_num_heads": 2},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "minimax_m3_sparse"], "index_n_heads": 2},
    "qwen4_exp_text": {
        **{"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16},
        **{"indexer_budget": 4, "indexer_compress_ratio": 2},
    },
    "step3p5": {"sliding_window": 4},
    "deepseek_ocr2_text": _EXPERTS | {"mlp_layer_types": ["dense", "sparse"]},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
    "inkling_vision": {"patch_size": 4, "n_layers": 2},
    "molmo2_adapter": {"vision_feature_layer": [1, 0]},
    "molmo3_adapter": {"vision_feature_layer": [1, 0]},
    "cohere_asr_v2_alignment_head": {"word_timestamp_layer": 0, "word_boundary_layer": 1},
    "xmod": {"default_language": "en_XX"},
    "reformer": {"axial_pos_embds_dim": (32, 32)},
    "moonshine": {"encoder_num_key_value_heads": 4, "decoder_num_key_value_heads": 4},
    **_each("chameleon emu3", vocabulary_map={"<image>": 200, "<|extra_200|>": 201}),
    **_each("esmc unlimited_ocr_text", num_key_value_heads=4),
    **_each("swin swinv2 donut-swin maskformer-swin", num_heads=(2, 2, 4, 4), window_size=2),
    **_each("vibevoice_acoustic_tokenizer vibevoice_acoustic_tokenizer_encoder", num_filters=2),
}
"""Fields that replace the shrunk ones. An entry also applies when its type is a sub-config of another."""

"""What a twin needs beyond the general rules: values that a default config leaves out, and a few odd constraints."""

from typing import Any

_EXPERTS = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2}
_INDEXER = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}

# Every checkpoint sets these, so the config class has no usable default. They are shrunk like any other value.
# A sub-config without a model type goes by its class name.
_UNSET: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [9, 18, 27]},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 1]}}
    },
    "DbrxAttentionConfig": {"rope_theta": 1e4, "clip_qkv": 8.0},
    "deepseek_v2": _EXPERTS,
    "dots1": _EXPERTS,
    "encoder-decoder": {"pad_token_id": 0, "decoder_start_token_id": 1},
    "esm": {"vocab_size": 33, "pad_token_id": 1, "mask_token_id": 32},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "qwen4_exp_text": _INDEXER,
    "xmod": {"default_language": "en_XX"},
}

# Without these the config class refuses its own defaults, so they are given to its constructor.
REQUIRED: dict[str, dict[str, Any]] = {
    "gemma4_assistant": {
        "text_config": {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    },
}

# These replace what the rules give.
QUIRKS: dict[str, dict[str, Any]] = {
    # Its cache cannot be built from its own config.
    "blt": {"use_cache": False},
    # Three sections that must add up to the depth. Its scales are divided by initializer_range, and random ones
    # near 1 would then magnify rounding until no comparison holds.
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1, "initializer_range": 1.0},
    # Their default configs have no experts, or one. Real checkpoints have many.
    "gemma4_text": {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 40},
    "hunyuan_v1_moe": {"num_experts": 8, "moe_topk": 2},
    # Two stacks, each run several times; num_hidden_layers is then rewritten to count the runs.
    "hrm_text": {"num_hidden_layers": 2, "num_layers_per_stack": None, "L_cycles": 2},
    # Keys are rounded in blocks of 16, and the index heads come from one key/value group.
    "kolibri1_1": {"head_dim": 32, "index_num_heads": 2},
    # Axial positions train at one sequence length only, and unseeded hashing differs from run to run.
    "reformer": {"axial_pos_embds": False, "axial_pos_embds_dim": [16, 48], "hash_seed": 0, "num_buckets": 4},
    # Its cache rounds the query width, half the hidden size, up to a multiple of 64.
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
}
# What a composite type asks of the configs inside it, after their own quirks.
QUIRKS_OF_PARTS: dict[str, dict[str, Any]] = {"gemma4_assistant": {"enable_moe_block": False}}


def missing_fields(model_type: str, fields: dict[str, Any]) -> dict[str, Any]:
    """Values for the fields that the model reads and this config leaves empty."""
    values = dict(_UNSET.get(model_type, {}))
    if type(heads := fields.get("num_attention_heads")) is int:
        derived = {"num_key_value_heads": heads, "head_dim": (fields.get("hidden_size") or 0) // heads}
        values |= {name: value for name, value in derived.items() if name in fields}
    if fields.get("is_encoder_decoder") and "decoder_start_token_id" not in fields:
        values["decoder_start_token_id"] = fields.get("pad_token_id") or 0
    missing = {name: value for name, value in values.items() if fields.get(name) in (None, {})}
    # A hybrid that is given no attention layer cannot build its mask.
    if heads and set(kinds := fields.get("layer_types") or ()) == {"linear_attention"}:
        missing["layer_types"] = ["full_attention" if layer % 2 else kind for layer, kind in enumerate(kinds)]
    return missing

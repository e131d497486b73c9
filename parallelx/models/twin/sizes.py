"""A twin's widths, head counts, windows and special tokens, chosen from the fields' names and relations.

Sizes that mean different things differ, so that code which mixes two of them up fails instead of working by chance.
"""

import re
from collections.abc import Collection, Iterator
from typing import Any

HIDDEN = 64
HEADS = 4
HEAD_SIZE = HIDDEN // HEADS
# For models whose heads do not add up to the hidden size.
WIDE_HEAD_SIZE = 24
# The two parts of a head that is only partly rotated.
ROTARY_PART = 8
PLAIN_PART = 12
FEED_FORWARD = 160
VOCABULARY = 101
POSITIONS = 256
EXPERTS = 8
WINDOW = 8

_HIDDEN = r"hidden_size|d_model|n_embd|dim|emb_dim"
_HEADS = r"(\w+_)?attention_heads(_per_layer)?|(\w+_)?(num|n)_heads?|linear_num_value_heads|n_mamba_heads"
_KEY_VALUE_HEADS = r"(\w+_)?(key_value|kv|key)_heads|kv_n_heads|num_query_groups"
_HEAD_SIZE = r"((swa|global|attention)_)?head_(dim|size)|d_kv|d_head|dim_head|kv_channels|mamba_(d_head|head_?dim)"

# The first pattern that matches a field's whole name gives its size.
_FIXED = {
    r"(\w+_)?vocab_size(_per_layer_input)?|encoder_hash_byte_group_vocab|ngram_vocab_size_base": VOCABULARY,
    r"max_(\w+_)?position_embeddings|n_positions|n_ctx|max_seq_len|max_target_positions|context_length": POSITIONS,
    r"rotary_dim|qk_rope_head_dim": ROTARY_PART,
    r"qk_nope_head_dim": PLAIN_PART,
    r"qk_head_dim": ROTARY_PART + PLAIN_PART,
    r"query_pre_attn_scalar|indexer_head_dim": WIDE_HEAD_SIZE,
    r"mamba_d_ssm": 96,
    r"q_lora_rank|o_lora_rank": 48,
    r"kv_lora_rank": 24,
    r"\w+_rank|\w+_lowrank|d_rel": 12,
    r"(v|linear(_key|_value)?|index)_head_dim": HEAD_SIZE,
    r"(moe|expert)_(intermediate|ffn_hidden)_size": 40,
    r"(\w+_)?shared_(experts?_)?intermediate_size": 56,
    r"(\w+_)?(intermediate_size(_mlp)?|ffn_dim|ffn_hidden_size)|d_ff|dff|dim_ff|d_inner|n_inner|hidden_dim"
    r"|feed_forward_size|mlp_dim": FEED_FORWARD,
    r"(num|n|moe_num)_(local_|routed_)?experts": EXPERTS,
    r"num_experts_per_tok(en)?|moe_(k|top_?k)|n_group|num_expert_group|zero_expert_num|o_groups": 2,
    r"topk_group|num_random_blocks|depths|index_num_sink_tokens": 1,
    r"(mamba_)?n_?groups": 2,
    r"(ssm_)?state_size|mamba_d_state": 12,
    r"sliding_window(_size)?|(attention|keep)_window(_size)?|window_size|local_attention(_window_len)?"
    r"|(mamba_|attention_)?chunk_size|\w+_attn_chunk_length|index_topk|indexer_budget|compress_rates": WINDOW,
    r"local_radius|(global|index)_block_size|num_global_tokens|index_compression": 4,
    r"block_sizes?|index_topk_blocks|index_num_local_tokens|num_sparse_(en|de)coder_layers|num_filters": 2,
    r"image_size|conv_dim|(output|nemo_conv)_channels|num_latents|codebook_(size|dim)": 32,
    r"index_pool_size": 16,
    r"patch_size": 8,
}
# Widths that often equal the hidden size. Where one differs, the model has a projection that the twin must keep.
_SIDE_WIDTH = re.compile(
    r"\w*(embed|embedding|emb)_(size|dim)|\w+_hidden_(size|dim)|hidden_size_\w+|word_embed_proj_dim|lru_width"
    r"|intra_bottleneck_size|prediction_head_size|prompt_mid_dim|d_latents|projection_dim|output_dim|input_size"
)
# Widths at which one part of a model takes another's output.
_JOINING_WIDTH = re.compile(r"(?!\w*ffn)\w+_hidden_size|hidden_size_global|adapter_(in|out)_dim")
_TOKEN_FIELD = re.compile(r".*(token_ids?|token_index|suppress_tokens)|(bos|eos|pad|unk|mask)_index")


def hidden_size(fields: dict[str, Any]) -> int | None:
    return _first(_HIDDEN, fields)


def smaller_sizes(fields: dict[str, Any], hidden_sizes: Collection[int | None] = ()) -> dict[str, Any]:
    """The fields that change when a config is made narrow. `hidden_sizes` are those of the model's other parts."""
    changes: dict[str, Any] = {}
    for name, value in fields.items():
        if type(value) is int:
            is_another_parts = _JOINING_WIDTH.fullmatch(name) and value in hidden_sizes
            changes[name] = HIDDEN if is_another_parts else _size(name, value, fields)
        elif isinstance(value, list | tuple) and all(type(entry) is int for entry in value):
            changes[name] = type(value)(_size(name, entry, fields) for entry in value)
        elif isinstance(value, dict) and all(type(entry) is int for entry in value.values()):
            changes[name] = {key: _size(name, entry, fields) for key, entry in value.items()}
    if isinstance(fields.get("hidden_sizes"), list | tuple):
        changes |= _convolution_stages(fields)
    if fields.get("rope_parameters"):
        changes["rope_parameters"] = _rotary(fields["rope_parameters"], fields, changes.get("head_dim", HEAD_SIZE))
    return changes


def smaller_overrides(overrides: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    """Shrink one layer's own settings. A head or window that is larger than in the other layers stays larger."""
    smaller = overrides | {name: size for name, size in smaller_sizes(fields | overrides).items() if name in overrides}
    for name in ("head_dim", "sliding_window"):
        if fields.get(name) and (overrides.get(name) or 0) > fields[name] and "qk_rope_head_dim" not in fields:
            smaller[name] = _size(name, fields[name], fields) * 2 if name == "head_dim" else WINDOW + 4
    return smaller


def _size(name: str, value: int, fields: dict[str, Any]) -> int:
    # Zero and negative values are switches.
    if value <= 0:
        return value
    if re.fullmatch(_HIDDEN, name):
        return HIDDEN
    if re.fullmatch(_KEY_VALUE_HEADS, name):
        own_heads = fields.get(name.replace("key_value", "attention").replace("key", "value"))
        is_ungrouped = value == (own_heads if "key" in name and own_heads else _heads(fields))
        return HEADS if is_ungrouped and value > 1 else min(value, HEADS // 2)
    if re.fullmatch(_HEADS, name):
        return HEADS if value > 1 else 1
    if re.fullmatch(_HEAD_SIZE, name):
        return _head_size(name, value, fields)
    if name == "original_max_position_embeddings":
        return POSITIONS // 2 if value < fields.get("max_position_embeddings", 0) else POSITIONS
    for pattern, size in _FIXED.items():
        if re.fullmatch(pattern, name):
            return size if size in (VOCABULARY, POSITIONS) else min(value, size)
    if _SIDE_WIDTH.fullmatch(name):
        hidden = hidden_size(fields) or value
        if value == hidden:
            return HIDDEN
        return HIDDEN // 2 if value < hidden else HIDDEN * 2
    return value


def _heads(fields: dict[str, Any]) -> int | None:
    return _first("num_attention_heads", fields) or _first(_HEADS, fields)


def _head_size(name: str, value: int, fields: dict[str, Any]) -> int:
    # Latent attention records its rotary or its whole query size here.
    if "qk_nope_head_dim" in fields:
        return ROTARY_PART if value == fields.get("qk_rope_head_dim") else ROTARY_PART + PLAIN_PART
    # Some heads must add up to a width of their own.
    if "mamba" in name or "state_size" in fields:
        width = "mamba_d_ssm"
        if not fields.get(width):
            return HIDDEN * (_first("(mamba_)?expand", fields) or 2) // HEADS
    else:
        width = "attention_hidden_size"
    if fields.get(width) and name != "kv_channels":
        return _size(width, fields[width], fields) // HEADS
    hidden, heads = hidden_size(fields), _heads(fields)
    return WIDE_HEAD_SIZE if hidden and heads and value != hidden // heads else HEAD_SIZE


def _rotary(rope: dict[str, Any], fields: dict[str, Any], head_size: int) -> dict[str, Any]:
    """Rotary settings, or a set of them for each kind of layer, with their lists cut to the twin's frequencies."""
    frequencies = int(head_size * (rope.get("partial_rotary_factor") or 1)) // 2
    smaller = {}
    for name, value in rope.items():
        if isinstance(value, dict):
            value = _rotary(value, fields, head_size)
        elif name in ("short_factor", "long_factor"):
            value = [value[index * len(value) // frequencies] for index in range(frequencies)]
        elif name == "mrope_section":
            value = [len(range(axis, frequencies, len(value))) for axis in range(len(value))]
        elif name == "original_max_position_embeddings":
            value = _size(name, value, fields)
        smaller[name] = value
    return smaller


def _first(pattern: str, fields: dict[str, Any]) -> int | None:
    return next((value for name, value in fields.items() if re.fullmatch(pattern, name) and type(value) is int), None)


def _convolution_stages(fields: dict[str, Any]) -> dict[str, Any]:
    """Narrow stages of at most two blocks: one that changes the shape and one that keeps it."""
    widths = [16 * (stage + 1) for stage in range(len(fields["hidden_sizes"]))]
    changes: dict[str, Any] = {"hidden_sizes": widths}
    if "depths" in fields:
        changes["depths"] = [min(depth, 2) for depth in fields["depths"]]
    if "embedding_size" in fields:
        changes["embedding_size"] = widths[0] if fields["embedding_size"] == fields["hidden_sizes"][0] else 8
    return changes


def move_special_tokens(configs: list[dict[str, Any]]) -> None:
    """Give ids beyond the vocabulary its last free places, with one renumbering for a config and its sub-configs."""
    slots = [(fields, name) for fields in configs for name in fields if _TOKEN_FIELD.fullmatch(name)]
    for fields, name in slots:
        # Whisper bans about 90 tokens, which would leave a twin with nothing to say.
        if name.endswith("suppress_tokens") and fields[name]:
            fields[name] = fields[name][:2]
    used = {token for fields, name in slots for token in _ids(fields[name])}
    outside = sorted((token for token in used if token >= VOCABULARY), reverse=True)
    free = (token for token in reversed(range(VOCABULARY)) if token not in used)
    moved = dict(zip(outside, free, strict=False))
    for fields, name in slots:
        value = fields[name]
        if isinstance(value, list | tuple):
            fields[name] = [moved.get(token, token) for token in value]
        elif isinstance(value, int):
            fields[name] = moved.get(value, value)


def _ids(value: Any) -> Iterator[int]:
    return (token for token in (value if isinstance(value, list | tuple) else [value]) if isinstance(token, int))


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

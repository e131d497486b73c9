"""A twin's widths, head counts and windows, chosen from each field's name and its relation to the others.

Sizes that mean different things differ, so that code which mixes two of them up fails instead of working by chance.
"""

import re
from typing import Any

HIDDEN = 64
HEADS = 4
HEAD_SIZE = HIDDEN // HEADS
# For models whose heads do not add up to the hidden size.
WIDE_HEAD_SIZE = 24
FEED_FORWARD = 160
VOCABULARY = 101
POSITIONS = 256
EXPERTS = 8
WINDOW = 8

_HIDDEN = r"hidden_size|d_model|n_embd|dim|emb_dim"
_HEADS = r"(\w+_)?attention_heads(_per_layer)?|(\w+_)?(num|n)_heads?|linear_num_value_heads|n_mamba_heads"
_KEY_VALUE_HEADS = r"(\w+_)?(key_value|kv|key)_heads|kv_n_heads|num_query_groups"
_HEAD_SIZE = r"((swa|global|attention)_)?head_(dim|size)|d_kv|d_head|dim_head|kv_channels"

# The first pattern that matches a field's whole name gives its size.
_FIXED = {
    r"(\w+_)?vocab_size(_per_layer_input)?|encoder_hash_byte_group_vocab|ngram_vocab_size_base": VOCABULARY,
    r"max_(\w+_)?position_embeddings|n_positions|n_ctx|max_seq_len|max_target_positions|context_length": POSITIONS,
    r"rotary_dim|qk_rope_head_dim": 8,
    r"qk_nope_head_dim": 12,
    r"qk_head_dim": 20,
    r"q_lora_rank|o_lora_rank": 48,
    r"kv_lora_rank": 24,
    r"\w+_rank|d_rel": 12,
    r"(v|linear(_key|_value)?|index|indexer)_head_dim": HEAD_SIZE,
    r"(moe|expert)_(intermediate|ffn_hidden)_size": 40,
    r"(\w+_)?shared_(experts?_)?intermediate_size": 56,
    r"(\w+_)?(intermediate_size(_mlp)?|ffn_dim|ffn_hidden_size)|d_ff|dff|dim_ff|d_inner|n_inner|hidden_dim"
    r"|feed_forward_size": FEED_FORWARD,
    r"(num|n|moe_num)_(local_|routed_)?experts": EXPERTS,
    r"num_experts_per_tok(en)?|moe_(k|top_?k)|n_group|num_expert_group|zero_expert_num|o_groups": 2,
    r"topk_group|num_random_blocks": 1,
    r"(mamba_)?n_?groups": 2,
    r"(ssm_)?state_size|mamba_d_state": 12,
    r"sliding_window(_size)?|(attention|keep)_window(_size)?|window_size|local_attention(_window_len)?"
    r"|(mamba_|attention_)?chunk_size|\w+_attn_chunk_length|index_topk|indexer_budget": WINDOW,
    r"local_radius|global_block_size|num_global_tokens": 4,
    r"block_size": 2,
    r"image_size": 32,
    r"patch_size": 8,
}
# Widths that often equal the hidden size. Where one differs, the model has a projection that the twin must keep.
_SIDE_WIDTH = re.compile(
    r"\w*(embed|embedding|emb)_(size|dim)|\w+_hidden_(size|dim)|hidden_size_\w+|word_embed_proj_dim|lru_width"
    r"|intra_bottleneck_size|prediction_head_size|prompt_mid_dim|d_latents|projection_dim|output_dim|input_size"
)


def smaller_sizes(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields that change when a config is made narrow."""
    changes = {}
    for name, value in fields.items():
        if type(value) is int:
            changes[name] = _size(name, value, fields)
        elif isinstance(value, list | tuple) and value and all(type(entry) is int for entry in value):
            changes[name] = type(value)(_size(name, entry, fields) for entry in value)
    if isinstance(fields.get("hidden_sizes"), list | tuple):
        changes |= _convolution_stages(fields)
    return {name: value for name, value in changes.items() if value != fields[name]}


def _size(name: str, value: int, fields: dict[str, Any]) -> int:
    # Zero and negative values are switches.
    if value <= 0:
        return value
    hidden, heads = _first(_HIDDEN, fields), _first("num_attention_heads", fields) or _first(_HEADS, fields)
    if re.fullmatch(_HIDDEN, name):
        return HIDDEN
    if re.fullmatch(_KEY_VALUE_HEADS, name):
        own_heads = fields.get(re.sub("key_value", "attention", name).replace("key", "value")) or heads
        return HEADS if value == own_heads else min(value, HEADS // 2)
    if re.fullmatch(_HEADS, name):
        return HEADS if value > 1 else 1
    if re.fullmatch(_HEAD_SIZE, name):
        return WIDE_HEAD_SIZE if heads and hidden and value != hidden // heads else HEAD_SIZE
    for pattern, size in _FIXED.items():
        if re.fullmatch(pattern, name):
            return size if size in (VOCABULARY, POSITIONS) else min(value, size)
    if _SIDE_WIDTH.fullmatch(name):
        return HIDDEN if value == hidden or not hidden else HIDDEN // 2 if value < hidden else HIDDEN * 2
    return value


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

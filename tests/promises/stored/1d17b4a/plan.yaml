# A cut lists, for each rank, the [start, stop) ranges that it holds. Vectors without a cut stay whole.
tensor:
  ranks: 2
  splits:
  - kind: paired
    scopes: [model.layers.0.self_attn, model.layers.1.self_attn]
    cuts:
      q_proj.weight:
        dim: 0
        size: 16
        ranges: [[[0, 8]], [[8, 16]]]
      k_proj.weight:
        dim: 0
        size: 16
        ranges: [[[0, 8]], [[8, 16]]]
      v_proj.weight:
        dim: 0
        size: 16
        ranges: [[[0, 8]], [[8, 16]]]
      o_proj.weight:
        dim: 1
        size: 16
        ranges: [[[0, 8]], [[8, 16]]]
    columns: [q_proj, k_proj, v_proj]
    row: o_proj
    shared: [q_norm.weight, k_norm.weight]
  - kind: paired
    scopes: [model.layers.0.mlp, model.layers.1.mlp]
    cuts:
      gate_proj.weight:
        dim: 0
        size: 8
        ranges: [[[0, 4]], [[4, 8]]]
      up_proj.weight:
        dim: 0
        size: 8
        ranges: [[[0, 4]], [[4, 8]]]
      down_proj.weight:
        dim: 1
        size: 8
        ranges: [[[0, 4]], [[4, 8]]]
    columns: [gate_proj, up_proj]
    row: down_proj
  - kind: embedding
    scopes: [model.embed_tokens]
    cuts:
      weight:
        dim: 0
        size: 101
        ranges: [[[0, 51]], [[51, 101]]]
  - kind: gathered
    scopes: [lm_head]
    cuts:
      weight:
        dim: 0
        size: 101
        ranges: [[[0, 51]], [[51, 101]]]
  replicated: {}
  unpaired: {}
pipeline:
  stages:
  - rank: 0
    layers: 1
    cost_share: 0.341
    modules: [model.embed_tokens, model.layers.0]
  - rank: 1
    layers: 1
    cost_share: 0.659
    modules: [model.layers.1, model.norm, lm_head]
  held_by_several_ranks: {}

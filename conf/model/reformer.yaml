name: reformer
name_or_path: google/reformer-crime-and-punishment
architecture: ReformerModelWithLMHead
# The sizes agree with another project's copy of the config. Axial positions train at length 524288 only.
dimensions:
  model_type: reformer
  vocab_size: 320
  hidden_size: 256
  num_attention_heads: 2
  attention_head_size: 64
  feed_forward_size: 512
  attn_layers: [local, lsh, local, lsh, local, lsh]
  max_position_embeddings: 524288
  axial_pos_shape: [512, 1024]
  axial_pos_embds_dim: [64, 192]
  num_buckets: [64, 128]
  is_decoder: true
benchmark:
  batch_size: 8
  seq_len: 4096
# Unseeded hashing gives another result on every call.
config:
  hash_seed: 0

name: longformer
name_or_path: allenai/longformer-base-4096
architecture: LongformerForMaskedLM
# From other projects' copies of the checkpoint's config.
dimensions:
  model_type: longformer
  vocab_size: 50265
  hidden_size: 768
  num_hidden_layers: 12
  num_attention_heads: 12
  intermediate_size: 3072
  max_position_embeddings: 4098
  type_vocab_size: 1
  layer_norm_eps: 1.0e-05
  attention_window: 512
benchmark:
  batch_size: 2
  seq_len: 1024

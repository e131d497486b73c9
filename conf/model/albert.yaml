name: albert
name_or_path: albert/albert-base-v2
architecture: AlbertForMaskedLM
# From the checkpoint's config.json.
dimensions:
  model_type: albert
  vocab_size: 30000
  hidden_size: 768
  embedding_size: 128
  num_hidden_layers: 12
  num_attention_heads: 12
  intermediate_size: 3072
  max_position_embeddings: 512
benchmark:
  batch_size: 8
  seq_len: 512

name: distilbert
name_or_path: distilbert/distilbert-base-uncased
architecture: DistilBertForMaskedLM
# From the checkpoint's config.json.
dimensions:
  model_type: distilbert
  vocab_size: 30522
  dim: 768
  n_layers: 6
  n_heads: 12
  hidden_dim: 3072
  max_position_embeddings: 512
benchmark:
  batch_size: 8
  seq_len: 512

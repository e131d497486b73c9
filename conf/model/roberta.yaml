name: roberta
name_or_path: FacebookAI/roberta-base
architecture: RobertaForMaskedLM
# From the checkpoint's config.json.
dimensions:
  model_type: roberta
  vocab_size: 50265
  hidden_size: 768
  num_hidden_layers: 12
  num_attention_heads: 12
  intermediate_size: 3072
  max_position_embeddings: 514
  type_vocab_size: 1
  layer_norm_eps: 1.0e-05
benchmark:
  batch_size: 16
  seq_len: 512

name: camembert
name_or_path: almanach/camembert-base
architecture: CamembertForMaskedLM
# The sizes agree with other projects' copies of the config. The token ids and layer_norm_eps are not confirmed.
dimensions:
  model_type: camembert
  vocab_size: 32005
  hidden_size: 768
  num_hidden_layers: 12
  num_attention_heads: 12
  intermediate_size: 3072
  max_position_embeddings: 514
  bos_token_id: 5
  eos_token_id: 6
  type_vocab_size: 1
  layer_norm_eps: 1.0e-05
benchmark:
  batch_size: 8
  seq_len: 512

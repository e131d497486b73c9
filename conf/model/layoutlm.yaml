name: layoutlm
name_or_path: microsoft/layoutlm-base-uncased
architecture: LayoutLMForMaskedLM
# From the defaults of transformers' config class.
dimensions:
  model_type: layoutlm
  vocab_size: 30522
  hidden_size: 768
  num_hidden_layers: 12
  num_attention_heads: 12
  intermediate_size: 3072
  max_position_embeddings: 512
  max_2d_position_embeddings: 1024
benchmark:
  batch_size: 8
  seq_len: 512

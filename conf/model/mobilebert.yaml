name: mobilebert
name_or_path: google/mobilebert-uncased
architecture: MobileBertForMaskedLM
# From the defaults of transformers' config class.
dimensions:
  model_type: mobilebert
  vocab_size: 30522
  hidden_size: 512
  embedding_size: 128
  num_hidden_layers: 24
  num_attention_heads: 4
  intermediate_size: 512
  max_position_embeddings: 512
  intra_bottleneck_size: 128
  num_feedforward_networks: 4
benchmark:
  batch_size: 4
  seq_len: 512

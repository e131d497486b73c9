name: convbert
name_or_path: YituTech/conv-bert-base
architecture: ConvBertForMaskedLM
# From the defaults of transformers' config class.
dimensions:
  model_type: convbert
  vocab_size: 30522
  hidden_size: 768
  embedding_size: 768
  num_hidden_layers: 12
  num_attention_heads: 12
  intermediate_size: 3072
  max_position_embeddings: 512
  head_ratio: 2
  conv_kernel_size: 9
benchmark:
  batch_size: 8
  seq_len: 512

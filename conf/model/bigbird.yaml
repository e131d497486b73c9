name: bigbird
name_or_path: google/bigbird-roberta-base
architecture: BigBirdForMaskedLM
# From the defaults of transformers' config class.
dimensions:
  model_type: big_bird
  vocab_size: 50358
  hidden_size: 768
  num_hidden_layers: 12
  num_attention_heads: 12
  intermediate_size: 3072
  max_position_embeddings: 4096
  attention_type: block_sparse
  block_size: 64
  num_random_blocks: 3
benchmark:
  batch_size: 2
  seq_len: 1024

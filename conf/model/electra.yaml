name: electra
name_or_path: google/electra-base-discriminator
# The checkpoint has no masked-LM head, so that head starts from random weights.
architecture: ElectraForMaskedLM
# From other projects' copies of the checkpoint's config.
dimensions:
  model_type: electra
  vocab_size: 30522
  hidden_size: 768
  embedding_size: 768
  num_hidden_layers: 12
  num_attention_heads: 12
  intermediate_size: 3072
  max_position_embeddings: 512
benchmark:
  batch_size: 8
  seq_len: 512

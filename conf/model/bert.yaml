name: bert
name_or_path: google-bert/bert-base-uncased
architecture: BertForMaskedLM
# From the checkpoint's config.json.
dimensions:
  model_type: bert
  vocab_size: 30522
  hidden_size: 768
  num_hidden_layers: 12
  num_attention_heads: 12
  intermediate_size: 3072
  max_position_embeddings: 512
benchmark:
  batch_size: 4
  seq_len: 512

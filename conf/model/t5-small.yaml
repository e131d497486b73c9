name: t5-small
name_or_path: google-t5/t5-small
architecture: T5ForConditionalGeneration
# From the checkpoint's config.json.
dimensions:
  model_type: t5
  vocab_size: 32128
  d_model: 512
  d_kv: 64
  d_ff: 2048
  num_layers: 6
  num_decoder_layers: 6
  num_heads: 8
  decoder_start_token_id: 0
benchmark:
  batch_size: 1
  seq_len: 1024

name: gpt2-classifier
name_or_path: openai-community/gpt2
# The checkpoint has no classification head, so that head starts from random weights.
architecture: GPT2ForSequenceClassification
# From the checkpoint's config.json.
dimensions:
  model_type: gpt2
  vocab_size: 50257
  n_embd: 768
  n_layer: 12
  n_head: 12
  n_positions: 1024
benchmark:
  seq_len: 1024
# The classifier reads each row's last real token, so above batch 1 it must know the padding.
config:
  pad_token_id: 50256

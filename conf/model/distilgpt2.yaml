name: distilgpt2
name_or_path: distilbert/distilgpt2
architecture: GPT2LMHeadModel
# From the checkpoint's config.json.
dimensions:
  model_type: gpt2
  vocab_size: 50257
  n_embd: 768
  n_layer: 6
  n_head: 12
  n_positions: 1024
benchmark:
  batch_size: 16
  seq_len: 512

name: gpt2
name_or_path: openai-community/gpt2
architecture: GPT2LMHeadModel
# From the checkpoint's config.json.
dimensions:
  model_type: gpt2
  vocab_size: 50257
  n_embd: 768
  n_layer: 12
  n_head: 12
  n_positions: 1024
benchmark:
  batch_size: 4
  seq_len: 512

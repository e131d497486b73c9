name: llama-68m
name_or_path: JackFram/llama-68m
architecture: LlamaForCausalLM
# Not confirmed against the checkpoint's config; these sizes do give its 68M parameters.
dimensions:
  model_type: llama
  vocab_size: 32000
  hidden_size: 768
  num_hidden_layers: 2
  num_attention_heads: 12
  num_key_value_heads: 12
  intermediate_size: 3072
  max_position_embeddings: 2048
  bos_token_id: 0
  eos_token_id: 2
  pad_token_id: 1
random_if_unavailable: true

name: smollm2
name_or_path: HuggingFaceTB/SmolLM2-135M
architecture: LlamaForCausalLM
# From the checkpoint's config.json.
dimensions:
  model_type: llama
  vocab_size: 49152
  hidden_size: 576
  num_hidden_layers: 30
  num_attention_heads: 9
  num_key_value_heads: 3
  intermediate_size: 1536
  max_position_embeddings: 8192
  rms_norm_eps: 1.0e-05
  initializer_range: 0.041666666666666664
  rope_parameters: {rope_type: default, rope_theta: 100000}
  tie_word_embeddings: true
  bos_token_id: 0
  eos_token_id: 0

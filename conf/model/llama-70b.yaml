name: llama-70b
name_or_path: meta-llama/Llama-3.1-70B-Instruct
architecture: LlamaForCausalLM
# The sizes are from other projects' copies of the config. Token ids and the scaling of positions are left out.
dimensions:
  model_type: llama
  vocab_size: 128256
  hidden_size: 8192
  num_hidden_layers: 80
  num_attention_heads: 64
  num_key_value_heads: 8
  intermediate_size: 28672
  max_position_embeddings: 131072

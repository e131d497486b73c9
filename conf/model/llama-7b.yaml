name: llama-7b
name_or_path: huggyllama/llama-7b
architecture: LlamaForCausalLM
# The sizes are the defaults of LlamaConfig. The position limit and pad token are not confirmed against the checkpoint.
dimensions:
  model_type: llama
  vocab_size: 32000
  hidden_size: 4096
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 32
  intermediate_size: 11008
  max_position_embeddings: 2048
  pad_token_id: 0

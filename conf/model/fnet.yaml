name: fnet
name_or_path: google/fnet-base
architecture: FNetForMaskedLM
# From the defaults of transformers' config class.
dimensions:
  model_type: fnet
  vocab_size: 32000
  hidden_size: 768
  num_hidden_layers: 12
  intermediate_size: 3072
  max_position_embeddings: 512
benchmark:
  batch_size: 8
  seq_len: 512
# torch's Fourier transform lacks general 16-bit support.
unsupported_dtypes: [float16, bfloat16]

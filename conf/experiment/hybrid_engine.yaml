# @package _global_
# Greedy generation from llama-7b less 8 layers: on DeepSpeed's hybrid engine, on plain ZeRO-3 and on our FSDP.
# task=hybrid trains in between too, which takes about 80 GB over the ranks. Add dtype=bfloat16 for it: in float16,
# ZeRO clips before it removes the loss scale.
defaults:
  - override /model: llama-7b
  - override /parallel: fsdp2
  - override /task: generate

dtype: float16
model:
  config:
    num_hidden_layers: ${parallelx.if_equal:${model.size},tiny,2,24}
task:
  max_length: 100

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      backend: deepspeed_hybrid,deepspeed,torch
      task.prompts: "['Microsoft is in Washington'],['Microsoft is in Washington','DeepSpeed is']"

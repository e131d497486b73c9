# @package _global_
# The RLHF loop on llama-7b less 8 layers: on DeepSpeed's hybrid engine, on plain ZeRO-3 and on our FSDP.
# It trains, so it needs about 80 GB over the ranks; task=generate needs 10.
defaults:
  - override /model: llama-7b
  - override /parallel: fsdp2
  - override /task: hybrid

dtype: float16
model:
  config:
    num_hidden_layers: ${parallelx.if_equal:${model.size},tiny,2,24}
task:
  max_length: 100
  steps: 1

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      backend: deepspeed_hybrid,deepspeed,torch
      task.prompts: "['Microsoft is in Washington'],['Microsoft is in Washington','DeepSpeed is']"

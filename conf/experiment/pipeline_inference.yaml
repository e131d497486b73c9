# @package _global_
# An encoder, a decoder with a classification head and an image model on two stages. Batch 3 does not divide evenly.
defaults:
  - override /model: bert
  - override /parallel: pp2
  - override /task: forward

model:
  random_if_unavailable: true
# A tiny model has too few positions for the preset's shape, and keeps the default.
task:
  batch_size: 2
  seq_len: ${parallelx.if_equal:${model.size},tiny,null,${model.benchmark.seq_len}}

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: bert,gpt2-classifier,resnet34
      task.batch_size: 2,3

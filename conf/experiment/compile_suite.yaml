# @package _global_
# Eager against inductor on the benchmark presets. Pick others with, for example, 'model=glob(*bert,exclude=albert)'.
defaults:
  - override /model: bert
  - override /compile: inductor
  - override /task: forward

model:
  weights: random
compile:
  closeness: 1.0e-3
# A tiny model has too few positions for the preset's shape, and keeps the default.
task:
  batch_size: ${parallelx.if_equal:${model.size},tiny,null,${model.benchmark.batch_size}}
  seq_len: ${parallelx.if_equal:${model.size},tiny,null,${model.benchmark.seq_len}}
  # Every step runs the same graphs, so one proves them.
  steps: 1
measure:
  # The same engine, run eagerly, is the baseline here.
  baseline: false

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: bert,albert,gpt2,t5-small,distilbert,roberta,distilgpt2,electra,fnet,convbert,mobilebert,camembert,layoutlm
      task: forward,train

# @package _global_
# llama-68m on two tensor ranks, by our plan and by transformers' own: forward, backward, ten tokens from a
# compiled model with a static cache, and a save that equals the unsplit model.
defaults:
  - override /model: llama-68m
  - override /parallel: tp2
  - override /data: prompts

model:
  weights: random

task:
  prompts: [Can I help]
  max_new_tokens: 10
  cache: static
  steps: 1

compile:
  name: ${parallelx.if_equal:${task.name},generate,inductor,none}

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      task: forward,train,generate,checkpoint
      backend: torch,transformers

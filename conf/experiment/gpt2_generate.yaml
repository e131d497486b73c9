# @package _global_
# Pretrained GPT-2 on two tensor ranks in float16, to 30 tokens with the prompt.
defaults:
  - override /model: gpt2
  - override /parallel: tp2
  - override /task: generate

dtype: float16
task:
  max_length: 30

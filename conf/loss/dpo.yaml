# @package _global_
loss:
  name: dpo
  _target_: parallelx.losses.DPO
  beta: 0.1
task:
  # The reference scores are taken without dropout, so with it a margin would be mostly random.
  dropout: false

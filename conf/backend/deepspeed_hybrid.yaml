defaults:
  - deepspeed
  - _self_

name: deepspeed_hybrid
_target_: parallelx.backends.deepspeed.backend.DeepSpeedHybridBackend

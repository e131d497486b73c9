name: deepspeed
_target_: parallelx.backends.deepspeed.backend.DeepSpeedBackend
# What ZeRO keeps in host memory: none, optimizer, or all (the parameters too; ZeRO-3 only).
offload: none
# Let DeepSpeed compile its CPU all-reduce and its offloaded Adam. Needs a C++ compiler and ninja.
compiled_ops: false
# A ds_config.json to merge into the generated one.
ds_config: null

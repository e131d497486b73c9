name: transformers
_target_: parallelx.backends.transformers.TransformersBackend
# Further arguments of transformers' DistributedConfig, such as +backend.options.fsdp_cpu_offload=true
options: {}

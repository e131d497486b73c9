name: ddp
_target_: ddp_backend.DDPBackend
bucket_mb: 25

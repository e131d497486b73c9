name: torch
_target_: parallelx.backends.torch.TorchBackend

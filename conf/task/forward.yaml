name: forward
_target_: parallelx.tasks.forward.Forward

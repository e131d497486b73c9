name: checkpoint
_target_: parallelx.tasks.checkpoint.Checkpoint

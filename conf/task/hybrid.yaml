name: hybrid
_target_: parallelx.tasks.hybrid.Hybrid

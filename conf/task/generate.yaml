name: generate
_target_: parallelx.tasks.generate.Generate

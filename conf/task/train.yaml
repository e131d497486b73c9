name: train
_target_: parallelx.tasks.train.Train

name: finetune
_target_: parallelx.tasks.finetune.Finetune
# Without steps, it runs task.epochs, or one epoch.
steps: null
dropout: true

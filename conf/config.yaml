# `parallelx --help` lists every key, with its default and its meaning.
defaults:
  - schema
  - model: gpt2
  - parallel: single
  - backend: torch
  - compile: none
  - task: auto
  - optimizer: adamw
  - loss: model
  - adapter: none
  - data: synthetic
  - hardware: none
  - _self_
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

wandb:
  project: ${oc.env:WANDB_PROJECT,parallelx}

hydra:
  # Hydra would write .hydra/ before the folder is known to be the job's. The job writes it then.
  output_subdir: null
  run:
    # The folder of the same command's unfinished fine-tuning run, if there is one.
    dir: ${parallelx.run_folder:${parallelx.new_folder:}}
  sweep:
    # The folder of the same command's interrupted sweep, if there is one.
    dir: ${parallelx.sweep_folder:${sweep.resume}}
    subdir: ${hydra.job.num}
  callbacks:
    sweep:
      _target_: parallelx.sweep.SweepCallback
  job:
    name: parallelx
    chdir: false
  help:
    app_name: parallelx

objects:
  parallelx.Layout: [data, tensor, pipeline, zero, microbatches, schedule, stage_layers, plan, auto, devices, candidates]
  parallelx.Result: [verdict, reason, checks, metrics, ranks, output, config, environment, notes, layers, steps, prediction,
    candidates, traceback, work, folder]
  parallelx.Result.load: [path]
  parallelx.load_checkpoint: [model, folder, optimizer]
  parallelx.parallelize: [model, layout, example_inputs, device, activation_checkpointing]
  parallelx.run: [overrides, config_dir]
  parallelx.save_checkpoint: [model, folder, optimizer, extra]
  parallelx.start_checkpoint: [model, folder, optimizer, extra]
  parallelx.backends.base.Backend: []
  parallelx.backends.base.Engine: []
  parallelx.backends.engine.BaseEngine: [job, mesh, model, wrapper]
  parallelx.backends.deepspeed.backend.DeepSpeedBackend: [offload, compiled_ops, ds_config]
  parallelx.backends.deepspeed.backend.DeepSpeedHybridBackend: [offload, compiled_ops, ds_config]
  parallelx.backends.torch.TorchBackend: []
  parallelx.backends.transformers.TransformersBackend: [options]
  parallelx.errors.ConfigError: [problems]
  parallelx.errors.NotPassed: []
  parallelx.errors.Unsupported: []
  parallelx.errors.UserError: []
  parallelx.models.twin.shrink: [config]
  parallelx.models.whole.whole_model: [spec, dtype]
  parallelx.planning.plan.Plan: [tensor, pipeline]
  parallelx.result.Check: [name, passed, error, limit, where, detail]
  parallelx.sweep.SweepCallback: []
  parallelx.tasks.base.Task: [config]
  parallelx.tasks.checkpoint.Checkpoint: [config]
  parallelx.tasks.finetune.Finetune: [config]
  parallelx.tasks.forward.Forward: [config]
  parallelx.tasks.generate.Generate: [config]
  parallelx.tasks.hybrid.Hybrid: [config]
  parallelx.tasks.train.Train: [config]
  parallelx.backends.engine.BaseEngine.backward: [self, loss, is_last]
  parallelx.backends.engine.BaseEngine.update: [self]
  parallelx.backends.engine.BaseEngine.weights: [self]
  parallelx.backends.engine.BaseEngine.gradients: [self]
  parallelx.backends.engine.BaseEngine.held_parameters: [self]
  parallelx.backends.engine.BaseEngine.held_moments: [self]
  parallelx.backends.engine.BaseEngine.write: [self, folder]
  parallelx.backends.engine.BaseEngine.computes: [self, module]
groups:
  adapter: [lora, none]
  backend: [deepspeed, deepspeed_hybrid, torch, transformers]
  compile: [aot_eager, cudagraphs, inductor, none]
  data: [chat, dataset, prompts, synthetic, text]
  experiment: [compile_suite, gpt2_generate, hybrid_engine, pipeline_inference, tensor_parallel]
  hardware: [a100, h100, h200, l40s, measured, none]
  model: [albert, auto, bert, bigbird, camembert, convbert, distilbert, distilgpt2, electra, fnet, gpt2, gpt2-classifier,
    layoutlm, llama-68m, llama-70b, llama-7b, longformer, mobilebert, reformer, resnet34, roberta, smollm2, t5-small]
  optimizer: [adamw, sgd]
  parallel: [auto, cp2, cp2_tp2, cp4, dp2, dp2_pp2, dp2_tp2, dp2_tp2_pp2, ep2, fsdp2, pp2, pp4, single, tp2, tp2_pp2, tp2_sp,
    tp4]
  task: [auto, checkpoint, finetune, forward, generate, hybrid, train]
report flags: [--baseline, --tolerance, --wandb]
config:
  model:
    name: auto
    name_or_path: null
    revision: null
    weights: pretrained
    size: full
    architecture: null
    dimensions: {}
    config: {}
    random_if_unavailable: false
    unsupported_dtypes: []
    benchmark: {batch_size: null, seq_len: null}
    trust_remote_code: false
    allow_pickle: false
  parallel: {data: 1, tensor: 1, pipeline: 1, zero: 0, microbatches: null, schedule: 1f1b, stage_layers: null, plan: null,
    auto: false, devices: null, candidates: 4}
  backend: {name: custom, _target_: parallelx.backends.torch.TorchBackend}
  compile: {name: none, mode: null, whole: false, closeness: null, timeout: 1800.0}
  task:
    name: auto
    _target_: null
    batch_size: null
    seq_len: null
    prompts: ['Hello, I''m a language model,']
    max_new_tokens: 20
    max_length: null
    cache: dynamic
    sample: false
    temperature: 1.0
    top_k: 50
    top_p: 1.0
    steps: 3
    accumulate: 1
    clip: 1.0
    lr: 0.0001
    weight_decay: 0.01
    activation_checkpointing: false
    dropout: false
    save: false
    resume: null
    options: {}
  data: {name: synthetic, path: null, field: text}
  measure: {warmup: 1, repeats: 3, baseline: true, peak_flops: null}
  wandb:
    mode: auto
    project: parallelx
    entity: null
    group: null
    tags: []
  sweep: {fail_fast: false, resume: true}
  dtype: float32
  device: auto
  tf32: false
  shared_memory: true
  patch: null
  verify: true
  reference_memory_gb: null
  device_memory_gb: null
  save_tensors: false
  dry_run: false
  timeout: 600.0
  seed: 0

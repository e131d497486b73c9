"""DeepSpeed's config, generated from ours and merged with the user's."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from parallelx.backends.engine import part_count
from parallelx.config.keys import is_input
from parallelx.data.batch import batch_rows
from parallelx.data.splitting import most_rows
from parallelx.errors import ConfigError
from parallelx.jobs.job import Job
from parallelx.models.settings import flattened
from parallelx.utils.files import write_atomically
from parallelx.utils.gpu import is_gpu

FILE_NAME = "ds_config.json"
# DeepSpeed measures the gradient norm only when it clips, and by default clips at 1.
_NO_CLIPPING = 1e30
_SHORTEST_OUTPUT_LIMIT = 1024
_LEAST_STAGE = {"none": 0, "optimizer": 1, "all": 3}

# The keys that decide what a job computes or how it is split, with the key of ours that sets each.
_SET_BY = {
    "train_batch_size": "task.batch_size",
    "train_micro_batch_size_per_gpu": "task.batch_size",
    "gradient_accumulation_steps": "task.accumulate",
    "gradient_clipping": "task.clip",
    "optimizer": "task.lr and task.weight_decay",
    "optimizer.params.lr": "task.lr",
    "optimizer.params.weight_decay": "task.weight_decay",
    "scheduler": "task.lr",
    "scheduler.params.warmup_max_lr": "task.lr",
    "fp16.enabled": "dtype",
    "bf16.enabled": "dtype",
    "bfloat16.enabled": "dtype",
    "torch_autocast.enabled": "dtype",
    "torch_autocast.dtype": "dtype",
    "zero_optimization.stage": "parallel.zero",
    "tensor_parallel.autotp_size": "parallel.tensor",
    "sequence_parallel_size": "parallel.context",
    "expert_parallel.enabled": "parallel.expert",
    "expert_parallel.autoep_size": "parallel.expert",
    "hybrid_engine.enabled": "backend",
}
# Blocks of these types leave their "auto" values to the job. DeepSpeed's Adam is AdamW unless it is told otherwise.
_STOCK_TYPES = {"optimizer": {"adam", "adamw"}, "scheduler": {"warmuplr"}}
_DECAYING = {"warmupdecaylr", "warmupcosinelr"}


@dataclass(frozen=True)
class DeepSpeedSettings:
    """The keys of conf/backend/deepspeed.yaml."""

    offload: Literal["none", "optimizer", "all"]
    compiled_ops: bool
    ds_config: str | None
    is_hybrid: bool

    def check(self, job: Job) -> None:
        """Raise one ConfigError with every conflict between these settings and the job."""
        if self.offload not in _LEAST_STAGE:
            raise ConfigError([f"backend.offload={self.offload} is not allowed. Choose from: none, optimizer, all."])
        problems = []
        if job.config.parallel.zero < (least := _LEAST_STAGE[self.offload]):
            problems.append(f"backend.offload={self.offload} is part of ZeRO. Set parallel.zero to at least {least}.")
        generated, theirs = self._generated(job), self._users()
        required = generated | _optimizer_keys(job) | {"train_batch_size": batch_rows(job.workload.example)}
        required |= {"gradient_clipping": job.config.task.clip or 0, "bfloat16.enabled": required["bf16.enabled"]}
        # Without training, DeepSpeed is given a lower stage than the layout's.
        required["zero_optimization.stage"] = job.config.parallel.zero
        for key, value in theirs.items():
            if key in generated and value == generated[key]:
                continue
            if key.endswith(".type") and str(value).lower() in _STOCK_TYPES.get(key.removesuffix(".type"), ()):
                continue
            if key == "scheduler.type" and str(value).lower() in _DECAYING:
                if job.trains:
                    problems.append(
                        f"{self.ds_config} names the scheduler {value}, but task={job.config.task.name} trains at a "
                        "constant rate. Drop the block, or set task=finetune, backend=torch and task.lr_schedule."
                    )
            elif any(own.startswith(f"{key}.") for own in generated):
                problems.append(
                    f"{self.ds_config} sets {key} to {json.dumps(value)}, where the job needs a section of settings. "
                    'Make it a JSON object, or "auto".'
                )
            elif (owner := _owner(key)) and value != required.get(key, False):
                wanted = f"needs {json.dumps(required[key])}" if key in required else "does not use it"
                fix = 'Make it "auto", or drop it.'
                if key in _SET_BY:
                    fix = f'Change {owner} to agree, or make it "auto".'
                problems.append(f"{self.ds_config} sets {key} to {json.dumps(value)}, but the job {wanted}. {fix}")
        if problems:
            raise ConfigError(problems)

    def for_initialize(self, job: Job) -> dict[str, Any]:
        """The config for `deepspeed.initialize`: ours, overridden by the user's keys that the job does not set."""
        flat = self._generated(job) | {key: value for key, value in self._users().items() if not _owner(key)}
        nested: dict[str, Any] = {}
        for key, value in flat.items():
            *sections, name = key.split(".")
            section = nested
            for part in sections:
                section = section.setdefault(part, {})
            section[name] = value
        return nested

    def _generated(self, job: Job) -> dict[str, Any]:
        layout = job.config.parallel
        parts = part_count(job)
        on_gpu = is_gpu(job.device_type)
        rows = -(-most_rows(job.workload.example, layout.data) // parts)
        stage = zero_stage(job)
        flat: dict[str, Any] = {
            "train_micro_batch_size_per_gpu": rows,
            "gradient_accumulation_steps": parts,
            "gradient_clipping": job.config.task.clip or _NO_CLIPPING,
            "fp16.enabled": job.weight_dtype == torch.float16,
            "bf16.enabled": job.weight_dtype == torch.bfloat16,
            "zero_optimization.stage": stage,
        }
        if job.autocast:
            flat |= {"torch_autocast.enabled": True, "torch_autocast.dtype": job.config.dtype}
        if stage:
            # Overlap needs CUDA streams. DeepSpeed's default buckets take 2 GB each, whatever the model's size.
            flat["zero_optimization.overlap_comm"] = on_gpu and layout.pipeline == 1
            flat["zero_optimization.reduce_bucket_size"] = 200_000_000 if on_gpu else 5_000_000
        if stage == 3:
            # By default every tensor under 100,000 elements stays whole, which is not the layout asked for.
            flat["zero_optimization.stage3_param_persistence_threshold"] = 0
        for state in {"none": [], "optimizer": ["optimizer"], "all": ["optimizer", "param"]}[self.offload]:
            if job.trains or state == "param":
                flat[f"zero_optimization.offload_{state}.device"] = "cpu"
                flat[f"zero_optimization.offload_{state}.pin_memory"] = on_gpu
        if stage and not self.compiled_ops:
            flat["zero_force_ds_cpu_optimizer"] = False
        if layout.tensor > 1:
            # A vocabulary-parallel head would leave each rank with a shard of the logits.
            flat |= {"tensor_parallel.autotp_size": layout.tensor, "tensor_parallel.vocab_parallel_lm_head": False}
        if layout.context > 1:
            flat["sequence_parallel_size"] = layout.context
        if layout.expert > 1:
            flat |= {"expert_parallel.enabled": True, "expert_parallel.autoep_size": layout.expert}
        if self.is_hybrid:
            flat |= {"hybrid_engine.enabled": True, "hybrid_engine.max_out_tokens": output_limit(job)}
        return flat

    def _users(self) -> dict[str, Any]:
        if self.ds_config is None:
            return {}
        try:
            given = json.loads(Path(os.path.expanduser(self.ds_config)).read_bytes())
        except (OSError, ValueError) as error:
            raise ConfigError([f"backend.ds_config={self.ds_config} cannot be read as JSON ({error})."]) from error
        if not isinstance(given, dict):
            raise ConfigError([f"backend.ds_config={self.ds_config} must hold a JSON object."])
        # "auto" is how configs written for transformers' Trainer leave a value to the script.
        return {key: value for key, value in flattened(given).items() if value != "auto"}


def zero_stage(job: Job) -> int:
    """The ZeRO stage to give DeepSpeed. Without training, 1 and 2 become 0: they shard only what training needs."""
    layout = job.config.parallel
    if job.trains and layout.pipeline > 1 and layout.data == 1:
        # On one data rank stage 1 shards nothing, and unlike stage 0 it clips by the norm over all pipeline stages.
        return 1
    return layout.zero if job.trains or layout.zero == 3 else 0


def output_limit(job: Job) -> int:
    """DeepSpeed's `max_out_tokens`: enough for the prompt and the new tokens."""
    prompt = (job.workload.prompts or {}).get("input_ids")
    return max(_SHORTEST_OUTPUT_LIMIT, job.workload.new_tokens + (0 if prompt is None else prompt.shape[1]))


def save_config(job: Job, config: dict[str, Any]) -> None:
    """Write DeepSpeed's config into the job's folder, from rank 0.

    Only the job's first trial writes it: the others run in wider dtypes. The user's own file is never replaced.
    """
    written = job.scratch / FILE_NAME
    if torch.distributed.get_rank() == 0 and not written.exists() and not is_input(job.folder / FILE_NAME, job.config):
        written.touch()
        write_atomically(job.folder / FILE_NAME, json.dumps(config, indent=2) + "\n")


def _optimizer_keys(job: Job) -> dict[str, Any]:
    """The job's optimizer and its constant rate, as DeepSpeed's config would say them."""
    adamw: dict[str, Any] = {"betas": (0.9, 0.999), "adam_w_mode": True, "torch_adam": True} | job.adamw
    rate = {"warmup_min_lr": 0, "warmup_max_lr": adamw["lr"], "warmup_num_steps": 0}
    keys = {f"optimizer.params.{key}": value for key, value in (adamw | {"betas": list(adamw["betas"])}).items()}
    keys |= {f"scheduler.params.{key}": value for key, value in rate.items()}
    return keys | {"optimizer.type": "AdamW", "scheduler.type": "WarmupLR"}


def _owner(key: str) -> str | None:
    """The key of ours that decides this key of DeepSpeed's, if any does."""
    return _SET_BY.get(key) or _SET_BY.get(key.partition(".")[0])

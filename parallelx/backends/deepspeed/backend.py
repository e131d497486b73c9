"""Chooses among DeepSpeed's engines, and refuses early what none of them can do."""

import collections
import importlib.util
import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

import torch

from parallelx.backends.base import Backend, Engine
from parallelx.backends.deepspeed.hybrid import HybridEngine, check_kernels
from parallelx.backends.deepspeed.pipeline import PipelineEngine
from parallelx.backends.deepspeed.settings import DeepSpeedSettings, output_limit, save_config
from parallelx.backends.deepspeed.training import AutoEPEngine, TrainingEngine, check_autoep, partitioned_model
from parallelx.backends.deepspeed.ulysses import UlyssesEngine, check_ulysses
from parallelx.backends.engine import BaseEngine, refuse_plan_or_resume, refuse_shared_gpu, refusing, task_does
from parallelx.backends.torch import TorchBackend
from parallelx.config.schema import Config
from parallelx.data.batch import ModelInputs
from parallelx.errors import Unsupported, UserError
from parallelx.jobs.job import Job
from parallelx.models.whole import whole_model
from parallelx.parallel.mesh import Mesh
from parallelx.planning.plan import Plan

# DeepSpeed, and what it imports only once an engine starts.
_SLOW_IMPORTS = ("deepspeed", "deepspeed.runtime.zero.muon.muon_optimizer", "deepspeed.module_inject.auto_ep_layer")


class DeepSpeedBackend(Backend):
    """Runs a job on DeepSpeed's training, inference or pipeline engine, whichever the task and layout need."""

    has_float64 = False
    axes = frozenset({"context", "expert"})
    _is_hybrid = False

    def __init__(
        self,
        offload: Literal["none", "optimizer", "all"] = "none",
        compiled_ops: bool = False,
        ds_config: str | Path | None = None,
    ) -> None:
        self.settings = DeepSpeedSettings(offload, compiled_ops, str(ds_config) if ds_config else None, self._is_hybrid)

    def modules(self) -> list[str]:
        # DeepSpeed picks its accelerator on import, so where there could be a GPU, each rank imports it afresh.
        return [] if torch.accelerator.current_accelerator() else [__name__, *_SLOW_IMPORTS]

    def plan(self, config: Config, meta_model: Any, example: ModelInputs) -> Plan:
        deepspeed = import_deepspeed(config.device)
        refuse_plan_or_resume(config, "DeepSpeed")
        if config.parallel.replicas > 1:
            raise Unsupported("DeepSpeed's ZeRO shards over all data ranks, so parallel.replicas needs backend=torch.")
        if config.parallel.pipeline > 1:
            _check_pipeline(config)
            return TorchBackend().plan(config, meta_model, example)
        if config.parallel.tensor > 1 and (self._is_inference(config) or not getattr(meta_model, "tp_plan", None)):
            failure = f"DeepSpeed's AutoTP cannot split {type(meta_model).__name__}"
            with refusing(failure, "backend=torch derives a plan"):
                deepspeed.module_inject.auto_tp.AutoTP.tp_parser(meta_model)
        return Plan()

    def check(self, job: Job) -> None:
        self.settings.check(job)
        if job.config.parallel.expert > 1:
            check_autoep(job)
        if job.config.parallel.context > 1:
            check_ulysses(job)
        if job.dtype == torch.float64:
            raise Unsupported("DeepSpeed does not run in float64; choose dtype=float32, or backend=torch.")

    def build(self, job: Job, mesh: Mesh) -> Engine:
        refuse_shared_gpu(mesh, "DeepSpeed")
        deepspeed = import_deepspeed(mesh.device.type)
        if not self.settings.compiled_ops:
            # Otherwise it runs the compiler to probe its ops, and on CPU builds its all-reduce, for over a minute.
            deepspeed.ops.__compatible_ops__ = collections.defaultdict(bool)
        deepspeed.init_distributed(torch.distributed.get_backend(), auto_mpi_discovery=False)
        if mesh.pipeline.size > 1:
            return PipelineEngine(deepspeed, job, mesh, self.settings)
        # AutoTP cuts whole weights, on the host, before ZeRO sees them.
        if mesh.layout.zero == 3 and mesh.tensor.size == 1:
            model = partitioned_model(deepspeed, job, mesh, self.settings.for_initialize(job))
        else:
            model = whole_model(job.model, job.weight_dtype)
        if self._is_hybrid:
            return HybridEngine(deepspeed, job, mesh, self.settings, model)
        if mesh.expert.size > 1:
            return AutoEPEngine(deepspeed, job, mesh, self.settings, model)
        if mesh.context.size > 1:
            return UlyssesEngine(deepspeed, job, mesh, self.settings, model)
        if self._is_inference(job.config):
            engine: InferenceEngine | TrainingEngine = InferenceEngine(deepspeed, job, mesh, model)
        else:
            engine = TrainingEngine(deepspeed, job, mesh, self.settings, model)
        if mesh.tensor.size > 1:
            engine.try_forward("DeepSpeed's AutoTP")
        return engine

    def _is_inference(self, config: Config) -> bool:
        """Whether the job can use `init_inference`.

        That has no ZeRO-3, cannot give its weights back, and reads another kind of config.
        """
        needs_weights = task_does(config, "trains") or task_does(config, "exact")
        return not (needs_weights or config.parallel.zero == 3 or self.settings.ds_config)


class DeepSpeedHybridBackend(DeepSpeedBackend):
    """Runs a job that generates on DeepSpeed's hybrid engine, on the data axis only."""

    axes = frozenset()
    _is_hybrid = True

    def plan(self, config: Config, meta_model: Any, example: ModelInputs) -> Plan:
        if not task_does(config, "generates"):
            raise Unsupported("DeepSpeed's hybrid engine is for task=hybrid and generate; use backend=deepspeed.")
        if config.parallel.tensor > 1 or config.parallel.pipeline > 1:
            raise Unsupported("DeepSpeed's hybrid engine trains on the data axis only; use backend=deepspeed or torch.")
        check_kernels(meta_model)
        return super().plan(config, meta_model, example)


def import_deepspeed(device: str) -> Any:
    if importlib.util.find_spec("deepspeed") is None:
        raise UserError("DeepSpeed is not installed. Install it with: DS_BUILD_OPS=0 pip install deepspeed")
    if device == "cpu":
        # Read once, on import. Without it DeepSpeed takes any GPU that it finds.
        os.environ["DS_ACCELERATOR"] = "cpu"
    return importlib.import_module("deepspeed")


def _check_pipeline(config: Config) -> None:
    layout = config.parallel
    limits = {
        "cannot generate": task_does(config, "generates"),
        "cannot be combined with AutoTP": layout.tensor > 1,
        "cannot scale a float16 loss under autocast": task_does(config, "trains") and config.dtype == "float16",
        "refuses ZeRO 2 and 3": layout.zero > 1,
        f"runs 1f1b here, not {layout.schedule}": layout.schedule != "1f1b",
    }
    if limit := next((limit for limit, applies in limits.items() if applies), None):
        raise Unsupported(f"DeepSpeed's pipeline engine {limit}; use backend=torch.")


class InferenceEngine(BaseEngine):
    """One rank of a model that `deepspeed.init_inference` has wrapped."""

    def __init__(self, deepspeed: Any, job: Job, mesh: Mesh, model: Any) -> None:
        super().__init__(job, mesh, model)
        tensor: dict[str, Any] = {"tp_size": mesh.tensor.size}
        config = {"dtype": job.config.dtype, "max_out_tokens": output_limit(job), "tensor_parallel": tensor}
        save_config(job, config)
        if mesh.tensor.size > 1 and mesh.data.size > 1:
            # Left to itself, it takes the first ranks for the only tensor group.
            group = mesh.tensor.process_group
            tensor |= {"tp_group": group, "mpu": SimpleNamespace(get_model_parallel_group=lambda: group)}
        with refusing(f"DeepSpeed's inference engine cannot start on {type(model).__name__}"):
            self.wrapper = deepspeed.init_inference(model, config | {"dtype": job.dtype})

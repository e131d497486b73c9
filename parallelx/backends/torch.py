"""Our own backend: derived plans, applied with plain PyTorch."""

import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from parallelx.backends.base import Backend, ResumableEngine
from parallelx.backends.capturing.decoding import CapturedDecoding
from parallelx.backends.capturing.support import can_capture, capture_decoding
from parallelx.backends.compiling.compiler import Compiler
from parallelx.backends.engine import ModelEngine
from parallelx.checkpoint.background import PendingSave
from parallelx.checkpoint.optimizer_state import SavedOptimizer
from parallelx.checkpoint.reader import load_checkpoint
from parallelx.checkpoint.state import save_checkpoint, start_checkpoint
from parallelx.config.schema import Config
from parallelx.data.batch import Batch, ModelInputs, batch_rows, without_scores
from parallelx.errors import Unsupported
from parallelx.jobs.job import Job, NamedTensors
from parallelx.losses import DPO
from parallelx.models.randomness import Randomness
from parallelx.models.weights import weights_of
from parallelx.parallel.matmul.lora import fuse_lora
from parallelx.parallel.mesh import Mesh
from parallelx.parallel.model import ParallelModel
from parallelx.parallel.training.optimizer import build_optimizer, constructor_arguments, local_optimizer
from parallelx.parallel.training.preference_loss import PreferenceLoss
from parallelx.parallel.training.step import as_scalar
from parallelx.planning.plan import Plan
from parallelx.planning.planner import make_plan
from parallelx.utils.hooks import Watched

# The numbers that an optimizer keeps on itself, such as one step count for all parameters.
_ATTRIBUTES = "optimizer attributes"


class TorchBackend(Backend):
    """The default backend: plans the split with `make_plan`, and runs it as a `ParallelModel`."""

    axes = frozenset({"context", "expert", "sequence"})
    can_resume = joins_rows = True

    def plan(self, config: Config, meta_model: Any, example: ModelInputs) -> Plan:
        layout = config.parallel
        must_agree = layout.pipeline > 1 or layout.shards_weights or layout.expert > 1
        if config.task.dropout and must_agree and Randomness(meta_model).skips_layers:
            raise Unsupported(
                "LayerDrop skips layers at random, which stages, FSDP's ranks and expert ranks cannot agree on; set "
                "it to 0 in model.config."
            )
        return make_plan(meta_model, config.parallel, example)

    def build(self, job: Job, mesh: Mesh) -> "TorchEngine":
        return TorchEngine(job, mesh)


class TorchEngine(ModelEngine, ResumableEngine):
    """One rank of the torch backend: a `ParallelModel` with its optimizer and loss scaler."""

    def __init__(self, job: Job, mesh: Mesh) -> None:
        super().__init__(job, mesh, job.model.meta_model(job.weight_dtype))
        self.skips_non_finite_steps = False
        self._decoding: CapturedDecoding | None = None
        weights = weights_of(job.model, self.model, job.scratch)
        decodes = job.workload.prompts is not None and not job.trains
        mesh.matmul.is_traced = mesh.matmul.chooses and decodes and job.config.compile.name == "inductor"
        self.parallel = ParallelModel(
            self.model,
            job.plan,
            mesh,
            weights,
            activation_checkpointing=job.config.task.activation_checkpointing,
            for_decoding=decodes,
            # A patch is written for the split model, so it may compute with shards.
            hides_shards=not job.config.patch,
        )
        has_whole_layers = mesh.tensor.size == mesh.context.size == 1
        # A compiler fuses for itself, and its blocks would no longer share a graph.
        if job.model.adapter and job.trains and has_whole_layers and job.config.compile.name == "none":
            fuse_lora(self.model, mesh.matmul)
        loss, self.parallel.rows_together = job.loss_fn, job.config.data.rows_together
        self.parallel.preference_loss = PreferenceLoss(loss) if isinstance(loss, DPO) else None
        self.parallel.joiner.is_enabled = job.is_padding_free
        self._loss_fn = None if isinstance(loss, DPO) else loss

    def enable_dropout(self) -> None:
        self._randomness.switch(on=True)
        self.parallel.seed_dropout(self.job.config.seed)

    def switch_dropout(self, *, on: bool) -> None:
        self._randomness.switch(on=on)

    def forward(self, batch: ModelInputs, *, gather: bool) -> Any:
        with torch.no_grad(), self.autocast():
            return self.parallel(**self.place(without_scores(batch)), **self.options, gather=gather)

    def prepare_decoding(self, batch: ModelInputs, options: dict[str, Any], compiler: Compiler | None) -> None:
        if can_capture(self.job, self.model):
            self._decoding = capture_decoding(self.job, self.parallel, self.place(batch) | options, compiler)

    def generate(self, batch: ModelInputs, **options: Any) -> Any:
        job = self.job
        # It saves a little on every operator, but its tensors cannot later be trained, sharded or compiled against.
        is_final = not job.trains and job.config.parallel.zero < 2 and job.config.compile.name == "none"
        with torch.inference_mode() if is_final else self.autocast():
            if self._decoding:
                return self._decoding.generate(self.place(batch) | options)
            return self.parallel.generate(**(self.place(batch) | options))

    def train_step(
        self, batch: ModelInputs, inspect: Callable[[NamedTensors], None] | None = None
    ) -> tuple[float, float]:
        task, scale = self.job.config.task, self.loss_scale
        options: dict[str, Any] = {"accumulate": task.accumulate, "autocast": self.job.autocast, "loss_scale": scale}
        loss = self.parallel.step(self.place(batch), self._loss_fn, **options)
        if inspect:
            inspect((name, gradient / scale) for name, gradient in self.parallel.whole_gradients())
        with self.mesh.clock.mark("Optimizer.clip"):
            norm = self.parallel.clip_grad_norm_(task.clip, loss_scale=scale).item()
        is_lost = self.skips_non_finite_steps and not (math.isfinite(norm) and loss.isfinite())
        if self.scaler.update(norm) and not is_lost:
            self.optimizer.step()
        return loss.item(), norm

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        return self.parallel.whole_parameters()

    def trained_weights(self) -> NamedTensors:
        return self.parallel.placement.whole(lambda name, weight: None if name in self.job.frozen else weight)

    def buffers(self) -> NamedTensors:
        return self.parallel.placement.whole_buffers()

    def save(self, folder: Path, progress: dict[str, Any] | None = None) -> None:
        # The saved config must have the model's own dropout.
        with self._randomness.as_configured():
            if progress is None:
                return save_checkpoint(self.parallel, folder)
            return save_checkpoint(self.parallel, folder, self.optimizer, extra=progress | self._other_state())

    def start_save(self, folder: Path, progress: dict[str, Any]) -> PendingSave:
        with self._randomness.as_configured():
            return start_checkpoint(self.parallel, folder, self.optimizer, extra=progress | self._other_state())

    def resume(self, folder: Path) -> None:
        extra, own = load_checkpoint(self.parallel, folder, self.optimizer), local_optimizer(self.optimizer)
        self.scaler.load_state_dict(extra)
        vars(own).update(extra.get(_ATTRIBUTES, {}))
        # A job's settings are those of its config, or else its optimizer's defaults.
        defaults = {key: own.defaults[key] for key in own.defaults.keys() & constructor_arguments(own)}
        self.set_optimizer(**defaults | self.job.optimizer.keywords)

    def _other_state(self) -> dict[str, Any]:
        return self.scaler.state_dict() | {_ATTRIBUTES: self.saved_optimizer().shared_numbers()[1]}

    def begin_step(self, step: int, learning_rate: float) -> None:
        self.set_optimizer(lr=learning_rate)
        self.parallel.streams.calls = step

    def set_optimizer(self, **settings: Any) -> None:
        for group in self.optimizer.param_groups:
            group.update({key: value for key, value in settings.items() if key in group})

    def saved_optimizer(self) -> SavedOptimizer:
        return SavedOptimizer(self.parallel, self.optimizer)

    def loss(self, batch: ModelInputs) -> tuple[float, float]:
        with torch.no_grad(), self.autocast():
            if self._loss_fn is None:
                count = Batch(batch).count("rows" if self.parallel.preference_loss else "labels")
                return self.parallel.batch_loss(self.place(batch)).item(), count
            value = self._loss_fn(self.forward(batch, gather=True), Batch(self.place(batch), self.model.config))
        return as_scalar(value).item(), float(value[1]) if isinstance(value, tuple | list) else batch_rows(batch)

    def scores(self) -> torch.Tensor:
        assert self.parallel.preference_loss is not None
        return self.parallel.preference_loss.scores(self.mesh.world)

    @property
    def has_dropout(self) -> bool:
        return bool(self._randomness)

    def computes(self, module: str) -> bool:
        return self.parallel.computes(module)

    def watch(self, module: str, output: torch.Tensor) -> Watched:
        return self.parallel.watch(module, output)

    def expert_load(self) -> dict[str, list[int]]:
        return self.parallel.expert_load()

    def transport(self, mesh: Mesh) -> str | None:
        return mesh.transport

    @functools.cached_property
    def optimizer(self) -> Any:
        shard_over = self.mesh.copies.group.process_group if self.mesh.layout.zero == 1 else None
        placement, made = self.parallel.placement, self.job.optimizer
        experts = [placement.parameter(name) for name, place in placement.held.items() if place.experts]
        return build_optimizer(
            self.model.parameters(), made.keywords, kind=made.func, shard_over=shard_over, own=experts
        )

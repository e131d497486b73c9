"""A base for backends that hand the model to another engine."""

import collections
import contextlib
import functools
import itertools
import math
import re
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from hydra.utils import get_object
from torch.distributed.tensor import DTensor

from parallelx.backends.base import Engine
from parallelx.checkpoint.files import write_description, write_tensors
from parallelx.checkpoint.replacing import replacing
from parallelx.config.schema import Config
from parallelx.data import splitting
from parallelx.data.batch import Batch, ModelInputs, place
from parallelx.data.splitting import DividedBatch, MicroBatch
from parallelx.errors import Unsupported, UserError
from parallelx.jobs.job import Job, NamedTensors
from parallelx.models.calls import without_cache
from parallelx.models.randomness import Randomness, set_training
from parallelx.models.structure import stored_buffers
from parallelx.parallel import data
from parallelx.parallel.comm import serialize
from parallelx.parallel.generation import generate_rows
from parallelx.parallel.mesh import Mesh
from parallelx.parallel.training.model_loss import ModelLoss
from parallelx.parallel.training.optimizer import LossScaler, build_optimizer, local_optimizer
from parallelx.parallel.training.step import OnOutput, TrainingStep
from parallelx.utils import progress
from parallelx.utils.gpu import is_gpu

_LONGEST_CAUSE = 200
_NO_RESUME = "parallelx can resume training on backend=torch only; load the weights with model.name_or_path instead."
# An error of the machine or of another rank says nothing about the engine.
_NOT_THE_ENGINE = re.compile(r"out of memory|allocate memory|by (remote )?peer|gloo.transport", re.IGNORECASE)


@contextlib.contextmanager
def refusing(what: str, advice: str = "try backend=torch") -> Iterator[None]:
    """Turn an exception in the block into Unsupported, unless the user, the machine or another rank is at fault.

    Keep the block to the engine's own call, so that a bug in parallelx stays an `error`.
    """
    try:
        yield
    except (Unsupported, UserError, ImportError, MemoryError, OSError, torch.distributed.DistError):
        raise
    except Exception as error:
        if _NOT_THE_ENGINE.search(str(error)):
            raise
        # For the rank's log.
        traceback.print_exc()
        cause = " ".join(str(error).split())[:_LONGEST_CAUSE].rstrip(".")
        raise Unsupported(f"{what} ({type(error).__name__}: {cause}); {advice}.") from error


def task_does(config: Config, ability: str) -> bool:
    """Whether the job's task `trains`, `generates` or is `exact`."""
    return getattr(get_object(str(config.task.target).replace(":", ".")), ability)


def refuse_plan_or_resume(config: Config, engine: str) -> None:
    if config.parallel.plan:
        raise Unsupported(f"{engine} splits tensors by its own plan, so parallel.plan needs backend=torch.")
    if config.task.resume:
        raise Unsupported(_NO_RESUME)


def refuse_shared_gpu(mesh: Mesh, engine: str) -> None:
    if is_gpu(mesh.device) and mesh.world.size > 1 and not mesh.world.uses_nccl:
        raise Unsupported(f"{engine} needs a GPU for each rank; set device=cpu, or use backend=torch.")


class ModelEngine(Engine):
    """What every engine keeps around its transformers model: the job, the mesh, dropout's switch and the loss scale."""

    def __init__(self, job: Job, mesh: Mesh, model: Any) -> None:
        self.job, self.mesh, self.model = job, mesh, model
        self.notes, self.checks = [], []
        self.scaler = LossScaler.for_autocast(job.autocast)
        self.options = without_cache(model)
        self._randomness = Randomness(model)
        self._randomness.switch(on=False)

    @property
    def loss_scale(self) -> float:
        return self.scaler.scale

    @loss_scale.setter
    def loss_scale(self, scale: float) -> None:
        self.scaler.scale = scale

    def own_rows(self, rows: int) -> slice:
        return splitting.own_rows(rows, rank=self.mesh.data.rank, ranks=self.mesh.data.size)

    def set_training(self, training: bool) -> None:
        set_training(self.model, training)

    def held_parameters(self) -> list[torch.Tensor]:
        return [data.local(parameter) for parameter in self.model.parameters()]

    def held_moments(self) -> list[torch.Tensor]:
        states = local_optimizer(self.optimizer).state.values() if self.job.trains else []
        return [data.local(value) for state in states for value in state.values() if getattr(value, "ndim", 0)]

    @functools.cached_property
    def optimizer(self) -> torch.optim.Optimizer:
        return build_optimizer(self.model.parameters(), self.job.adamw)

    def place(self, batch: ModelInputs) -> ModelInputs:
        return place(batch, self.mesh.device, self.job.weight_dtype)

    def autocast(self) -> contextlib.AbstractContextManager:
        return self.job.autocasting(self.mesh.device)


class BaseEngine(ModelEngine):
    """Does what a careful user's script does around an engine: divides the rows, weights the losses, steps AdamW.

    `model` is the transformers model on this rank's device. Its parameters are whole tensors or DTensors, and the
    engine averages their gradients over the data axis. `wrapper` is what to call in its place, if anything.
    """

    def __init__(self, job: Job, mesh: Mesh, model: Any, wrapper: Any = None) -> None:
        super().__init__(job, mesh, model)
        self.wrapper = model if wrapper is None else wrapper
        self.forward_microbatches = 1
        self._training_step = TrainingStep(model, mesh.layout, mesh.device)
        self._inspect: Callable[[NamedTensors], None] | None = None
        if job.trains and job.config.task.activation_checkpointing:
            with refusing("transformers cannot recompute this model's activations"):
                model.gradient_checkpointing_enable({"use_reentrant": False})

    @property
    def shards_weights(self) -> bool:
        """Whether the weights are sharded over the data ranks, so that all of them must join every forward."""
        return self.mesh.data.size > 1 and self.mesh.layout.zero == 3

    def enable_dropout(self) -> None:
        """Switch dropout on and seed it. Tensor ranks draw the same masks; data ranks and stages draw their own."""
        self._randomness.switch(on=True)
        torch.manual_seed(self.job.config.seed + self.mesh.world.rank // self.mesh.tensor.size)

    def forward(self, batch: ModelInputs, *, gather: bool) -> Any:
        divided, own_loss = self.divide(batch)
        microbatches = divided.microbatches(self.forward_microbatches)
        results = self.run_forward(microbatches, lambda index, output: own_loss.result(microbatches[index], output))
        results = [result for result, each in zip(results, microbatches, strict=False) if not each.is_filler]
        results = self.gather(results) if gather else results
        return own_loss.join(results) if results else None

    def generate(self, batch: ModelInputs, **options: Any) -> Any:
        with self.autocast():
            arguments = self.place(batch) | options
            return generate_rows(self.model, self.mesh, arguments, gather=True, in_step=self.shards_weights)

    def train_step(
        self, batch: ModelInputs, inspect: Callable[[NamedTensors], None] | None = None
    ) -> tuple[float, float]:
        divided, own_loss = self.divide(batch)
        self._inspect = inspect
        loss = self._training_step(_EnginePasses(self), divided, part_count(self.job), own_loss)
        return loss.item(), self.finish_step()

    def run_forward(self, microbatches: list[MicroBatch], keep: OnOutput) -> list[Any]:
        """Run each micro-batch without gradients, and return `keep` of each output that this rank has."""
        with torch.no_grad(), self.autocast():
            return [keep(index, self.wrapper(**microbatch.batch)) for index, microbatch in enumerate(microbatches)]

    def run_backward(self, microbatches: list[MicroBatch], loss: OnOutput) -> None:
        """Run each micro-batch forward and backward, accumulating the gradients."""
        for index, microbatch in enumerate(microbatches):
            with self.autocast():
                value = loss(index, self.wrapper(**microbatch.batch))
            self.backward(value, is_last=index == len(microbatches) - 1)
            progress.report()

    def finish_step(self) -> float:
        """Pass the gradients to the `inspect` callback, if any, and step the optimizer. Returns their norm."""
        if self._inspect:
            self._inspect((name, gradient / self.loss_scale) for name, gradient in self.gradients())
        return self.update()

    def backward(self, loss: torch.Tensor, *, is_last: bool) -> None:
        (loss * self.loss_scale).backward()

    def update(self) -> float:
        """Clip, step and clear the gradients. Returns their norm before clipping."""
        gradients = [parameter.grad for parameter in self.model.parameters() if parameter.grad is not None]
        norm, clip = _norm(gradients, self.mesh) / self.loss_scale, self.job.config.task.clip or math.inf
        factor = min(1.0, clip / (norm + 1e-6)) / self.loss_scale
        if self.scaler.update(norm):
            data.scale_gradients(self.model, factor)
            self.optimizer.step()
        self.model.zero_grad()
        return norm

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        return ((name, _whole(parameter)) for name, parameter in self.model.named_parameters())

    def gradients(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Each parameter's whole gradient, still multiplied by `loss_scale`."""
        return ((name, _whole(each.grad)) for name, each in self.model.named_parameters() if each.grad is not None)

    def save(self, folder: Path, progress: dict[str, Any] | None = None) -> None:
        if progress is not None:
            self.notes.append("The saved model has no optimizer state; only backend=torch saves that.")
        with self._randomness.as_configured():
            self.write(folder)
        self.mesh.world.barrier()

    def write(self, folder: Path) -> None:
        """Write the Hugging Face folder from rank 0. All ranks must call this."""
        weights = self.weights()
        if self.mesh.world.rank == 0:
            with replacing(folder) as partial:
                write_tensors(partial, "model", itertools.chain(weights, stored_buffers(self.model).items()))
                # An engine may have divided the head counts in the live model's config.
                write_description(partial, self.job.model.meta_model(), self.job.weight_dtype)
        # Joining the weights takes every rank.
        collections.deque(weights, maxlen=0)

    def resume(self, folder: Path) -> None:
        raise Unsupported(_NO_RESUME)

    def try_forward(self, engine: str) -> None:
        """Run one row, and raise Unsupported if that fails.

        An engine may accept a model and leave it unable to run. This is tried before any patch or compiler is involved.
        """
        example = self.job.workload.example
        if self.model.config.is_encoder_decoder and not {"decoder_input_ids", "labels"} & example.keys():
            example = example | {"decoder_input_ids": torch.zeros(1, 1, dtype=torch.long)}
        with refusing(f"{engine} splits {self.job.model.model_class.__name__} into something that cannot run"):
            self.forward(Batch(example, self.model.config).take(0, 1), gather=False)

    def divide(self, batch: ModelInputs) -> tuple[DividedBatch, ModelLoss]:
        """Split a batch over the data ranks, and return it with the model's loss for the whole batch."""
        whole = Batch(self.place(batch) | self.options, self.model.config)
        divided = splitting.split_batch(whole, rank=self.mesh.data.rank, ranks=self.mesh.data.size)
        return divided, ModelLoss(self.model, whole)

    def gather(self, results: list[Any]) -> list[Any]:
        """All-gather a list over the data ranks, and concatenate the lists in rank order."""
        return [item for each in serialize.all_gather(self.mesh.data, results, self.mesh.device) for item in each]

    def sum_losses(self, values: torch.Tensor) -> torch.Tensor:
        return self.mesh.data.all_reduce(values)


class _EnginePasses:
    """Adapts an engine to `training.step.PassRunner`. The engine scales the loss itself, in `backward`."""

    loss_scale = 1.0

    def __init__(self, engine: BaseEngine) -> None:
        self._engine, self._data = engine, engine.mesh.data
        self.sum, self.computing_loss = engine.sum_losses, engine.autocast

    def infer(self, microbatches: list[MicroBatch], keep: OnOutput) -> tuple[list[Any], int]:
        return self._engine.gather(self._engine.run_forward(microbatches, keep)), self._data.rank * len(microbatches)

    def train(self, microbatches: list[MicroBatch], loss: OnOutput) -> None:
        # The engine averages over the data ranks, where these losses are to be summed.
        self._engine.run_backward(microbatches, lambda index, output: loss(index, output) * self._data.size)

    def scale_gradients(self, factor: float) -> None:
        data.scale_gradients(self._engine.model, factor)


def part_count(job: Job) -> int:
    """How many forward passes make one step on a rank: no more than it has rows."""
    layout = job.config.parallel
    microbatches = 1
    if layout.pipeline > 1:
        microbatches = layout.microbatches or layout.pipeline * (4 if job.trains else 1)
    return min(job.config.task.accumulate * microbatches, splitting.most_rows(job.workload.example, layout.data))


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


def _norm(gradients: list[torch.Tensor], mesh: Mesh) -> float:
    """The global gradient norm, with each element counted once.

    torch's clip_grad_norm_ refuses a mix of DTensors and plain tensors.
    """
    total = torch.zeros(1, dtype=torch.float64, device=mesh.device)
    for gradient in gradients:
        shards = 1
        if isinstance(gradient, DTensor) and any(placement.is_partial() for placement in gradient.placements):
            gradient = gradient.full_tensor()
        elif isinstance(gradient, DTensor):
            axes = zip(gradient.device_mesh.shape, gradient.placements, strict=True)
            shards = math.prod(size for size, placement in axes if not placement.is_replicate())
        total += torch.linalg.vector_norm(data.local(gradient), dtype=torch.float64).square() * shards
    return (mesh.world.all_reduce(total) / mesh.world.size).sqrt().item()

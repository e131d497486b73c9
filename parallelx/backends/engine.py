"""A base for backends that hand the model to another engine."""

import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from parallelx.backends.refusals import refusing
from parallelx.checkpoint.files import replacing, write_description, write_tensors
from parallelx.data import outputs, splitting
from parallelx.data.batch import ModelInputs, place
from parallelx.errors import Unsupported
from parallelx.jobs.job import INITIAL_LOSS_SCALE, Job, NamedTensors
from parallelx.models.randomness import Randomness, set_training
from parallelx.models.structure import stored_buffers
from parallelx.parallel import data_parallel
from parallelx.parallel.comm import serialize
from parallelx.parallel.generation import generate_rows
from parallelx.parallel.mesh import Mesh
from parallelx.planning.sketch import without_cache
from parallelx.result import Check
from parallelx.utils import progress

NO_RESUME = "parallelx can resume training on backend=torch only; load the weights with model.name_or_path instead."


class BaseEngine:
    """Does what a careful user's script does around an engine: deals out rows, weighs the loss, steps AdamW.

    `model` is the transformers model on this rank's device. Its parameters are whole tensors or DTensors, and the
    engine averages their gradients over the data axis. `wrapper` is what to call in its place, if anything.
    """

    def __init__(self, job: Job, mesh: Mesh, model: Any, wrapper: Any = None) -> None:
        self.job, self.mesh, self.model = job, mesh, model
        self.wrapper = model if wrapper is None else wrapper
        self.notes: list[str] = []
        self.checks: list[Check] = []
        self.loss_scale = INITIAL_LOSS_SCALE if job.autocast == torch.float16 else 1.0
        self.options = without_cache(model)
        self._randomness = Randomness(model)
        self._randomness.switch(on=False)
        if job.trains and job.config.task.activation_checkpointing:
            with refusing("transformers cannot recompute this model's activations"):
                model.gradient_checkpointing_enable({"use_reentrant": False})

    @property
    def shards_weights(self) -> bool:
        """Whether every forward takes all data ranks."""
        return self.mesh.data.size > 1 and self.mesh.layout.zero == 3

    def own_rows(self, rows: int) -> slice:
        return splitting.own_rows(rows, rank=self.mesh.data.rank, ranks=self.mesh.data.size)

    def set_training(self, training: bool) -> None:
        set_training(self.model, training)

    def enable_dropout(self) -> None:
        """Tensor ranks draw the same masks; data ranks and stages draw their own."""
        self._randomness.switch(on=True)
        torch.manual_seed(self.job.config.seed + self.mesh.world.rank // self.mesh.tensor.size)

    def forward(self, batch: ModelInputs, *, gather: bool) -> Any:
        (piece,) = self.deal(self.place(batch), 1)
        with torch.no_grad(), self.autocast():
            output = self.wrapper(**piece.batch, **self.options)
        return self.join_data_ranks(self.counted(piece, output)) if gather else output

    def generate(self, batch: ModelInputs, **options: Any) -> Any:
        with self.autocast():
            arguments = self.place(batch) | options
            return generate_rows(self.model, self.mesh, arguments, gather=True, in_step=self.shards_weights)

    def train_step(
        self, batch: ModelInputs, inspect: Callable[[NamedTensors], None] | None = None
    ) -> tuple[float, float]:
        parts = self.weigh(batch, part_count(self.job))
        total = torch.zeros(1, device=self.mesh.device)
        for number, (part, weight) in enumerate(parts, 1):
            with self.autocast():
                loss = self.wrapper(**part, **self.options)["loss"].float() * weight
            self.backward(loss, is_last=number == len(parts))
            total += loss.detach()
            progress.report()
        if inspect:
            inspect((name, gradient / self.loss_scale) for name, gradient in self.gradients())
        norm = self.update()
        return self.mesh.data.all_reduce(total).item() / self.mesh.data.size, norm

    def backward(self, loss: torch.Tensor, *, is_last: bool) -> None:
        (loss * self.loss_scale).backward()

    def update(self) -> float:
        """Clip, step and clear the gradients. Returns their norm before clipping."""
        gradients = [parameter.grad for parameter in self.model.parameters() if parameter.grad is not None]
        norm, clip = _norm(gradients, self.mesh) / self.loss_scale, self.job.config.task.clip or math.inf
        if self.job.autocast == torch.float16 and not math.isfinite(norm):
            self.loss_scale /= 2
        else:
            torch._foreach_mul_(
                list(map(data_parallel.local, gradients)), min(1.0, clip / (norm + 1e-6)) / self.loss_scale
            )
            self.optimizer.step()
        self.model.zero_grad()
        return norm

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        return ((name, _whole(parameter)) for name, parameter in self.model.named_parameters())

    def gradients(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Whole, and still multiplied by `loss_scale`."""
        return ((name, _whole(each.grad)) for name, each in self.model.named_parameters() if each.grad is not None)

    def save(self, folder: Path, progress: dict[str, Any] | None = None) -> None:
        if progress is not None:
            self.notes.append("The saved model has no optimizer state; only backend=torch saves that.")
        with self._randomness.as_configured():
            self.write(folder)
        self.mesh.world.barrier()

    def write(self, folder: Path) -> None:
        """All ranks call this, and rank 0 writes the Hugging Face folder."""
        weights = self.weights()
        if self.mesh.world.rank == 0:
            with replacing(folder) as partial:
                write_tensors(partial, "model", itertools.chain(weights, stored_buffers(self.model).items()))
                # An engine may have divided the head counts in the live model's config.
                write_description(partial, self.job.model.meta_model(), self.job.weight_dtype)
        # Joining the weights takes every rank.
        collections.deque(weights, maxlen=0)

    def resume(self, folder: Path) -> None:
        raise Unsupported(NO_RESUME)

    def held_parameters(self) -> list[torch.Tensor]:
        return [data_parallel.local(parameter) for parameter in self.model.parameters()]

    def held_moments(self) -> list[torch.Tensor]:
        states = self.optimizer.state.values() if self.job.trains else []
        return [
            data_parallel.local(state[key]) for state in states for key in ("exp_avg", "exp_avg_sq") if key in state
        ]

    def computes(self, module: str) -> bool:
        return True

    @functools.cached_property
    def optimizer(self) -> torch.optim.Optimizer:
        """One fused call cannot mix meshes, or DTensors with plain tensors, so each kind has its own group."""
        groups = collections.defaultdict(list)
        for parameter in self.model.parameters():
            groups[getattr(parameter, "device_mesh", None)].append(parameter)
        return torch.optim.AdamW([{"params": group} for group in groups.values()], **self.job.adamw, fused=True)  # type: ignore[arg-type]

    def try_forward(self, engine: str) -> None:
        """An engine may accept a model and leave it unable to run. Asked before any patch or compiler is involved."""
        example = self.job.workload.example
        if self.model.config.is_encoder_decoder and not {"decoder_input_ids", "labels"} & example.keys():
            example = example | {"decoder_input_ids": torch.zeros(1, 1, dtype=torch.long)}
        with refusing(f"{engine} splits {self.job.model.model_class.__name__} into something that cannot run"):
            self.forward(splitting.take_rows(example, 0, 1), gather=False)

    def deal(self, batch: ModelInputs, pieces: int) -> list[splitting.Piece]:
        return splitting.split_batch(batch, rank=self.mesh.data.rank, ranks=self.mesh.data.size, pieces=pieces)

    def weigh(self, batch: ModelInputs, parts: int) -> list[tuple[ModelInputs, float]]:
        """This rank's rows in parts, with loss weights whose mean over data ranks gives the whole batch's loss."""
        batch = self.place(batch)
        return [
            (part, share * self.mesh.data.size)
            for part, share in splitting.loss_weights(batch, self.deal(batch, parts))
        ]

    def counted(self, piece: splitting.Piece, output: Any) -> outputs.Rows | None:
        return None if piece.is_filler else outputs.Rows(output=output, targets=splitting.target_count(piece.batch))

    def join_data_ranks(self, own: outputs.Rows | None) -> Any:
        joined = outputs.join(serialize.all_gather(self.mesh.data, own, self.mesh.device))
        return joined and joined["output"]

    def place(self, batch: ModelInputs) -> ModelInputs:
        return place(batch, self.mesh.device, self.job.weight_dtype)

    def autocast(self) -> contextlib.AbstractContextManager:
        return self.job.autocasting(self.mesh.device)


def part_count(job: Job) -> int:
    """How many forward passes make one step on a rank: no more than it has rows."""
    layout = job.config.parallel
    microbatches = (layout.microbatches or layout.pipeline * (4 if job.trains else 1)) if layout.pipeline > 1 else 1
    return min(job.config.task.accumulate * microbatches, splitting.most_rows(job.workload.example, layout.data))


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


def _norm(gradients: list[torch.Tensor], mesh: Mesh) -> float:
    """torch's clip_grad_norm_ refuses a mix of DTensors and plain tensors. Each element counts once."""
    total = torch.zeros(1, dtype=torch.float64, device=mesh.device)
    for gradient in gradients:
        shards = 1
        if isinstance(gradient, DTensor) and any(placement.is_partial() for placement in gradient.placements):
            gradient = gradient.full_tensor()
        elif isinstance(gradient, DTensor):
            axes = zip(gradient.device_mesh.shape, gradient.placements, strict=True)
            shards = math.prod(size for size, placement in axes if not placement.is_replicate())
        total += torch.linalg.vector_norm(data_parallel.local(gradient), dtype=torch.float64).square() * shards
    return (mesh.world.all_reduce(total) / mesh.world.size).sqrt().item()

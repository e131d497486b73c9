"""A job's reference: the plain transformers model, the whole batch, its own loss and its own `generate`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers.modeling_outputs import CausalLMOutput

from parallelx.data.batch import REFERENCE_SCORES, Batch, ModelInputs
from parallelx.jobs.job import Job
from parallelx.losses import DPO, scores_of
from parallelx.models.structure import owner
from parallelx.models.weights import weights_of
from parallelx.models.whole import whole_model
from parallelx.parallel.training.optimizer import INITIAL_LOSS_SCALE
from parallelx.utils.memory import return_freed_memory
from parallelx.utils.trees import NamedTensors
from parallelx.verdict.compare.distance import norm_of
from parallelx.verdict.record.observation import Observation
from parallelx.verdict.record.tensor_file import Readers
from parallelx.verdict.reference.budget import ReferenceBudget
from parallelx.verdict.reference.model import Mode, Precision, ReferenceModel
from parallelx.verdict.reference.reference import Reference, dtype_name

_OF_A_PAIR = ("input_ids", "attention_mask")


@dataclass
class ObservedReference:
    """What the reference phase saw: the plain model at the job's dtype, the truth, and the run that shows the noise."""

    plain: Observation
    truth: Observation
    noise_run: Observation
    is_narrowed: bool = False
    # Rounding could switch a ReLU on or off, which makes the limits on gradients loose.
    has_relu_flips: bool = False
    # Parameters that no operation read.
    never_ran: list[str] = field(default_factory=list)
    peak_bytes: int = 0
    # The loss has proved to be a mean over the labels, so a batch may be replayed in parts.
    is_mean: bool = False


def job_reference(
    job: Job, budget: ReferenceBudget, folder: Path, *, is_narrowed: bool = False
) -> "Reference[PlainRunner]":
    build = functools.partial(PlainRunner, job, budget=budget)
    factors = job.config.parallel.fault_factors
    return Reference(build, job.dtype, job.rounding, budget, folder, factors, job.trains, is_narrowed)


class PlainRunner(ReferenceModel):
    """The plain model as the `Runner` that tasks drive."""

    def __init__(self, job: Job, precision: Precision, budget: ReferenceBudget) -> None:
        if precision.dtype:
            job = dataclasses.replace(job, config=job.config.model_copy(update={"dtype": dtype_name(precision.dtype)}))
        # A model that holds one block or a few rows at a time can replay the ranks' steps, but takes none of its own.
        self.takes_steps = not (budget.is_streamed or budget.rows_at_once)
        if not self.takes_steps:
            return_freed_memory()
        model, weights = _plain_model(job, budget)
        folder = job.scratch / "streamed"
        super().__init__(model, weights, job.weight_dtype, precision, budget, folder, trains=job.trains)
        self.set_mode(Mode(autocast=job.autocast))
        self._job, self._loss_fn = job, job.loss_fn
        self._scaler = torch.amp.GradScaler(budget.device, INITIAL_LOSS_SCALE, enabled=job.autocast == torch.float16)

    def own_rows(self, rows: int) -> slice:
        return slice(0, rows)

    def enable_dropout(self) -> None:
        self._randomness.switch(on=True)

    def call(self, inputs: Mapping[str, Any]) -> Any:
        """DPO takes the place of the model's own loss, as it does on the ranks."""
        if not isinstance(self._loss_fn, DPO) or "labels" not in inputs:
            return super().call(inputs)
        output = super().call({name: inputs[name] for name in _OF_A_PAIR if name in inputs})
        scores = scores_of(output["logits"], inputs["labels"].to(self.device))
        loss = self._loss_fn.of_scores(scores, inputs.get(REFERENCE_SCORES, scores.detach()).to(scores))
        return CausalLMOutput(loss, output["logits"])

    def loss(self, batch: ModelInputs) -> torch.Tensor:
        if self._loss_fn is None or isinstance(self._loss_fn, DPO):
            return super().loss(batch)
        output = self.call(batch)
        with self.running():
            value = self._loss_fn(output, Batch(self.own_copy(batch), self.model.config))
        return (value[0] / value[1] if isinstance(value, tuple | list) else value).view(())

    def forward(self, batch: ModelInputs, *, gather: bool) -> Any:
        with torch.no_grad():
            return self.call(batch)

    def generate(self, batch: ModelInputs, **options: Any) -> Any:
        with self.running():
            return self.model.generate(**self.own_copy(batch), **options)

    def train_step(
        self, batch: ModelInputs, inspect: Callable[[NamedTensors], None] | None = None
    ) -> tuple[float, float]:
        self._optimizer.zero_grad()
        loss = self.loss(batch)
        self._scaler.scale(loss).backward()
        self._scaler.unscale_(self._optimizer)
        if inspect:
            inspect((name, weight.grad) for name, weight in self.model.named_parameters() if weight.grad is not None)
        gradients = [weight.grad for weight in self.model.parameters() if weight.grad is not None]
        norm = torch.tensor(math.hypot(*map(norm_of, gradients)), dtype=torch.float64, device=self.device)
        if clip := self._job.config.task.clip:
            torch.nn.utils.clip_grads_with_norm_(self.model.parameters(), clip, norm.to(self._job.trained_dtype))
        self._scaler.step(self._optimizer)
        self._scaler.update()
        return loss.item(), norm.item()

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        if self._streamer:
            return ((name, self._read(name)) for name in self._readers)
        return self.model.named_parameters()

    @functools.cached_property
    def _optimizer(self) -> torch.optim.Optimizer:
        if self._streamer:
            raise NotImplementedError("A reference that holds one block at a time has no room for an optimizer.")
        return torch.optim.AdamW(self.model.parameters(), **self._job.adamw, fused=True)  # type: ignore[arg-type]


def _plain_model(job: Job, budget: ReferenceBudget) -> tuple[Any, Readers | None]:
    """The model from transformers' own loader; or, if it must be streamed, a weightless one and its weights."""
    spec = job.model.on(dataclasses.replace(job.model.target, device_type=budget.device))
    if not budget.is_streamed:
        return whole_model(spec, job.weight_dtype), None
    model = spec.meta_model(job.weight_dtype)
    source = weights_of(spec, model, job.scratch)
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if name in source:
            setattr(*owner(model, name), source.read(name).to(buffer.dtype, copy=True))
    return model, {name: functools.partial(source.read, name) for name, _ in model.named_parameters()}

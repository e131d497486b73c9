"""The reference: the plain transformers model, the whole batch, its own loss and its own `generate`."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from parallelx.data.batch import ModelInputs
from parallelx.jobs.job import Job, NamedTensors
from parallelx.models.randomness import Randomness, set_training
from parallelx.models.structure import owner
from parallelx.models.weights import weights_of
from parallelx.models.whole import whole_model
from parallelx.planning.sketch import without_cache
from parallelx.training.loss_scale import INITIAL_LOSS_SCALE
from parallelx.verify.distance import norm_of
from parallelx.verify.exact_loss import exact_cross_entropy
from parallelx.verify.models import copied_weights, load_parameters, nudge_all, nudged, placed, take_gradients
from parallelx.verify.row_parts import RowParts
from parallelx.verify.streaming import Streamer


class PlainRunner:
    """Runs a task on the unsplit model.

    With `jitter`, each weight is nudged by that share of itself, to show what rounding does. The run that `is_truth`,
    against which the others are measured, computes its cross-entropy exactly.
    """

    def __init__(
        self,
        job: Job,
        device: torch.device,
        *,
        jitter: float = 0.0,
        rows_at_once: int | None = None,
        is_truth: bool = False,
    ) -> None:
        self._job, self._device, self._jitter, self._is_truth = job, device, jitter, is_truth
        self._spec = job.model.on(dataclasses.replace(job.model.target, device_type=device.type))
        self.model = self._build()
        self.parts = RowParts(rows_at_once, self.model.can_generate() and not self.model.config.is_encoder_decoder)
        self._randomness = Randomness(self.model)
        self._randomness.switch(on=False)
        self._options = without_cache(self.model)
        if job.trains:
            self._optimizer = torch.optim.AdamW(self.model.parameters(), **job.adamw, fused=True)  # type: ignore[arg-type]
            self._scaler = torch.amp.GradScaler(device.type, INITIAL_LOSS_SCALE, enabled=job.autocast == torch.float16)

    @property
    def takes_steps(self) -> bool:
        """Whether it can train by itself, beside replaying our steps."""
        return not self.parts.size

    def own_rows(self, rows: int) -> slice:
        return slice(0, rows)

    def set_training(self, training: bool) -> None:
        set_training(self.model, training)

    def enable_dropout(self) -> None:
        self._randomness.switch(on=True)

    def forward(self, batch: ModelInputs, *, gather: bool) -> Any:
        with torch.no_grad():
            return self.call(batch)

    def call(self, inputs: dict[str, Any]) -> Any:
        with self._autocast(), exact_cross_entropy(enabled=self._is_truth):
            return self.model(**self._options | self._place(inputs))

    def loss(self, batch: dict[str, Any]) -> torch.Tensor:
        return self.call(batch).loss

    def load(self, weights: Mapping[str, Callable[[], torch.Tensor]]) -> None:
        load_parameters(self.model, weights)
        nudge_all(self.model, self._jitter)

    def first_weights(self, dtype: torch.dtype) -> dict[str, Callable[[], torch.Tensor]]:
        return copied_weights(self.model, dtype)

    def take_gradients(self, scale: float) -> Mapping[str, torch.Tensor]:
        return take_gradients(self.model, scale)

    def generate(self, batch: ModelInputs, **options: Any) -> Any:
        with self._autocast():
            return self.model.generate(**self._place(batch), **options)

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
        norm = torch.tensor(math.hypot(*map(norm_of, gradients)), dtype=torch.float64, device=self._device)
        if clip := self._job.config.task.clip:
            torch.nn.utils.clip_grads_with_norm_(self.model.parameters(), clip, norm.to(self._job.trained_dtype))
        self._scaler.step(self._optimizer)
        self._scaler.update()
        return loss.item(), norm.item()

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        return self.model.named_parameters()

    def save(self, folder: Path, progress: dict[str, Any] | None = None) -> None:
        raise NotImplementedError("The reference is what a save is compared with; it saves nothing.")

    def resume(self, folder: Path) -> None:
        raise NotImplementedError("The reference trains without interruption; it resumes nothing.")

    def _build(self) -> Any:
        model = whole_model(self._spec, self._job.weight_dtype).to(self._device)
        nudge_all(model, self._jitter)
        return model

    def _place(self, batch: dict[str, Any]) -> dict[str, Any]:
        return placed(batch, self._device, self._job.weight_dtype)

    def _autocast(self) -> contextlib.AbstractContextManager:
        return self._job.autocasting(self._device)


class StreamedRunner(PlainRunner):
    """The same with one block's weights in memory at a time. It can replay a step, but takes none of its own."""

    takes_steps = False

    def load(self, weights: Mapping[str, Callable[[], torch.Tensor]]) -> None:
        self._readers |= weights
        self._streamer.read_from(self._read)

    def first_weights(self, dtype: torch.dtype) -> dict[str, Callable[[], torch.Tensor]]:
        return {
            name: functools.partial(_as_dtype, read, self.model.get_parameter(name).dtype, dtype)
            for name, read in self._readers.items()
        }

    def take_gradients(self, scale: float) -> Mapping[str, torch.Tensor]:
        return self._streamer.take_gradients(scale)

    def train_step(
        self, batch: ModelInputs, inspect: Callable[[NamedTensors], None] | None = None
    ) -> tuple[float, float]:
        raise NotImplementedError("A reference that holds one block at a time has no room for an optimizer.")

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        return ((name, read().to(self.model.get_parameter(name).dtype)) for name, read in self._readers.items())

    def _build(self) -> Any:
        job = self._job
        model = self._spec.meta_model(job.weight_dtype)
        source = weights_of(self._spec, model, job.scratch)
        for name, buffer in list(model.named_buffers(remove_duplicate=False)):
            values = source.read(name).to(buffer.dtype, copy=True) if name in source else buffer
            setattr(*owner(model, name), values.to(self._device))
        self._readers: dict[str, Callable[[], torch.Tensor]] = {
            name: functools.partial(source.read, name) for name, _ in model.named_parameters()
        }
        self._streamer = Streamer(model, self._read, self._device, job.scratch / "streamed")
        return model

    def _read(self, name: str) -> torch.Tensor:
        values = self._readers[name]()
        return nudged(name, values.to(self._job.weight_dtype), self._jitter) if self._jitter else values

    @contextlib.contextmanager
    def _autocast(self) -> Iterator[None]:
        # Its cache would keep a 16-bit copy of every weight.
        dtype = self._job.autocast
        with torch.autocast(self._device.type, dtype, dtype is not None, cache_enabled=False), self._streamer.running():
            yield


def _as_dtype(read: Callable[[], torch.Tensor], own: torch.dtype, dtype: torch.dtype) -> torch.Tensor:
    return read().to(own).to(dtype)

"""The reference: the plain transformers model, the whole batch, its own loss and its own `generate`."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from parallelx.data.batch import ModelInputs, place
from parallelx.jobs.job import Job, NamedTensors
from parallelx.models.randomness import Randomness, set_training
from parallelx.models.whole import whole_model
from parallelx.planning.sketch import without_cache
from parallelx.training.loss_scale import INITIAL_LOSS_SCALE


class PlainRunner:
    def __init__(self, job: Job, device: torch.device) -> None:
        self._job, self._device = job, device
        self.model = whole_model(job.model, job.weight_dtype).to(device)
        self._randomness = Randomness(self.model)
        self._randomness.switch(on=False)
        self._options = without_cache(self.model)
        if job.trains:
            self._optimizer = torch.optim.AdamW(self.model.parameters(), **job.adamw, fused=True)  # type: ignore[arg-type]
            self._scaler = torch.amp.GradScaler(device.type, INITIAL_LOSS_SCALE, enabled=job.autocast == torch.float16)

    def own_rows(self, rows: int) -> slice:
        return slice(0, rows)

    def set_training(self, training: bool) -> None:
        set_training(self.model, training)

    def enable_dropout(self) -> None:
        self._randomness.switch(on=True)

    def forward(self, batch: ModelInputs, *, gather: bool) -> Any:
        with torch.no_grad(), self._autocast():
            return self.model(**self._place(batch), **self._options)

    def generate(self, batch: ModelInputs, **options: Any) -> Any:
        with self._autocast():
            return self.model.generate(**self._place(batch), **options)

    def train_step(
        self, batch: ModelInputs, inspect: Callable[[NamedTensors], None] | None = None
    ) -> tuple[float, float]:
        self._optimizer.zero_grad()
        with self._autocast():
            loss = self.model(**self._place(batch), **self._options).loss
        self._scaler.scale(loss).backward()
        self._scaler.unscale_(self._optimizer)
        if inspect:
            inspect((name, weight.grad) for name, weight in self.model.named_parameters() if weight.grad is not None)
        # In float64: on CPU a float32 norm of a large tensor is off by 1e-4, and would loosen the limits.
        gradients = [weight.grad for weight in self.model.parameters() if weight.grad is not None]
        norm = torch.stack([torch.linalg.vector_norm(gradient, dtype=torch.float64) for gradient in gradients]).norm()
        if clip := self._job.config.task.clip:
            torch.nn.utils.clip_grads_with_norm_(self.model.parameters(), clip, norm.to(self._job.weight_dtype))
        self._scaler.step(self._optimizer)
        self._scaler.update()
        return loss.item(), norm.item()

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        return self.model.named_parameters()

    def save(self, folder: Path, progress: dict[str, Any] | None = None) -> None:
        raise NotImplementedError("The reference is what a save is compared with; it saves nothing.")

    def resume(self, folder: Path) -> None:
        raise NotImplementedError("The reference trains without interruption; it resumes nothing.")

    def _place(self, batch: ModelInputs) -> ModelInputs:
        return place(batch, self._device, self._job.weight_dtype)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, self._job.autocast, enabled=self._job.autocast is not None)

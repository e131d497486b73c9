"""Training through a pipeline, on torch's schedules."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed import pipelining

from parallelx.data.batch import ModelInputs
from parallelx.errors import Unsupported
from parallelx.parallel.comm import serialize
from parallelx.parallel.deferred_weight_grads import DeferredWeightGrads
from parallelx.parallel.mesh import Mesh
from parallelx.parallel.pipeline.inference import PipelineInference
from parallelx.parallel.pipeline.stage import Transcript
from parallelx.parallel.pipeline.wire import fitting, pack, unpack
from parallelx.utils.trees import map_tensors

# A micro-batch, and what its loss is multiplied by.
Weighted = tuple[ModelInputs, float]


class Schedule:
    """torch's stages exchange tensors of fixed shapes. Ours pack a transcript into one vector, padded to the
    longest in the step, so micro-batches may differ in shape and a stage may send any number of tensors."""

    def __init__(
        self, model: nn.Module, pipeline: PipelineInference, mesh: Mesh, late: DeferredWeightGrads | None
    ) -> None:
        self._model, self._pipeline = model, pipeline
        self._group, self._layout, self._device = mesh.pipeline, mesh.layout, mesh.device
        self._late = late
        # For each shape of micro-batch, the description of the transcript after each stage.
        self._descriptions: dict[Hashable, dict[int, Any]] = {}
        self._built: tuple[Hashable, Any] | None = None
        self._microbatches: list[Weighted] = []
        self._wires: dict[int, tuple[int, torch.dtype]] = {}
        self._losses: list[torch.Tensor] = []
        self._dtype: torch.dtype | None = None

    def step(self, microbatches: list[Weighted], autocast: torch.dtype | None) -> torch.Tensor:
        """Forward and backward. Returns the sum of the weighted losses on the last stage, and zero elsewhere."""
        self._microbatches, self._dtype, self._losses = microbatches, autocast, []
        described = [self._describe(batch) for batch, _ in microbatches]
        self._wires = {stage: fitting([each[stage] for each in described]) for stage in described[0]}
        key = (len(microbatches), *self._wires.items())
        if self._built is None or self._built[0] != key:
            self._built = (key, self._build(len(microbatches)))
        numbers = torch.zeros(len(microbatches), device=self._group.wire)
        clock = self._group.clock
        with self._late.collecting() if self._late else contextlib.nullcontext():
            clock.seconds -= clock.now() * clock.running
            try:
                self._built[1].step(*[numbers] * (0 in self._pipeline.stages.own), target=numbers, return_outputs=False)
            except RuntimeError as error:
                # torch wraps whatever a stage raises.
                if isinstance(error.__cause__, Unsupported):
                    raise error.__cause__ from None
                raise
            clock.seconds += clock.now() * clock.running
        return sum(self._losses, torch.zeros((), device=self._device))

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, self._dtype, enabled=self._dtype is not None)

    def _describe(self, batch: ModelInputs) -> dict[int, Any]:
        """Learn the shapes at this rank's cuts, by one forward for each shape of input."""
        key = tuple((name, getattr(value, "shape", value)) for name, value in batch.items()), self._dtype
        if key not in self._descriptions:
            self._descriptions[key] = descriptions = {}

            def run(stage: int, received: Transcript) -> Any:
                if stage > 0:
                    descriptions[stage - 1] = serialize.describe(received)[0]
                if stage == self._pipeline.stages.last:
                    return None
                transcript = self._pipeline.run_stage(stage, received, batch)
                descriptions[stage] = serialize.describe(transcript)[0]
                return transcript

            devices = [self._device] * (self._device.type == "cuda")
            with torch.no_grad(), self._autocast(), torch.random.fork_rng(devices):
                self._pipeline.run_stages(run)
        return self._descriptions[key]

    def _build(self, count: int) -> Any:
        def example(cut: int) -> torch.Tensor:
            size, dtype = self._wires.get(cut, (1, torch.float32))
            return torch.empty(size, dtype=dtype, device=self._group.wire, requires_grad=cut >= 0)

        # torch's own split of the backward fails where a weight reaches several layers, as T5's position bias does.
        weights_part = self._late.catch_up if self._late and self._late.on_request else lambda: None
        stages = [
            _TimedStage(
                _StageModule(self._model, functools.partial(self._forward, stage), count),
                stage,
                self._layout.stages,
                self._group.wire,
                input_args=(example(stage - 1),),
                output_args=(example(stage),),
                group=self._group.process_group,
                dw_builder=lambda: weights_part,
            )
            for stage in self._pipeline.stages.own
        ]
        for stage in stages:
            stage.clock = self._group.clock
        kind: Any = {
            "gpipe": pipelining.ScheduleGPipe,
            "1f1b": pipelining.Schedule1F1B if count >= self._layout.stages else pipelining.ScheduleGPipe,
            "interleaved": pipelining.ScheduleInterleaved1F1B,
            "zbv": pipelining.ScheduleZBVZeroBubble,
        }[self._layout.schedule]
        return kind(
            stages if len(stages) > 1 else stages[0], count, loss_fn=lambda loss, _: loss.sum(), scale_grads=False
        )

    def _forward(self, stage: int, index: int, wire: torch.Tensor) -> torch.Tensor:
        batch, weight = self._microbatches[index]
        received = unpack(self._describe(batch)[stage - 1], wire.to(self._device)) if stage > 0 else {}
        with self._autocast():
            # Copies, since a model that writes into its labels would spoil what other micro-batches keep for backward.
            output = self._pipeline.run_stage(stage, received, map_tensors(torch.clone, batch))
        if stage != self._pipeline.stages.last:
            description, sent = serialize.describe(output)
            if serialize.sent_blanks(description) != serialize.sent_blanks(self._describe(batch)[stage]):
                raise RuntimeError("The shapes between stages depend on the inputs' values, not only on their shapes.")
            return pack(sent, *self._wires[stage]).to(self._group.wire)
        loss = output["loss"].float() * weight
        self._losses.append(loss.detach())
        return loss.view(1).to(self._group.wire).clone()


class _StageModule(nn.Module):
    """Every schedule runs a stage's micro-batches in order, so counting calls tells which one this is."""

    def __init__(self, model: nn.Module, forward: Callable[[int, torch.Tensor], torch.Tensor], count: int) -> None:
        super().__init__()
        self.model, self._forward, self._indices = model, forward, itertools.cycle(range(count))

    def forward(self, wire: torch.Tensor) -> torch.Tensor:
        return self._forward(next(self._indices), wire)


class _TimedStage(pipelining.PipelineStage):
    """What is left of a step without its stages' own work is time spent sending, receiving and waiting."""

    clock: Any

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        start = self.clock.now()
        yield
        self.clock.seconds -= (self.clock.now() - start) * self.clock.running

    def forward_one_chunk(self, *args: Any, **kwargs: Any) -> Any:
        with self._working():
            return super().forward_one_chunk(*args, **kwargs)

    def backward_one_chunk(self, *args: Any, **kwargs: Any) -> Any:
        with self._working():
            return super().backward_one_chunk(*args, **kwargs)

    def backward_weight_one_chunk(self, *args: Any, **kwargs: Any) -> Any:
        with self._working():
            return super().backward_weight_one_chunk(*args, **kwargs)

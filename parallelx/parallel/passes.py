"""Runs a batch's micro-batches through a split model, forward or forward and backward."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from parallelx.data.splitting import MicroBatch
from parallelx.models.structure import statistics_restored
from parallelx.parallel import data
from parallelx.parallel.comm import serialize
from parallelx.parallel.comm.recovery import commit
from parallelx.parallel.dropout import RandomStreams
from parallelx.parallel.mesh import Mesh
from parallelx.parallel.pipeline.inference import PipelineInference
from parallelx.parallel.pipeline.schedule import PipelineSchedule
from parallelx.parallel.placement import Placement
from parallelx.parallel.tensor.gradients import average_gradients
from parallelx.parallel.training.step import OnOutput
from parallelx.utils import progress


@dataclass
class SplitPasses:
    """The passes of one call of the model. See `training.step.PassRunner`."""

    module: nn.Module
    mesh: Mesh
    placement: Placement
    data_axis: data.DataAxis
    streams: RandomStreams
    pipeline: PipelineInference | None
    schedule: PipelineSchedule | None
    # These wrap a micro-batch's forward and loss, the counting of the experts' load, and all backward passes.
    forward_context: Callable[[], contextlib.AbstractContextManager]
    counting: Callable[[bool], contextlib.AbstractContextManager]
    overlapping: Callable[[], contextlib.AbstractContextManager]
    # How many micro-batches go through the pipeline in one run of its schedule.
    per_run: int = 1
    autocast: torch.dtype | None = None
    loss_scale: float = 1.0
    # Every data rank runs the same rows, and so draws the same masks.
    is_whole: bool = False

    def forward(self, microbatches: list[MicroBatch], keep: OnOutput, *, is_final: bool = True) -> list[Any]:
        """What `keep` gives for each of this data rank's micro-batches, on the last stage. The other stages get none.

        Unless it `is_final`, the micro-batches will run again.
        """
        kept = []
        with self.data_axis.running(self.autocast):
            for index, microbatch in enumerate(microbatches):
                with torch.no_grad(), self._running(index, counts=is_final and not microbatch.is_filler):
                    output = (
                        self.pipeline.forward(microbatch.batch) if self.pipeline else self.module(**microbatch.batch)
                    )
                    if output is not None:
                        kept.append(keep(index, output))
        return kept

    def infer(self, microbatches: list[MicroBatch], keep: OnOutput) -> tuple[list[Any], int]:
        with statistics_restored(self.module):
            kept = self.forward(microbatches, keep, is_final=False)
        return self.gather(kept), self.mesh.data.rank * len(microbatches)

    def gather(self, kept: list[Any]) -> list[Any]:
        """The lists of all data ranks' last stages, one after another, on every rank."""
        kept = self.pipeline.share(kept) if self.pipeline else kept
        return [item for each in serialize.all_gather(self.mesh.data, kept, self.mesh.device) for item in each]

    def train(self, microbatches: list[MicroBatch], loss: OnOutput) -> None:
        def scaled_loss(index: int, output: Any) -> torch.Tensor:
            # The data axis averages over its ranks, where these losses are to be summed.
            return loss(index, output) * (self.loss_scale * self.mesh.data.size)

        self.module.zero_grad()
        with self.data_axis.reducing(self.autocast), self.overlapping():
            for first in range(0, len(microbatches), self.per_run):
                if self.schedule:
                    self._run_schedule(self.schedule, microbatches, first, scaled_loss)
                else:
                    self._run_microbatch(microbatches, first, scaled_loss)
                progress.report()
        if self.schedule:
            commit(self.mesh.pipeline)
            self.placement.sum_tied_gradients()
        if self.mesh.tensor.size > 1 and self.mesh.world.size > self.mesh.tensor.size:
            average_gradients(self.placement.unsplit_parameters(), self.mesh.tensor)

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        return self.mesh.data.all_reduce(self.mesh.pipeline.all_reduce(values))

    def scale_gradients(self, factor: float) -> None:
        data.scale_gradients(self.module, factor)

    @contextlib.contextmanager
    def computing_loss(self) -> Iterator[None]:
        with self._autocasting(), self.streams.seeded(0, -1):
            yield

    def _run_microbatch(self, microbatches: list[MicroBatch], index: int, loss: OnOutput) -> None:
        with self._running(index, counts=not microbatches[index].is_filler):
            value = loss(index, self.module(**microbatches[index].batch))
        self.data_axis.backward(value, is_last=index == len(microbatches) - 1)

    def _run_schedule(
        self, schedule: PipelineSchedule, microbatches: list[MicroBatch], first: int, loss: OnOutput
    ) -> None:
        schedule.step(
            [microbatch.batch for microbatch in microbatches[first : first + self.per_run]],
            lambda index, output: loss(first + index, output),
            # The schedule learns its shapes from a forward without gradients.
            lambda index: self._running(
                first + index, counts=torch.is_grad_enabled() and not microbatches[first + index].is_filler
            ),
            self.data_axis.buckets if first + self.per_run >= len(microbatches) else None,
        )

    @contextlib.contextmanager
    def _running(self, index: int, *, counts: bool) -> Iterator[None]:
        stream = self.streams.seeded(0 if self.is_whole else self.mesh.data.rank, index)
        with self._autocasting(), stream, self.forward_context(), self.counting(counts):
            yield
        # Under the caller's autocast, weights that were cast without gradients would be kept for the next pass.
        torch.clear_autocast_cache()

    def _autocasting(self) -> contextlib.AbstractContextManager:
        """Without a dtype of its own, the call stays under the caller's autocast, if there is one."""
        return torch.autocast(self.mesh.device.type, self.autocast) if self.autocast else contextlib.nullcontext()

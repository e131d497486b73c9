"""Training through a pipeline, on torch's schedules."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed import pipelining

from parallelx.data.batch import Batch
from parallelx.data.media import is_multimodal
from parallelx.errors import Unsupported, UserError
from parallelx.models.structure import statistics_restored, transformers_model
from parallelx.parallel.comm import serialize
from parallelx.parallel.comm.alarm import alarm
from parallelx.parallel.comm.recovery import commit, deferring_failure
from parallelx.parallel.data.axis import autocast_dtype
from parallelx.parallel.data.buckets import GradientBuckets
from parallelx.parallel.matmul.deferred_weight_grads import DeferredWeightGrads
from parallelx.parallel.mesh import Mesh
from parallelx.parallel.padding_free.joiner import ROW_SIZES
from parallelx.parallel.padding_free.rows import joined_length
from parallelx.parallel.pipeline.inference import PipelineInference
from parallelx.parallel.pipeline.send_buffer import buffer_for, pack, unpack
from parallelx.parallel.pipeline.stage import Transcript
from parallelx.parallel.training.step import OnOutput
from parallelx.utils.trees import leaves, map_tensors

# Gives the autocast and the random stream of the micro-batch with that index.
ContextFor = Callable[[int], contextlib.AbstractContextManager]


class PipelineSchedule:
    """Runs a training step's micro-batches through a `torch.distributed.pipelining` schedule.

    torch's stages exchange tensors of fixed shapes. Ours pack a transcript (the module outputs that later stages need)
    into one vector, padded to at least the longest in the step, so micro-batches may differ in shape and a stage may
    send any number of tensors.

    A schedule cannot be interrupted. In a script, a stage that has failed sends zeros until the schedule has ended.
    """

    def __init__(
        self, model: nn.Module, pipeline: PipelineInference, mesh: Mesh, deferred: DeferredWeightGrads | None
    ) -> None:
        self._model, self._pipeline = model, pipeline
        self._group, self._layout, self._device = mesh.pipeline, mesh.layout, mesh.device
        self._deferred = deferred
        # For each shape of micro-batch, the description of the transcript after each stage.
        self._descriptions: dict[Hashable, dict[int, Any]] = {}
        # The last schedule's number of micro-batches, and that schedule.
        self._built: tuple[int, Any] | None = None
        self._buffers: dict[int, tuple[int, torch.dtype]] = {}
        self._is_multimodal = is_multimodal(transformers_model(model).config)
        self._sharding = mesh.data.host if mesh.layout.shards_weights or mesh.expert.size > 1 else None

    def step(
        self, microbatches: list[Batch], loss: OnOutput, running: ContextFor, buckets: GradientBuckets | None
    ) -> None:
        """Forward and backward. `loss` is called on the last stage, with each micro-batch's index and output.

        `buckets` are given with a training step's last micro-batches, to be averaged while their backward runs.
        """
        self._microbatches, self._loss, self._running, self._buckets = microbatches, loss, running, buckets
        self._described = described = [self._describe(index) for index in range(len(microbatches))]
        needed = {stage: buffer_for([each[stage] for each in described]) for stage in described[0]}
        # A new schedule starts with a handshake through all stages, and a rank knows only its own stages' shapes.
        is_unfit = self._group.host.all_reduce(torch.tensor([int(not self._fits(len(microbatches), needed))]))
        if self._built is None or is_unfit:
            self._buffers = needed
            self._built = (len(microbatches), self._build(len(microbatches)))
        # torch wants an input and a target to split into micro-batches. Our stages take theirs from `_microbatches`.
        placeholder = torch.zeros(len(microbatches), device=self._group.comm_device)
        inputs = [placeholder] if 0 in self._pipeline.stages.own else []
        clock = self._group.clock
        with self._deferred.collecting(buckets) if self._deferred else contextlib.nullcontext():
            commit(self._group)
            # The whole schedule counts as communication, less the stages' own work, which `_TimedStage` takes off.
            start = clock.now()
            with clock.mark("schedule"), _unwrapping(Unsupported, UserError):
                self._built[1].step(*inputs, target=placeholder, return_outputs=False)
            if clock.running:
                clock.seconds += clock.now() - start
            alarm.check()

    def forget(self) -> None:
        """Start over, after a failure that may have left the stages knowing different shapes."""
        self._descriptions, self._built = {}, None

    def _fits(self, count: int, needed: dict[int, tuple[int, torch.dtype]]) -> bool:
        """Whether the last schedule can run this step, with send buffers of which at most half is padding."""
        if self._built is None or self._built[0] != count:
            return False
        return all(
            dtype == self._buffers[stage][1] and size <= self._buffers[stage][0] <= 2 * size
            for stage, (size, dtype) in needed.items()
        )

    def _describe(self, index: int) -> dict[int, Any]:
        """Learn the shapes that this rank's stages send and receive, by one forward for each shape of input."""
        batch = self._microbatches[index]
        with self._running(index):
            dtype = autocast_dtype(self._device)
        key = repr([_batch_form(batch), dtype, self._model_form()])
        is_new = key not in self._descriptions
        if self._sharding:
            # A forward takes every rank that holds a shard of the weights, or some of the experts.
            is_new = bool(self._sharding.all_reduce(torch.tensor([float(is_new)])))
        if is_new:
            self._descriptions[key] = descriptions = {}

            def run(stage: int, received: Transcript) -> Any:
                if stage > 0:
                    descriptions[stage - 1] = serialize.describe(received)[0]
                if stage == self._pipeline.stages.last:
                    return None
                transcript = self._pipeline.run_stage(stage, received, map_tensors(torch.clone, batch))
                descriptions[stage] = serialize.describe(transcript)[0]
                return transcript

            with torch.no_grad(), statistics_restored(self._model), self._running(index):
                self._pipeline.run_stages(run)
        return self._descriptions[key]

    def _model_form(self) -> list[Any]:
        """What a user can change about the model that changes what its stages send."""
        model = transformers_model(self._model)
        outputs = [value for name, value in vars(model.config).items() if "output_" in name]
        return [model.training, outputs]

    def _build(self, count: int) -> Any:
        def example(cut: int) -> torch.Tensor:
            size, dtype = self._buffers.get(cut, (1, torch.float32))
            return torch.empty(size, dtype=dtype, device=self._group.comm_device, requires_grad=cut >= 0)

        # torch's own split of the backward fails where a weight reaches several layers, as T5's position bias does.
        def weights_part() -> None:
            with deferring_failure():
                if self._deferred and self._deferred.on_request and not alarm.is_raised:
                    self._deferred.flush()

        stages = [
            _TimedStage(
                _StageModule(functools.partial(self._forward, stage), count),
                stage,
                self._layout.stages,
                self._group.comm_device,
                input_args=(example(stage - 1),),
                output_args=(example(stage),),
                group=self._group.process_group,
                dw_builder=lambda: weights_part,
            )
            for stage in self._pipeline.stages.own
        ]
        for stage in stages:
            stage.clock, stage.backward_context = self._group.clock, self._backward_context
        kind: Any = {
            "gpipe": pipelining.ScheduleGPipe,
            "1f1b": pipelining.Schedule1F1B if count >= self._layout.stages else pipelining.ScheduleGPipe,
            "interleaved": pipelining.ScheduleInterleaved1F1B,
            "zbv": pipelining.ScheduleZBVZeroBubble,
        }[self._layout.schedule]
        own = stages if len(stages) > 1 else stages[0]
        return kind(own, count, loss_fn=lambda loss, _: loss.sum(), scale_grads=False)

    def _backward_context(self, stage: int, index: int) -> contextlib.AbstractContextManager:
        if self._buckets is None or index < len(self._microbatches) - 1:
            return contextlib.nullcontext()
        return self._buckets.last_backward(of_rank=stage == self._pipeline.stages.own[0])

    def _forward(self, stage: int, index: int, buffer: torch.Tensor) -> torch.Tensor:
        with deferring_failure():
            alarm.check()
            return self._compute(stage, index, buffer)
        size, dtype = (1, torch.float32) if stage == self._pipeline.stages.last else self._buffers[stage]
        return torch.zeros(size, dtype=dtype, device=self._group.comm_device, requires_grad=True)

    def _compute(self, stage: int, index: int, buffer: torch.Tensor) -> torch.Tensor:
        described = self._described[index]
        # Image towers and hidden states are outputs that a loss may leave unused.
        flagged = self._is_multimodal or self._pipeline.stages.sends_everything
        received = unpack(described[stage - 1], buffer.to(self._device), flagged=flagged) if stage > 0 else {}
        with self._running(index):
            # Copies, since a model that writes into its labels would spoil what other micro-batches keep for backward.
            output = self._pipeline.run_stage(stage, received, map_tensors(torch.clone, self._microbatches[index]))
            if stage == self._pipeline.stages.last:
                return _depending_on(buffer, self._loss(index, output).float().view(1).to(self._group.comm_device))
        description, sent = serialize.describe(output)
        if serialize.sent_specs(description) != serialize.sent_specs(described[stage]):
            raise Unsupported("The shapes between stages depend on the inputs' values; use another axis.")
        packed = pack(sent, *self._buffers[stage], self._device, flagged=flagged).to(self._group.comm_device)
        return _depending_on(buffer, packed) if stage > 0 and (flagged or not packed.grad_fn) else packed


@contextlib.contextmanager
def _unwrapping(*kinds: type[Exception]) -> Iterator[None]:
    """torch wraps whatever a stage raises in a RuntimeError. Raise exceptions of these kinds as they were."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error.__cause__, kinds):
            raise error.__cause__ from None
        raise


def _depending_on(buffer: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
    """`output`, with a gradient for `buffer` even if it does not depend on that: the stage before waits for one."""
    return output + buffer[:0].sum().to(output.dtype)


def _batch_form(batch: Batch) -> Any:
    """Rows that will be joined count only with their joined length, of which there are few."""
    if ROW_SIZES in batch:
        return joined_length(sum(size.tokens for size in batch[ROW_SIZES]))
    return [(name, _form(value)) for name, value in batch.items()]


def _form(value: Any) -> Any:
    """What of an input can change the shapes that stages send. Its `repr` is the same on every rank."""

    def of_leaf(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.shape, leaf.dtype
        return leaf if isinstance(leaf, int | float | str | torch.Size | torch.dtype) else type(leaf)

    # A list has an entry for each row, or is a setting such as the layers to output.
    if isinstance(value, list) and not all(type(item) is int for item in value):
        return len(value)
    return [of_leaf(leaf) for leaf in leaves(value)]


class _StageModule(nn.Module):
    """One stage as the module that torch's `PipelineStage` calls.

    Every schedule runs a stage's micro-batches in order, so counting calls tells which one this is.
    The model is no submodule of it: a new schedule clears the gradients of any FSDP module that it finds, and one is
    built in the middle of a step when the later micro-batches have another shape.
    """

    def __init__(self, forward: Callable[[int, torch.Tensor], torch.Tensor], count: int) -> None:
        super().__init__()
        self._forward, self._indices = forward, itertools.cycle(range(count))

    def forward(self, buffer: torch.Tensor) -> torch.Tensor:
        return self._forward(next(self._indices), buffer)


class _TimedStage(pipelining.PipelineStage):
    """A stage that takes its compute time off the clock, leaving the time spent sending, receiving and waiting."""

    clock: Any
    # Gives the context of a stage's backward of a micro-batch.
    backward_context: Callable[[int, int], contextlib.AbstractContextManager]

    @contextlib.contextmanager
    def _working(self, kind: str, microbatch: int) -> Iterator[None]:
        start = self.clock.now()
        with self.clock.mark(f"stage {kind} {self.stage_index} {microbatch}"):
            yield
        if self.clock.running:
            self.clock.seconds -= self.clock.now() - start

    def _get_init_p2p_neighbors_ops(self) -> list[Any]:
        """The handshakes with neighbouring stages, less those with this rank, which torch 2.11 sends under zbv."""
        return [op for op in super()._get_init_p2p_neighbors_ops() if op.group_peer != self.group_rank]

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        with self._working("forward", fwd_chunk_id):
            return super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)

    def backward_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        self._microbatch = bwd_chunk_id
        with self._working("backward", bwd_chunk_id):
            return super().backward_one_chunk(bwd_chunk_id, *args, **kwargs)

    def backward_maybe_with_nosync(self, backward_type: str, bwd_kwargs: dict, *args: Any, **kwargs: Any) -> Any:
        with deferring_failure():
            alarm.check()
            with self.backward_context(self.stage_index, self._microbatch), _unwrapping(Exception):
                return super().backward_maybe_with_nosync(backward_type, bwd_kwargs, *args, **kwargs)
        return tuple(map(torch.zeros_like, bwd_kwargs["input_values"])), None

    def backward_weight_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        with self._working("weights", bwd_chunk_id):
            return super().backward_weight_one_chunk(bwd_chunk_id, *args, **kwargs)

"""A model split over a mesh: the one object that jobs and users' scripts both drive."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, TypeVar, cast

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from parallelx.data.batch import Batch
from parallelx.data.splitting import DividedBatch, split_batch
from parallelx.models.activations import fuse_activations
from parallelx.models.calls import without_cache
from parallelx.models.structure import block_names, is_plain_linear, transformers_model
from parallelx.models.weights import WeightSource
from parallelx.parallel import data
from parallelx.parallel.chunked_loss import ChunkedLoss
from parallelx.parallel.context.blocks import DividedBlocks
from parallelx.parallel.dropout import RandomStreams, separate_dropout
from parallelx.parallel.expert import ExpertAxis
from parallelx.parallel.generation import Rows, generate_rows, wants_only_greedy_tokens
from parallelx.parallel.matmul.deferred_weight_grads import DeferredWeightGrads
from parallelx.parallel.matmul.kernels import SMALLEST_MATRIX
from parallelx.parallel.matmul.linear import use_our_linear
from parallelx.parallel.mesh import Mesh
from parallelx.parallel.padding_free.joiner import RowJoiner
from parallelx.parallel.passes import SplitPasses
from parallelx.parallel.pipeline.inference import PipelineInference
from parallelx.parallel.pipeline.schedule import PipelineSchedule
from parallelx.parallel.pipeline.stage import Stages
from parallelx.parallel.placement import Placement
from parallelx.parallel.tensor.collectives import Collectives
from parallelx.parallel.tensor.gradients import AveragingAfterBackward, sum_shared_gradients
from parallelx.parallel.tensor.hidden_shards import hide_shards
from parallelx.parallel.tensor.layers import split_layers
from parallelx.parallel.training.model_loss import ModelLoss
from parallelx.parallel.training.preference_loss import PreferenceLoss
from parallelx.parallel.training.step import LossFunction, TrainingStep
from parallelx.parallel.watching import watch
from parallelx.planning.plan import Plan
from parallelx.utils.hooks import Watched, forward_of
from parallelx.utils.scopes import temporarily
from parallelx.utils.trees import map_tensors

# What a batch is divided for: a training step, or a forward whose output has this rank's rows or all.
Purpose = Literal["step", "own rows", "all rows"]
F = TypeVar("F", bound=Callable)


def on_all_ranks(function: F) -> F:
    """Run a function that all ranks call, and whose first argument is a split model, in that model's `together`."""

    @functools.wraps(function)
    def call(model: "ParallelModel", *args: Any, **kwargs: Any) -> Any:
        with model.together():
            return function(model, *args, **kwargs)

    return cast(F, call)


class ParallelModel(nn.Module):
    """All ranks call each method together, with the same global batch; each takes its own rows of it.

    `module` is the transformers model, with its own module names and this rank's shard of the weights.
    """

    def __init__(
        self,
        module: Any,
        plan: Plan,
        mesh: Mesh,
        weights: WeightSource,
        *,
        activation_checkpointing: bool = False,
        for_decoding: bool = False,
        hides_shards: bool = True,
    ) -> None:
        super().__init__()
        self.module, self.plan, self.mesh = module, plan, mesh
        self.placement = Placement(module, plan, mesh)
        self.streams = RandomStreams(mesh.device)
        self.data_axis = data.DataAxis(module, mesh, plan.expert.stacks if plan.expert else ())
        self._training_step = TrainingStep(module, mesh.layout, mesh.device)
        # Whether `generate` gets whole logits even where it only picks the largest.
        self.gathers_logits = False
        self.stages: Stages | None = None
        self._pipeline = None
        # A job may keep so many consecutive rows together, and put DPO in the place of the model's own loss.
        self.rows_together = 1
        self.preference_loss: PreferenceLoss | None = None
        self.joiner = RowJoiner(module)
        self._chunked_loss = ChunkedLoss(module, plan.tensor, mesh)
        self._collectives = collectives = Collectives(mesh.tensor) if plan.tensor else None

        fuse_activations(module)
        # Each axis wraps what those before it have made.
        self._experts = ExpertAxis(module, plan.expert, mesh) if plan.expert else None
        for layer in filter(is_plain_linear, module.modules()):
            has_choice = mesh.matmul.chooses and layer.weight.numel() >= SMALLEST_MATRIX
            if has_choice:
                vars(layer)["matmul"] = mesh.matmul
            if has_choice or plan.pipeline:
                use_our_linear(layer)
        if plan.tensor and collectives:
            split_layers(module, plan.tensor, collectives)
            sum_shared_gradients(module, plan.tensor, mesh.tensor)
            if not self.divides_rows:
                AveragingAfterBackward(module, plan.tensor, mesh.tensor)
            if hides_shards:
                hide_shards(module, plan.tensor)
        self._chunked_loss.accept_head(collectives)
        self._blocks = None
        if plan.context or mesh.layout.sequence:
            self._blocks = DividedBlocks(module, plan.context, mesh.context, scatters=mesh.layout.sequence)
        if activation_checkpointing:
            for block in block_names(module):
                _recompute_in_backward(module.get_submodule(block))
        if plan.pipeline:
            self.stages = Stages(module, plan.pipeline, mesh.pipeline.rank, mesh.device, self.streams.start_stage)
            self._pipeline = PipelineInference(module, self.stages, mesh.pipeline, mesh.device)
        self._load(weights, for_decoding=for_decoding and not self.is_sharded)
        self.training = module.training

    def forward(self, *, gather: bool = False, **inputs: Any) -> Any | None:
        """The model's output for this rank's rows, on the last stage; None on other stages and without rows.

        With `gather`, every rank gets the output for all rows. Gradients are recorded only under a purely
        tensor-parallel layout; `step` works under all.
        """
        return self._forward(inputs, gather=gather)

    def batch_loss(self, batch: Mapping[str, Any]) -> torch.Tensor:
        """The model's own loss on every rank. No logits travel for it."""
        with self._without_logits():
            return self._forward(self._with_loss_inputs(batch), gather=True, only_loss=True)["loss"]

    def _with_loss_inputs(self, batch: Mapping[str, Any], microbatches: int = 1) -> Batch:
        numbered = self.preference_loss.numbered(batch) if self.preference_loss else batch
        given = self._batch({**numbered, **without_cache(self.module)})
        return self.joiner.prepared(
            given, batch, ranks=self.mesh.data.size, microbatches=microbatches, unit=self.rows_together
        )

    @contextlib.contextmanager
    def _without_logits(self) -> Iterator[None]:
        """Around the calls of which only the loss is wanted."""
        with contextlib.ExitStack() as hooks:
            # Each one's hook on the model's output runs before those of the ones above it.
            if self.joiner.is_enabled:
                hooks.enter_context(self.joiner.joining())
            hooks.enter_context(self._chunked_loss.in_place_of_logits(lambda: self.joiner.labels))
            if self.preference_loss:
                hooks.enter_context(self.preference_loss.in_place_of_own(self.module, lambda: self.joiner.rows))
            yield

    def _forward(self, inputs: dict[str, Any], *, gather: bool, only_loss: bool = False) -> Any:
        self.streams.advance()
        if not self.divides_rows:
            with self.streams.seeded(0, 0), self._forward_context():
                return self.module(**self._batch(inputs))
        purpose: Purpose = "all rows" if gather else "own rows"
        batch, own_loss = self._divide(self._batch(without_cache(self.module) | inputs), purpose)
        microbatches = batch.microbatches(self._microbatch_count(batch, default=self.mesh.pipeline.size))
        passes = self._passes(batch)
        if batch.is_whole:
            outputs = passes.forward(microbatches, lambda _, output: output)
            if gather and self._pipeline:
                return self._pipeline.share(next(iter(outputs), None))
            return outputs[0] if outputs and (gather or batch.has_rows) else None
        with own_loss.deferred():
            results = passes.forward(
                microbatches, lambda at, out: own_loss.result(microbatches[at], out, only_loss=only_loss)
            )
        results = [
            result for result, microbatch in zip(results, microbatches, strict=False) if not microbatch.is_filler
        ]
        if gather:
            results = passes.gather(results)
        with torch.no_grad():
            return own_loss.join(results) if results else None

    def generate(self, inputs: torch.Tensor | None = None, *, gather: bool = True, **arguments: Any) -> Any:
        """transformers' own `generate`. Every stage gets the result; with `gather`, for all data ranks' rows."""
        if inputs is not None:
            arguments[self.module.main_input_name] = inputs
        return self.generate_rows(arguments, gather=gather)

    def generate_rows(self, arguments: dict[str, Any], *, gather: bool, rows: Rows = "divided") -> Any:
        arguments = map_tensors(lambda value: value.to(self.mesh.device), arguments)
        with self.data_axis.root_unsharded(), self._counting(True), self._greedy_without_gather(arguments):
            return generate_rows(self.module, self.mesh, arguments, gather=gather, in_step=self.runs_in_step, rows=rows)

    def step(
        self,
        batch: Mapping[str, Any],
        loss_fn: LossFunction | None = None,
        *,
        accumulate: int = 1,
        autocast: torch.dtype | None = None,
        loss_scale: float = 1.0,
    ) -> torch.Tensor:
        """Clear the gradients, and run forward and backward in `accumulate` parts. Returns the loss on every rank.

        The loss is the model's own unless `loss_fn` is given. Afterwards each parameter's `grad` is `loss_scale`
        times its shard of the whole batch's gradient.
        """
        self.streams.advance()
        per_run = (self.mesh.layout.microbatches or 4 * self.mesh.pipeline.size) if self._pipeline else 1
        given = self._with_loss_inputs(batch, accumulate * per_run)
        if self.mesh.data.size * self.mesh.pipeline.size * accumulate > 1:
            divided, own_loss = self._divide(given, "step")
        else:
            divided = split_batch(given, rank=0, ranks=1)
            own_loss = ModelLoss(self.module, given)
        accumulate = min(accumulate, divided.most_microbatches)
        count = self._microbatch_count(divided, default=per_run, parts=accumulate)
        passes = self._passes(divided, per_run=count, autocast=autocast, loss_scale=loss_scale)
        with torch.enable_grad(), self._without_logits() if loss_fn is None else contextlib.nullcontext():
            return self._training_step(passes, divided, accumulate * count, own_loss, loss_fn)

    @property
    def joined_last_batch(self) -> bool:
        """Whether the last `step` ran all data ranks' rows as one batch."""
        return self._training_step.was_joined

    @on_all_ranks
    def clip_grad_norm_(self, max_norm: float | None, *, loss_scale: float = 1.0) -> torch.Tensor:
        """Undo `loss_scale` and clip by the whole model's norm, which is returned as it was before clipping."""
        self.begin("clip_grad_norm_", max_norm, loss_scale)
        norm = self.placement.gradient_norm() / loss_scale
        if max_norm or loss_scale != 1:
            factor = (max_norm / (norm + 1e-6)).clamp(max=1.0) if max_norm else 1.0
            data.scale_gradients(self.module, factor / loss_scale)
        if loss_scale != 1:
            for parameter in self._training_step.loss_parameters:
                if parameter.grad is not None:
                    parameter.grad = parameter.grad / loss_scale
        return norm

    def whole_parameters(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Each parameter as the unsplit model has it, one at a time."""
        return self._whole("whole_parameters", lambda _, parameter: parameter)

    def whole_gradients(self) -> Iterator[tuple[str, torch.Tensor]]:
        return self._whole("whole_gradients", lambda _, parameter: parameter.grad)

    def _whole(self, call: str, select: Callable) -> Iterator[tuple[str, torch.Tensor]]:
        self.begin(call)
        return self.placement.whole(select)

    @on_all_ranks
    def expert_load(self) -> dict[str, list[int]]:
        """Under the expert axis, how many tokens each expert of each layer has had so far, padding included."""
        self.begin("expert_load")
        return self._experts.load() if self._experts else {}

    def seed_dropout(self, seed: int) -> None:
        """Seed the model's dropout. Ranks draw the same masks where they compute the same values, and only there."""
        if self.plan.tensor and self.streams.seed is None:
            separate_dropout(self.module, self.plan.tensor, self.mesh.tensor.rank, self.mesh.device)
        self.streams.seed = seed

    def computes(self, module: str) -> bool:
        """Whether the named module runs on this rank, and is not a stand-in for another stage's."""
        return self.stages is None or self.stages.computes(module)

    def watch(self, module: str, output: torch.Tensor) -> Watched:
        """The named module's output, made whole for the verdict."""
        return self.joiner.as_padded(watch(self.module, self.plan, self.mesh, module, output), output)

    def begin(self, *call: Any) -> None:
        """Called first by whatever all ranks do together. A job's ranks run the same code, and need no check."""

    def together(self) -> contextlib.AbstractContextManager:
        """Wraps whatever all ranks do together. A job needs nothing here: an error on one rank ends them all."""
        return contextlib.nullcontext()

    @property
    def is_sharded(self) -> bool:
        return self.data_axis.is_sharded

    @property
    def is_partial(self) -> bool:
        """Whether a rank holds or computes only a part of the model, and so cannot run it as a plain one."""
        return bool(self.plan.divides_weights or self.plan.context or self.is_sharded)

    @property
    def divides_rows(self) -> bool:
        """Whether a batch runs in micro-batches, whose gradients only `step` can put together."""
        return self.mesh.world.size > self.mesh.tensor.size

    @property
    def runs_in_step(self) -> bool:
        """Whether the data ranks need each other in every block."""
        return self.is_sharded or self.plan.expert is not None

    @contextlib.contextmanager
    def _forward_context(self) -> Iterator[None]:
        """Around a forward and its loss: the blocks get parts of the sequence, and no weight gradient is queued."""
        with self._blocks.dividing() if self._blocks else contextlib.nullcontext(), self._deferred.paused():
            yield

    def _greedy_without_gather(self, arguments: dict[str, Any]) -> contextlib.AbstractContextManager:
        may_skip_gather = not (self.gathers_logits or self._pipeline)
        if self._collectives is None or not (may_skip_gather and wants_only_greedy_tokens(self.module, arguments)):
            return contextlib.nullcontext()
        return temporarily(self._collectives, greedy_head=transformers_model(self.module).get_output_embeddings())

    @contextlib.contextmanager
    def _overlapping(self) -> Iterator[None]:
        """Around a step's backward passes: weight gradients are computed during the tensor ranks' all-reduces."""
        if self._collectives is None or self._pipeline or self.is_sharded or self.mesh.layout.sequence:
            yield
            return
        flush = functools.partial(self._deferred.flush, least_rows=0)
        with self._deferred.collecting(self.data_axis.buckets), temporarily(self._collectives, overlapped_work=flush):
            yield

    @functools.cached_property
    def _deferred(self) -> DeferredWeightGrads:
        on_request = self._pipeline is None or self.mesh.layout.schedule == "zbv"
        return DeferredWeightGrads(self.module, on_request=on_request, matmul=self.mesh.matmul)

    def _counting(self, counts: bool) -> contextlib.AbstractContextManager:
        return temporarily(self._experts, counts=counts) if self._experts else contextlib.nullcontext()

    def _batch(self, inputs: Mapping[str, Any]) -> Batch:
        return Batch(inputs, transformers_model(self.module).config).to(self.mesh.device)

    def _divide(self, batch: Batch, purpose: Purpose) -> tuple[DividedBatch, ModelLoss]:
        """This rank's part of the batch, and how to put the model's loss together again.

        A job's batches have no label on a first token, and its verdict shows any loss that is not a mean over labels.
        """
        divided = split_batch(batch, rank=self.mesh.data.rank, ranks=self.mesh.data.size, unit=self.rows_together)
        return divided, ModelLoss(self.module, batch, "rows" if self.preference_loss else "labels")

    def _load(self, weights: WeightSource, *, for_decoding: bool) -> None:
        """Read the weights unit by unit. Each is sharded while empty, so that an FSDP rank reads only its own rows."""
        self.placement.load_buffers(weights)
        for unit, members in self.data_axis.units().items():
            names = self.placement.pack(members, weights)
            self.placement.allocate(names, for_decoding=for_decoding)
            if not unit or any(name in self.placement.held for name in names):
                self.data_axis.shard(unit)
            self.placement.fill(names, weights)

    def _microbatch_count(self, batch: DividedBatch, *, default: int, parts: int = 1) -> int:
        """The micro-batches in one run of the schedule: the same on every rank, and no more than there are rows."""
        layout = self.mesh.layout
        if not self._pipeline:
            return 1
        count = min(layout.microbatches or default, -(-batch.most_microbatches // parts))
        rounds = max(1, count // layout.pipeline) if layout.schedule == "interleaved" else 1
        return count if count % rounds == 0 else count - count % layout.pipeline

    def _passes(self, batch: DividedBatch, **settings: Any) -> SplitPasses:
        parts = (self.module, self.mesh, self.placement, self.data_axis, self.streams, self._pipeline, self._schedule)
        return SplitPasses(
            *parts, self._forward_context, self._counting, self._overlapping, is_whole=batch.is_whole, **settings
        )

    @functools.cached_property
    def _schedule(self) -> PipelineSchedule | None:
        if self._pipeline is None:
            return None
        # FSDP reduces a block's gradients as soon as its backward ends, so they cannot wait.
        return PipelineSchedule(self.module, self._pipeline, self.mesh, None if self.is_sharded else self._deferred)


def _recompute_in_backward(block: nn.Module) -> None:
    forward = forward_of(block)

    @functools.wraps(forward)
    def recomputing(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)

    block.forward = recomputing

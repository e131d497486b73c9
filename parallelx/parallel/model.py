"""A model split over a mesh: the one object that jobs and users' scripts both drive."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import checkpoint

from parallelx.data import outputs, splitting
from parallelx.data.batch import ModelInputs
from parallelx.errors import UserError
from parallelx.models.randomness import Randomness
from parallelx.models.structure import ancestors, block_names, output_dim
from parallelx.models.weights import Weights
from parallelx.parallel import data_parallel
from parallelx.parallel.comm import serialize
from parallelx.parallel.deferred_weight_grads import DeferredWeightGrads, use_deferrable_linear
from parallelx.parallel.dropout import OwnRandomness, separate_dropout
from parallelx.parallel.generation import generate_rows
from parallelx.parallel.mesh import Mesh
from parallelx.parallel.pipeline.inference import PipelineInference
from parallelx.parallel.pipeline.schedule import Schedule
from parallelx.parallel.pipeline.stage import Stages
from parallelx.parallel.pipeline.state import carries_state
from parallelx.parallel.placement import Placement
from parallelx.parallel.tensor.collectives import Collectives
from parallelx.parallel.tensor.gradients import sum_shared_gradients
from parallelx.parallel.tensor.layers import split_layers
from parallelx.planning.plan import Plan
from parallelx.planning.sketch import without_cache
from parallelx.utils import progress
from parallelx.utils.trees import map_tensors


class ParallelModel(nn.Module):
    """All ranks call each method together, with the same global batch; each takes its own rows of it.

    `module` is the transformers model, with its own module names and this rank's share of the weights.
    """

    def __init__(
        self,
        module: Any,
        plan: Plan,
        mesh: Mesh,
        weights: Weights,
        *,
        activation_checkpointing: bool = False,
        for_decoding: bool = False,
    ) -> None:
        super().__init__()
        self.module, self.plan, self.mesh = module, plan, mesh
        self.placement = Placement(module, plan, mesh)
        # A job's batches have no label on a first token, so for them this makes no difference.
        self._shifts_labels = False
        self._without_cache = without_cache(module)
        self._is_sharded = mesh.data.size > 1 and mesh.layout.zero >= 2
        self._pipeline = None
        self._randomness: contextlib.AbstractContextManager = contextlib.nullcontext()

        blocks = block_names(module)
        for layer in module.modules() if plan.pipeline else ():
            if output_dim(layer) is not None:
                use_deferrable_linear(layer)
        if plan.tensor:
            split_layers(module, plan.tensor, Collectives(mesh.tensor))
            sum_shared_gradients(module, plan.tensor, mesh.tensor)
        if activation_checkpointing:
            for block in blocks:
                _recompute_in_backward(module.get_submodule(block))
        if plan.pipeline:
            stages = Stages(module, plan.pipeline, mesh.pipeline.rank, mesh.device)
            self._pipeline = PipelineInference(module, stages, mesh.pipeline, mesh.device)
        self._load(blocks, weights, for_decoding=for_decoding and not self._is_sharded)
        self.train(module.training)

    def forward(self, *, gather: bool = False, **inputs: Any) -> Any | None:
        """The model's output for this rank's rows, on the last stage; None on other stages and without rows.

        With `gather`, every rank gets the output for all rows. Gradients are recorded only under a purely
        tensor-parallel layout; `step` works under all.
        """
        inputs = map_tensors(lambda value: value.to(self.mesh.device), inputs)
        batch = {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor) and value.ndim}
        options = self._without_cache | {name: value for name, value in inputs.items() if name not in batch}
        if self.mesh.data.size == self.mesh.pipeline.size == 1:
            with self._randomness:
                return self.module(**batch, **options)
        parts = []
        with torch.no_grad(), self._randomness:
            count = 1 if carries_state(options) else self._microbatches(batch, default=self.mesh.pipeline.size)
            for piece in self._deal(batch, count):
                given = piece.batch | options
                output = self._pipeline.forward(given) if self._pipeline else self.module(**given)
                if output is not None and not piece.is_filler:
                    targets = splitting.target_count(piece.batch, shifted=self._shifts_labels)
                    parts.append(outputs.Rows(output=output, targets=targets))
        self._reshard()
        joined = outputs.join(parts)
        if gather:
            own = self._pipeline.share(joined) if self._pipeline else joined
            joined = outputs.join(serialize.all_gather(self.mesh.data, own, self.mesh.device))
        return joined and joined["output"]

    def generate(self, inputs: torch.Tensor | None = None, *, gather: bool = True, **arguments: Any) -> Any:
        """transformers' own `generate`. Every stage gets the result; with `gather`, for all data ranks' rows."""
        if inputs is not None:
            arguments[self.module.main_input_name] = inputs
        arguments = map_tensors(lambda value: value.to(self.mesh.device), arguments)
        if self._is_sharded:
            data_parallel.open_root(self.module)
        try:
            return generate_rows(self.module, self.mesh, arguments, gather=gather, in_step=self._is_sharded)
        finally:
            self._reshard()

    def step(
        self, batch: ModelInputs, *, accumulate: int = 1, autocast: torch.dtype | None = None, loss_scale: float = 1.0
    ) -> torch.Tensor:
        """Forward and backward on the model's own loss, in `accumulate` parts. Returns that loss on every rank.

        Afterwards each parameter's `grad` is `loss_scale` times its share of the whole batch's gradient.
        """
        mesh = self.mesh
        self.module.zero_grad()
        batch = {name: value.to(mesh.device) for name, value in batch.items()}
        accumulate = min(accumulate, splitting.most_rows(batch, mesh.data.size))
        count = self._microbatches(batch, default=4 * mesh.pipeline.size, parts=accumulate)
        # DDP and FSDP average over data ranks, where these weights need a sum.
        scale = loss_scale * mesh.data.size
        weighted = [
            (piece | self._without_cache, weight * scale)
            for piece, weight in splitting.loss_weights(
                batch, self._deal(batch, accumulate * count), shifted=self._shifts_labels
            )
        ]
        loss = torch.zeros((), device=mesh.device)
        for part in range(accumulate):
            microbatches = weighted[part * count : (part + 1) * count]
            with self._randomness:
                if self._pipeline:
                    loss += self._schedule.step(microbatches, autocast)
                else:
                    loss += self._backward(*microbatches[0], autocast, is_last=part == accumulate - 1)
            progress.report()
        if self._pipeline:
            self._reshard()
            if mesh.data.size > 1 and not self._is_sharded:
                data_parallel.average_gradients(self.module.parameters(), mesh.data)
            self.placement.sum_tied_gradients()
        return mesh.data.all_reduce(mesh.pipeline.all_reduce(loss.view(1))).view(()) / scale

    def clip_grad_norm_(self, max_norm: float | None, *, loss_scale: float = 1.0) -> torch.Tensor:
        """Undo `loss_scale` and clip by the whole model's norm, which is returned as it was before clipping."""
        norm = self.placement.gradient_norm() / loss_scale
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0) if max_norm else torch.ones_like(norm)
        gradients = [
            data_parallel.local(parameter.grad) for parameter in self.module.parameters() if parameter.grad is not None
        ]
        if gradients and (max_norm or loss_scale != 1):
            torch._foreach_mul_(
                gradients, (factor / loss_scale).to(torch.promote_types(gradients[0].dtype, torch.float32))
            )
        return norm

    def whole_parameters(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Each parameter as the unsplit model has it, one at a time."""
        return self.placement.whole(lambda _, parameter: parameter)

    def whole_gradients(self) -> Iterator[tuple[str, torch.Tensor]]:
        return self.placement.whole(lambda _, parameter: parameter.grad)

    def seed_dropout(self, seed: int) -> None:
        """Tensor ranks draw the same masks, except inside a split; data ranks and stages draw their own."""
        mesh = self.mesh
        randomness = Randomness(self.module)
        if self._pipeline and randomness.skips_layers:
            raise UserError(
                "LayerDrop skips layers at random, which stages cannot agree on. Set it to 0 in the config."
            )
        self._randomness = OwnRandomness(seed + mesh.pipeline.rank * mesh.data.size + mesh.data.rank, mesh.device)
        if self.plan.tensor and randomness:
            separate_dropout(self.module, self.plan.tensor, mesh.tensor.rank, mesh.device)

    def _load(self, blocks: list[str], weights: Weights, *, for_decoding: bool) -> None:
        """Block by block, so that under FSDP a rank never holds more than one block whole."""
        members: dict[str, list[str]] = {name: [] for name in [*blocks, ""]}
        for name, place in self.placement.places.items():
            homes = {next((module for module in ancestors(alias) if module in members), "") for alias in place.names}
            members[homes.pop() if len(homes) == 1 else ""].append(name)
        shared = {alias for name in members[""] for alias in self.placement.places[name].names}
        self.placement.load_buffers(weights)
        for home, names in members.items():
            self.placement.load(names, weights, for_decoding=for_decoding)
            # A block that shares a weight with another part of the model is sharded with the rest.
            is_own = shared.isdisjoint(name for name, _ in self.module.get_submodule(home).named_parameters(home))
            if self._is_sharded and (not home or (is_own and any(name in self.placement.held for name in names))):
                data_parallel.shard(self.module.get_submodule(home), self.mesh)

    def _deal(self, batch: ModelInputs, pieces: int) -> list[splitting.Piece]:
        return splitting.split_batch(batch, rank=self.mesh.data.rank, ranks=self.mesh.data.size, pieces=pieces)

    def _microbatches(self, batch: ModelInputs, *, default: int, parts: int = 1) -> int:
        """The same on every rank, and no more than there are rows unless the schedule insists."""
        layout = self.mesh.layout
        if not self._pipeline:
            return 1
        count = min(layout.microbatches or default, splitting.most_rows(batch, layout.data * parts))
        rounds = max(1, count // layout.pipeline) if layout.schedule == "interleaved" else 1
        return count if count % rounds == 0 else count - count % layout.pipeline

    def _backward(self, batch: ModelInputs, weight: float, dtype: torch.dtype | None, *, is_last: bool) -> torch.Tensor:
        replicated = self._replicated
        with replicated.no_sync() if replicated and not is_last else contextlib.nullcontext():
            with torch.autocast(self.mesh.device.type, dtype, enabled=dtype is not None):
                loss = (replicated or self.module)(**batch)["loss"].float() * weight
            loss.backward()
        return loss.detach()

    @functools.cached_property
    def _replicated(self) -> Any | None:
        return (
            data_parallel.replicate(self.module, self.mesh)
            if self.mesh.data.size > 1 and not self._is_sharded
            else None
        )

    @functools.cached_property
    def _schedule(self) -> Schedule:
        assert self._pipeline is not None
        # FSDP reduces a block's gradients as soon as its backward ends, so they cannot wait.
        late = (
            None
            if self._is_sharded
            else DeferredWeightGrads(self.module, on_request=self.mesh.layout.schedule == "zbv")
        )
        return Schedule(self.module, self._pipeline, self.mesh, late)

    def _reshard(self) -> None:
        """FSDP leaves weights whole after a forward that no backward follows."""
        for module in self.module.modules() if self._is_sharded else ():
            if isinstance(module, FSDPModule):
                module.reshard()


def _recompute_in_backward(block: nn.Module) -> None:
    forward = block.forward

    @functools.wraps(forward)
    def recomputing(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)

    block.forward = recomputing

"""What a split model asks of the data axis, whether its weights are replicated or sharded."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import torch

from parallelx.data.media import is_multimodal
from parallelx.models.structure import aliases, ancestors, block_names, transformers_model
from parallelx.parallel.data.buckets import GradientBuckets
from parallelx.parallel.data.fsdp import ShardedWeights
from parallelx.parallel.mesh import Mesh


class DataAxis:
    """Averages a model's gradients over the data and context ranks, among which ZeRO 2 and 3 shard its weights.

    A parameter that no rank's rows used is left without a gradient, as on one device, so that it is not decayed.
    """

    def __init__(self, model: Any, mesh: Mesh, experts: Collection[str]) -> None:
        """`experts` are the modules that the expert axis has spread."""
        self._model, self._device, self._experts = model, mesh.device, experts
        self._is_multimodal = is_multimodal(transformers_model(model).config)
        self.is_sharded = mesh.layout.shards_weights
        self._sharded = ShardedWeights(model, mesh, experts) if self.is_sharded else None
        self.buckets = self._expert_buckets = None

        def is_expert(parameter: str) -> bool:
            return parameter.rpartition(".")[0] in experts

        # Ranks may complete a bucket at different times. One that waited for it could not join the backward's own
        # collectives, which the context and expert axes have among these same ranks.
        overlaps = mesh.context.size == mesh.expert.size == 1
        if mesh.copies.group.size > 1 and not self.is_sharded:
            group = mesh.copies.group
            self.buckets = GradientBuckets(model, group, lambda name: not is_expert(name), overlaps=overlaps)
        if experts and mesh.expert_copies.group.size > 1 and not mesh.expert_copies.fsdp_mesh:
            self._expert_buckets = GradientBuckets(model, mesh.expert_copies.group, is_expert, overlaps=False)

    def units(self) -> dict[str, list[str]]:
        """The modules that FSDP gathers at once, each with its parameters' names. The last is the rest of the model."""
        blocks = block_names(self._model)
        if self._is_multimodal:
            # All ranks must gather the same units, and a tower does not run on a rank whose rows have no image.
            text = set(transformers_model(self._model).get_decoder().modules())
            blocks = [block for block in blocks if self._model.get_submodule(block) in text]
        tied, known = aliases(self._model), set(blocks)
        homes = {
            name: {next((module for module in ancestors(alias) if module in known), "") for alias in names}
            for name, names in tied.items()
        }
        # A block that shares a weight with another part of the model goes with the rest.
        shared = {home for each in homes.values() if len(each) > 1 for home in each}
        units: dict[str, list[str]] = {name: [] for name in [*blocks, ""] if name not in shared or not name}
        for name, (home, *_) in homes.items():
            units[home if home in units else ""].append(name)
        return units

    def shard(self, unit: str) -> None:
        """Shard the unit's parameters, if the layout shards any."""
        if self._sharded:
            self._sharded.shard(unit)
        if (self._sharded or self._experts) and self._is_multimodal and not unit:
            transformers_model(self._model).get_input_embeddings().register_forward_hook(_start_graph)

    def running(self, autocast: torch.dtype | None = None) -> contextlib.AbstractContextManager:
        """Wraps passes of the model that run under `autocast`, or else under the caller's, if there is one."""
        autocast = autocast or autocast_dtype(self._device)
        return self._sharded.gathering_for(autocast) if self._sharded else contextlib.nullcontext()

    @contextlib.contextmanager
    def root_unsharded(self) -> Iterator[None]:
        """Gather the root unit first: `generate` calls an encoder directly, past the hook that would do so."""
        with self.running():
            if self._sharded:
                self._model.unshard()
            yield

    def reshard(self) -> None:
        if self._sharded:
            self._sharded.reshard()

    def abandon(self) -> None:
        """Forget a pass that an exception has ended."""
        if self._sharded:
            self._sharded.abandon()

    @contextlib.contextmanager
    def reducing(self, autocast: torch.dtype | None) -> Iterator[None]:
        """Wraps all passes of a step. When it ends, every gradient is averaged."""
        with contextlib.ExitStack() as stack:
            reducers: list[Any] = [self._expert_buckets, self.buckets, self._sharded]
            for reducer in filter(None, reducers):
                stack.enter_context(reducer.reducing())
            with self.running(autocast):
                yield

    def backward(self, loss: torch.Tensor, *, is_last: bool) -> None:
        # Rows without images reach no parameter if only the vision side trains.
        if loss.requires_grad or not self._is_multimodal:
            with self.buckets.last_backward() if self.buckets and is_last else contextlib.nullcontext():
                loss.backward()


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The dtype of the autocast that is on for the device, if one is."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def _start_graph(_: torch.nn.Module, __: Any, output: torch.Tensor) -> torch.Tensor:
    """Make every rank go backward through every block, also where only another rank's images need that."""
    is_needed = torch.is_grad_enabled() and not output.requires_grad
    return output + output.new_zeros((), requires_grad=True) if is_needed else output

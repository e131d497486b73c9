"""The parameters that each pipeline rank holds."""

from dataclasses import dataclass

import torch
from torch import nn

from parallelx.estimating.division import widest_share
from parallelx.models.mixed_precision import cast_by_autocast
from parallelx.models.structure import aliases, ancestors, block_names
from parallelx.planning.plan import Plan


@dataclass(frozen=True)
class Held:
    """One parameter on a pipeline rank, with its size in bytes."""

    name: str
    # After the tensor and expert splits, and before the data axis shards it.
    nbytes: float
    # The same in the dtype that FSDP gathers it in.
    gathered_bytes: float
    # What drawing it at random takes beside it: whole rows, in float32.
    source_bytes: float
    # FSDP gathers a block at a time. "" is everything else, which stays gathered throughout a step.
    block: str
    is_tied_across_stages: bool
    is_trained: bool = True
    # Over how many of the data and context ranks the expert axis has spread it.
    spread: int = 1


class Parameters:
    """The sizes, tied names and blocks of a model's parameters, read once for all layouts."""

    def __init__(self, meta_model: nn.Module, autocast: torch.dtype | None) -> None:
        self.blocks = block_names(meta_model)
        blocks, parameters = set(self.blocks), dict(meta_model.named_parameters())
        self._aliases = aliases(meta_model)
        self._frozen = {name for name, value in parameters.items() if not value.requires_grad}
        self._sizes = {name: (value.numel(), value.itemsize) for name, value in parameters.items()}
        self._homes = {name: next((a for a in ancestors(name) if a in blocks), "") for name in parameters}
        self._narrow = dict.fromkeys(cast_by_autocast(meta_model), autocast.itemsize) if autocast else {}
        self.buffer_bytes = sum(buffer.nbytes for buffer in meta_model.buffers())

    def by_pipeline_rank(self, plan: Plan, ranks: int) -> list[list[Held]]:
        cuts = plan.tensor.cuts() if plan.tensor else {}
        owners = plan.pipeline.owners() if plan.pipeline else {}
        held: list[list[Held]] = [[] for _ in range(ranks)]
        for name, names in self._aliases.items():
            cut = next((cuts[alias] for alias in names if alias in cuts), None)
            count, itemsize = self._sizes[name]
            experts = plan.expert.cut(name) if plan.expert else None
            holders = owners.get(name, [0])
            share = widest_share(cut) * widest_share(experts)
            parameter = Held(
                name,
                nbytes=count * share * itemsize,
                gathered_bytes=count * share * self._narrow.get(name, itemsize),
                source_bytes=4 * count * (widest_share(cut) if cut and cut.dim == 0 else 1),
                block=self._homes[name],
                is_tied_across_stages=len(holders) > 1,
                is_trained=name not in self._frozen,
                spread=len(experts.ranges) if experts else 1,
            )
            for rank in holders:
                held[rank].append(parameter)
        return held

"""Inference through a pipeline: each call of the model, or of its encoder, passes from stage to stage."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import Cache

from parallelx.models.structure import transformers_model
from parallelx.parallel.comm import serialize
from parallelx.parallel.comm.group import Group
from parallelx.parallel.pipeline.cache import StageCache
from parallelx.parallel.pipeline.stage import Stages, Transcript, find_cache
from parallelx.utils.trees import map_leaves


class PipelineInference:
    """Takes over the model's `forward`. Every rank calls it with the same inputs, so `generate` runs unchanged."""

    def __init__(self, model: nn.Module, stages: Stages, group: Group, device: torch.device) -> None:
        self.stages, self._group, self._device = stages, group, device
        self.last_rank = stages.plan.stages[-1].rank
        self._model = model
        self._broadcasts = True
        self._only: tuple[int, Transcript] | None = None
        # PEFT's `generate` goes straight to the transformers model inside it.
        entries = {model: "", transformers_model(model): ""}
        entries |= {model.get_submodule(name): name for name in filter(None, [stages.plan.encoder])}
        for module, entry in entries.items():
            module.forward = functools.update_wrapper(
                functools.partial(self._enter, entry, module.forward), module.forward
            )

    def forward(self, inputs: dict[str, Any]) -> Any | None:
        """The output on the last stage, None on the others, which are then free to start on the next inputs."""
        self._broadcasts = False
        try:
            return self._model(**inputs)
        finally:
            self._broadcasts = True

    def run_stage(self, stage: int, received: Transcript, inputs: dict[str, Any]) -> Any:
        """One stage with no sending. It goes through the model's `__call__`, so that FSDP's hooks see it."""
        self._only = (stage, received)
        try:
            return self._model(**inputs)
        finally:
            self._only = None

    def run_stages(self, run: Callable[[int, Transcript], Any]) -> Any | None:
        """Call `run` for each of this rank's stages in turn, with what the stage before returned."""
        ranks = [stage.rank for stage in self.stages.plan.stages]
        carried: Any = {}
        for stage in self.stages.own:
            if stage > 0 and ranks[stage - 1] != self._group.rank:
                carried = serialize.receive(self._group, ranks[stage - 1], self._device)
            carried = run(stage, carried)
            if stage == self.stages.last:
                return carried
            if ranks[stage + 1] != self._group.rank:
                serialize.send(self._group, carried, ranks[stage + 1])
        return None

    def share(self, output: Any, cache: Cache | None = None) -> Any:
        """The last stage's output on every rank, with that rank's own cache in it."""
        output = serialize.broadcast(self._group, output, self.last_rank, self._device)
        return map_leaves(lambda leaf: cache if isinstance(leaf, serialize.Local | Cache) else leaf, output)

    def _enter(self, entry: str, forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
        if self.stages.running:
            with self.stages.inside(entry):
                return forward(*args, **kwargs)
        if self._only:
            return self.stages.run(*self._only, lambda: forward(*args, **kwargs))
        cache = find_cache(kwargs)
        caches = {} if cache is None else StageCache.of(cache, self.stages.own)

        def run(stage: int, received: Transcript) -> Any:
            own = {name: caches[stage].cache for name, value in kwargs.items() if isinstance(value, Cache)}
            carried = self.stages.run(stage, received, lambda: forward(*args, **kwargs | own), entry)
            if caches:
                caches[stage].advance(args, kwargs)
            return carried

        output = self.run_stages(run)
        return self.share(output, cache) if self._broadcasts else output
